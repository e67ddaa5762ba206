"""Label frames by their capture times, from a curing log."""

import logging
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

from leaf_jax.data.manifest import ImageRecord, Manifest
from leaf_jax.data.sources.label_names import build_labelled_manifest, get_natural_sort_key, unify_spellings
from leaf_jax.data.sources.table import Row, Schema, Table, format_names, read_tables, select_tables, summarize_tables
from leaf_jax.data.sources.times import convert_to_datetime, pair_date_and_time, parse_dates_or_times
from leaf_jax.data.table_options import TableOptions
from leaf_jax.device.capture_time import DATE_DIRECTORY, parse_timestamp, read_capture_times
from leaf_jax.device.labels import CURING_STATES, match_label, normalize_label, normalize_name
from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)

COLUMNS = {
    "run": ("run", "run id", "cure", "batch", "group", "烤次", "批次", "炉次"),
    "state": (
        *("state", "stage", "label", "状态", "阶段"),
        *("curing state", "curing stage", "phase", "烘烤状态", "烘烤阶段"),
    ),
    "start": ("start", "start time", "started", "begin", "time", "date time", "timestamp", "开始时间", "开始", "时间"),
    "date": ("date", "start date", "日期", "开始日期"),
    "end": ("end", "end time", "结束时间"),
    "end date": ("end date", "结束日期"),
}
SCHEMA = Schema(
    COLUMNS,
    required=(("state",), ("start", "date")),
    options={"run": "group_column", "state": "label_column", "start": "time_column"},
)
CAMERA_COLUMN = re.compile("cam|相机|摄像头", re.IGNORECASE)
DAHUA_TIME_DIRECTORIES = re.compile(r"(?<=pic_\d{3}/)\d\d/$|(?<=\d{3}/)jpg/(\d\d/)*$")  # the hour and minute
END_WORDS = frozenset({"end", "ended", "finished", "unloaded", "结束", "出炉"})
MAX_UNTIMED = 4  # images without a capture time that a run may contain, such as a colour chart


@dataclass(frozen=True)
class LogEntry:
    """A change of state in one run."""

    start: datetime
    state: str | None  # None where the cure ends
    location: str  # the file and line, for messages
    has_time_of_day: bool = True


def read_log(path: Path, run_names: Sequence[str], options: TableOptions) -> list[Table]:
    """Read a file as a curing log, inferring the run and time columns that have no listed name.

    Args:
        path: A CSV file or a workbook.
        run_names: The names of the directories that may be runs.
        options: The encoding and the column names.

    Returns:
        One table per sheet. Required columns may be missing.
    """
    keys = set(map(normalize_name, run_names))
    tables = []
    for table in read_tables(path, SCHEMA, options):
        table = pair_date_and_time(table, "start")
        if "end" not in table.columns:
            table = replace(table, columns={role: found for role, found in table.columns.items() if role != "end date"})
        if "run" not in table.columns and not options.group_column:
            samples = {
                column: list(map(normalize_name, table.get_sample(column))) for column in table.get_unused_columns()
            }
            found = [
                column
                for column, sample in samples.items()
                # A row number also matches directories named 1, 2 and 3, but it does not repeat.
                if 2 * sum(value in keys for value in sample) > len(sample)
                and not CAMERA_COLUMN.search(table.get_name(column))
                and (len(set(sample)) < len(table.sheet.records) or not sample[0].isdecimal())
            ]
            table = table.assign_roles(run=found) if len(found) == 1 else table
        tables.append(table)
    return tables


def read_logged_frames(root: Path, paths: Sequence[Path], logs: Sequence[Path], options: TableOptions) -> Manifest:
    """Label frames by their capture times.

    Args:
        root: The directory of the runs, or of the cameras.
        paths: The images beneath it.
        logs: Files that cover different runs. One in a run's directory covers that run.
        options: The encoding and the column names.
    """
    run_names = [entry.name for entry in root.iterdir() if entry.is_dir()]
    tables = [table for path in logs for table in select_tables(read_log(path, run_names, options), options)]
    cures = _read_entries(root, tables, run_names)
    ordered_states = _order_states(cures)
    paths_by_directory: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parts[len(root.parts)] if path.parent != root else ""].append(path)
    entries_by_key = {normalize_name(run): entries for run, entries in cures.items()}
    records = []
    if any(normalize_name(name) in entries_by_key for name in paths_by_directory):
        _check_runs_exist(root, cures, run_names)
        for name, run_paths in paths_by_directory.items():
            frames = _list_timed_frames(root / name, run_paths)
            if entries := entries_by_key.get(normalize_name(name)):
                records += _label_frames(frames, name, entries, root / name, ordered_states)
            elif (name and frames) or len(frames) > MAX_UNTIMED:
                raise LeafError(f"The log has no run named for {root / name}. Add its rows, or move its frames away.")
    else:  # the cameras saved one cure after another into the same directories
        _check_consecutive(root, cures)
        frames = _list_timed_frames(root, paths)
        for run, entries in cures.items():
            records += _label_frames(frames, run, entries, root, ordered_states)
    if not records:
        raise LeafError(f"No frame in {root} has a time. Name the frames like 2024-05-31_08-30.jpg.")
    if excluded_count := len(paths) - len(records):
        logger.warning("Left out %d image(s) that have no time or lie outside the log's cures.", excluded_count)
    manifest = build_labelled_manifest(root, sorted(records, key=lambda record: record.path.parts), ordered_states)
    return replace(manifest, table=summarize_tables(tables))


