"""The tables among a directory's images: which are curing logs, which list images, and which are neither."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from leaf_jax.data.manifest import Manifest
from leaf_jax.data.sources.column_inference import ONE_HOT, infer_group_column, read_labelled_rows
from leaf_jax.data.sources.curing_log import END_WORDS, read_log
from leaf_jax.data.sources.image_paths import UPLOAD_PREFIX, normalize_file_name, parse_image_reference
from leaf_jax.data.sources.image_table import read_image_table
from leaf_jax.data.sources.label_names import TOBACCO_LABELS, parse_split_name
from leaf_jax.data.sources.spreadsheet import TABLE_SUFFIXES
from leaf_jax.data.sources.table import Table, format_names, is_ungrouped
from leaf_jax.data.table_options import TableOptions
from leaf_jax.device.labels import CURING_STATES, canonicalize_label, match_label, normalize_label, normalize_name
from leaf_jax.device.photo import find_images, is_image_name
from leaf_jax.errors import LeafError

LOG_NAMES = ("log.csv", "log.xlsx", "log.xlsm", "log.xls", "log.ods", "log.tsv")  # the first that exists is used
CAMERA_NAME = re.compile(
    r"(cam|camera|ipc|ch|channel|pic|相机|摄像头|通道)(\d+|[a-d])"
    r"|(cam|camera)?(left|right|top|bottom|front|back|rear)(cam|camera)?|[左右前后][侧边]?(相机|摄像头)?"
)
DATE = re.compile(r"\d{1,4}[-/.年]\d\d?[-/.月]\d{1,4}")


def is_log_file(path: Path, root: Path, options: TableOptions) -> bool:
    """Distinguish a curing log from a table of images.

    Args:
        path: A table that was given as the data.
        root: The directory of its images.
        options: The encoding and the column names.
    """
    if options.path_column:
        return False
    if path.name.lower() == LOG_NAMES[0]:
        return True
    image_tables = [table for table in read_image_table(path, options) if "path" in table.columns]
    if any(is_image_name(value) for table in image_tables for value in _get_image_names(table)):
        return False
    is_log = path.name.lower() in LOG_NAMES or any(map(_is_log_like, read_log(path, (), options)))
    if is_log and image_tables:  # its `id` column holds either row numbers or file names without an extension
        names = _collect_names(find_images(root))
        return not any(_lists_images(table, names) for table in image_tables)
    return is_log


class TableSearch:
    """The tables in a data set's root, and in the directories of its runs or splits."""

    def __init__(self, root: Path, paths: Sequence[Path], options: TableOptions) -> None:
        self.root, self.paths, self.options = root, paths, options
        parents = {path.parent for path in paths} - {root}
        self.runs = sorted({root / parent.parts[len(root.parts)] for parent in parents})
        self.splits = sorted(parent for parent in parents if parse_split_name(parent.name))
        self.image_names = _collect_names(paths)
        self.files = {directory: self._list_tables(directory) for directory in {root, *self.runs, *self.splits}}

    def find_named_logs(self) -> list[Path]:
        """The root's log.csv or log.xlsx, or else those of the runs, of which some may have another name."""
        if log := self._get_named_log(self.root):
            return [log]
        logs = {run: self._get_named_log(run) for run in self.runs}
        if not any(logs.values()):
            return []
        return [path for run, log in logs.items() for path in ([log] if log else self._read_logs([run]))]

    def find_logs(self, manifest: Manifest | None) -> list[Path]:
        """Find logs by their content.

        Args:
            manifest: The images as their directories label them, or None if the directories give no labels.

        Returns:
            The logs to label the images with. There are none if the directories already name the logged states.
        """
        if manifest and set(manifest.labels) & set(TOBACCO_LABELS):
            return []
        logs = self._read_logs([self.root]) or self._read_logs(self.runs)
        states = {state for tables in logs.values() for table in tables for state in _get_role_sample(table, "state")}
        if manifest and any(match_label(state, manifest.labels) for state in states):
            return []
        certain = [path for path, tables in logs.items() if any(map(self._is_certainly_log, tables))]
        if logs and not certain and (manifest is None or _is_mostly_timed(manifest)):
            raise LeafError(f"{next(iter(logs))} looks like a curing log. Give that file as the data, or move it away.")
        return certain

    def find_image_tables(self) -> list[Path]:
        """The root's table of images, or else the table in each split's directory, as Roboflow exports them."""
        by_directory = [list(self._read_image_tables(directory)) for directory in (self.root, *self.splits)]
        for paths in by_directory:
            if len(paths) > 1:
                raise LeafError(f"Several tables list images: {format_names(paths)}. Give one of them as the data.")
        return by_directory[0] or [path for paths in by_directory[1:] for path in paths]

    def find_group_tables(self) -> list[Path]:
        """The root's tables of images that declare groups, for images that their directories label."""

        def has_groups(table: Table) -> bool:
            return "group" in table.columns or infer_group_column(table, read_labelled_rows(table)) is not None

        image_tables = {} if is_ungrouped(self.options) else self._read_image_tables(self.root)
        return [path for path, tables in image_tables.items() if any(map(has_groups, tables))]

    def check_directories_are_labels(self, manifest: Manifest) -> None:
        """Refuse a `manifest` whose labels are really plots, days or cameras."""
        for path, tables in self._read_image_tables(self.root).items():
            labels = {label for table in tables for label in _get_labels(table)}
            is_class_index = len(labels) == len(manifest.labels) and all(label.isdecimal() for label in labels)
            if not is_class_index and not any(match_label(label, manifest.labels) for label in labels):
                raise LeafError(f"{path} has other labels than the directories. Give that file, or move it away.")
        if not _is_mostly_timed(manifest) or set(manifest.labels) & set(TOBACCO_LABELS):
            return
        # Each condition alone also occurs among real classes.
        has_camera_names = all(CAMERA_NAME.fullmatch(normalize_label(label)) for label in manifest.labels)
        cue_count = has_camera_names + _are_simultaneous(manifest)
        files = [file for parent in (self.root, *self.runs) for file in self.files[parent]] if cue_count else []
        possible_log = next((path for path in files if self._may_be_log(path)), None)
        if possible_log or cue_count == 2:
            advice = f"{possible_log} could not be read as a curing log" if possible_log else "No curing log was found"
            raise LeafError(
                f"In {self.root}, {format_names(manifest.labels)} look like cameras, not classes. {advice}: "
                "save the log as log.csv or log.xlsx there, with the columns run, state and start."
            )

    def _list_tables(self, directory: Path) -> list[Path]:
        """Without hidden files, Excel's lock files, Kaggle's sample and the sidecar file of each image."""
        return sorted(
            path
            for path in directory.iterdir()
            if path.name.lower().endswith(TABLE_SUFFIXES)
            and not path.name.startswith((".", "~$", "sample_submission"))
            and (path.name.lower() in LOG_NAMES or normalize_file_name(path.stem) not in self.image_names)
            and path.is_file()
        )

    def _get_named_log(self, directory: Path) -> Path | None:
        return next((path for name in LOG_NAMES for path in self.files[directory] if path.name.lower() == name), None)

    def _read_image_tables(self, directory: Path) -> dict[Path, list[Table]]:
        image_tables = defaultdict(list)
        for path in self.files[directory]:
            with suppress(LeafError, OSError):  # some other document
                for table in read_image_table(path, self.options):
                    if table.schema.is_complete(table.columns) and _lists_images(table, self.image_names):
                        image_tables[path].append(table)
        return image_tables

    def _read_logs(self, directories: Iterable[Path]) -> dict[Path, list[Table]]:
        logs = {}
        for path in (path for directory in directories for path in self.files[directory]):
            with suppress(LeafError, OSError):
                tables = list(filter(_is_log_like, read_log(path, [run.name for run in self.runs], self.options)))
                if tables and not any(_lists_images(t, self.image_names) for t in read_image_table(path, self.options)):
                    logs[path] = tables
        return logs

    def _is_certainly_log(self, table: Table) -> bool:
        runs = {normalize_name(run.name) for run in self.runs}
        names = [*_get_role_sample(table, "run"), table.sheet.name or "", table.sheet.path.stem]
        has_end = any(normalize_label(state) in END_WORDS for state in _get_role_sample(table, "state"))
        return _has_curing_states(table) or has_end or any(normalize_name(name) in runs for name in names)

    def _may_be_log(self, path: Path) -> bool:
        try:
            tables = read_log(path, (), self.options)
        except LeafError, OSError:
            return True
        return any(DATE.search(value) for table in tables for value in _get_cell_sample(table))


