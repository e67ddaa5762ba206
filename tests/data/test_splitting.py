from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.data.duplicates.detection import Duplicates, find_exact_duplicates
from leaf_jax.data.grouping import NO_PAIRS
from leaf_jax.data.manifest import SPLITS, Dataset, ImageRecord, Manifest
from leaf_jax.data.splitting import assign_folds, assign_splits
from leaf_jax.errors import LeafError

FRACTIONS = (0.7, 0.15, 0.15)


@pytest.fixture(autouse=True, scope="module")
def compare_digests_only():
    """These records have no files. duplicates/test_detection.py covers the comparison of content."""

    def find_duplicates(manifest):
        return Duplicates(find_exact_duplicates(manifest.records), NO_PAIRS, [""] * len(manifest.records))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leaf_jax.data.splitting.find_duplicates", find_duplicates)
        yield


def build_dataset(*records, ordered=False):
    """Build a dataset of blank images from dicts of record fields. Digests are distinct unless given."""
    records = tuple(
        ImageRecord(**{"path": Path(f"/p/{n}"), "digest": f"d{n}", **fields}) for n, fields in enumerate(records)
    )
    labels = tuple(sorted({record.label for record in records}))
    return Dataset(Manifest(Path("/p"), records, labels, ordered), np.zeros((len(records), 16, 16, 3), np.uint8), "")


def create_fields(count, **fields):
    return [{"label": "ab"[n % 2], **fields} for n in range(count)]


def create_runs(count):
    return [record for run in range(count) for record in create_fields(4 + run % 3, group=f"r{run}")]


def collect_splits_by(field, result):
    splits = defaultdict(set)
    for record in result.manifest.records:
        splits[getattr(record, field)].add(record.split)
    return splits


@given(st.lists(st.integers(3, 80), min_size=2, max_size=5), st.integers(0, 99))
def test_every_class_gets_its_fraction_of_every_split(counts, seed):
    records = [{"label": str(label)} for label, count in enumerate(counts) for _ in range(count)]
    found = Counter(
        (p.label, p.split) for p in assign_splits(build_dataset(*records), FRACTIONS, seed).manifest.records
    )
    for label, count in enumerate(counts):
        for split, fraction in zip(SPLITS, FRACTIONS, strict=True):
            assert found[str(label), split] >= 1
            assert abs(found[str(label), split] - fraction * count) < 1.5


@given(st.integers(3, 12), st.integers(0, 99))
def test_runs_stay_whole_and_every_split_gets_one(count, seed):
    splits = collect_splits_by("group", assign_splits(build_dataset(*create_runs(count)), (0.8, 0.1, 0.1), seed))
    assert len(splits) == count
    assert {frozenset(found) for found in splits.values()} == {frozenset([split]) for split in SPLITS}


def test_the_seed_determines_the_split():
    first, again, other = (
        assign_splits(build_dataset(*create_fields(40)), FRACTIONS, seed).manifest for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("records", "message"),
    [([{"label": "a"}] * 9, "holds 1 class"), (create_runs(2), "2 group"), (create_fields(2), "too few")],
)
def test_too_few_groups_or_classes_are_refused(records, message):
    with pytest.raises(LeafError, match=message):
        assign_splits(build_dataset(*records), FRACTIONS, 0)


def test_a_class_of_two_is_trained_on_and_its_absence_from_validation_is_logged(caplog):
    result = assign_splits(build_dataset(*create_fields(20), {"label": "rare"}, {"label": "rare"}), FRACTIONS, 0)
    assert collect_splits_by("label", result)["rare"] == {"train", "test"}
    assert "validation split has no image of class 'rare'" in caplog.text


def test_a_duplicate_in_two_declared_groups_neither_merges_them_nor_leaks():
    records = [*create_runs(3), *({"label": "a", "group": f"r{run}", "digest": "duplicate"} for run in range(3))]
    result = assign_splits(build_dataset(*records), FRACTIONS, 0)
    assert len(collect_splits_by("group", result)) == 3
    assert collect_splits_by("digest", result)["duplicate"] == {"test", None}


def test_predefined_splits_are_kept_and_completed(caplog):
    records = [
        *create_fields(40, split="train"),
        *create_fields(4, split="test"),
        *create_fields(1, split="test", digest="d0"),
    ]
    manifest = assign_splits(build_dataset(*records), FRACTIONS, 0).manifest
    assert manifest.get_indices("test").tolist() == [40, 41, 42, 43, 44]
    assert 6 <= len(manifest.get_indices("validation")) <= 8
    assert manifest.records[0].split is None
    assert "Excluded 1 image" in caplog.text


