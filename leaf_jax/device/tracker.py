"""Track the state of a cure online, from past frames only.

`belief.py` computes the posterior, and the tracker adds hysteresis: it advances only on a frame that is itself
classified as a later state, and goes back only when nearly certain. Its state can therefore lag behind the posterior,
which `find_inconsistency` detects.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from statistics import median
from typing import Annotated, Literal, Protocol

import numpy as np

from leaf_jax.device import belief as filtering
from leaf_jax.device.schema import Key

Event = Literal["start", "advance", "correction", "new_load", "set"]
Inconsistency = Literal["disagreement", "contradiction", "low_confidence"]

DEFAULT_STATE_HOURS = 24.0  # for a model whose images had no timestamps: seven states in seven days
CORRELATION_HOURS = 1.0  # closer frames have correlated errors, and together weigh as one observation
LATE_FRAME_HOURS = 1 / 6  # the time step assumed for a frame that arrives out of order
ADVANCE_THRESHOLD = 0.3  # below 0.5, since a causal filter lags behind a gradual change
CORRECTION_THRESHOLD = 0.95
NEW_LOAD_PROBABILITY = 0.8
OPERATOR_HOLD_HOURS = 4.0
MIN_CONFIDENCE = ADVANCE_THRESHOLD  # a higher value would reject every ordinary advance


@dataclass
class Tracker:
    """The estimated state of one cure. States are indices, and times are hours from any origin."""

    state_hours: Annotated[tuple[float, ...], Key("state_hours")]
    belief: Annotated[np.ndarray, Key("belief")]
    state: Annotated[int | None, Key("state")] = None
    current_hour: Annotated[float | None, Key("now")] = None
    last_frame_hours: Annotated[dict[str, float], Key("last_look")] = field(default_factory=dict)  # by camera
    operator_state: Annotated[int, Key("operator_state")] = 0  # no correction goes below it
    held_until: Annotated[float | None, Key("held_until")] = None
    # The barn has appeared empty, and no frame has shown the previous load since.
    was_empty: Annotated[bool, Key("was_empty", optional=True)] = False
    # By camera: the hour and the probabilities of its last two frames.
    recent_predictions: Annotated[dict[str, list[tuple[float, list[float]]]], Key("recent", optional=True)] = field(
        default_factory=dict
    )

    @classmethod
    def create(cls, state_count: int, state_hours: Sequence[float] = ()) -> Tracker:
        """Create a tracker with a uniform prior over `state_count` states, whose mean durations are `state_hours`."""
        return cls(
            tuple(state_hours) or (DEFAULT_STATE_HOURS,) * state_count, filtering.build_belief(np.ones(state_count))
        )

    @property
    def confidence(self) -> float:
        """The posterior probability of `state`."""
        return 0.0 if self.state is None else float(filtering.marginalize(self.belief)[self.state])

    @property
    def is_held(self) -> bool:
        """Whether the operator's override is still in force."""
        if self.current_hour is None:
            return self.state is not None
        return self.held_until is not None and self.current_hour < self.held_until

    def update(self, probabilities: np.ndarray, hour: float, camera: str = "") -> Event | None:
        """Process one usable frame.

        Args:
            probabilities: The model's output for the frame.
            hour: The frame's time.
            camera: Identifies the camera. Errors are assumed to be correlated only within one.

        Returns:
            How the state changed, or None if it did not.
        """
        self._advance_to(hour)
        previous = self.last_frame_hours.get(camera)
        gap = np.inf if previous is None else hour - previous if hour > previous else LATE_FRAME_HOURS
        self.last_frame_hours[camera] = hour if previous is None else max(hour, previous)
        self.recent_predictions[camera] = [
            *self.recent_predictions.get(camera, [])[-1:],
            (hour, probabilities.tolist()),
        ]
        if self.held_until is not None and hour < self.held_until:
            return None
        self.belief = filtering.observe_frame(self.belief, probabilities, -np.expm1(-gap / CORRELATION_HOURS))
        return self._update_state(int(probabilities.argmax()))

    def find_inconsistency(self, window_hours: float) -> Inconsistency | None:
        """Check the state against the belief and against each camera's latest frames.

        Args:
            window_hours: Age, relative to the newest frame, at which a frame no longer counts.

        Returns:
            Why the state must not be reported, or None if it can be.
        """
        if self.state is None or self.current_hour is None or self.is_held:
            return None
        cameras = self.get_recent_probabilities(window_hours).values()
        if any(self._is_disputed(self.state, frames) for frames in cameras):
            is_supported = not all(_contradicts(frames[-1], self.state) for frames in cameras)
            return "disagreement" if is_supported else "contradiction"
        return "low_confidence" if self.confidence < MIN_CONFIDENCE else None

    def get_recent_probabilities(self, window_hours: float) -> dict[str, list[list[float]]]:
        """The probabilities of each camera's last two frames, oldest first, that lie within `window_hours`."""
        oldest_hour = (self.current_hour or 0) - window_hours
        return {
            camera: frames
            for camera, predictions in self.recent_predictions.items()
            if (frames := [probabilities for hour, probabilities in predictions if hour > oldest_hour])
        }

    def set_state(self, state: int) -> None:
        """Apply the operator's override. `state` is held for `OPERATOR_HOLD_HOURS`, and then bounds corrections."""
        self.belief, self.state = filtering.build_belief(np.eye(len(self.state_hours))[state]), state
        self.operator_state, self.was_empty = state, False
        self.held_until = None if self.current_hour is None else self.current_hour + OPERATOR_HOLD_HOURS

    def remap_states(self, indices: Sequence[int | None], state_hours: Sequence[float]) -> Tracker:
        """Carry the belief over to a model with other states.

        Args:
            indices: For each present state, its index in the new model, or None if that lacks it.
            state_hours: Duration of each of the new model's states.

        Returns:
            A new tracker. It has no state if the new model lacks the present state.
        """
        if self.state is None or indices[self.state] is None:
            return Tracker.create(len(state_hours), state_hours)
        weights = np.full(len(state_hours), np.finfo(float).eps)
        for index, weight in zip(indices, filtering.marginalize(self.belief), strict=True):
            if index is None:  # spread out, since dropping it would inflate the confidence
                weights += weight / len(weights)
            else:
                weights[index] += weight
        return replace(
            self,
            state_hours=tuple(state_hours),
            belief=filtering.build_belief(weights),
            state=indices[self.state],
            operator_state=indices[self.operator_state] or 0,
            recent_predictions={},
        )

    def expect_new_load(self) -> None:
        """Shift the belief towards the first state, after the barn has appeared empty."""
        self.belief = filtering.mix_belief(self.belief, np.eye(len(self.state_hours))[0], NEW_LOAD_PROBABILITY)
        self.held_until, self.was_empty = None, True

    def is_new_load(self, state: int) -> bool:
        """Whether going back to `state` is a new load: to the start, over half the cure or after an empty barn."""
        last = len(self.state_hours) - 1
        if self.state is None or state > last / 4:
            return False
        return self.state - state >= last / 2 or (self.was_empty and self.state - state > 1)

    def _is_disputed(self, state: int, frames: list[list[float]]) -> bool:
        """One outlier after a supporting frame is ignored, unless it looks like the reload that follows a cure."""
        if state == len(self.state_hours) - 1 and self.is_new_load(int(np.argmax(frames[-1]))):
            return _contradicts(frames[-1], state)
        return all(_contradicts(probabilities, state) for probabilities in frames)

    def _advance_to(self, hour: float) -> None:
        if self.current_hour is None:
            self.current_hour = hour
            if self.state is not None:  # set by the operator before the first frame
                self.held_until = hour + OPERATOR_HOLD_HOURS
        elif hour > self.current_hour:
            start = self.current_hour if self.held_until is None else max(self.current_hour, self.held_until)
            if hour > start:  # the belief is frozen during an override
                self.belief = filtering.advance_time(self.belief, self.state_hours, hour - start)
            self.current_hour = hour

    def _update_state(self, predicted_state: int) -> Event | None:
        cumulative = np.cumsum(filtering.marginalize(self.belief))
        median_state, reached_state = np.searchsorted(cumulative, (0.5, 1 - ADVANCE_THRESHOLD)).tolist()
        if self.state is None:
            self.state = predicted_state
            return "start"
        self.was_empty = self.was_empty and predicted_state < self.state
        advanced_state, corrected_state = min(reached_state, predicted_state), max(median_state, predicted_state)
        if advanced_state > self.state:
            self.state = advanced_state
            return "advance"
        if corrected_state < self.state and cumulative[self.state - 1] > CORRECTION_THRESHOLD:
            if self.is_new_load(corrected_state):
                self.state, self.operator_state, self.was_empty = corrected_state, 0, False
                return "new_load"
            if self.state > self.operator_state:
                self.state = max(corrected_state, self.operator_state)
                return "correction"
        return None


