"""Seeded splits and cross-validation folds: stratified, by whole groups, and with no duplicate in two splits.

Each split takes groups in the order of a seeded hash of their ids, for as long as that brings its class counts closer
to their targets. The order depends on no label and on no other group, so a small edit of the data moves few groups.
scikit-learn's group splitters have neither that stability, nor unequal stratified fractions, nor groups whose split is
already fixed.
"""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from leaf_jax.data.duplicates.detection import Duplicates, find_duplicates
from leaf_jax.data.duplicates.provenance import find_earlier_splits
from leaf_jax.data.grouping import Pairs, find_connected_components, find_groups, link_equal_keys
from leaf_jax.data.manifest import SPLITS, Dataset, ImageRecord, Manifest, Split
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)

GroupIds = dict[str | None, str]  # by group name
ClassCounts = Counter[str]  # images by label

TRAIN = 0  # the index of the train split
GROUP_ADVICE = (
    "Images of one run, plant, burst or time-lapse, and duplicates, count as one group. Add more independent runs or "
    "images, or declare smaller groups in a CSV of path, label and group."
)


def assign_splits(dataset: Dataset, fractions: SplitFractions, seed: int, known: Sequence[ImageRecord] = ()) -> Dataset:
    """Give each image a group, a content hash and a split.

    Args:
        dataset: The images. Predefined splits are kept, and a missing one is taken from the training images.
        fractions: Target fractions of train, validation and test.
        seed: Seed of the assignment.
        known: The records of earlier runs. An image with the same content keeps its earlier split.

    Returns:
        `dataset` with updated records. An image that would leak from one split into another gets no split.
    """
    if len(fractions) != 3 or not all(math.isfinite(s) and s >= 0 for s in fractions) or not fractions[0]:
        raise LeafError(f"split={fractions} must be three non-negative fractions with train > 0, as in 70/15/15.")
    _check_arguments(dataset.manifest, seed)
    given = [record.split for record in dataset.manifest.records]
    predefined = set(given) - {None, "train"}
    if all(given):
        train, validation, test = fractions
        fractions = train, validation * ("validation" not in predefined), test * ("test" not in predefined)
    duplicates = find_duplicates(dataset.manifest)
    records, group_ids = _group_images(dataset.manifest, duplicates)
    earlier = find_earlier_splits(records, known)
    fixed = [old or (new if new in predefined else None) for old, new in zip(earlier, given, strict=True)]
    splits = _complete_splits(records, group_ids, fixed, fractions, seed)
    if predefined:
        splits = _keep_groups_whole(records, splits, earlier)
    return _apply_splits(dataset, records, _remove_leaks(splits, earlier, duplicates.pairs), fractions)


def assign_folds(dataset: Dataset, fold_count: int, seed: int, known: Sequence[ImageRecord] = ()) -> list[Dataset]:
    """Split for grouped, stratified cross-validation, in which each group is in the test split once.

    Args:
        dataset: The images. Predefined splits are pooled.
        fold_count: Number of folds.
        seed: Seed of the assignment.
        known: The records of earlier runs. Their training and validation images keep their split in every fold, and
            their test images are never trained on.

    Returns:
        One split dataset for each fold.
    """
    if fold_count < 2:
        raise LeafError(f"Cross-validation needs at least 2 folds, not {fold_count}.")
    _check_arguments(dataset.manifest, seed)
    manifest = replace(dataset.manifest, records=tuple(replace(r, split=None) for r in dataset.manifest.records))
    duplicates = find_duplicates(manifest)
    records, group_ids = _group_images(manifest, duplicates)
    earlier = find_earlier_splits(records, known)
    seen = {record.group for record, split in zip(records, earlier, strict=True) if split in ("train", "validation")}
    groups = _count_classes([record for record in records if record.group not in seen], group_ids)
    fold_indices = assign_groups_to_folds(groups, fold_count, seed)
    if len(set(fold_indices.values())) < fold_count:
        raise LeafError(f"{len(groups)} group(s) are too few for {fold_count} folds. Use fewer folds. {GROUP_ADVICE}")
    fractions = (1 - min(0.2, 1 / fold_count), min(0.2, 1 / fold_count), 0.0)
    datasets = []
    for fold in range(fold_count):
        is_test = [fold_indices.get(group_ids[record.group]) == fold for record in records]
        fixed: list[Split | None] = ["test" if is_test[index] else split for index, split in enumerate(earlier)]
        assigned = _complete_splits(records, group_ids, fixed, fractions, seed + fold)
        splits = [None if split == "test" and not is_test[index] else split for index, split in enumerate(assigned)]
        datasets.append(_apply_splits(dataset, records, _remove_leaks(splits, earlier, duplicates.pairs), fractions))
    return datasets


