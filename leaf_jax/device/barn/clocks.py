"""Align the frames of all cameras on one timeline, across changes of their clocks.

A camera's clock is trusted until the file times show that it has changed (a reset, daylight saving) or differs from
another camera's. Its offset is then adjusted, so that the timeline is continuous. All times are in seconds, and the
timeline's origin is arbitrary.
"""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from leaf_jax.device.barn.frames import DAY, YEAR, Frame, get_burst_seconds, is_counter_successor
from leaf_jax.device.schema import Key

CLOCK_TOLERANCE = 30 * 60.0  # less than daylight saving, more than clocks drift
MAX_DELAY = 30 * DAY  # a frame from further back is not late: its clock was reset


@dataclass(frozen=True)
class Clock:
    """What is known of one camera's clock."""

    time: Annotated[float, Key("time")]  # of its newest frame, on the timeline
    name: Annotated[str, Key("name")]  # of that frame
    file_time: Annotated[float, Key("written")]  # of that frame
    offset: Annotated[float, Key("offset")]  # timeline minus timestamp
    last_timestamp: Annotated[float | None, Key("last_stamp")]  # of the last frame to arrive, even a late one
    last_file_time: Annotated[float, Key("last_written")]


class Alignment(NamedTuple):
    """A frame's time on the timeline."""

    time: float
    clock: Clock  # the camera's, after this frame
    clock_changed: bool


def align_frame(frame: Frame, previous: Clock | None, newest: Clock | None, interval: float) -> Alignment:
    """Put a frame on the timeline.

    Args:
        frame: A camera's next frame.
        previous: That camera's clock before the frame, or None for its first.
        newest: The clock of the camera that has the barn's newest frame.
        interval: Time between one camera's frames.
    """
    is_burst = previous is not None and frame.file_time - previous.last_file_time < get_burst_seconds(interval)
    is_backfilled = frame.is_backfilled or is_burst
    expected = _estimate_time(frame, previous, newest, interval, is_backfilled)
    offset, is_changed = previous.offset if previous else 0.0, False
    if frame.timestamp is not None and _is_clock_changed(frame, frame.timestamp, previous, expected, is_backfilled):
        offset, is_changed = expected - frame.timestamp, True
    time = expected if frame.timestamp is None else frame.timestamp + offset
    clock = Clock(time, frame.name, frame.file_time, offset, frame.timestamp, frame.file_time)
    if previous is not None and time <= previous.time:
        clock = replace(clock, time=previous.time, name=previous.name, file_time=previous.file_time)
    return Alignment(time, clock, is_changed)


def shift_alignment(alignment: Alignment, frame: Frame, time: float) -> Alignment:
    """Move `frame` from its `alignment` to `time`, and adjust its camera's offset to match."""
    offset = alignment.clock.offset + time - alignment.time
    return Alignment(time, Clock(time, frame.name, frame.file_time, offset, frame.timestamp, frame.file_time), True)


def _estimate_time(
    frame: Frame, previous: Clock | None, newest: Clock | None, interval: float, is_backfilled: bool
) -> float:
    """The frame's time according to the file times alone."""
    if newest is None:
        return frame.file_time if frame.timestamp is None else frame.timestamp
    if is_backfilled:
        return previous.time + interval if previous else newest.time
    elapsed = frame.file_time - newest.file_time
    return newest.time + (elapsed if abs(elapsed) < YEAR else interval)  # the controller's clock can be reset too


def _is_clock_changed(
    frame: Frame, timestamp: float, previous: Clock | None, expected: float, is_backfilled: bool
) -> bool:
    reported_time = timestamp + (previous.offset if previous else 0)
    if previous is None or previous.last_timestamp is None:
        return abs(reported_time - expected) > (YEAR if is_backfilled else CLOCK_TOLERANCE)
    is_next = frame.name == previous.name or is_counter_successor(previous.name, frame.name)
    if not previous.time - (CLOCK_TOLERANCE if is_next else MAX_DELAY) <= reported_time <= previous.time + YEAR:
        return True
    if is_backfilled or abs(reported_time - expected) <= CLOCK_TOLERANCE:
        return False
    step, elapsed = timestamp - previous.last_timestamp, frame.file_time - previous.last_file_time
    if reported_time > expected:
        return step > elapsed + CLOCK_TOLERANCE  # more time passed on the camera than in the barn
    return abs(step - elapsed) < min(elapsed / 2, CLOCK_TOLERANCE)  # in step with the last frame: not late