def test_a_run_across_predefined_splits_stays_on_the_held_out_one(caplog):
    spanning = [*create_fields(2, split="train", group="r1"), *create_fields(2, split="test", group="r1")]
    manifest = assign_splits(
        build_dataset(*spanning, *create_fields(6, split="train"), *create_fields(2, split="validation")), FRACTIONS, 0
    ).manifest
    assert [record.split for record in manifest.records[:5]] == [None, None, "test", "test", "train"]
    assert "Excluded 2 image" in caplog.text


def test_a_predefined_split_that_divides_every_run_is_refused():
    with pytest.raises(LeafError, match="such as 'r1', with another split"):
        assign_splits(
            build_dataset(*(record for split in SPLITS for record in create_fields(2, split=split, group="r1"))),
            FRACTIONS,
            0,
        )


@given(st.integers(0, 99))
def test_known_images_fix_the_split_of_their_group(seed):
    known = assign_splits(build_dataset(*create_runs(6)), FRACTIONS, 0).manifest.records
    later = assign_splits(build_dataset(*create_runs(6), *create_runs(10)), FRACTIONS, seed, known)
    assert [record.split for record in later.manifest.records[: len(known)]] == [record.split for record in known]
    assert all(len(splits) == 1 for splits in collect_splits_by("group", later).values())


def test_an_earlier_training_image_leaves_a_predefined_test_split():
    known = [ImageRecord(Path("old"), "a", split="train", digest="d20")]
    result = assign_splits(
        build_dataset(*create_fields(20, split="train"), *create_fields(4, split="test")), FRACTIONS, 0, known
    )
    assert result.manifest.get_indices("test").tolist() == [21, 22, 23]


@given(st.integers(2, 6), st.integers(0, 99))
def test_each_group_is_tested_once(folds, seed):
    fold_splits = [
        collect_splits_by("group", result) for result in assign_folds(build_dataset(*create_runs(6)), folds, seed)
    ]
    assert sorted(run for splits in fold_splits for run in splits if splits[run] == {"test"}) == [
        f"r{n}" for n in range(6)
    ]
    assert all(
        {frozenset(s) for s in splits.values()} == {frozenset([split]) for split in SPLITS} for splits in fold_splits
    )


def test_folds_respect_an_earlier_run():
    known = assign_splits(build_dataset(*create_runs(4)), FRACTIONS, 0).manifest.records
    folds = assign_folds(build_dataset(*create_runs(10)), 3, 0, known)
    for index, record in enumerate(known):
        expected = {"test": 1, None: 2} if record.split == "test" else {record.split: 3}
        assert Counter(fold.manifest.records[index].split for fold in folds) == expected
    with pytest.raises(LeafError, match="too few for 5 folds"):
        assign_folds(build_dataset(*create_runs(4)), 5, 0)


def compute_splits(records, seed):
    return [record.split for record in assign_splits(build_dataset(*records), (0.7, 0.2, 0.1), seed).manifest.records]


def count_changes(before, after):
    return sum(old != new for old, new in zip(before, after, strict=False))


def test_correcting_a_training_label_rarely_moves_another_image():
    changes, test_changes = [], []
    for seed in range(100):
        records = [{"label": "abc"[index % 3]} for index in range(50)]
        before = compute_splits(records, seed)
        edited = before.index("train")
        label = "bca"[edited % 3]
        records[edited] = {"label": label, "path": Path("/p", label, "moved")}
        after = compute_splits(records, seed)
        changes.append(count_changes(before, after))
        test_changes.append(sum(old == "test" != new for old, new in zip(before, after, strict=True)))
    assert np.mean(changes) < 1.2
    assert np.mean(test_changes) < 0.3
    assert max(test_changes) <= 2  # one for each class


@given(st.integers(20, 300), st.integers(1, 5), st.integers(0, 99))
def test_adding_an_image_moves_at_most_three_others(count, added_count, seed):
    before, after = compute_splits(create_fields(count), seed), compute_splits(create_fields(count + added_count), seed)
    assert count_changes(before, after) <= 3 * added_count


@given(st.lists(st.integers(40, 400), min_size=3, max_size=6), st.booleans(), st.integers(0, 99))
def test_every_split_gets_the_largest_class_from_a_few_large_groups(sizes, are_mixed, seed):
    records = [{"label": "large", "group": f"g{group}"} for group, size in enumerate(sizes) for _ in range(size)]
    records += [{"label": "small", "group": f"g{n}" if are_mixed else None} for n in range(30)]
    assert collect_splits_by("label", assign_splits(build_dataset(*records), FRACTIONS, seed))["large"] == set(SPLITS)


def test_folds_are_balanced_when_classes_are_small():
    records = [{"label": str(label)} for label in range(30) for _ in range(7)]
    sizes = [len(fold.manifest.get_indices("test")) for fold in assign_folds(build_dataset(*records), 5, 0)]
    assert sum(sizes) == 210
    assert max(sizes) - min(sizes) <= 12
