"""Read an image's capture time from EXIF or its path, as a naive datetime on the camera's clock."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from PIL import ExifTags

from leaf_jax.device.photo import read_tags

DATE = r"""(?<!\d) (?P<year>20\d\d)
    (?: (?P<month_day>\d{4}) | [-_.:/年] (?P<month>\d\d?) [-_.:/月] (?P<day>\d\d?) (?=\D) 日? )"""
# Year first, as cameras write it: 20240501_083000, 2024-05-01T08-30, 2024-05-01 at 8.30.00 PM, 2024年5月1日8时30分.
# Dahua may insert a channel number: 2024-05-01_001_08.30.00.
TIMESTAMP = re.compile(
    DATE
    + r"""(?: [-_T\s/.]{0,3} | \s at \s | _\d{3}_ (?=\d\d\.) )
    (?: (?P<packed>\d{4} (?:\d\d)?) (?:(?<=\d{6}) \d{1,6})?
      | (?P<hour>\d\d?) [-_.:h时点] (?P<minute>\d\d) (?: [-_.:m分] (?P<second>\d\d) (?!\d) )? )
    (?!\d) (?: [\s_]? (?P<half>[AP]M) (?![a-z]) )?""",
    re.VERBOSE | re.IGNORECASE,
)
DATE_AND_NUMBER = re.compile(DATE + r"[-_T\s/.]{0,3} (?P<number>\d{4,})", re.VERBOSE)  # a time of day, or a counter
# Seconds to nanoseconds from 2008 to 2033, as a whole token or after a word (mmexport), and so not inside a hash.
UNIX_TIME = re.compile(r"(?<![\da-z])[a-z]*(?P<number>(?P<seconds>1[2-9]\d{8})(?:\d{3}){0,3})(?![\da-z])", re.I)
# The end of a directory's path, with its slash: 2024-05-01/, 20240501/, 2024/05/01/ or 202405/01/.
DATE_DIRECTORY = re.compile(r"(?<!\d)(20\d\d)(?:[-_./年]/?(\d\d?)[-_./月]/?(\d\d?)日?|(\d\d)/?(\d\d))/")
TIME_AS_NAME = re.compile(r"\d{6}|\d\d([-_.:]\d\d){1,2}")  # four digits alone are more likely a counter
# Dahua writes pic_001/08.30.00[R][0@0][0] or 001/jpg/08/30/00[R][0@0][0] beneath the date.
TIME_AT_END = re.compile(r"(?<!\d)(\d\d)[-.:/](\d\d)[-.:/](\d\d)(?:[-_.]\d{3})?$")
MAX_DATE_DEPTH = 7  # year/month/day/001/jpg/hour/minute
FIRST_YEAR = 2001  # a camera whose clock was never set starts in 1970 or 2000
PLACEHOLDER_TIME = datetime(2002, 12, 8, 12)  # written into every image by some Android camera drivers
# The tag that is plainly named DateTime is not used: editors set it to when they saved the file.
TIME_TAGS = (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized)
MIN_CONSTANT_COUNT = 5
MAX_FRAMES_PER_SECOND = 20
NAME_TIME_TOLERANCE = timedelta(minutes=1)


def read_capture_times(paths: Iterable[Path]) -> dict[Path, datetime | None]:
    """Read each file's capture time, rejecting constant EXIF dates and counters, which only a set reveals.

    Args:
        paths: The images of one data set, run or camera.

    Returns:
        The time of each path, or None where it has none.
    """
    path_times = {path: read_path_time(path) for path in paths}
    path_times |= dict.fromkeys([*_find_date_counters(path_times), *_find_numeric_ids(path_times)])
    exif_times = {path: _read_exif_times(path) for path in path_times}
    times = dict(path_times)
    for tag_index in reversed(range(len(TIME_TAGS))):  # the preferred tag is applied last
        tag_times = {path: time for path, candidates in exif_times.items() if (time := candidates[tag_index])}
        constant_times = _find_constant_times(tag_times, path_times)
        times |= {path: time for path, time in tag_times.items() if time not in constant_times}
    return times


def read_exif_time(path: Path) -> datetime | None:
    """Return the `DateTimeOriginal` of the file at `path`, or else its `DateTimeDigitized`."""
    return next(filter(None, _read_exif_times(path)), None)


def read_path_time(path: Path) -> datetime | None:
    """Parse the file name of `path`, or else a directory named for the date and a file named for the time."""
    return parse_timestamp(path.stem) or _parse_dated_path(path) or parse_unix_time(path.stem)


def parse_timestamp(name: str) -> datetime | None:
    """Return the first valid year-first date and time in `name`."""
    for match in TIMESTAMP.finditer(name):
        hour, *rest = _parse_digit_pairs(match["packed"]) or (
            int(n) for n in match.group("hour", "minute", "second") if n
        )
        if match["half"] and hour <= 12:
            hour = hour % 12 + 12 * (match["half"].upper() == "PM")
        if hour == 24 and rest[1:]:  # Java's "kk" pattern counts hours from 1 to 24, within the same date
            hour = 0
        try:
            time = datetime(*_get_date_fields(match), hour, rest[0], sum(rest[1:]))
        except ValueError:
            continue
        if time.year >= FIRST_YEAR:
            return time
    return None


def parse_unix_time(text: str) -> datetime | None:
    """The Unix time in `text`, in this computer's time zone."""
    match = UNIX_TIME.search(text)
    return datetime.fromtimestamp(int(match["seconds"])) if match else None