def _read_entries(root: Path, tables: Sequence[Table], run_names: Sequence[str]) -> dict[str, list[LogEntry]]:
    rows_by_table = [table.build_rows() for table in tables]
    state_by_spelling = unify_spellings(row["state"] for rows in rows_by_table for row in rows)
    cures: dict[str, list[LogEntry]] = defaultdict(list)
    runs: dict[str, tuple[str, Path]] = {}  # the first spelling of each run, and the file that has it
    for table, rows in zip(tables, rows_by_table, strict=True):
        path = table.sheet.path
        is_in_run = path.parent.parent == root and path.parent.name in run_names
        run = path.parent.name if is_in_run else _get_default_run(table, root, run_names, len(tables))
        ends = _parse_local_times(rows, "end") if "end" in table.columns else [None] * len(rows)
        for row, start, end in zip(rows, _parse_local_times(rows, "start"), ends, strict=True):
            if not start or not row["state"]:
                raise LeafError(f"{row.location} needs both a state and a start time. Fill it in or remove the row.")
            if "start" not in table.columns and not isinstance(start, datetime):
                raise _build_date_only_error(row.location, start)
            run = run if is_in_run else row["run"] or run  # a blank run is the one above, as merged cells are saved
            run, first_path = runs.setdefault(normalize_name(run), (run, path))
            if first_path != path:
                raise LeafError(f"{first_path} and {path} both log run '{run}'. Give only one as the data.")
            state = None if normalize_label(row["state"]) in END_WORDS else state_by_spelling[row["state"]]
            _append_entry(cures[run], start, state, row.location)
            if end:
                _append_entry(cures[run], end, None, row.location)
    return cures


def _get_default_run(table: Table, root: Path, run_names: Sequence[str], table_count: int) -> str:
    """The run of rows that name none. A log may have a sheet or a file for each run."""
    keys = set(map(normalize_name, run_names))
    names = [name for name in (table.sheet.name, table.sheet.path.stem) if name]
    return next((name for name in names if normalize_name(name) in keys), names[0] if table_count > 1 else root.name)


def _parse_local_times(rows: Sequence[Row], column: str) -> list[date | None]:
    times = parse_dates_or_times(rows, column)
    for row, time in zip(rows, times, strict=True):
        if isinstance(time, datetime) and time.utcoffset() == timedelta(0):
            raise LeafError(f"{row.location}: '{row[column]}' is in UTC. Write the cameras' local time.")
    return [time.replace(tzinfo=None) if isinstance(time, datetime) else time for time in times]


def _build_date_only_error(location: str, day: date) -> LeafError:
    return LeafError(
        f"{location}: {day:%Y-%m-%d} has no time of day. Write it as {day:%Y-%m-%d} 08:30, or pass --time-column."
    )


def _check_runs_exist(root: Path, cures: dict[str, list[LogEntry]], run_names: Sequence[str]) -> None:
    """A mistyped run would leave its frames in the state of the row above."""
    keys = set(map(normalize_name, run_names))
    for run, entries in cures.items():
        if normalize_name(run) not in keys:
            raise LeafError(
                f"{entries[0].location}: run '{run}' has no directory in {root}, which has "
                f"{format_names(sorted(run_names))}. Correct the run or remove its rows."
            )