def _check_arguments(manifest: Manifest, seed: int) -> None:
    if seed < 0:
        raise LeafError(f"The seed must be 0 or more, not {seed}.")
    labels = {record.label for record in manifest.records}
    if len(labels) < 2:
        raise LeafError(
            f"{manifest.root} holds {len(labels)} class ({', '.join(labels)}), and training needs two or more. "
            "Give the directory that holds one subdirectory per label."
        )


def _group_images(manifest: Manifest, duplicates: Duplicates) -> tuple[list[ImageRecord], GroupIds]:
    """Add groups and content hashes to the records, and give each group an id that no rename or new label changes."""
    groups = find_groups(manifest, duplicates.pairs)
    records = [
        replace(record, group=group, content_hash=content_hash)
        for record, group, content_hash in zip(manifest.records, groups, duplicates.content_hashes, strict=True)
    ]
    # An inferred group is named for a path, which holds the label. So its lowest digest is its id.
    digests = {r.group: r.digest for r in sorted(records, key=lambda record: record.digest, reverse=True)}
    return records, digests | {record.group: record.group for record in manifest.records if record.group}


def _count_classes(records: Sequence[ImageRecord], group_ids: GroupIds) -> dict[str, ClassCounts]:
    groups: dict[str, ClassCounts] = defaultdict(Counter)
    for record in records:
        groups[group_ids[record.group]][record.label] += 1
    return groups


def _complete_splits(
    records: Sequence[ImageRecord],
    group_ids: GroupIds,
    fixed: Sequence[Split | None],
    fractions: SplitFractions,
    seed: int,
) -> list[Split | None]:
    """An image's fixed split applies to its whole group. The other groups are assigned by stratification."""
    fixed_counts: list[ClassCounts] = [Counter() for _ in SPLITS]
    fixed_splits: dict[str | None, set[Split]] = defaultdict(set)
    for record, split in zip(records, fixed, strict=True):
        if split:
            fixed_splits[record.group].add(split)
    splits: list[Split | None] = []
    for record, split in zip(records, fixed, strict=True):
        if not split and (choices := fixed_splits.get(record.group)):  # a group that spans two splits gains no images
            split = record.split or (next(iter(choices)) if len(choices) == 1 else None)
        splits.append(split)
        if split:
            fixed_counts[SPLITS.index(split)][record.label] += 1
    groups = _count_classes([record for record in records if record.group not in fixed_splits], group_ids)
    split_indices = assign_groups_to_splits(groups, fractions, seed, fixed_counts)
    return [
        split if record.group in fixed_splits else SPLITS[split_indices[group_ids[record.group]]]
        for record, split in zip(records, splits, strict=True)
    ]


def _remove_leaks(splits: Sequence[Split | None], earlier: Sequence[Split | None], links: Pairs) -> list[Split | None]:
    """Keep linked images in one split only: the held-out one, unless an earlier run trained on one of them."""
    component_ids = find_connected_components(len(splits), links)
    indices = np.unique(links).tolist()
    retained: dict[int, Split | None] = {}
    for split in SPLITS:
        retained |= {component_ids[index]: split for index in indices if splits[index] == split}
    for split in SPLITS[::-1]:
        retained |= {component_ids[index]: split for index in indices if earlier[index] == split}
    return [split if retained.get(component_ids[index], split) == split else None for index, split in enumerate(splits)]


