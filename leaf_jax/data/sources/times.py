"""Parse the date and time columns of a table."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

from dateutil import parser

from leaf_jax.data.sources.table import Row, Table
from leaf_jax.device.capture_time import parse_timestamp, parse_unix_time
from leaf_jax.errors import LeafError

TIME_ADVICE = "Write times as 2024-05-31 08:30."
EXCEL_EPOCH = datetime(1899, 12, 30)
TIME_OF_DAY = re.compile(r"([上下]午 ?)?\d\d?([:时点]|h\d\d| ?[AP]M)", re.IGNORECASE)
MIDNIGHT = re.compile(r"[ T]0?0:00(:00)?$")  # as a column of dates is often exported
NOT_A_START = re.compile(r"duration|elapsed|length|end|finish|stop|时长|用时|持续|结束", re.IGNORECASE)
ISO_DATETIME = re.compile(r"20\d\d-\d\d-\d\d[ T][\d:]+")
SERIAL_DATE = re.compile(r"[3-6]\d{4}([.,]\d+)?")  # days since Excel's epoch, left by a cell that lost its date format
CAMERA_TIMESTAMP = re.compile(r"\d{4}[\d_-]*|\d{4}:\d\d:\d\d [\d:]+")  # as in a file's name, or in EXIF
NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
CHINESE_DATE = str.maketrans({"年": "-", "月": "-", "日": " ", "时": ":", "点": ":", "分": ":", "秒": ""})


def parse_times(rows: Sequence[Row], column: str) -> list[datetime | None]:
    """Parse the role `column` of `rows`. A blank gives None, and a date alone gives midnight."""
    return [convert_to_datetime(value) if value else None for value in parse_dates_or_times(rows, column)]


def parse_dates_or_times(rows: Sequence[Row], column: str) -> list[date | None]:
    """Parse a column, all of which decides whether the day or the month comes first.

    Args:
        rows: The rows of one table.
        column: The role to read. A time of day takes its date from the role `<column> date`, or else `date`.

    Returns:
        For each row a `datetime`, a plain `date` if it has no time of day, or None if it is blank.
    """
    texts = [_join_date_and_time(row, column) for row in rows]
    day_first = _infer_day_first(texts, rows)
    values = [_parse_time(text, row, day_first) if text else None for text, row in zip(texts, rows, strict=True)]
    if all(text.isdecimal() and SERIAL_DATE.fullmatch(text) for text in texts if text):  # whole days only
        return [value and convert_to_datetime(value).date() for value in values]
    return values


def convert_to_datetime(value: date) -> datetime:
    """Return `value` as a datetime; a date gives its midnight."""
    return value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)


def pair_date_and_time(table: Table, role: str) -> Table:
    """If `role` has only dates or only times of day, find the other part among the unused columns of `table`."""
    if not (columns := table.columns.get(role) or table.columns.get("date")):
        return table
    samples = {
        column: table.get_sample(column)
        for column in table.get_unused_columns()
        if not NOT_A_START.search(table.get_name(column))
    }
    sample = table.get_sample(columns[0])
    if _are_dates(sample):
        found = [column for column in samples if _are_times_of_day(samples[column])]
        return table.assign_roles(**{role: found, "date": columns}) if len(found) == 1 else table
    if _are_times_of_day(sample) and "date" not in table.columns:
        found = [column for column in samples if _are_dates(samples[column])]
        return table.assign_roles(date=found) if len(found) == 1 else table
    return table


def _are_times_of_day(values: Sequence[str]) -> bool:
    return bool(values) and all(TIME_OF_DAY.match(unicodedata.normalize("NFKC", value)) for value in values)


def _are_dates(values: Sequence[str]) -> bool:
    parsed = (_parse_time(unicodedata.normalize("NFKC", value), Row("", {}), day_first=False) for value in values)
    try:
        return bool(values) and all(convert_to_datetime(value).time() == datetime.min.time() for value in parsed)
    except LeafError:
        return False


def _join_date_and_time(row: Row, column: str) -> str:
    """The day may have a column of its own. Digits and colons may be full-width."""
    text, day = (unicodedata.normalize("NFKC", cell) for cell in (row[column], row[f"{column} date"] or row["date"]))
    if column not in row.cells:
        return day
    if not (day and TIME_OF_DAY.match(text)):
        return text
    if SERIAL_DATE.fullmatch(day):
        day = f"{_parse_time(day, row, day_first=False):%Y-%m-%d}"
    return f"{MIDNIGHT.sub('', day)} {text}"


def _infer_day_first(texts: Sequence[str], rows: Sequence[Row]) -> bool:
    matches = [(match, row) for text, row in zip(texts, rows, strict=True) if (match := NUMERIC_DATE.search(text))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match, _ in matches)  # no country writes month.day.year
    month_first = any(int(match[3]) > 12 for match, _ in matches)
    for match, row in matches:
        if len(match[4]) == 2 and match[2] != "." and not month_first:
            raise LeafError(f"{row.location}: the year of '{match[0]}' could come first or last. {TIME_ADVICE}")
    ambiguous = [(match, row) for match, row in matches if int(match[1]) != int(match[3])]
    if ambiguous and day_first == month_first:
        match, row = ambiguous[0]
        raise LeafError(f"{row.location}: '{match[0]}' could be day first or month first. {TIME_ADVICE}")
    return day_first


def _parse_time(text: str, row: Row, day_first: bool) -> date:
    if ISO_DATETIME.fullmatch(text):  # the usual form, thirty times faster than dateutil
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    if SERIAL_DATE.fullmatch(text):
        return EXCEL_EPOCH + timedelta(seconds=round(float(text.replace(",", ".")) * 86400))
    if CAMERA_TIMESTAMP.fullmatch(text) and (time := parse_timestamp(text) or parse_unix_time(text)):
        return time
    cleaned = text.translate(CHINESE_DATE).rstrip(": ")
    cleaned = re.sub(r"(上午|下午)\s*(.*)", lambda m: f"{m[2]} {'AM' if m[1] == '上午' else 'PM'}", cleaned)
    day_first = day_first and bool(NUMERIC_DATE.search(text))
    try:  # dateutil takes what is missing from the default, so two defaults show whether the date and hour are given
        time, other_time = (
            parser.parse(cleaned, default=default, dayfirst=day_first)
            for default in (datetime(2001, 1, 1), datetime(2004, 3, 3, 3))
        )
    except (ValueError, OverflowError) as error:
        raise LeafError(f"{row.location}: '{text}' is not a date and time. {TIME_ADVICE}") from error
    if time.date() != other_time.date() or time.year < 1990:
        raise LeafError(f"{row.location}: '{text}' is not a complete date. {TIME_ADVICE}")
    return time if time == other_time else time.date()
