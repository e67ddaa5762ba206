"""Infer the label and group columns of a table of images, as in the exports of Kaggle, Label Studio and Roboflow."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise

from leaf_jax.data.sources.table import SAMPLE_SIZE, Row, Table, format_names, normalize_column_name
from leaf_jax.data.table_options import NO_GROUP_COLUMN, AmbiguousGroupColumnError
from leaf_jax.device.labels import normalize_label, normalize_name
from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)

ONE_HOT = "one_hot"  # the role of a set of 0/1 columns, one per class
ROBOFLOW_TABLE_NAME = "_classes.csv"
ROBOFLOW_UNLABELLED = "unlabeled"
LABEL_STUDIO_COLUMNS = ("annotation_id", "annotator", "id", "created_at", "updated_at", "lead_time", "agreement")
# Names that are the label only if the table has just one of them.
OTHER_LABEL_NAMES = frozenset(
    map(normalize_label, ("choice", "labels", "class name", "label name", "target", "species", "disease", "diagnosis"))
)
FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}

# A name that certainly identifies the imaged object. Matched against the normalized name.
GROUP_NAME = re.compile(
    r"(plant|fruit|tree|specimen|individual|subject|run|cure|group)(id|no|nr|num|number|code|tag|index)"
    r"|(leaf|sample)id|(植株|烟株|单株|株|果实|果|树|烤次|炉次|批次|分组|组)(号|编号|序号|id)"
    r"|(叶片|烟叶|样本|样品)(编号|id)"
)
# The next three are matched against the name's words, separated by spaces.
ID_NAME = re.compile(r"\b(id|uid|uuid|no|nr|num|number|code|tag|barcode|serial)$|^id\b|[^a-z]id$|(?<!序)号|编码")
OBJECT_NAME = re.compile(  # an id if its values are numbered or lettered: `fruit` may hold 7, or apple
    r"\b(plant|fruit|tree|leaf|specimen|sample|accession|plot|pot|tray|barn|batch|lot|field|site|session)\b"
    r"|株|果实|小区|地块|烤房|炉次|样本|样品"
)
ATTRIBUTE_NAME = re.compile(
    r"\b(note|comment|remark|description|annotator|annotation|labell?er|rater|reviewer|user|author|operator|observer"
    r"|photographer|expert|by|width|height|length|size|area|weight|count|score|confidence|probability|rating|quality"
    r"|severity|grade|level|class|label|category|stage|position|view|angle|side|shot|frame|camera|device|phone|model"
    r"|iso|exposure|variety|cultivar|species|treatment|weather|temp|temperature|humidity|spad|age|day|week|month|year"
    r"|date|time|hour|at|fold|version|license|format|channel|[xy] ?(min|max))s?\b"
    r"|备注|说明|标注|人|员|者|宽|高|长|尺寸|面积|重|数量|分数|评分|得分|置信|等级|类别|部位|叶位|角度|相机|型号|设备"
    r"|品种|处理|天气|温度|湿度|天数|日期|时间"
)
CODE = re.compile(r"[^\W\d]+[\w #.-]{0,2}?\d[\w.-]*|\d+(?:[-_]\d+)*[^\W\d]\w*\d\w*|\d+号\w*")  # P01, plant 3, 0a1b
NUMBERED = re.compile(r"^(?!\d+[.,]\d+$).*\d|\b[A-Za-z]$")  # not a decimal
TOKEN = re.compile(r"(?!20\d\d-)[\w-]{1,40}")  # an integer or one word, and so no date, decimal or sentence
MIN_ID_COUNT = 4  # fewer distinct values under an unknown name are more likely a category
MIN_MEAN_GROUP_SIZE = 1.25


def infer_label_columns(table: Table) -> Table:
    """Give the label role to a column of `table` that has no listed name, or the one-hot role to several."""
    unused = [column for column in table.get_unused_columns() if table.get_name(column)]
    if table.sheet.path.name.lower() == ROBOFLOW_TABLE_NAME:
        return table.assign_roles(**{ONE_HOT: unused}) if unused else table
    keys = {column: normalize_column_name(table.get_name(column)) for column in unused}
    candidates = [column for column in unused if keys[column] in OTHER_LABEL_NAMES]
    if not candidates and (metadata := _find_label_studio_columns(table)):  # named for the project's <Choices> tag
        candidates = [column for column in unused if column not in metadata]
    samples = {column: [value.casefold() for value in table.get_sample(column)] for column in unused}
    flags = [column for column, sample in samples.items() if sample and set(sample) <= FLAGS.keys()]
    if len(flags) > 1:
        set_count = sum(FLAGS[value] for column in flags for value in samples[column])
        if set_count >= 0.9 * min(len(table.sheet.records), SAMPLE_SIZE) and set(candidates) <= set(flags):
            return table.assign_roles(**{ONE_HOT: flags})
    return table.assign_roles(label=candidates) if len(candidates) == 1 else table


def read_labelled_rows(table: Table) -> list[Row]:
    """Return the rows of `table`, each with a `label` cell. Images that an export marks as unlabelled are left out."""
    rows = table.build_rows(omitted_role=ONE_HOT)
    if ONE_HOT in table.columns:
        labels = [_read_one_hot(row, table) for row in rows]
    elif _find_label_studio_columns(table):
        labels = [_read_choices(row["label"]) for row in rows]
    else:
        return rows
    labelled = []
    for row, names in zip(rows, labels, strict=True):
        if len(names) > 1:
            raise LeafError(f"{row.location} has several labels: {format_names(names)}. Keep one per image.")
        labelled += [replace(row, cells={**row.cells, "label": name}) for name in names]
    if excluded_count := len(rows) - len(labelled):
        logger.warning("Left out %d unlabelled image(s) of %s.", excluded_count, table.sheet.format_location())
    return labelled


def _find_label_studio_columns(table: Table) -> list[int]:
    """Return the indices of Label Studio's metadata columns; none if `table` is not its export."""
    header = table.sheet.header
    is_export = {"annotation_id", "annotator"} <= set(header)
    return [column for column, name in enumerate(header) if is_export and name in LABEL_STUDIO_COLUMNS]


