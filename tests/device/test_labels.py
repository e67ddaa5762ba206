"""Canonical labels, and matching their spellings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.device.capture_time import parse_timestamp
from leaf_jax.device.labels import (
    CURING_STATES,
    MATURITY_LABELS,
    canonicalize_label,
    get_chinese_name,
    match_label,
    normalize_label,
)


@given(
    st.sampled_from(CURING_STATES + MATURITY_LABELS),
    st.sampled_from(["", "1_", "02 ", "3-", "4. ", "5"]),
    st.sampled_from(["_", " ", "-", ""]),
    st.sampled_from([str.upper, str.title, str.lower, get_chinese_name]),
)
def test_spellings_of_tobacco_labels(label, prefix, separator, transform):
    assert canonicalize_label(prefix + transform(label).replace("_", separator)) == label


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("下部叶适熟", "lower_mature"),
        ("上部叶-过熟", "upper_over_mature"),
        ("Middle leaves, under-mature", "middle_under_mature"),
        ("1、鲜烟叶", "fresh"),
        ("变黄期", "yellowing"),
        ("Yellowing & Withering", "yellowing_and_withering"),
        ("0_under", "0_under"),
        ("Shepherd’s Purse", "Shepherd’s Purse"),
    ],
)
def test_canonical_labels(name, label):
    assert canonicalize_label(name) == label


@given(st.text())
def test_any_text_is_a_stable_label(name):
    assert normalize_label(canonicalize_label(name)) == normalize_label(name)
    assert parse_timestamp(name) is None or any(letter.isdigit() for letter in name)


def test_keys_join_spellings_and_keep_different_labels_apart():
    assert len({normalize_label(name) for name in ("Shepherd’s Purse", "shepherds_purse", "Shepherd's-Purse.")}) == 1
    different = ["2_leaves", "4_leaves", "A", "A+", "A-", "1.5", "15", "1.05", "-1", "1", "10"]
    assert len(set(map(normalize_label, different))) == len(different)


def test_match_label():
    assert match_label("Ripe", ["0_under", "1_ripe"]) == "1_ripe"
    assert match_label("01 ripe", ["ripe", "under"]) == "ripe"
    assert match_label("leaves", ["2_leaves", "4_leaves"]) is None
    assert match_label("6_leaves", ["2_leaves"]) is None
