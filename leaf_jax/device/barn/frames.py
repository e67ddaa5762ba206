"""List a camera's new frames in capture order.

There are two sources of a frame's time. Its timestamp (EXIF or name) is wrong when the camera's clock is, and its file
modification time is wrong after a copy. Files written minutes apart are ordered by file time. Those written in one
burst, as by a copy or by a camera that uploads a backlog, are ordered by timestamp.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from leaf_jax.device.capture_time import read_exif_time, read_path_time
from leaf_jax.device.photo import is_image_name, is_skipped_directory

BURST_SECONDS = 30.0
HOUR = 3600.0
DAY = 24 * HOUR
YEAR = 365 * DAY  # no camera pauses this long: its clock was changed
COUNTER = re.compile(r"(\D*)(\d{1,7})(\D*)")
MAX_COUNTER_STEP = 5
LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)", re.DOTALL)
MIN_COUNTER_SECONDS = 120.0  # a time of day that ends in minutes or seconds advances by more than 1 in this time


class Frame(NamedTuple):
    """An image file in a camera's directory."""

    name: str  # relative to the directory
    size: int
    file_time: float  # modification time, in Unix seconds
    timestamp: float | None  # the camera's clock, in seconds as if it were UTC
    is_backfilled: bool = False  # written faster than captured, so `file_time` is not the capture time
    exif_timestamp: float | None = None  # kept even when it is not used, to recognise a constant EXIF time

    def format_time(self) -> str:
        """Return the timestamp, or else the file time in the local time zone, in ISO 8601 without an offset."""
        if self.timestamp is None:
            return datetime.fromtimestamp(self.file_time).isoformat(timespec="seconds")
        return datetime.fromtimestamp(self.timestamp, UTC).replace(tzinfo=None).isoformat(timespec="seconds")


def list_new_frames(
    directory: Path, is_known: Callable[[str, int, float], bool], interval: float, previous: Frame | None = None
) -> Iterator[Frame]:
    """List a camera's new files, oldest first.

    Args:
        directory: The camera's directory.
        is_known: Whether a file of this name, size and time has been listed before.
        interval: Seconds between the camera's frames.
        previous: The last frame listed before, if any.
    """
    files = (file for file in _list_files(directory) if not is_known(*file))
    frames = [Frame(*file, None, exif_timestamp=_to_seconds(read_exif_time(directory / file[0]))) for file in files]
    frames = _assign_timestamps(directory, frames, previous)
    frames.sort(key=lambda frame: (frame.file_time, _natural_sort_key(frame.name)))
    frames = _drop_counter_timestamps(frames, previous, interval)
    for burst in _split_at_gaps(frames, lambda frame: frame.file_time, get_burst_seconds(interval)):
        is_backfilled = _is_backfilled(burst)
        yield from (frame._replace(is_backfilled=is_backfilled) for frame in _sort_burst(burst))


def get_burst_seconds(interval: float) -> float:
    """Return the longest gap between the files of one burst, for frames `interval` seconds apart."""
    return min(BURST_SECONDS, interval / 2)


def is_counter_successor(earlier: str, later: str) -> bool:
    """Whether the name `later` follows `earlier` by a few steps of a counter, as IMG_0042 does IMG_0041."""
    first, second = (COUNTER.fullmatch(os.path.basename(name)) for name in (earlier, later))  # noqa: PTH119
    if first is None or second is None or first.group(1, 3) != second.group(1, 3):
        return False
    return 0 < int(second[2]) - int(first[2]) <= MAX_COUNTER_STEP


def _list_files(directory: Path | str, prefix: str = "") -> Iterator[tuple[str, int, float]]:
    """Yield each image's name, size and file time. What is deleted or unmounted meanwhile waits for the next poll."""
    try:
        entries = os.scandir(directory)
    except OSError:
        return
    with entries:
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=False) and not is_skipped_directory(entry.name):
                    yield from _list_files(entry.path, f"{prefix}{entry.name}/")
                elif is_image_name(entry.name) and entry.is_file():
                    file_status = entry.stat()
                    yield prefix + entry.name, file_status.st_size, file_status.st_mtime
            except OSError:
                continue


def _to_seconds(time: datetime | None) -> float | None:
    return None if time is None else time.replace(tzinfo=UTC).timestamp()


def _read_path_timestamp(directory: Path, frame: Frame) -> float | None:
    return _to_seconds(read_path_time(directory / frame.name))