def _collect_names(paths: Sequence[Path]) -> set[str]:
    return {normalize_file_name(name) for path in paths for name in (path.name, path.stem)}


def _get_role_sample(table: Table, role: str) -> list[str]:
    return [value for column in table.columns.get(role, ()) for value in table.get_sample(column)]


def _get_cell_sample(table: Table) -> set[str]:
    return {value for column in range(len(table.sheet.header)) for value in table.get_sample(column)}


def _get_image_names(table: Table) -> list[str]:
    return [parse_image_reference(value)[-1] for value in _get_role_sample(table, "path")]


def _get_labels(table: Table) -> set[str]:
    if ONE_HOT in table.columns:
        return set(map(table.get_name, table.columns[ONE_HOT]))
    return {value for column in table.columns["label"] for value in table.get_sample(column, limit=None)}


def _lists_images(table: Table, image_names: set[str]) -> bool:
    return any(name in image_names or UPLOAD_PREFIX.sub("", name) in image_names for name in _get_image_names(table))


def _has_curing_states(table: Table) -> bool:
    return len(set(map(canonicalize_label, _get_cell_sample(table))) & set(CURING_STATES)) > 1


def _is_log_like(table: Table) -> bool:
    """A log has the required columns, or else dates and curing states under other column names."""
    has_dates = any(DATE.search(value) for value in _get_cell_sample(table))
    return table.schema.is_complete(table.columns) or (has_dates and _has_curing_states(table))


def _is_mostly_timed(manifest: Manifest) -> bool:
    return 2 * sum(record.time is not None for record in manifest.records) > len(manifest.records)


def _are_simultaneous(manifest: Manifest) -> bool:
    """Whether, over more than 6 hours, nearly every minute with an image has one under another label too."""
    labels = defaultdict(set)
    for record in manifest.records:
        if record.time:
            labels[record.group, record.time.replace(second=0, microsecond=0)].add(record.label)
    times = [time for _, time in labels]
    is_long = (max(times) - min(times)).total_seconds() > 6 * 3600
    return is_long and sum(len(found) > 1 for found in labels.values()) >= 0.8 * len(labels)
