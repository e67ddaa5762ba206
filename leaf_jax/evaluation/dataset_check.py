"""Check a dataset before training: class counts, duplicates, image quality, shortcuts and the split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NotRequired, TypedDict, cast

import numpy as np
from PIL import ExifTags
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from leaf_jax.data.cache import decode_readable_images, find_calibrations
from leaf_jax.data.duplicates.detection import find_duplicates
from leaf_jax.data.grouping import Pairs, find_connected_components
from leaf_jax.data.manifest import SPLITS, Dataset, ImageRecord, Manifest
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.data.splitting import assign_splits
from leaf_jax.data.table_options import ColumnsJson
from leaf_jax.device.photo import ImageError, read_pixel_count, read_tags
from leaf_jax.device.quality import find_quality_issue
from leaf_jax.errors import LeafError

MAX_SIZE = 224  # training's default size, so that training reuses the decoded images
MIN_SIZE, SIZE_STEP, SIZE_SAMPLE_COUNT = 32, 32, 200
SHORTCUT_FOLD_COUNT, SHORTCUT_MIN_IMAGES = 5, 20
SHORTCUT_THRESHOLD = 0.5  # the fraction of the baseline's errors that a predictive feature removes


class Shortcut(TypedDict):
    """How well one metadata feature predicts the label. A network may learn such a feature instead of the leaf."""

    accuracy: float  # cross-validated by group
    guessing: float  # the accuracy of the majority-class baseline
    predicts: bool


class Counts(TypedDict):
    """The image and group counts of a dataset or a split."""

    photos: int
    groups: int
    classes: dict[str, int]


class CheckReport(Counts):
    """The output of `leaf-jax check --json`, less `contact_sheet`. docs/photos.md describes the keys."""

    ordered: bool
    drawn: bool
    calibrated: bool
    unreadable: list[dict[str, str]]
    duplicates: list[list[str]]
    near_copies: list[list[str]]
    conflicts: list[list[str]]
    poor: dict[str, list[str]]
    shortcuts: dict[str, Shortcut]
    split: dict[str, Counts]
    left_out: list[str]
    problems: list[str]
    columns: NotRequired[ColumnsJson]
    encoding: NotRequired[str | None]


@dataclass(frozen=True)
class DatasetCheck:
    """The result of `check_dataset`. Images are given by their index in `dataset`."""

    dataset: Dataset  # the readable images, with their splits if splitting succeeded
    unreadable: list[ImageError]
    exact_duplicates: list[list[int]]
    near_duplicates: list[list[int]]
    label_conflicts: list[list[int]]  # duplicates with different labels
    quality_issues: dict[str, list[int]]
    shortcuts: dict[str, Shortcut]  # by feature
    problems: list[str]  # errors that would stop training

    def build_report(self) -> CheckReport:
        """Convert to JSON-serializable values, with paths in place of indices."""
        manifest = self.dataset.manifest

        def get_paths(indices: list[int]) -> list[str]:
            return [str(manifest.records[index].path) for index in indices]

        def count_records(records: Sequence[ImageRecord]) -> Counts:
            class_counts = Counter(record.label for record in records)
            return {
                "photos": len(records),
                "groups": len({record.group for record in records if record.group}),
                "classes": {label: class_counts[label] for label in manifest.labels},
            }

        splits = {split: [record for record in manifest.records if record.split == split] for split in SPLITS}
        report: CheckReport = {
            **count_records(manifest.records),
            "ordered": manifest.ordered,
            "drawn": manifest.synthetic,
            "calibrated": self.dataset.calibrated,
            "unreadable": [{"path": error.name, "error": error.cause} for error in self.unreadable],
            "duplicates": list(map(get_paths, self.exact_duplicates)),
            "near_copies": list(map(get_paths, self.near_duplicates)),
            "conflicts": list(map(get_paths, self.label_conflicts)),
            "poor": {issue: get_paths(indices) for issue, indices in self.quality_issues.items()},
            "shortcuts": self.shortcuts,
            "split": {split: count_records(records) for split, records in splits.items() if records},
            "left_out": [str(record.path) for record in manifest.records if not record.split and any(splits.values())],
            "problems": self.problems,
        }
        return cast(CheckReport, {**report, **manifest.table.to_json()}) if manifest.table else report


def check_dataset(manifest: Manifest, fractions: SplitFractions, seed: int = 0) -> DatasetCheck:
    """Decode and split a dataset as training would, and collect its problems instead of raising them.

    Args:
        manifest: The labelled images.
        fractions: The train, validation and test fractions.
        seed: The seed of the split.

    Returns:
        The findings.
    """
    problems = []
    try:
        find_calibrations(manifest)
    except LeafError as error:
        problems.append(str(error))
    dataset, unreadable = decode_readable_images(manifest, _choose_size(manifest), correct_colour=not problems)
    duplicates = find_duplicates(dataset.manifest)
    if unreadable:
        problems.append(f"{len(unreadable)} image(s) cannot be read. Copy them again or remove them.")
    try:
        dataset = assign_splits(dataset, fractions, seed)
    except LeafError as error:
        problems.append(str(error))
    records = dataset.manifest.records
    clusters = _cluster_pairs(len(records), duplicates.pairs)
    quality_issues = defaultdict(list)
    for index, image in enumerate(dataset.images):
        if issue := find_quality_issue(np.asarray(image)):
            quality_issues[str(issue)].append(index)
    return DatasetCheck(
        dataset,
        unreadable,
        exact_duplicates=_cluster_pairs(len(records), duplicates.exact),
        near_duplicates=_cluster_pairs(len(records), duplicates.near),
        label_conflicts=[cluster for cluster in clusters if _has_label_conflict(dataset.manifest, cluster)],
        quality_issues=dict(quality_issues),
        shortcuts=_find_shortcuts(records),
        problems=problems,
    )


def _choose_size(manifest: Manifest) -> int:
    """Choose the decoding size from evenly spaced samples. Upscaling small images would only enlarge the cache."""
    samples = manifest.records[:: max(1, len(manifest.records) // SIZE_SAMPLE_COUNT)]
    typical_size = np.quantile([read_pixel_count(record.path) for record in samples], 0.9) ** 0.5
    return int(np.clip(np.ceil(typical_size / SIZE_STEP) * SIZE_STEP, MIN_SIZE, MAX_SIZE))


def _cluster_pairs(image_count: int, pairs: Pairs) -> list[list[int]]:
    component_ids = find_connected_components(image_count, pairs)
    clusters = defaultdict(list)
    for index in np.unique(pairs).tolist():
        clusters[component_ids[index]].append(index)
    return list(clusters.values())


def _has_label_conflict(manifest: Manifest, cluster: list[int]) -> bool:
    """In a time series, frames around a state transition are near duplicates, so only identical files conflict."""
    labels: dict[str, set[str]] = defaultdict(set)
    for record in (manifest.records[index] for index in cluster):
        labels[record.digest if manifest.ordered and record.time else ""].add(record.label)
    return any(len(distinct) > 1 for distinct in labels.values())


def _find_shortcuts(records: Sequence[ImageRecord]) -> dict[str, Shortcut]:
    cameras = [record.camera or str(read_tags(record.path).get(ExifTags.Base.Model) or "") for record in records]
    camera_indices = {camera: index for index, camera in enumerate(dict.fromkeys(cameras))}
    features: dict[str, list[float | None]] = {
        "date": [(record.time - datetime(2020, 1, 1)).total_seconds() if record.time else None for record in records],
        "camera": [camera_indices[camera] for camera in cameras],  # a missing camera tag is a value too
    }
    return {name: shortcut for name, values in features.items() if (shortcut := _score_shortcut(records, values))}


def _score_shortcut(records: Sequence[ImageRecord], values: Sequence[float | None]) -> Shortcut | None:
    """Return None if too few records have a value, or if the values, labels or groups are constant."""
    indices = [index for index, value in enumerate(values) if value is not None]
    feature = np.array([[values[index]] for index in indices])
    labels = np.array([records[index].label for index in indices])
    groups = np.array([records[index].group or str(index) for index in indices])
    if len(indices) < SHORTCUT_MIN_IMAGES or min(len(np.unique(column)) for column in (feature, labels, groups)) < 2:
        return None
    folds = GroupKFold(min(SHORTCUT_FOLD_COUNT, len(set(groups))), shuffle=True, random_state=0)
    tree = DecisionTreeClassifier(min_samples_leaf=3, max_depth=32, random_state=0)
    accuracy = float(np.mean(cross_val_predict(tree, feature, labels, groups=groups, cv=folds) == labels))
    baseline = max(Counter(labels).values()) / len(labels)
    is_predictive = accuracy - baseline >= SHORTCUT_THRESHOLD * (1 - baseline)
    return Shortcut(accuracy=accuracy, guessing=baseline, predicts=is_predictive)