def _contradicts(probabilities: list[float], state: int) -> bool:
    """Whether a frame finds one distant state likelier than `state` and its two neighbours together."""
    return max(probabilities) > sum(probabilities[max(state - 1, 0) : state + 2])


class TimedRecord(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def group(self) -> str | None: ...
    @property
    def time(self) -> datetime | None: ...


def estimate_state_hours(records: Iterable[TimedRecord], labels: Sequence[str]) -> tuple[float, ...]:
    """Return the median duration of each of `labels` over the groups of `records`; empty without timestamps."""
    runs: dict[str | None, list[tuple[datetime, str]]] = defaultdict(list)
    for record in records:
        if record.time is not None:
            runs[record.group].append((record.time, record.label))
    durations: dict[str, list[float]] = defaultdict(list)
    for run in runs.values():
        hours: dict[str, float] = defaultdict(float)
        for (start, before), (end, after) in pairwise(sorted(run)):
            for label in (before, after):  # the state changed somewhere between the two images
                hours[label] += (end - start).total_seconds() / 3600 / 2
        for label, total in hours.items():
            if total:
                durations[label].append(total)
    medians = {label: median(totals) for label, totals in durations.items()}
    return tuple(round(medians.get(label, median(medians.values())), 3) for label in labels) if medians else ()
