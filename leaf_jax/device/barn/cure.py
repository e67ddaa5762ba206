"""The state of one barn: the tracker, each camera's clock and the history of the current load. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

from leaf_jax.device.barn.clocks import CLOCK_TOLERANCE, MAX_DELAY, Alignment, Clock, align_frame, shift_alignment
from leaf_jax.device.barn.frames import HOUR, Frame
from leaf_jax.device.barn.liveness import TIMEOUT_INTERVALS, ArrivalHistory, Liveness, assess_liveness, get_local_offset
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.schema import JsonObject, Key, decode
from leaf_jax.device.tracker import MIN_CONFIDENCE, OPERATOR_HOLD_HOURS, Event, Tracker

UNKNOWN = "unknown"
MAX_LATENESS_SECONDS = 90 * 60.0  # covers the hour that daylight saving repeats
MIN_EMPTY_HOURS = 1.0


@dataclass(frozen=True)
class Observation:
    """The classification of one frame, or the reason for skipping it."""

    skipped: str | None = None
    probabilities: np.ndarray | None = None  # only of a usable frame
    row_checksums: tuple[int, ...] = ()  # of each pixel row that has detail


@dataclass(frozen=True)
class FrameResult:
    """A line of frames.jsonl."""

    path: Annotated[str, Key("path")]
    time: Annotated[str, Key("time")]
    frame_label: Annotated[str | None, Key("frame_label")]
    state: Annotated[str, Key("state")]
    confidence: Annotated[float, Key("confidence")]
    skipped: Annotated[str | None, Key("skipped")]
    event: Annotated[Event | None, Key("event")]
    camera: Annotated[str, Key("camera")]
    clock_changed: Annotated[bool, Key("clock_changed")]
    reason: Annotated[str | None, Key("reason")]


@dataclass(frozen=True)
class Change:
    """A state transition."""

    event: Annotated[Event, Key(0)]
    state: Annotated[str, Key(1)]
    hour: Annotated[float, Key(2)]  # on the timeline
    time: Annotated[str, Key(3)]  # on the camera's clock, or the controller's for an override


@dataclass(frozen=True)
class FrameRecord:
    """A frame that has been processed."""

    path: Annotated[str, Key(0)]
    time: Annotated[str, Key(1)]  # on the camera's clock
    hour: Annotated[float, Key(2)]  # on the timeline
    arrival_time: Annotated[float, Key(3)]  # on the controller's clock
    skipped: Annotated[str | None, Key(4)]
    capture_time: Annotated[float | None, Key(5, optional=True)] = None  # on the controller's clock, if it was live


class LiveReference(NamedTuple):
    """The last live frame's time on both clocks, in seconds."""

    time: float  # on the timeline
    capture_time: float  # by the controller's clock

    def to_timeline(self, controller_time: float) -> float:
        return self.time + controller_time - self.capture_time


class Timing(NamedTuple):
    """When a frame was captured, as far as its metadata shows."""

    alignment: Alignment
    liveness: Liveness
    is_archived: bool  # from another cure, in a barn that has live frames
    is_late: bool


