"""How to read a table of images. This module imports nothing heavy, so that `--help` can use it."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypedDict

from leaf_jax.errors import LeafError

NO_GROUP_COLUMN = "none"


class AmbiguousGroupColumnError(LeafError):
    """An unused column looks like a repeating id, so `group_column` must name a column or be `NO_GROUP_COLUMN`."""


@dataclass(frozen=True)
class TableOptions:
    """How to read a table of images or a curing log. A field that is None is inferred."""

    root: Path | str | None = None
    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None


DEFAULT_TABLE_OPTIONS = TableOptions()


class ColumnsJson(TypedDict):
    used: dict[str, str]
    ignored: list[str]


class TableJson(TypedDict):
    columns: ColumnsJson
    encoding: str | None


@dataclass(frozen=True)
class TableSummary:
    """How a table was read."""

    used: dict[str, str]  # column name by role
    ignored: tuple[str, ...]
    encoding: str | None  # None for a workbook

    def to_json(self) -> TableJson:
        """Return the keys that `check` and `evaluate` add to their JSON for a table."""
        return {"columns": {"used": self.used, "ignored": list(self.ignored)}, "encoding": self.encoding}

    def describe(self) -> str:
        """Return one line that lists the columns and the encoding."""
        used = ", ".join(f"{role} = '{name}'" for role, name in self.used.items())
        ignored = ", ".join(f"'{name}'" for name in self.ignored) or "none"
        return f"Columns used: {used}. Ignored: {ignored}." + (f" Encoding: {self.encoding}." if self.encoding else "")


def add_table_arguments(parser: ArgumentParser) -> None:
    """Add an option to `parser` for each field of `TableOptions`."""
    add = parser.add_argument_group("tables of images").add_argument
    add("--root", type=Path, metavar="DIRECTORY", help="where the table's paths start (default: its own directory)")
    add("--encoding", metavar="NAME", help="of a CSV, such as gbk or big5 (default: detected)")
    add("--path-column", metavar="NAME", help="the column of image paths")
    add("--label-column", metavar="NAME", help="the column of labels")
    add("--group-column", metavar="NAME|none", help="the column of plant or run ids, whose images stay in one split")
    add("--time-column", metavar="NAME", help="the column of capture times")


def parse_table_options(args: Namespace) -> TableOptions:
    """Collect the options of `add_table_arguments` from `args`."""
    return TableOptions(**{field.name: getattr(args, field.name) for field in fields(TableOptions)})
