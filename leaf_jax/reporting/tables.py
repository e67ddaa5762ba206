"""Tables, and their CSV, Markdown and LaTeX output. Cell text is escaped in each format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from leaf_jax.reporting.localization import find_cjk_characters
from leaf_jax.storage import write_atomically, write_csv

Cell = str | int | Decimal | None  # a Decimal keeps its trailing zeros, and is still a number in a spreadsheet
TableRow = dict[str, Cell]  # by column title

LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after \\, these would be parsed as its arguments
    | {"±": r"$\pm$", "×": r"$\times$", "σ": r"$\sigma$", "–": "--", "’": "'"}
)


@dataclass(frozen=True)
class Table:
    """A captioned table."""

    name: str  # the stem of its file names
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def from_records(cls, name: str, caption: str, records: Sequence[TableRow]) -> Table:
        """Build a table with a `name` and `caption` from `records`, one dict per row. Empty columns are omitted."""
        keys = dict.fromkeys(key for record in records for key in record)
        header = [key for key in keys if any(record.get(key) is not None for record in records)]
        return cls(name, caption, header, [[record.get(key) for key in header] for record in records])

    @property
    def numeric(self) -> list[bool]:
        """Whether each column is numeric."""
        return [not any(isinstance(row[column], str) for row in self.rows) for column in range(len(self.header))]

    @property
    def texts(self) -> list[list[str]]:
        """The header and the rows, each cell as one line of text."""
        return [[_format_cell(cell) for cell in row] for row in (self.header, *self.rows)]


def round_fixed(value: float | None, digits: int = 1) -> Decimal | None:
    """Round `value` to `digits` decimals, as a cell."""
    return None if value is None else Decimal(f"{value:z.{digits}f}")


def round_percent(fraction: float | None, digits: int = 1) -> Decimal | None:
    """Convert `fraction` to a percentage with `digits` decimals, as a cell."""
    return None if fraction is None else round_fixed(100 * fraction, digits)


def format_markdown(table: Table) -> str:
    """Format `table` as Markdown, with its caption below."""
    header, *rows = [[_escape_markdown(text) for text in row] for row in table.texts]
    rule = ["--:" if numeric else "---" for numeric in table.numeric]
    return (
        "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows)) + f"\n{_escape_markdown(table.caption)}\n"
    )


def format_latex(table: Table) -> str:
    """Format `table` as a LaTeX booktabs table."""
    header, *rows = [" & ".join(text.translate(LATEX_ESCAPES) for text in row) + r" \\" for row in table.texts]
    alignment = "".join("r" if numeric else "l" for numeric in table.numeric)
    tabular = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    caption = rf"\caption{{{_format_cell(table.caption).translate(LATEX_ESCAPES)}}}"
    text = "\n".join([r"\begin{table}", r"\centering", caption, *tabular, r"\end{tabular}", r"\end{table}", ""])
    return f"% Needs booktabs{', and ctex under XeLaTeX' if find_cjk_characters(text) else ''}.\n{text}"


def save_table(table: Table, directory: Path) -> None:
    """Save `table` in `directory`, as CSV, Markdown and LaTeX."""
    write_csv(directory / f"{table.name}.csv", table.header, table.rows)
    write_atomically(directory / f"{table.name}.md", format_markdown(table))
    write_atomically(directory / f"{table.name}.tex", format_latex(table))


def _format_cell(cell: Cell) -> str:
    return "–" if cell is None else f"{cell:,}" if isinstance(cell, int) else " ".join(str(cell).split())


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)