@dataclass
class Cure:
    """The runner's state, which the journal stores after each frame. Format 1 lacks the optional keys.

    Attributes:
        labels: The model's states, in order.
        tracker: The state estimate.
        cameras: The cameras' directories, which are the keys of the four mappings that follow.
        clocks: Each camera's clock.
        row_checksums: Those of each camera's last image, to detect a frozen camera.
        last_frames: Each camera's last frame.
        arrival_histories: How each camera's recent frames arrived.
        last_usable: The newest frame that was not skipped.
        last_live: The newest usable frame that has a capture time.
        changes: The state transitions of this load.
        counts: The number of this load's frames that were "used", or skipped for each reason.
        empty_hours: For how long the frames have been out of distribution.
        override_time: When the operator last set the state, on the controller's clock.
        discarded_request_time: Identifies a request that a lost journal had applied, so that it is not repeated.
        pending_event: An event to report with the next frame.
        has_time_jump: Whether time has jumped since the last usable frame, so that the next may be of another cure.
        last_poll_time: When the last scan started. A file that it did not list arrived later.
    """

    labels: Annotated[tuple[str, ...], Key("labels")]
    tracker: Annotated[Tracker, Key("tracker")]
    cameras: Annotated[list[str], Key("cameras")] = field(default_factory=list)
    clocks: Annotated[dict[str, Clock], Key("clocks")] = field(default_factory=dict)
    row_checksums: Annotated[dict[str, tuple[int, ...]], Key("rows")] = field(default_factory=dict)
    last_frames: Annotated[dict[str, FrameRecord], Key("last_frames")] = field(default_factory=dict)
    arrival_histories: Annotated[dict[str, ArrivalHistory], Key("paces", optional=True)] = field(default_factory=dict)
    last_usable: Annotated[FrameRecord | None, Key("last_usable")] = None
    last_live: Annotated[FrameRecord | None, Key("last_live", optional=True)] = None
    changes: Annotated[list[Change], Key("changes")] = field(default_factory=list)
    counts: Annotated[dict[str, int], Key("counts")] = field(default_factory=dict)
    empty_hours: Annotated[float, Key("empty_hours")] = 0.0
    override_time: Annotated[float, Key("operator_at")] = 0.0
    discarded_request_time: Annotated[float, Key("discarded_request_at", optional=True)] = 0.0
    pending_event: Annotated[Event | None, Key("unreported")] = None
    has_time_jump: Annotated[bool, Key("has_time_jump", optional=True)] = False
    last_poll_time: Annotated[float, Key("polled_at", optional=True)] = 0.0

    @classmethod
    def from_model_info(cls, info: ModelInfo) -> Cure:
        """Start a cure with the states of the model `info`."""
        return cls(info.labels, Tracker.create(len(info.labels), info.state_hours))

    @classmethod
    def from_json(cls, stored: JsonObject) -> Cure:
        """Restore the cure that a journal has `stored`."""
        return decode(cls, stored)

    @property
    def state(self) -> str:
        """The last known state, regardless of its age."""
        return UNKNOWN if self.tracker.state is None else self.labels[self.tracker.state]

    def adopt_model(self, info: ModelInfo) -> None:
        """Switch to the model `info`, matching states by name. If it lacks the current one, the tracker restarts."""
        initial = Tracker.create(len(info.labels), info.state_hours)
        if info.labels == self.labels:
            self.tracker.state_hours = initial.state_hours
            return
        indices = [info.labels.index(label) if label in info.labels else None for label in self.labels]
        self.labels, self.tracker = info.labels, self.tracker.remap_states(indices, initial.state_hours)

    def align_frame(self, camera: str, frame: Frame, interval: float) -> Alignment:
        """Put `frame` of `camera` on the timeline. `interval` is the time between frames, in seconds."""
        return align_frame(frame, self.clocks.get(camera), self._get_newest_clock(), interval)

    def assess_timing(self, camera: str, frame: Frame, arrival_time: float, interval: float) -> Timing:
        """Put a frame on the timeline and decide whether it is live, without changing the cure.

        Args:
            camera: The camera's directory.
            frame: Its next frame.
            arrival_time: When the file appeared, by the controller's clock.
            interval: Seconds between one camera's frames.
        """
        alignment, live = self.align_frame(camera, frame, interval), self._get_live_reference(arrival_time)
        liveness = assess_liveness(frame, arrival_time, self.arrival_histories.get(camera, ArrivalHistory()), interval)
        is_archived = False
        if live is not None and liveness.capture_time is None:
            is_archived = self._is_archived(camera, frame, arrival_time, alignment, liveness, live, interval)
        elif live is not None and liveness.capture_time is not None and liveness.capture_time >= live.capture_time:
            expected = live.to_timeline(liveness.capture_time)
            if alignment.time > expected + CLOCK_TOLERANCE:  # an archived frame had passed for a clock reset
                alignment = shift_alignment(alignment, frame, expected)
        newest = self._get_newest_clock()
        if is_archived and newest is not None:
            return Timing(alignment._replace(time=newest.time, clock_changed=False), liveness, True, True)
        return Timing(alignment, liveness, False, bool(newest and alignment.time < newest.time - MAX_LATENESS_SECONDS))

    def process_frame(
        self, camera: str, frame: Frame, arrival_time: float, observation: Observation, interval: float
    ) -> FrameResult:
        """Update the cure with a frame's `observation`. The other arguments are those of `assess_timing`."""
        timing = self.assess_timing(camera, frame, arrival_time, interval)
        alignment, capture_time = timing.alignment, timing.liveness.capture_time
        self._update_clock(camera, frame, timing, is_new_image=observation.skipped not in ("repeated", "unreadable"))
        self.row_checksums[camera] = observation.row_checksums or self.row_checksums.get(camera, ())
        path, time, skipped = str(Path(camera, frame.name)), frame.format_time(), observation.skipped
        record = FrameRecord(path, time, alignment.time / HOUR, arrival_time, skipped, capture_time)
        event, frame_label = None, None
        if observation.probabilities is not None:
            event = self._update_tracker(camera, record, observation.probabilities, timing.liveness.is_on_schedule)
            frame_label = self.labels[observation.probabilities.argmax()]
        elif skipped == "unfamiliar" and self.last_usable is not None:
            self.empty_hours = record.hour - self.last_usable.hour
        self.last_frames[camera] = record
        self.counts[skipped or "used"] = self.counts.get(skipped or "used", 0) + 1
        event, self.pending_event = event or self.pending_event, None
        timeout = TIMEOUT_INTERVALS * interval
        is_recent = skipped is None or self._is_within_timeout(record, timeout)
        reason = self.describe_inconsistency(timeout) if is_recent else describe_timeout(timeout)
        state, confidence = (UNKNOWN, 0.0) if reason else (self.state, round(self.tracker.confidence, 4))
        return FrameResult(
            path, time, frame_label, state, confidence, skipped, event, camera, alignment.clock_changed, reason
        )

    def describe_inconsistency(self, timeout: float) -> str | None:
        """Why the tracker's state cannot be reported, given the frames of the last `timeout` seconds; else None."""
        if self.tracker.state is None:
            return "no usable frame has been read with this model"
        inconsistency = self.tracker.find_inconsistency(timeout / HOUR)
        if inconsistency is None:
            return None
        recent = self.tracker.get_recent_probabilities(timeout / HOUR)
        predicted = ", ".join(f"{camera}: {self.labels[np.argmax(frames[-1])]}" for camera, frames in recent.items())
        state = self.state
        if 0 < self.tracker.operator_state == self.tracker.state:
            state += ", which the operator set"
        return {
            "disagreement": f"the cameras disagree ({predicted})",
            "contradiction": f"the latest frames contradict {state} ({predicted})",
            "low_confidence": f"the confidence is below {MIN_CONFIDENCE:g} for {state} ({predicted})",
        }[inconsistency]

    def restore_liveness(self, camera: str, frames: Iterable[tuple[Frame, float]], interval: float) -> None:
        """Rebuild what a journal of format 1 lacks.

        Args:
            camera: The camera's directory.
            frames: Its frames that have been read, each with its arrival time, in the order of reading.
            interval: Seconds between one camera's frames.
        """
        capture_time = None
        for frame, arrival_time in frames:
            history = self.arrival_histories.get(camera, ArrivalHistory())
            capture_time, _, self.arrival_histories[camera] = assess_liveness(frame, arrival_time, history, interval)
            usable, self.last_poll_time = self.last_usable, max(self.last_poll_time, arrival_time)
            if usable and (usable.path, usable.time) == (str(Path(camera, frame.name)), frame.format_time()):
                self.last_live = None if capture_time is None else replace(usable, capture_time=capture_time)
        if camera in self.last_frames:
            self.last_frames[camera] = replace(self.last_frames[camera], capture_time=capture_time)

    def set_state(self, label: str, request_time: float) -> None:
        """Override the state with `label`, requested at the Unix time `request_time`."""
        state = self.labels.index(label)
        if self.tracker.is_new_load(state):
            self._reset_load()
        self.tracker.set_state(state)
        self.override_time, self.pending_event = request_time, "set"
        if self.last_usable is not None:
            time = datetime.fromtimestamp(request_time).isoformat(timespec="seconds")
            self.changes.append(Change("set", label, self.last_usable.hour, time))

    def list_durations(self) -> list[tuple[Change, float]]:
        """Return each transition of this load with the hours until the next, or until the last usable frame."""
        ends = [change.hour for change in self.changes[1:]] + [self.last_usable.hour if self.last_usable else 0]
        return [(change, max(end - change.hour, 0)) for change, end in zip(self.changes, ends, strict=False)]

    def _update_clock(self, camera: str, frame: Frame, timing: Timing, is_new_image: bool) -> None:
        alignment, previous = timing.alignment, self.clocks.get(camera)
        if is_new_image:
            self.arrival_histories[camera] = timing.liveness.history
        # A duplicate or an unreadable file has a time only if it has a timestamp, and never shows a clock change.
        if not timing.is_archived and (is_new_image or not (frame.timestamp is None or alignment.clock_changed)):
            self.clocks[camera] = alignment.clock
            if previous is not None:
                self.has_time_jump |= alignment.clock_changed or abs(frame.file_time - previous.file_time) > MAX_DELAY

    def _get_live_reference(self, arrival_time: float) -> LiveReference | None:
        """The last live frame, if it can be of the cure at `arrival_time`."""
        live = self.last_live
        if live is None or live.capture_time is None or abs(arrival_time - live.capture_time) > MAX_DELAY:
            return None
        return LiveReference(live.hour * HOUR, live.capture_time)

    def _is_archived(
        self,
        camera: str,
        frame: Frame,
        arrival_time: float,
        alignment: Alignment,
        liveness: Liveness,
        live: LiveReference,
        interval: float,
    ) -> bool:
        """Whether a frame without a capture time is from another cure.

        The alternatives are a clock reset, after which frames still arrive on schedule, and a camera that catches up
        after an outage, which continues its timeline and stops at the present.
        """
        is_old_file = frame.file_time < live.capture_time - MAX_LATENESS_SECONDS
        if liveness.is_on_schedule and not is_old_file:
            return False
        latest_time = live.to_timeline(arrival_time) + interval / 2
        if frame.timestamp is None:
            is_outage = arrival_time - live.capture_time > 2 * interval
            next_time = self.clocks[camera].time + interval if camera in self.clocks else alignment.time
            return is_old_file or not is_outage or next_time > latest_time
        is_in_future = frame.timestamp + get_local_offset(arrival_time) > arrival_time
        is_unknown_clock_ahead = liveness.history.offset is None and is_in_future
        return alignment.clock_changed or (alignment.time > latest_time and not is_unknown_clock_ahead)

    def _is_another_cure(self, record: FrameRecord, predicted: int, is_on_schedule: bool) -> bool:
        """Whether the history is unrelated to this frame, as last season's is to the first frame of this one."""
        state, hour = self.tracker.state, self.tracker.current_hour
        is_just_set = abs(record.arrival_time - self.override_time) < OPERATOR_HOLD_HOURS * HOUR
        if state is None or hour is None or (self.tracker.is_held and is_just_set):
            return False
        if (record.hour - hour) * HOUR > MAX_DELAY:
            return True
        if not self.has_time_jump or self._get_live_reference(record.arrival_time):
            return False
        tolerance = 0 if is_on_schedule or record.capture_time else 1  # a replay may cross a clock reset at any frame
        return abs(predicted - state) > tolerance

    def _update_last_live(self, record: FrameRecord, is_on_schedule: bool) -> None:
        live = self._get_live_reference(record.arrival_time)
        if record.capture_time is not None:
            if live is None or record.hour * HOUR >= live.time:
                self.last_live = record
        elif (
            live and not is_on_schedule and record.hour * HOUR > live.to_timeline(record.arrival_time) + CLOCK_TOLERANCE
        ):
            self.last_live = None  # a copy has run past the present, so its timestamps met the local time by chance

    def _update_tracker(
        self, camera: str, record: FrameRecord, probabilities: np.ndarray, is_on_schedule: bool
    ) -> Event | None:
        is_another_cure = self._is_another_cure(record, int(probabilities.argmax()), is_on_schedule)
        if is_another_cure:
            self.tracker, self.last_live = Tracker.create(len(self.labels), self.tracker.state_hours), None
        elif self.empty_hours >= MIN_EMPTY_HOURS:
            self.tracker.expect_new_load()
        self.empty_hours, self.has_time_jump = 0.0, False
        event = self.tracker.update(probabilities, record.hour, camera)
        if is_another_cure:
            event = "new_load"
        self._update_last_live(record, is_on_schedule)
        if self.last_usable is None or record.hour >= self.last_usable.hour:
            self.last_usable = record
        else:
            arrival_time = max(self.last_usable.arrival_time, record.arrival_time)
            self.last_usable = replace(self.last_usable, arrival_time=arrival_time)
        if event == "new_load":
            self._reset_load()
        if event or not self.changes:
            self.changes.append(Change(event or "set", self.state, self.last_usable.hour, record.time))
        return event

    def _is_within_timeout(self, record: FrameRecord, timeout: float) -> bool:
        last = self.last_usable
        if last is None:
            return False
        return round(max((record.hour - last.hour) * HOUR, record.arrival_time - last.arrival_time), 2) < timeout

    def _get_newest_clock(self) -> Clock | None:
        return max(self.clocks.values(), key=lambda clock: (clock.time, clock.file_time), default=None)

    def _reset_load(self) -> None:
        self.changes, self.counts = [], {}


def describe_timeout(timeout: float) -> str:
    """The reason for an unknown state after `timeout` seconds without a usable frame."""
    return f"no usable frame for {timeout / 60:g} minutes"
