"""Decide whether a frame was captured just now.

A new file proves only that something wrote it: a copy of a past cure is made of new files. There are two kinds of
evidence of capture. Either the frame's timestamp agrees with the controller's clock, or the camera's frames arrive at
the pace of their timestamps, which gives the offset of a wrong camera clock. Frames with no timestamp must arrive at
the pace of `interval`. All times are in seconds.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Annotated, NamedTuple

from leaf_jax.device.barn.frames import Frame
from leaf_jax.device.schema import Key

TIMEOUT_INTERVALS = 3
CLOCK_SLACK_SECONDS = 60.0
PACE_SAMPLE_COUNT = 3  # two steps: a copy that pauses once can match one step by chance
PACE_TOLERANCE = 0.15  # fraction of the step between two timestamps
TIMESTAMP_RESOLUTION = 1.0
MIN_STEP_FRACTION = 0.75  # of `interval`; files that follow each other faster are being copied


@dataclass(frozen=True)
class ArrivalSample:
    """The last frame of a batch, so that a camera that uploads several frames at once has a pace too."""

    batch_start: Annotated[float, Key(0)]
    time: Annotated[float, Key(1)]  # the arrival time or the file time
    timestamp: Annotated[float, Key(2)]  # without one, the frame count times `interval`


@dataclass(frozen=True)
class ArrivalHistory:
    """How one camera's recent frames arrived."""

    offset: Annotated[float | None, Key("offset")] = None  # controller clock minus camera clock, once it is known
    samples: Annotated[dict[str, list[ArrivalSample]], Key("samples")] = field(default_factory=dict)  # by time source


class Liveness(NamedTuple):
    capture_time: float | None  # by the controller's clock; None without evidence that the frame was live on arrival
    is_on_schedule: bool  # written when the camera's next frame was due, whatever its timestamp
    history: ArrivalHistory  # the camera's, after this frame


def assess_liveness(frame: Frame, arrival_time: float, history: ArrivalHistory, interval: float) -> Liveness:
    """Look for evidence that `frame` was captured within `TIMEOUT_INTERVALS` of its arrival.

    Args:
        frame: The camera's next frame.
        arrival_time: When its file appeared, by the controller's clock.
        history: The camera's history before this frame.
        interval: Time between the camera's frames.

    Returns:
        The capture time, if there is evidence for one, and the updated history.
    """
    timeout, is_timed = TIMEOUT_INTERVALS * interval, frame.timestamp is not None
    prefix = "" if is_timed else "untimed_"
    samples, capture_time = dict(history.samples), None
    # File times show the pace before the runner started; arrival times show it when the file server's clock is wrong.
    for source, time in ((prefix + "written", frame.file_time), (prefix + "arrived", arrival_time)):
        samples[source] = _add_sample(samples.get(source, []), time, frame.timestamp, interval)
        is_recent = -CLOCK_SLACK_SECONDS <= arrival_time - time < timeout
        if is_recent and _is_at_pace(samples[source], is_timed, interval):
            capture_time = min(time, arrival_time)
    previous, offset = history.samples.get(prefix + "written"), history.offset
    if not is_timed and previous and frame.file_time < previous[-1].time:
        capture_time = None  # an old file that happened to arrive when a frame was due
    if frame.timestamp is not None and capture_time is not None:
        offset = capture_time - frame.timestamp
    elif frame.timestamp is not None:
        capture_time = _infer_capture_time(frame.timestamp, arrival_time, offset, frame.is_backfilled, timeout)
    is_due = not previous or _is_due(previous[-1], frame, interval)
    return Liveness(capture_time, is_due and not frame.is_backfilled, ArrivalHistory(offset, samples))


def get_local_offset(time: float) -> float:
    """The `ArrivalHistory.offset`, at the Unix time `time`, of a camera that shows the controller's local time."""
    return time - datetime.fromtimestamp(time).replace(tzinfo=UTC).timestamp()


def _add_sample(
    samples: list[ArrivalSample], time: float, timestamp: float | None, interval: float
) -> list[ArrivalSample]:
    if timestamp is None:
        timestamp = samples[-1].timestamp + interval if samples else 0.0
    if samples and 0 <= time - samples[-1].batch_start < interval / 2:
        return [*samples[:-1], ArrivalSample(samples[-1].batch_start, time, timestamp)]
    return [*samples, ArrivalSample(time, time, timestamp)][-PACE_SAMPLE_COUNT:]


def _is_at_pace(samples: list[ArrivalSample], is_timed: bool, interval: float) -> bool:
    if len(samples) < PACE_SAMPLE_COUNT:
        return False
    steps = [(later.time - earlier.time, later.timestamp - earlier.timestamp) for earlier, later in pairwise(samples)]
    if is_timed:
        return all(_is_same_step(elapsed, expected) for elapsed, expected in steps)
    dropped_time = (TIMEOUT_INTERVALS - 1) * interval  # a frame count misses dropped frames
    return all(MIN_STEP_FRACTION * expected <= elapsed < expected + dropped_time for elapsed, expected in steps)


def _is_same_step(elapsed: float, timestamp_step: float) -> bool:
    return timestamp_step > 0 and abs(elapsed - timestamp_step) < PACE_TOLERANCE * timestamp_step + TIMESTAMP_RESOLUTION


def _is_due(previous: ArrivalSample, frame: Frame, interval: float) -> bool:
    elapsed = frame.file_time - previous.time
    if elapsed >= MIN_STEP_FRACTION * interval:
        return True
    return frame.timestamp is not None and _is_same_step(elapsed, frame.timestamp - previous.timestamp)


def _infer_capture_time(
    timestamp: float, arrival_time: float, offset: float | None, is_backfilled: bool, timeout: float
) -> float | None:
    """Convert `timestamp` by the camera's known offset, or else as local time, if that puts it near the arrival."""
    offsets = [] if offset is None else [offset]
    if offset is None or not is_backfilled:  # the backlog of a clock that runs ahead passes through the local time
        offsets.append(get_local_offset(arrival_time))
    times = (timestamp + candidate for candidate in offsets)
    return next((min(time, arrival_time) for time in times if abs(arrival_time - time) < timeout), None)
