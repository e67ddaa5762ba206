"""Normalize the spellings of labels and split names, and order the labels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from leaf_jax.data.manifest import ImageRecord, Manifest, Split
from leaf_jax.device.labels import (
    CURING_STATES,
    MATURITY_LABELS,
    canonicalize_label,
    match_label,
    normalize_label,
    strip_number_prefix,
)
from leaf_jax.errors import LeafError

TOBACCO_LABELS = (*CURING_STATES, *MATURITY_LABELS)
SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "训练", "训练集"),
    "validation": ("val", "valid", "validation", "dev", "验证", "验证集"),
    "test": ("test", "testing", "测试", "测试集"),
}


def parse_split_name(name: str) -> Split | None:
    """Return the split that the directory, sheet or cell `name` denotes, or None."""
    key = normalize_label(strip_number_prefix(name)).removesuffix("set")
    return next((split for split, names in SPLIT_NAMES.items() if key in names), None)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key for `name` that puts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def unify_spellings(spellings: Iterable[str]) -> dict[str, str]:
    """Map each of `spellings` to its label: the numbered spelling if there is one, or else the first."""
    spellings = dict.fromkeys(spellings)
    first: dict[str, str] = {}
    for spelling in spellings:
        first.setdefault(normalize_label(spelling), canonicalize_label(spelling))
    numbered = [label for label in first.values() if strip_number_prefix(label) != label]
    labels = {
        key: label if label in numbered else match_label(label, numbered) or label for key, label in first.items()
    }
    return {spelling: labels[normalize_label(spelling)] for spelling in spellings}


def _check_spelling(root: Path, labels: Sequence[str]) -> None:
    """Among tobacco labels, a misspelled one would silently become a separate class."""
    if not set(labels) & set(TOBACCO_LABELS):
        return
    known = {normalize_label(label): label for label in TOBACCO_LABELS}
    for label in labels:
        key = normalize_label(strip_number_prefix(label))
        if key not in known and key.isalpha() and (close := get_close_matches(key, known, 1, cutoff=0.92)):
            raise LeafError(f"In {root}, '{label}' looks like a misspelling of '{known[close[0]]}'. Rename it.")


def build_labelled_manifest(root: Path, records: Sequence[ImageRecord], process: Sequence[str] = ()) -> Manifest:
    """Unify the labels of records, order them, and decide whether they are the states of a process.

    Args:
        root: The directory of the images.
        records: The images, with their labels as the source spells them.
        process: The states of a curing log, in order.
    """
    unified = unify_spellings([*process, *(record.label for record in records)])
    records = tuple(replace(record, label=unified[record.label]) for record in records)
    spelling = {unified[name]: name for name in sorted(unified, key=lambda name: name[:1].isdigit())}
    labels = sorted({record.label for record in records}, key=lambda label: get_natural_sort_key(spelling[label]))
    _check_spelling(root, labels)
    numbered = all(spelling[label][:1].isdigit() for label in labels)
    if process:
        labels.sort(key=[unified[state] for state in process].index)
    elif not numbered or set(labels) <= set(TOBACCO_LABELS):
        labels.sort(key=lambda label: TOBACCO_LABELS.index(label) if label in TOBACCO_LABELS else len(TOBACCO_LABELS))
    has_timed_runs = all(record.time and record.group for record in records)
    is_maturity = bool(set(labels) & set(MATURITY_LABELS))
    ordered = bool(process) or set(labels) <= set(CURING_STATES) or (numbered and has_timed_runs and not is_maturity)
    return Manifest(root, records, tuple(labels), ordered)