def _read_one_hot(row: Row, table: Table) -> list[str]:
    names = []
    for column in table.columns[ONE_HOT]:
        name, value = table.get_name(column), row.get_cell(column)
        if value.casefold() not in FLAGS:
            raise LeafError(f"{row.location}: '{name}' is '{value}', not 0 or 1. Correct it, or pass --label-column.")
        if FLAGS[value.casefold()] and name.casefold() != ROBOFLOW_UNLABELLED:
            names.append(name)
    return names


def _read_choices(cell: str) -> list[str]:
    """Label Studio writes one choice as text, several as JSON, and nothing for a skipped task."""
    with suppress(ValueError, KeyError, TypeError):
        return [str(choice) for choice in json.loads(cell)["choices"]]
    return [cell] if cell else []


def infer_group_column(table: Table, rows: Sequence[Row]) -> int | None:
    """Find the groups among the columns that no role has taken.

    Args:
        table: A table of images.
        rows: Its rows, one per image.

    Returns:
        The index of a column to use as the group, or None to leave the table as it is.

    Raises:
        AmbiguousGroupColumnError: A column looks like a repeating id, and its name does not settle it.
    """
    unused = [column for column in table.get_unused_columns() if column not in _find_label_studio_columns(table)]
    values = {column: _fill_down([normalize_name(row.get_cell(column)) for row in rows]) for column in unused}
    repeating = [column for column in values if _has_repeats(values[column])]
    named = [column for column in repeating if GROUP_NAME.fullmatch(normalize_column_name(table.get_name(column)))]
    if current := table.columns.get("group"):
        if normalize_column_name(table.get_name(current[0])) == "group":
            return None
        groups = _fill_down([normalize_name(row["group"]) for row in rows])
        crossing = [column for column in named if not _determines(values[column], groups)]
        candidates = [current[0], *crossing] if crossing else []
    else:
        for column in named:  # the outermost of nested ids, such as a plant and its leaves
            if all(_determines(values[other], values[column]) for other in named):
                return column
        labels = [normalize_label(row["label"]) for row in rows]
        candidates = named or [
            column
            for column in repeating
            if _is_id_like(table.get_name(column), [row.get_cell(column) for row in rows], labels)
        ]
    if candidates:
        raise AmbiguousGroupColumnError(
            f"{table.sheet.format_location()}: ids repeat in {format_names(map(table.get_name, candidates))}. "
            "Images of one plant or run must stay in one split. Pass --group-column with the column that identifies "
            f"it, or --group-column {NO_GROUP_COLUMN} if the images are independent."
        )
    return None