def _parse_digit_pairs(digits: str | None) -> list[int]:
    return [int(pair) for pair in re.findall(r"\d\d", digits or "")]


def _get_date_fields(match: re.Match[str]) -> tuple[int, int, int]:
    month, day = _parse_digit_pairs(match["month_day"]) or map(int, match.group("month", "day"))
    return int(match["year"]), month, day


def _parse_dated_path(path: Path) -> datetime | None:
    stem = path.stem.partition("[")[0]
    text = "/".join((*path.parts[-MAX_DATE_DEPTH - 1 : -1], stem))
    if not (dates := list(DATE_DIRECTORY.finditer(text))):
        return None
    date, remainder = "-".join(filter(None, dates[-1].groups())), text[dates[-1].end() :]
    if TIME_AS_NAME.fullmatch(remainder):
        return parse_timestamp(f"{date} {remainder}")
    match = TIME_AT_END.search(remainder)
    return parse_timestamp(f"{date} {':'.join(match.groups())}") if match else None


def _read_exif_times(path: Path) -> list[datetime | None]:
    tags = read_tags(path)
    times = (parse_timestamp(str(tags.get(tag, ""))) for tag in TIME_TAGS)
    return [None if time == PLACEHOLDER_TIME else time for time in times]


def _find_constant_times(times: Mapping[Path, datetime], path_times: Mapping[Path, datetime | None]) -> set[datetime]:
    """EXIF times that too many files have for a burst, or whose files are named for different times."""
    paths_by_time = defaultdict(list)
    for path, time in times.items():
        paths_by_time[time].append(path)
    constant_times = set()
    for time, paths in paths_by_time.items():
        count, fraction = len(paths), len(paths) / len(times)
        name_times = {path_time for path in paths if (path_time := path_times[path])}
        # Two exports of one image may be named for different times, so two names alone prove little.
        has_enough_names = len(name_times) > (1 if fraction == 1 else 2)
        is_contradicted = has_enough_names and max(name_times) - min(name_times) > NAME_TIME_TOLERANCE
        is_confirmed = bool(name_times) and abs(min(name_times) - time) <= NAME_TIME_TOLERANCE
        is_dominant = (count >= MIN_CONSTANT_COUNT and fraction > 0.5) or (
            count > MAX_FRAMES_PER_SECOND and fraction > 0.1
        )
        if is_contradicted or (is_dominant and not is_confirmed):
            constant_times.add(time)
    return constant_times


def _mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _find_date_counters(path_times: Mapping[Path, datetime | None]) -> list[Path]:
    """Files named like IMG_20240703_0001, where the series shows that the number is not a time of day."""
    series: dict[tuple[str, int], dict[Path, tuple[tuple[int, int, int], int]]] = defaultdict(dict)
    for path in path_times:
        match = DATE_AND_NUMBER.search(path.stem)
        if not match and path.stem.isdecimal():
            match = DATE_AND_NUMBER.search("/".join((*path.parts[-4:-1], path.stem)))
        if match:
            prefix = _mask_numbers(path.stem[: match.start()]) if match.string == path.stem else "/"
            series[prefix, len(match["number"])][path] = _get_date_fields(match), int(match["number"])
    counters: list[Path] = []
    for (_, digit_count), entries in series.items():
        invalid_fraction = sum(path_times[path] is None for path in entries) / len(entries)
        if invalid_fraction > 0.2 or _is_counter(sorted(set(entries.values())), digit_count):
            counters += entries
    return counters


def _is_counter(entries: Sequence[tuple[tuple[int, int, int], int]], digit_count: int) -> bool:
    """Whether sorted (date, number) pairs advance as a counter does rather than as a clock."""
    steps: dict[bool, list[int]] = {True: [], False: []}  # by whether the date stays the same
    for (date, number), (next_date, next_number) in pairwise(entries):
        if number % 100 == 59 and next_number - number == 41:  # 0859 to 0900
            return False
        steps[date == next_date].append(next_number - number)
    numbers = [number for _, number in entries]
    if max(numbers) < 100 and any(number % 5 for number in numbers):  # all just after midnight, and not on a timer
        return bool(steps[True]) or set(steps[False]) == {1}
    if not steps[True] or median_low(steps[True]) != 1:
        return False
    # Consecutive seconds are a burst, unless they fall in hour 0 or carry on into the next date.
    return digit_count == 4 or max(numbers) < 10 ** (digit_count - 2) or 1 in steps[False]


def _find_numeric_ids(path_times: Mapping[Path, datetime | None]) -> list[Path]:
    """Files whose number only resembles a Unix time: the series is consecutive, or mostly out of range."""
    series = defaultdict(list)
    for path, time in path_times.items():
        if re.search(r"\d{9}", path.stem) and time == parse_unix_time(path.stem):
            series[_mask_numbers(path.stem)].append(path)
    ids: list[Path] = []
    for paths in series.values():
        numbers = [int(match["number"]) for path in paths if (match := UNIX_TIME.search(path.stem))]
        steps = [later - earlier for earlier, later in pairwise(sorted(set(numbers)))]
        if len(numbers) < 0.8 * len(paths) or (steps and median_low(steps) == 1):
            ids += paths
    return ids
