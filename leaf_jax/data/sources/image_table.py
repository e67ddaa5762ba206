"""Read a table of images: paths, labels, and optional groups, cameras, times and splits."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from leaf_jax.data.manifest import ImageRecord, Manifest, Split
from leaf_jax.data.sources.column_inference import (
    ONE_HOT,
    ROBOFLOW_TABLE_NAME,
    infer_group_column,
    infer_label_columns,
    read_groups,
    read_labelled_rows,
)
from leaf_jax.data.sources.image_paths import resolve_image_paths
from leaf_jax.data.sources.label_names import build_labelled_manifest, parse_split_name
from leaf_jax.data.sources.table import (
    Row,
    Schema,
    Table,
    normalize_column_name,
    read_tables,
    select_tables,
    summarize_tables,
)
from leaf_jax.data.sources.times import pair_date_and_time, parse_times
from leaf_jax.data.table_options import TableOptions
from leaf_jax.device.capture_time import read_capture_times
from leaf_jax.device.labels import normalize_label, normalize_name
from leaf_jax.device.photo import is_image_name
from leaf_jax.errors import LeafError

COLUMNS = {
    "path": (
        *("path", "file path", "image path", "file", "file name", "image", "photo", "路径", "文件", "文件名", "图片"),
        *("image name", "image file", "img", "img path", "img name", "图片名", "图片路径", "照片", "檔名", "路徑"),
    ),
    "label": ("label", "class", "state", "category", "标签", "类别", "状态", "標籤", "類別"),
    "group": ("group", "group id", "run", "run id", "plant", "plant id", "cure", "组", "分组", "烤次", "批次"),
    "camera": ("camera", "相机", "摄像头"),
    "time": ("time", "capture time", "date time", "timestamp", "时间", "拍摄时间"),
    "date": ("date", "日期"),
    "split": ("split", "划分"),
}
SCHEMA = Schema(
    COLUMNS,
    required=(("label", ONE_HOT), ("path",)),
    options={"path": "path_column", "label": "label_column", "group": "group_column", "time": "time_column"},
)
# Columns of file names without an extension, the most specific first.
IMAGE_ID_NAMES = ("image id", "img id", "photo id", "file id", "图片编号", "照片编号", "id code", "id", "name", "编号")


def read_image_table(path: Path, options: TableOptions) -> list[Table]:
    """Read a file as a table of images, inferring the path and label columns that have no listed name.

    Args:
        path: A CSV file or a workbook.
        options: The encoding and the column names.

    Returns:
        One table per sheet. Required columns may be missing.
    """
    tables = []
    for table in read_tables(path, SCHEMA, options):
        if "path" not in table.columns and not options.path_column:
            table = _infer_path_column(table)
        if path.name.lower() == ROBOFLOW_TABLE_NAME and "path" in table.columns and not options.label_column:
            table = replace(table, columns={"path": table.columns["path"]})  # a class may be named "plant" or "state"
        if "label" not in table.columns and not options.label_column:
            table = infer_label_columns(table)
        tables.append(pair_date_and_time(table, "time"))
    return tables


def read_image_tables(root: Path, sources: Sequence[Path], options: TableOptions) -> Manifest:
    """Build the manifest of the images that one or more tables list.

    Args:
        root: The directory from which the paths start.
        sources: One file, or one in each split's directory beneath `root`, whose paths start from there.
        options: The encoding and the column names.
    """
    tables = [table for source in sources for table in select_tables(read_image_table(source, options), options)]
    sheet_splits = [parse_split_name(table.sheet.name or "") for table in tables]
    entries: list[tuple[ImageRecord, Row]] = []
    for index, table in enumerate(tables):
        directory, split = root, sheet_splits[index] if len(tables) > 1 and all(sheet_splits) else None
        if not options.root and table.sheet.path.parent != root:
            directory, split = table.sheet.path.parent, parse_split_name(table.sheet.path.parent.name)
        tables[index], table_entries = _read_entries(table, directory, split, options)
        entries += table_entries
    records = _merge_entries(entries)
    capture_times = read_capture_times(record.path for record in records if not record.time)
    records = [record if record.time else replace(record, time=capture_times[record.path]) for record in records]
    return replace(build_labelled_manifest(root, records), table=summarize_tables(tables))


def _infer_path_column(table: Table) -> Table:
    unused = table.get_unused_columns()
    samples = {column: table.get_sample(column) for column in unused}
    with_extension = [
        column
        for column, sample in samples.items()
        if sample and all(is_image_name(re.split(r"[/\\]", value)[-1]) for value in sample)
    ]
    keys = {normalize_column_name(table.get_name(column)): column for column in with_extension or unused}
    named = [keys[key] for key in map(normalize_label, IMAGE_ID_NAMES) if key in keys]
    columns = named[:1] or with_extension
    return table.assign_roles(path=columns) if len(columns) == 1 else table


def _read_entries(
    table: Table, directory: Path, split: Split | None, options: TableOptions
) -> tuple[Table, list[tuple[ImageRecord, Row]]]:
    """The record of each row, and the table with any group column that was inferred."""
    rows = read_labelled_rows(table)
    if not rows:
        raise LeafError(f"{table.sheet.format_location()} has no row with a path and a label. Fill it in.")
    has_splits = any(row["split"] for row in rows)
    for row in rows:
        _check_cells(row, has_splits)
    splits = [parse_split_name(row["split"]) or split for row in rows]
    times = [time and time.replace(tzinfo=None) for time in parse_times(rows, "time")]
    paths = resolve_image_paths(rows, directory, table.sheet.path.stem)
    first_rows: dict[Path, Row] = {}  # an image has a row for each annotator, whose ids must not count as repeats
    for path, row in zip(paths, rows, strict=True):
        first_rows.setdefault(path, row)
    group_column = None if options.group_column else infer_group_column(table, list(first_rows.values()))
    if group_column is not None:
        table = table.assign_roles(group=[group_column])
    groups = read_groups(rows, group_column)
    return table, [
        (ImageRecord(path, row["label"], group or None, row["camera"] or None, time, row_split), row)
        for row, path, group, time, row_split in zip(rows, paths, groups, times, splits, strict=True)
    ]


def _merge_entries(entries: Sequence[tuple[ImageRecord, Row]]) -> list[ImageRecord]:
    """One record per path, sorted."""
    groups: dict[str, str] = {}  # "Plant 7" and "plant_7" are one plant
    records: dict[Path, tuple[ImageRecord, Row]] = {}
    for record, row in entries:
        record = replace(record, group=record.group and groups.setdefault(normalize_name(record.group), record.group))
        first, first_row = records.setdefault(record.path, (record, row))
        is_same_label = normalize_label(first.label) == normalize_label(record.label)
        if not is_same_label or first.group != record.group or first.split != record.split:
            raise LeafError(f"{row.location} and {first_row.location} disagree about {row['path']}. Remove one.")
    return [records[path][0] for path in sorted(records)]


def _check_cells(row: Row, has_splits: bool) -> None:
    for column in ("path", "label"):
        if not row[column]:
            raise LeafError(f"{row.location} has no {column}. Fill it in or remove the row.")
    if has_splits and not parse_split_name(row["split"]):
        raise LeafError(f"{row.location}: the split is '{row['split']}'. Write train, val or test.")