def _append_entry(entries: list[LogEntry], start: date, state: str | None, location: str) -> None:
    entry = LogEntry(convert_to_datetime(start), state, location, isinstance(start, datetime))
    if any((earlier.start, earlier.state) == (entry.start, entry.state) for earlier in entries[-8:]):
        return  # a repeated row
    if entries and (entry.start < entries[-1].start or (entry.start == entries[-1].start and entries[-1].state)):
        raise LeafError(
            f"{entry.location}: the log runs backwards, as {entry.start} is not after {entries[-1].start}. "
            "Correct the time, and keep each run's rows oldest first."
        )
    entries.append(entry)


def _order_states(cures: dict[str, list[LogEntry]]) -> list[str]:
    """The states in the one order that every run follows. A run may skip some."""
    runs = [[entry for entry in entries if entry.state] for entries in cures.values()]
    states = sorted({str(entry.state) for entries in runs for entry in entries}, key=get_natural_sort_key)
    known = [state for state in CURING_STATES if state in states]
    numbered = [state for state in states if state[0].isdigit()]
    predecessors: dict[str, set[str]] = {state: set() for state in states}
    for first, second in (*pairwise(known), *pairwise(numbered)):
        predecessors[second].add(first)
    for earlier, later in (pair for entries in runs for pair in pairwise(entries) if pair[0].state != pair[1].state):
        predecessors[str(later.state)].add(str(earlier.state))
        try:
            TopologicalSorter(predecessors).prepare()
        except CycleError as error:
            raise LeafError(
                f"{later.location}: the log runs backwards, from '{earlier.state}' to '{later.state}'. "
                "Correct the state, or give a new cure a run of its own."
            ) from error
    return list(TopologicalSorter(predecessors).static_order())


def _check_consecutive(root: Path, cures: dict[str, list[LogEntry]]) -> None:
    for (run, entries), (next_run, next_entries) in pairwise(sorted(cures.items(), key=lambda cure: cure[1][0].start)):
        if entries[-1].state or entries[-1].start > next_entries[0].start:
            raise LeafError(
                f"{next_entries[0].location}: run '{next_run}' starts before '{run}' ends. No directory in {root} is "
                "named for a run of the log. Correct the run, name the directories for the runs, or close each run "
                "with a row whose state is 'end'."
            )


def _list_timed_frames(directory: Path, paths: Sequence[Path]) -> list[tuple[datetime, Path]]:
    times = read_capture_times(paths)
    untimed = [path for path, time in times.items() if not time]
    if len(untimed) > MAX_UNTIMED:
        raise LeafError(
            f"{len(untimed)} frames in {directory}, such as {untimed[0].name}, have no time in their EXIF or name, "
            "so the log cannot label them. Name them like 2024-05-31_08-30.jpg."
        )
    return sorted((time, path) for path, time in times.items() if time)


def _label_frames(
    frames: list[tuple[datetime, Path]], run: str, entries: list[LogEntry], directory: Path, ordered_states: list[str]
) -> list[ImageRecord]:
    starts = [entry.start for entry in entries]
    for entry in entries:  # a date is precise enough only for frames that are taken once a day
        times = [] if entry.has_time_of_day else [time for time, _ in frames if time.date() == entry.start.date()]
        if times and times[-1] - times[0] > timedelta(hours=1):
            raise _build_date_only_error(entry.location, entry.start)
    records = [
        ImageRecord(path, state, run, _infer_camera(path, state, directory, ordered_states), time)
        for time, path in frames
        if time >= starts[0] and (state := entries[bisect_right(starts, time) - 1].state)
    ]
    # With no end row the last state has no end, and would include frames from any later year.
    if frames and (not records or (records[0].time or starts[0]) > starts[-1] + timedelta(days=1)):
        raise LeafError(
            f"{entries[0].location}: run '{run}' is logged from {starts[0]} to {starts[-1]}, which misses its frames, "
            f"taken from {frames[0][0]} to {frames[-1][0]}. Check the log's dates and the camera's clock."
        )
    return records


def _infer_camera(path: Path, label: str, directory: Path, ordered_states: list[str]) -> str | None:
    """The directories between a run and its frames name the camera, unless they name a day or a state."""
    camera = []
    subpath = "".join(f"/{name}" for name in path.parts[len(directory.parts) : -1]) + "/"
    subpath = re.sub(f"(?<=/){DATE_DIRECTORY.pattern}", "", DAHUA_TIME_DIRECTORIES.sub("", subpath))
    for name in filter(None, subpath.split("/")):
        if (state := match_label(name, ordered_states)) and state != label and not name.isdigit():
            raise LeafError(f"{path} is in the directory '{name}', but the log says '{label}'. Correct either.")
        if (not state or name.isdigit()) and not parse_timestamp(f"{name} 00:00"):
            camera.append(name)
    return "/".join(camera) or None