def _keep_groups_whole(
    records: Sequence[ImageRecord], splits: Sequence[Split | None], earlier: Sequence[Split | None]
) -> list[Split | None]:
    """Keep a group that spans predefined splits in one of them. Raise if a split would lose most of its images."""
    kept = _remove_leaks(splits, earlier, link_equal_keys(record.group for record in records))
    for split in SPLITS:
        lost = [record for index, record in enumerate(records) if splits[index] == split and not kept[index]]
        if len(lost) > splits.count(split) / 2:
            raise LeafError(
                f"Most {split} images share a run, plant or burst, such as '{lost[0].group}', with another split, so "
                "the scores would be too high. Pool the splits' directories to have them split by group, or rename "
                "runs that are not the same."
            )
    return kept


def _apply_splits(
    dataset: Dataset, records: Sequence[ImageRecord], splits: Sequence[Split | None], fractions: SplitFractions
) -> Dataset:
    updated = tuple(replace(record, split=split) for record, split in zip(records, splits, strict=True))
    if excluded := [record.path for record in updated if not record.split]:
        logger.warning("Excluded %d image(s) that would leak between splits, such as %s.", len(excluded), excluded[0])
    for split, fraction in zip(SPLITS, fractions, strict=True):
        present = {record.label for record in updated if record.split == split}
        if fraction and not present:
            count = len({record.group for record in updated})
            raise LeafError(
                f"{len(updated)} images in {count} group(s), such as '{updated[0].group}', are too few to give the "
                f"{split} split any. {GROUP_ADVICE}"
            )
        missing = ", ".join(f"'{label}'" for label in sorted({record.label for record in updated} - present))
        if missing and split == "train":
            raise LeafError(f"The train split has no image of class {missing}. Add more groups, or remove the class.")
        if missing and present:
            logger.warning("The %s split has no image of class %s. Add more groups to score it.", split, missing)
    return replace(dataset, manifest=replace(dataset.manifest, records=updated))


def assign_groups_to_splits(
    class_counts: Mapping[str, ClassCounts], fractions: Sequence[float], seed: int, fixed: Sequence[ClassCounts]
) -> dict[str, int]:
    """Assign groups to training and held-out splits. Each gets every class, as far as the groups allow.

    Args:
        class_counts: Number of images per class, by a group id that survives edits of the data.
        fractions: Target fraction of the images for each split: training first, and test last.
        seed: Seed of the order of the groups.
        fixed: Class counts that each split already has.

    Returns:
        The split index of each group id.
    """
    assignment = _Assignment(class_counts, fractions, seed, fixed)
    assignment.fill_splits()
    labels = sorted(assignment.totals, key=lambda label: (-assignment.totals[label], label))
    for label in labels:
        if not assignment.counts[TRAIN][label]:
            assignment.move_best_group([group for group in class_counts if label in class_counts[group]], TRAIN)
    for split in assignment.held_out_splits:
        for label in labels:
            if not assignment.counts[split][label]:
                assignment.add_class(split, label, is_required=label == labels[0])
    return assignment.splits


def assign_groups_to_folds(class_counts: Mapping[str, ClassCounts], fold_count: int, seed: int) -> dict[str, int]:
    """Assign groups to equal folds. None is empty unless there are fewer groups than folds.

    Args:
        class_counts: Number of images per class, by a group id that survives edits of the data.
        fold_count: Number of folds.
        seed: Seed of the order of the groups.

    Returns:
        The fold index of each group id.
    """
    assignment = _Assignment(class_counts, [1] * fold_count, seed, [Counter()] * fold_count)
    assignment.fill_splits()
    for fold in range(fold_count):
        if not (group_counts := Counter(assignment.splits.values()))[fold]:
            candidates = [group for group, old in assignment.splits.items() if group_counts[old] > 1]
            assignment.move_best_group(candidates, fold)
    return assignment.splits