def _assign_timestamps(directory: Path, frames: list[Frame], previous: Frame | None) -> list[Frame]:
    """Use the EXIF time, unless it is missing or the camera writes a constant one; then use the time in the path."""
    by_exif: dict[float | None, list[Frame]] = defaultdict(list)
    for frame in frames if previous is None else [previous, *frames]:
        by_exif[frame.exif_timestamp].append(frame)
    unusable = {None} | {time for time, group in by_exif.items() if time and _spans_time(directory, group)}
    if previous is not None and previous.timestamp != previous.exif_timestamp:
        unusable.add(previous.exif_timestamp)
    if previous is None and len(frames) == 1:  # a camera's first frame has only the file time to be compared with
        first, path_timestamp = frames[0], _read_path_timestamp(directory, frames[0])
        exif_error = abs((first.exif_timestamp or 0) - first.file_time)
        if path_timestamp and abs(path_timestamp - first.file_time) + DAY < exif_error:
            unusable.add(first.exif_timestamp)
    return [
        frame._replace(timestamp=_read_path_timestamp(directory, frame))
        if frame.exif_timestamp in unusable
        else frame._replace(timestamp=frame.exif_timestamp)
        for frame in frames
    ]


def _spans_time(directory: Path, frames: list[Frame]) -> bool:
    """Whether the frames are different captures, by their path times or, if they have none, their file times."""
    if len(frames) < 2:
        return False
    times = [timestamp for frame in frames if (timestamp := _read_path_timestamp(directory, frame)) is not None]
    if not times and len({frame.size for frame in frames}) > 1:  # duplicates of one file have one size
        times = [frame.file_time for frame in frames]
    return bool(times) and max(times) - min(times) > BURST_SECONDS


def _drop_counter_timestamps(frames: list[Frame], previous: Frame | None, interval: float) -> list[Frame]:
    """Remove path times such as 00:02 from IMG_20240703_0002, where files written minutes apart count up by 1."""
    counter_names = {
        frame.name
        for earlier, later in pairwise(frames if previous is None else [previous, *frames])
        if later.file_time - earlier.file_time > max(MIN_COUNTER_SECONDS, interval / 2)
        and _is_incremented(earlier.name, later.name)
        for frame in (earlier, later)
    }
    return [
        frame._replace(timestamp=None)
        if frame.name in counter_names and frame.timestamp != frame.exif_timestamp
        else frame
        for frame in frames
    ]


def _is_incremented(earlier: str, later: str) -> bool:
    first, second = (LAST_NUMBER.fullmatch(name) for name in (earlier, later))
    if first is None or second is None or first.group(1, 3) != second.group(1, 3):
        return False
    return len(first[2]) >= 4 and int(second[2]) - int(first[2]) == 1


def _sort_burst(burst: list[Frame]) -> list[Frame]:
    if all(is_counter_successor(earlier.name, later.name) for earlier, later in pairwise(burst)):
        return burst  # the counter and the order of writing agree, and override a clock that was reset
    by_name = sorted(burst, key=lambda frame: _natural_sort_key(frame.name))
    timed = sorted((frame for frame in by_name if frame.timestamp is not None), key=lambda frame: frame.timestamp or 0)
    epochs = sorted(
        _split_at_gaps(timed, lambda frame: frame.timestamp or 0, YEAR), key=lambda epoch: epoch[0].file_time
    )
    return [frame for epoch in epochs for frame in epoch] + [frame for frame in by_name if frame.timestamp is None]


def _is_backfilled(burst: Sequence[Frame]) -> bool:
    """Whether `burst` was written faster than captured. A frame with its duplicate, latest.jpg, was not."""
    timestamps = [frame.timestamp for frame in burst if frame.timestamp is not None]
    capture_span = max(timestamps) - min(timestamps) if timestamps else 0
    return len(burst) - len(timestamps) > 1 or capture_span > burst[-1].file_time - burst[0].file_time + BURST_SECONDS


def _split_at_gaps(frames: list[Frame], time: Callable[[Frame], float], gap: float) -> list[list[Frame]]:
    boundaries = [index for index in range(1, len(frames)) if time(frames[index]) - time(frames[index - 1]) > gap]
    return [frames[start:end] for start, end in pairwise([0, *boundaries, len(frames)]) if frames]


def _natural_sort_key(name: str) -> str:
    """Sorts 9.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda match: match[0].zfill(10), name)
