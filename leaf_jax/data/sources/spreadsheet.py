"""Read CSV files and workbooks as text cells, detecting the encoding, delimiter and header row."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path

import chardet
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from leaf_jax.errors import LeafError

MAX_BYTES = 200_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
# What Excel saves, in China and in the West
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "gb18030", "cp1252")
# Many short GBK files resemble Big5. So it is a candidate only given a common Big5 character that is rare in GBK.
BIG5_CHARACTER = re.compile(rb"(?<![\x81-\xfe])(?:[\x81-\xfe]{2})*[\xa4-\xa7\xaa-\xc6][\x40-\x7e]")
WORD = re.compile(rb"(?:[\x81-\xfe]\d[\x81-\xfe]\d|[\x40-\xff])+")  # splits no character of those encodings
HEADER_LINES = 30  # a title and notes may come before the header

HeaderRanker = Callable[[Sequence[str]], tuple[int, ...]]


@dataclass(frozen=True)
class Sheet:
    """A CSV file or one worksheet, as text."""

    path: Path
    header: Sequence[str]
    records: Sequence[tuple[int, Sequence[str]]]  # the line number and cells of each row beneath the header
    name: str | None = None  # None for a CSV
    encoding: str | None = None  # None for a worksheet

    def format_location(self, line_number: int | None = None) -> str:
        """Name the file, the sheet and `line_number`, for messages."""
        location, unit = (f"{self.path}, sheet '{self.name}'", "row") if self.name else (str(self.path), "line")
        return f"{location}, {unit} {line_number}" if line_number else location


def read_sheets(path: Path, encoding: str | None, rank_header: HeaderRanker) -> list[Sheet]:
    """Read a CSV file, or the visible worksheets of a workbook.

    Args:
        path: The file. Its suffix distinguishes a workbook from a CSV.
        encoding: The encoding of a CSV, or None to detect it.
        rank_header: Scores a row. Among the first `HEADER_LINES`, the first with the top score is the header.

    Returns:
        The sheets that are not empty; at least one.
    """
    if path.stat().st_size > MAX_BYTES:
        raise LeafError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. Is it the right file?")
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    sheets = _read_workbook(path, rank_header) if is_workbook else _read_csv(path, encoding, rank_header)
    if not sheets:
        raise LeafError(f"{path} is empty. Fill it in.")
    return sheets


def _decode_file(path: Path, encoding: str | None) -> tuple[str, str]:
    """The text of a file, and its encoding."""
    data = path.read_bytes()
    # chardet expects prose: it misjudges a table, which repeats a few labels among ASCII paths.
    words = b" ".join(word for word in dict.fromkeys(WORD.findall(data)) if not word.isascii())
    candidates = (*ENCODINGS, "big5") if BIG5_CHARACTER.search(words) else ENCODINGS
    encoding = (
        encoding or chardet.detect(words, include_encodings=candidates, compat_names=False)["encoding"] or "utf-8"
    )
    try:
        return data.decode(encoding).removeprefix("\ufeff"), encoding
    except LookupError as error:
        raise LeafError(f"Unknown --encoding '{encoding}'. Use a name such as utf-8, gbk or big5.") from error
    except UnicodeError as error:
        raise LeafError(f"{path} is not {encoding} text. Pass --encoding, or save it as CSV UTF-8.") from error


def _read_csv(path: Path, encoding: str | None, rank_header: HeaderRanker) -> list[Sheet]:
    text, encoding = _decode_file(path, encoding)
    if not text.strip():
        return []
    if "\0" in text[:2]:  # UTF-16 without a byte-order mark
        raise LeafError(f"{path} is not {encoding} text: it has NUL bytes. Pass --encoding, or save it as CSV UTF-8.")
    lines = io.StringIO(text, newline=None).readlines()
    candidates = [
        (next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)), line_number, delimiter)
        for line_number, line in enumerate(lines[:HEADER_LINES], 1)
        for delimiter in ",;\t|"
    ]
    header, offset, delimiter = max(candidates, key=lambda candidate: rank_header(candidate[0]))
    reader = csv.reader(lines[offset:], delimiter=delimiter, skipinitialspace=True)
    try:
        return [Sheet(path, header, [(offset + reader.line_num, cells) for cells in reader], encoding=encoding)]
    except csv.Error as error:
        raise LeafError(f"{path}, line {offset + reader.line_num}: {error}. Check for an unclosed quote.") from error


def _read_workbook(path: Path, rank_header: HeaderRanker) -> list[Sheet]:
    has_merges = path.suffix.lower() != ".ods"  # calamine does not report those of OpenDocument
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            grids = {
                sheet.name: _read_grid(workbook.get_sheet_by_name(sheet.name, load_merged_cells=has_merges), has_merges)
                for sheet in workbook.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
            }
    except CalamineError as error:
        raise LeafError(f"{path} is not a readable workbook ({error}). Save it again, without a password.") from error
    sheets = []
    for name, grid in grids.items():
        if records := [(row_number, cells) for row_number, cells in enumerate(grid, 1) if any(cells)]:
            offset = max(range(min(len(records), HEADER_LINES)), key=lambda index: rank_header(records[index][1]))
            sheets.append(Sheet(path, records[offset][1], records[offset + 1 :], name))
    return sheets


def _read_grid(sheet: CalamineSheet, has_merges: bool) -> list[list[str]]:
    """The cells as text. A merged cell repeats in each of its rows."""
    rows = sheet.to_python(skip_empty_area=False)
    timed_columns = {index for row in rows for index, cell in enumerate(row) if isinstance(cell, datetime)}
    grid = [[_format_cell(cell, index in timed_columns) for index, cell in enumerate(row)] for row in rows]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    return grid


def _format_cell(cell: object, is_timed_column: bool) -> str:
    match cell:
        case float() if cell.is_integer():
            return str(int(cell))
        case datetime():  # stored as a float, so 14:00:00 may come back as 13:59:59.999
            return str((cell + timedelta(seconds=0.5)).replace(microsecond=0))
        case date() if is_timed_column:  # calamine returns midnight as a date
            return f"{cell} 00:00:00"
        case str():  # wrapped with Alt+Enter
            return " ".join(cell.splitlines())
        case _:
            return str(cell)
