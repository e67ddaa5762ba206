"""The columns of a sheet, matched to their roles by name."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from leaf_jax.data.sources.spreadsheet import Sheet, read_sheets
from leaf_jax.data.table_options import NO_GROUP_COLUMN, TableOptions, TableSummary
from leaf_jax.device.labels import normalize_label
from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)

NO_VALUE = frozenset({"#n/a", "n/a", "null", "nan", "-", "#ref!", "#value!", "#name?"})
SAMPLE_SIZE = 200  # rows from which the kind of a column is inferred


@dataclass(frozen=True)
class Schema:
    """One kind of table."""

    aliases: Mapping[str, Sequence[str]]  # the accepted column names by role, the preferred one first
    required: Sequence[Sequence[str]]  # a complete header has one role of each sequence
    options: Mapping[str, str]  # by role, the field of TableOptions that names its column

    def is_complete(self, roles: Iterable[str]) -> bool:
        """Return whether `roles` include all the required ones."""
        return all(set(alternatives) & set(roles) for alternatives in self.required)


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table, indexed by role."""

    location: str  # the file and line, for messages
    cells: Mapping[str, str]  # by role; a role that the table lacks is absent
    raw_cells: Sequence[str] = ()  # by column index

    def __getitem__(self, role: str) -> str:
        return self.cells.get(role, "")

    def get_cell(self, column: int) -> str:
        """Return the cell at the index `column`, or "" if it has no value."""
        return _get_cell(self.raw_cells, column)


@dataclass(frozen=True)
class Table:
    """A sheet whose columns have roles."""

    sheet: Sheet
    schema: Schema
    columns: Mapping[str, Sequence[int]]  # column indices by role; a name may occur more than once in a header

    def get_name(self, column: int) -> str:
        """Return the header of the index `column`, with normalized whitespace."""
        return " ".join(self.sheet.header[column].split())

    def get_unused_columns(self) -> list[int]:
        """Return the indices of the columns without a role."""
        used = {column for columns in self.columns.values() for column in columns}
        return [column for column in range(len(self.sheet.header)) if column not in used]

    def get_sample(self, column: int, limit: int | None = SAMPLE_SIZE) -> list[str]:
        """Return the values of `column` in the first `limit` rows, without blanks."""
        return [value for _, cells in self.sheet.records[:limit] if (value := _get_cell(cells, column))]

    def assign_roles(self, **columns: Sequence[int]) -> Table:
        """Return a copy that also has the roles in `columns`."""
        return replace(self, columns={**self.columns, **columns})

    def check_complete(self) -> None:
        """Raise an error that names a missing column, beside those found."""
        for roles in self.schema.required:
            if not any(role in self.columns for role in roles):
                advice = "" if self.columns.keys() - {"path"} else " If the table has no header row, add one."
                raise LeafError(
                    f"{self.sheet.format_location()}: no {roles[0]} column among {format_names(self.sheet.header)}. "
                    f"Pass {_format_option(self.schema.options[roles[0]])}.{advice}"
                )

    def build_rows(self, omitted_role: str | None = None) -> list[Row]:
        """The rows with a value in a used column. The columns of `omitted_role` are left in `Row.raw_cells` only."""
        columns = {role: indices for role, indices in self.columns.items() if role != omitted_role}
        rows = []
        for line_number, cells in self.sheet.records:
            location = self.sheet.format_location(line_number)
            if any(cell.strip() for cell in cells[len(self.sheet.header) :]):
                raise LeafError(f"{location} has more cells than the header. Quote text that contains a separator.")
            values = {role: _merge_cells(cells, indices, location, role) for role, indices in columns.items()}
            if any(values.values()):
                rows.append(Row(location, values, cells))
        return rows


def read_tables(path: Path, schema: Schema, options: TableOptions) -> list[Table]:
    """Read each sheet of a file and match its columns to roles. Required columns may still be missing.

    Args:
        path: A CSV file or a workbook.
        schema: The roles to match.
        options: The encoding, and column names that replace the aliases of their roles.

    Returns:
        One table per sheet, without comments and repeated headers.
    """
    requested = _get_requested_columns(schema, options)
    overridden = {role for role, field in schema.options.items() if getattr(options, field)}
    aliases = {role: names for role, names in schema.aliases.items() if role not in overridden}

    def rank_header(header: Sequence[str]) -> tuple[int, ...]:
        roles = _match_columns(header, aliases, requested)
        return (1,) if schema.is_complete(roles) else (0, len(roles), sum(bool(name.strip()) for name in header))

    tables = []
    for sheet in read_sheets(path, options.encoding, rank_header):
        columns = _match_columns(sheet.header, aliases, requested)
        records = [record for record in sheet.records if _is_data(record[1], sheet.header, columns)]
        tables.append(Table(replace(sheet, records=records), schema, columns))
    return tables