def _hash_to_unit(*values: object) -> float:
    """A uniform value in (0, 1) that is the same on every machine."""
    return (int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:6]) + 0.5) / 2**48


class _Assignment:
    """The split of each group, and the class counts that follow. Every group starts in the first split."""

    def __init__(
        self, groups: Mapping[str, ClassCounts], fractions: Sequence[float], seed: int, fixed: Sequence[ClassCounts]
    ) -> None:
        self.groups, self.seed = groups, seed
        self.fractions = [fraction / sum(fractions) for fraction in fractions]
        self.held_out_splits = [split for split in range(len(fractions) - 1, TRAIN, -1) if fractions[split] > 0]
        self.splits = dict.fromkeys(groups, TRAIN)
        self.counts = [Counter(counts) for counts in fixed]
        for counts in groups.values():
            self.counts[TRAIN].update(counts)
        self.totals: ClassCounts = sum((self.counts[split] for split in (TRAIN, *self.held_out_splits)), Counter())

    def fill_splits(self) -> None:
        # Systematic sampling: one rounding offset per class keeps small classes from all rounding the same way.
        deficits = {label: _hash_to_unit(self.seed, label) - 0.5 for label in self.totals}
        for split in self.held_out_splits:
            for label, total in self.totals.items():
                deficits[label] += self.fractions[split] * total - self.counts[split][label]
            for group in sorted(self.groups, key=lambda group: _hash_to_unit(self.seed, split, group)):
                counts = self.groups[group]
                gain = sum(n * (2 * deficits[label] - n) / self.totals[label] ** 2 for label, n in counts.items())
                if self.splits[group] == TRAIN and gain > 0:
                    self._move_group(group, split)
                    for label, count in counts.items():
                        deficits[label] -= count

    def add_class(self, split: int, label: str, is_required: bool) -> None:
        """Give a held-out split a group with `label`. Test may take validation's last one, never training's."""
        candidates = [group for group, counts in self.groups.items() if label in counts and self.splits[group] != split]
        if not is_required and self.counts[split].total():
            candidates = [group for group in candidates if self._is_affordable(group, split)]
        spare = [group for group in candidates if self._is_spare(group)]
        self.move_best_group(spare or [group for group in candidates if TRAIN < self.splits[group] < split], split)

    def move_best_group(self, candidates: Sequence[str], split: int) -> None:
        """Move the candidate that adds the least to the squared error of the class fractions."""

        def compute_cost(group: str) -> tuple[float, float]:
            old, cost = self.splits[group], 0.0
            for label, count in self.groups[group].items():
                new_surplus, old_surplus = (
                    self.counts[index][label] / self.totals[label] - self.fractions[index] for index in (split, old)
                )
                cost += count / self.totals[label] * (new_surplus - old_surplus + count / self.totals[label])
            return cost, _hash_to_unit(self.seed, split, group)

        if candidates:
            self._move_group(min(candidates, key=compute_cost), split)

    def _is_spare(self, group: str) -> bool:
        return all(self.counts[self.splits[group]][label] > count for label, count in self.groups[group].items())

    def _is_affordable(self, group: str, split: int) -> bool:
        """A run with many classes is not worth one rare class if the held-out split would then outgrow training."""
        size = self.groups[group].total()
        return len(self.groups[group]) == 1 or self.counts[split].total() + size <= self.counts[TRAIN].total() - size

    def _move_group(self, group: str, split: int) -> None:
        self.counts[self.splits[group]].subtract(self.groups[group])
        self.counts[split].update(self.groups[group])
        self.splits[group] = split
