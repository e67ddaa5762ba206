"""The tobacco labels in English and Chinese, and spelling-insensitive matching of any label."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

POSITIONS = {"lower": "下部", "middle": "中部", "upper": "上部"}
MATURITIES = {"under_mature": "欠熟", "mature": "成熟", "over_mature": "过熟"}
STATES = {
    "fresh": "鲜烟",
    "initial_yellowing": "初黄",
    "yellowing": "变黄",
    "yellowing_and_withering": "变黄凋萎",
    "tendon_changing": "变筋",
    "dry_flake": "干片",
    "dry_tendon": "干筋",
}
CHINESE = STATES | {
    f"{position}_{maturity}": f"{POSITIONS[position]}{MATURITIES[maturity]}"
    for position in POSITIONS
    for maturity in MATURITIES
}
CURING_STATES = tuple(STATES)  # in the order of the cure
MATURITY_LABELS = tuple(label for label in CHINESE if label not in STATES)

NUMBER_PREFIX = re.compile(r"^\s*[(（]?(\d+)(?:[\s_.、)）-]+|(?=[^\x00-\x7f]))(?=[^\W\d_])|^\s*(\d+)(?=[A-Za-z]{3})")
FILLER = re.compile(r"leaves|leaf|tobacco|state|stage|and|[&,()]|烟叶|叶|状态|阶段|期")
SYNONYMS = {"适熟": "成熟", "immature": "undermature", "unripe": "undermature", "ripe": "mature"}


def normalize_name(name: str) -> str:
    """Remove case, apostrophes and word separators from `name`. Signs (A+, -1) and digit separators (1.5) stay."""
    name = re.sub(r"['’‘`]", "", unicodedata.normalize("NFKC", name).casefold()).strip().rstrip(".,;。")
    name = re.sub(r"(?<=\d)[\s_./–-]+(?=\d)", ":", name)
    name = re.sub(r"(?<=\w)[\s_./–-]+(?=\w)|\s+", "", name)
    return re.sub(r"(?<![\d:])0+(?=\d)", "", name)


def strip_number_prefix(name: str) -> str:
    """Remove the numeric prefix of `name`: `2_ripe` becomes `ripe`."""
    return NUMBER_PREFIX.sub("", name)


def _normalize_tobacco_name(name: str) -> str:
    normalized = FILLER.sub("", normalize_name(strip_number_prefix(name)).replace("鲜烟叶", "鲜烟"))
    for synonym, word in SYNONYMS.items():
        normalized = normalized.replace(synonym, word)
    return normalized


LABEL_BY_NORMALIZED_NAME = {
    _normalize_tobacco_name(name): label for label, chinese in CHINESE.items() for name in (label, chinese)
} | {
    _normalize_tobacco_name(f"{maturity} {position}"): f"{position}_{maturity}"
    for position in POSITIONS
    for maturity in MATURITIES
}


@lru_cache(maxsize=4096)
def canonicalize_label(name: str) -> str:
    """Map `name` to its tobacco label, as `02 Lower-Mature` to `lower_mature`. Other names keep their spelling."""
    return LABEL_BY_NORMALIZED_NAME.get(_normalize_tobacco_name(name)) or unicodedata.normalize(
        "NFC", " ".join(name.split())
    )


def get_chinese_name(label: str) -> str | None:
    """Return the Chinese name of a tobacco `label`, or None for any other."""
    return CHINESE.get(canonicalize_label(label))


def parse_stalk_position(name: str) -> str | None:
    """Return the stalk position that `name` denotes, as `lower` for `1_Lower leaves` or `下部叶`."""
    position = canonicalize_label(f"{name} mature").removesuffix("_mature")
    return position if position in POSITIONS else None


@lru_cache(maxsize=4096)
def normalize_label(name: str) -> str:
    """Return a key that all spellings of `name` have. Numbers count: `2_leaves` is not `4_leaves`."""
    return normalize_name(canonicalize_label(name))


def match_label(name: str, labels: Iterable[str]) -> str | None:
    """Find `name` among `labels`. `ripe` matches `1_ripe`, and the reverse, unless that is ambiguous."""
    keys = {label: normalize_label(label) for label in labels}
    key, unprefixed_key = normalize_label(name), normalize_label(strip_number_prefix(name))
    matches = [label for label in keys if keys[label] == key] or [
        label for label in keys if keys[label] == unprefixed_key or normalize_label(strip_number_prefix(label)) == key
    ]
    return matches[0] if len(matches) == 1 else None