def read_groups(rows: Sequence[Row], column: int | None = None) -> list[str]:
    """Read each row's group. A CSV saves a merged cell in its first row, and leaves the others blank.

    Args:
        rows: The rows of one table.
        column: The index of the group column, if it is not that of the rows' `group` role.

    Returns:
        The groups; "" for an image that has none.

    Raises:
        AmbiguousGroupColumnError: A blank cell could mean either the group above or no group.
    """
    groups = [row["group"] if column is None else row.get_cell(column) for row in rows]
    keys = [normalize_name(group) for group in groups]
    counts = Counter(filter(None, keys))
    first_blanks = [index for index in range(1, len(keys)) if keys[index - 1] and not keys[index]]
    is_written_out = any(key and key == next_key for key, next_key in pairwise(keys))
    if keys and keys[0] and not is_written_out and 2 * len(first_blanks) >= counts.total():
        return _fill_down(groups)
    for index in first_blanks:
        if counts[keys[index - 1]] == 1:
            raise AmbiguousGroupColumnError(
                f"{rows[index].location} has no group: it could belong to '{groups[index - 1]}' above, as a merged "
                f"cell, or to none. Fill in the group of every row, or pass --group-column {NO_GROUP_COLUMN}."
            )
    return groups


def _fill_down(values: Sequence[str]) -> list[str]:
    """Replace each blank in `values` with the value above it."""
    above = ""
    return [above := value or above for value in values]


def _has_repeats(values: Sequence[str]) -> bool:
    counts = Counter(filter(None, values))
    return 1 < len(counts) < counts.total()


def _determines(keys: Sequence[str], values: Sequence[str]) -> bool:
    """Whether rows with the same key always have the same value."""
    return len({pair for pair in zip(keys, values, strict=True) if pair[0]}) == len(set(keys) - {""})


def _is_id_like(name: str, values: Sequence[str], labels: Sequence[str]) -> bool:
    name = unicodedata.normalize("NFKC", name).replace("#", " no")
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()
    distinct, filled = set(values) - {""}, _fill_down(values)
    if ATTRIBUTE_NAME.search(words) or _determines(labels, filled):  # the latter is another encoding of the label
        return False
    if ID_NAME.search(words) or (OBJECT_NAME.search(words) and all(NUMBERED.search(value) for value in distinct)):
        return True
    if all(CODE.fullmatch(value) for value in distinct):
        return len(filled) >= MIN_MEAN_GROUP_SIZE * len(distinct)
    if values[0] and all(value.isdecimal() for value in distinct):
        values = filled
    present = [value for value in values if value]
    if len(distinct) < MIN_ID_COUNT or len(present) < MIN_MEAN_GROUP_SIZE * len(distinct):
        return False
    # A measurement repeats at random. An id repeats in adjacent rows, or within one class.
    is_contiguous = sum(1 for _ in groupby(present)) == len(distinct)
    is_nested = len(set(labels)) > 1 and _determines(values, labels) and len(present) >= 2 * len(distinct)
    return all(TOKEN.fullmatch(value) for value in distinct) and (is_contiguous or is_nested)