def select_tables(tables: Sequence[Table], options: TableOptions) -> list[Table]:
    """Keep the sheets of one file that have the required columns. Others hold notes, legends or sensor readings.

    Args:
        tables: The sheets, from `read_tables`.
        options: A column that is named here must exist.

    Raises:
        LeafError: No sheet is complete, or none has rows.
    """
    complete = [table for table in tables if table.schema.is_complete(table.columns)]
    for table in complete or [max(tables, key=lambda table: len(table.columns))]:
        for role, name in _get_requested_columns(table.schema, options).items():
            if role not in table.columns:
                raise LeafError(
                    f"{table.sheet.format_location()}: no column '{name}' among {format_names(table.sheet.header)}. "
                    f"Correct {_format_option(table.schema.options[role])}."
                )
        table.check_complete()
    for table in tables:
        if "path" in table.columns and not table.schema.is_complete(table.columns):
            logger.warning("Skipped %s, which has no label column.", table.sheet.format_location())
    if not (filled := [table for table in complete if table.sheet.records]):
        raise LeafError(f"{tables[0].sheet.path} has a header and no rows. Fill it in.")
    return filled


def summarize_tables(tables: Sequence[Table]) -> TableSummary:
    """List the columns that `tables` use and ignore, and their encodings."""
    used: dict[str, dict[str, None]] = {}
    for table in tables:
        for role, columns in table.columns.items():
            used.setdefault(role, {}).update(dict.fromkeys(map(table.get_name, columns)))
    ignored = (table.get_name(column) for table in tables for column in table.get_unused_columns())
    encodings = dict.fromkeys(table.sheet.encoding for table in tables)
    return TableSummary(
        {role: ", ".join(names) for role, names in used.items()},
        tuple(dict.fromkeys(filter(None, ignored))),
        ", ".join(filter(None, encodings)) or None,
    )


def is_ungrouped(options: TableOptions) -> bool:
    """Return whether `options` declare the images independent, with `--group-column none`."""
    return (options.group_column or "").casefold() == NO_GROUP_COLUMN


def normalize_column_name(name: str) -> str:
    """Return a key for `name` that ignores case, separators, decoration and a unit in brackets."""
    return normalize_label(re.sub(r"[(（].*|^\W+|\W+$", "", name))


def format_names(names: Iterable[object]) -> str:
    """Quote and join the first 20 of `names`, for a message."""
    quoted = [f"'{text[:200]}'" for name in names if (text := str(name).strip())]
    return ", ".join(quoted[:20]) + (", ..." if quoted[20:] else "")


def _get_requested_columns(schema: Schema, options: TableOptions) -> dict[str, str]:
    """The column names that `options` give, by role. `--group-column none` names no column."""
    if is_ungrouped(options):
        options = replace(options, group_column=None)
    return {role: name for role, field in schema.options.items() if (name := getattr(options, field))}


def _format_option(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _match_columns(
    header: Sequence[str], aliases: Mapping[str, Sequence[str]], requested: Mapping[str, str]
) -> dict[str, list[int]]:
    keys = [normalize_column_name(name) for name in header]
    columns = {}
    for role, name in requested.items():
        exact = [index for index, cell in enumerate(header) if cell.strip() == name.strip()]
        columns[role] = exact or [index for index, key in enumerate(keys) if key and key == normalize_column_name(name)]
    taken = {index for indices in columns.values() for index in indices}
    for role, names in aliases.items():
        matches = (
            [i for i, key in enumerate(keys) if key == normalize_label(name) and i not in taken] for name in names
        )
        columns[role] = next(filter(None, matches), [])
    return {role: indices for role, indices in columns.items() if indices}


def _is_data(cells: Sequence[str], header: Sequence[str], columns: Mapping[str, Sequence[int]]) -> bool:
    """Concatenated files repeat the header, and so does a header cell that is merged over two rows."""
    used = [indices[0] for indices in columns.values()]
    is_header = cells == header or (len(used) > 1 and all(cells[i : i + 1] == header[i : i + 1] for i in used))
    return any(cells) and not is_header and not (cells[0].startswith("#") and not any(cells[1:]))


def _merge_cells(cells: Sequence[str], columns: Sequence[int], location: str, role: str) -> str:
    values = {_get_cell(cells, column) for column in columns} - {""}
    if len(values) > 1:
        raise LeafError(f"{location}: two {role} columns disagree ({', '.join(sorted(values))}). Remove or rename one.")
    if any("\n" in value for value in values):
        raise LeafError(f"{location}: a cell runs over several lines. Check for an unclosed quote.")
    return values.pop() if values else ""


def _get_cell(cells: Sequence[str], column: int) -> str:
    """A cell without the wrappings that keep it text in a spreadsheet: ="007" and '=a."""
    cell = cells[column].strip("\u200b\x1a\x00").strip() if column < len(cells) else ""
    cell = re.sub(r"^=\"(.*)\"$|^'(?=[=+\-@\d])", r"\1", cell) if cell.startswith(("=", "'")) else cell
    return "" if cell.casefold() in NO_VALUE else cell
