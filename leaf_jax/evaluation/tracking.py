"""Evaluate the state tracker on timestamped curing runs, against simpler baselines."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
from jaxtyping import Bool, Float, Int

from leaf_jax.data.manifest import ImageRecord
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.quality import is_out_of_distribution
from leaf_jax.device.tracker import Tracker

TrackingMethod = Literal["per_frame", "moving_average", "clock", "tracked"]

MOVING_AVERAGE_WINDOW = 6  # frames: one hour of one camera
TRACKING_METHODS: dict[TrackingMethod, str] = {
    "per_frame": "per frame",
    "moving_average": "moving average",
    "clock": "clock alone",
    "tracked": "tracked",
}


class MethodScores(TypedDict):
    """One method's scores.

    A delay runs from the first frame that is truly in a state to the first that is predicted in that state or a later
    one. It is negative if the method is early, and None if the method never reaches the state.
    """

    accuracy: float
    errors: int
    backward_jumps: int
    median_delay_hours: float | None  # of the absolute delays
    delay_hours: list[dict[int, float | None]]  # for each run, by state index


class TrackingScores(TypedDict, total=False):
    """Every method's scores on the same frames."""

    skipped: int  # frames that are unusable or have no timestamp
    runs: int
    frames: int
    per_frame: MethodScores
    moving_average: MethodScores
    clock: MethodScores
    tracked: MethodScores


@dataclass(frozen=True)
class Replay:
    """The usable frames of one curing run, in chronological order."""

    hours: Float[np.ndarray, " frames"]
    cameras: Sequence[str]
    truth: Int[np.ndarray, " frames"]
    probabilities: Float[np.ndarray, "frames states"]
    state_hours: tuple[float, ...]  # the duration of each state in the training runs


def score_tracking(
    records: Sequence[ImageRecord],
    probabilities: Float[np.ndarray, "images labels"],
    info: ModelInfo,
    usable: Bool[np.ndarray, " images"] | None = None,
) -> TrackingScores:
    """Score every tracking method on the timestamped runs among `records`.

    Args:
        records: The images, with labels spelt as the model's and one group per run.
        probabilities: The model's output for each record.
        info: The model's metadata.
        usable: False for each image with a quality issue. By default all are usable.

    Returns:
        The scores; empty if there is no timestamped run or the labels are unordered.
    """
    runs = list(build_replays(records, probabilities, info, usable)) if info.ordered else []
    if not runs:
        return {}
    scores = score_replays(runs)
    return {"skipped": len(records) - scores["frames"], **scores}


def build_replays(
    records: Sequence[ImageRecord], probabilities: np.ndarray, info: ModelInfo, usable: np.ndarray | None = None
) -> Iterator[Replay]:
    """Yield each run, without the frames that the barn runner skips. The arguments are those of `score_tracking`."""
    runs: dict[str | None, list[tuple[float, str, int]]] = defaultdict(list)
    for index, record in enumerate(records):
        is_kept = (usable is None or usable[index]) and not is_out_of_distribution(
            probabilities[index], info.unsure_below
        )
        if is_kept and record.time is not None:
            runs[record.group].append((record.time.timestamp() / 3600, record.camera or "", index))
    for run in runs.values():
        if len(run) > 1:
            hours, cameras, indices = zip(*sorted(run), strict=True)
            truth = np.array([info.labels.index(records[index].label) for index in indices])
            yield Replay(np.array(hours) - hours[0], cameras, truth, probabilities[list(indices)], info.state_hours)


def score_replays(runs: Sequence[Replay]) -> TrackingScores:
    """Score every tracking method on `runs`."""
    frame_count = sum(len(run.truth) for run in runs)
    predictions = [predict_states(run) for run in runs]
    scores = TrackingScores(runs=len(runs), frames=frame_count)
    for method in TRACKING_METHODS:
        sequences = [(run, by_method[method]) for run, by_method in zip(runs, predictions, strict=True)]
        error_count = sum(int(np.sum(states != run.truth)) for run, states in sequences)
        delays = [_compute_delays(run, states) for run, states in sequences]
        absolute_delays = [abs(delay) for by_state in delays for delay in by_state.values() if delay is not None]
        scores[method] = MethodScores(
            accuracy=1 - error_count / frame_count,
            errors=error_count,
            backward_jumps=sum(int(np.sum(np.diff(states) < 0)) for _, states in sequences),
            median_delay_hours=float(np.median(absolute_delays)) if absolute_delays else None,
            delay_hours=delays,
        )
    return scores


def predict_states(run: Replay) -> dict[TrackingMethod, np.ndarray]:
    """Return each method's state index at each frame of `run`. Every method is causal: it uses no later frame."""
    tracker = Tracker.create(run.probabilities.shape[1], run.state_hours)
    window: deque[np.ndarray] = deque(maxlen=MOVING_AVERAGE_WINDOW)
    averaged, tracked = [], []
    for hour, camera, probabilities in zip(run.hours, run.cameras, run.probabilities, strict=True):
        window.append(probabilities)
        averaged.append(np.sum(window, axis=0).argmax())
        tracker.update(probabilities, float(hour), camera)
        tracked.append(tracker.state)
    return {
        "per_frame": run.probabilities.argmax(axis=1),
        "moving_average": np.array(averaged),
        "clock": np.searchsorted(np.cumsum(tracker.state_hours)[:-1], run.hours - run.hours[0]),
        "tracked": np.array(tracked),
    }


def format_tracking_scores(scores: TrackingScores) -> str:
    """Format `scores` as a plain-text table."""
    lines = [
        f"{scores['frames']} usable frames in {scores['runs']} timestamped runs",
        f"{'':<16}{'accuracy':>9}{'backward jumps':>16}{'median delay':>16}",
    ]
    for method, title in TRACKING_METHODS.items():
        row = scores[method]
        delay = "-" if row["median_delay_hours"] is None else f"{row['median_delay_hours']:.1f} h"
        lines.append(f"{title:<16}{row['accuracy']:>9.1%}{row['backward_jumps']:>16}{delay:>16}")
    return "\n".join(lines)


def _compute_delays(run: Replay, states: np.ndarray) -> dict[int, float | None]:
    def find_onset(sequence: np.ndarray, state: int) -> float:
        return float(run.hours[np.argmax(sequence >= state)])

    return {
        state: round(find_onset(states, state) - find_onset(run.truth, state), 3) if states.max() >= state else None
        for state in np.unique(run.truth).tolist()
        if state > run.truth[0]
    }
