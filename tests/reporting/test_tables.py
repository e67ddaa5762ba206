import csv
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from leaf_jax.reporting.tables import Table, format_latex, format_markdown, round_fixed, round_percent, save_table

SPECIAL_TEXT = st.text("ab \\`*_[]<>|&$~#%{}^=!()叶\n", min_size=1).filter(str.strip)


@given(SPECIAL_TEXT)
def test_a_markdown_cell_is_escaped(label):
    tokens = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .parse(format_markdown(Table("t", "c", ["x", "y"], [[label, 1]])))
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells] == ["x", "y", " ".join(label.split()), "1", "c"]


@given(SPECIAL_TEXT)
def test_a_latex_cell_is_escaped(label):
    row = (
        format_latex(Table("t", "c", ["x", "y"], [[label, 1]])).partition("\\midrule\n")[2].partition(" & 1 \\\\\n")[0]
    )
    escapes = r"\\text(backslash|asciicircum|asciitilde|bar|less|greater)\{\}|\\[&%$#_{}]|\{[\[\]*]\}"
    assert not set(re.sub(escapes, "", row)) & set("\\&%$#_{}^~<>|[*\n")


def test_a_csv_keeps_numbers_and_escapes_formulas(tmp_path):
    save_table(Table("t", "", ["a", "b", "c", "d"], [["=1+1", round_percent(-0.015, 2), 1234, None]]), tmp_path)
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1] == ["'=1+1", "-1.50", "1234", ""]


def test_empty_columns_are_omitted():
    table = Table.from_records(
        "t", "", [{"a": "x", "b": None, "c": None}, {"a": "y", "b": None, "c": round_fixed(-0.01)}]
    )
    assert table.texts == [["a", "c"], ["x", "–"], ["y", "0.0"]]
    assert table.numeric == [False, True]
