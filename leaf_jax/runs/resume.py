"""Restores a stored run's own split and recipe for resuming, even where a new run would get different ones."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.cache import compute_fingerprint, find_calibrations
from leaf_jax.data.duplicates.content_hash import add_content_hashes
from leaf_jax.data.duplicates.detection import find_duplicates
from leaf_jax.data.grouping import find_groups
from leaf_jax.data.manifest import MANIFEST_FILE, SPLITS, Dataset, Manifest, format_relative_path, load_manifest
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.errors import LeafError
from leaf_jax.runs.directory import RunConfig, fingerprint_split, is_run_directory
from leaf_jax.training.recipes import Recipe

logger = logging.getLogger(__name__)

# Fields of the presets that changed after format 1: (stored value, current value).
REVISED_VALUES = {
    "early_share": (0.75, 0.625),
    "epsilon_in_sqrt": (True, False),
    "full_size_interval": (0, 4),
    "text_probability": (0.0, 0.5),
}


def restore_recipe(requested: Recipe, stored: RunConfig) -> Recipe:
    """Return the recipe with which a command resumes a run.

    Args:
        requested: The recipe that the command gives a new run.
        stored: The config of the run to resume.

    Returns:
        `requested`, with the stored values of the fields whose presets have changed since format 1.
    """
    if stored.split:
        return requested
    augmentation = _revert_revisions(requested.augmentation, stored.recipe.augmentation)
    return replace(_revert_revisions(requested, stored.recipe), augmentation=augmentation)


def _revert_revisions[Config: (Recipe, Augmentation)](requested: Config, stored: Config) -> Config:
    reverted: dict[str, Any] = {
        name: old
        for name, (old, new) in REVISED_VALUES.items()
        if (getattr(stored, name, None), getattr(requested, name, None)) == (old, new)
    }
    return replace(requested, **reverted)


def restore_split(dataset: Dataset, directory: Path, stored: RunConfig, fractions: SplitFractions) -> Dataset:
    """Give the images of a command the groups and splits that a run recorded for them.

    Args:
        dataset: The images as they are read now, which may have moved.
        directory: The run's directory.
        stored: Its config.
        fractions: The requested split fractions.

    Returns:
        The split dataset, with the fingerprint that the run recorded.

    Raises:
        LeafError: The images, their labels, groups or calibration, or `fractions` are not the run's.
    """
    manifest, recorded = dataset.manifest, load_manifest(directory / MANIFEST_FILE)
    mismatch = LeafError(f"{directory} has a run that differs in its images or their split. Choose another --out.")
    if _list_relative_paths(manifest) != _list_relative_paths(recorded):
        raise mismatch
    pairs = list(zip(recorded.records, manifest.records, strict=True))
    restored = replace(
        manifest, records=tuple(replace(old, path=new.path) for old, new in pairs), ordered=recorded.ordered
    )
    fingerprints = [dataset.fingerprint, *([] if stored.split else _list_format_1_fingerprints(dataset, recorded))]
    fingerprint = next(
        (value for value in fingerprints if fingerprint_split(value, restored) == stored.fingerprint), None
    )
    if fingerprint is None:
        raise mismatch
    if not stored.split:
        has_fixed_splits = (
            stored.teacher or is_run_directory(stored.weights) or any(record.split for record in manifest.records)
        )
        if not (has_fixed_splits or _has_fractions(recorded, fractions)):
            raise mismatch
        _warn_about_leakage(manifest, restored, directory)
        restored = replace(restored, records=add_content_hashes(restored.records))
    return replace(dataset, manifest=restored, fingerprint=fingerprint)


def _list_relative_paths(manifest: Manifest) -> list[str]:
    return [format_relative_path(record.path, manifest.root) for record in manifest.records]


def _list_format_1_fingerprints(dataset: Dataset, recorded: Manifest) -> list[str]:
    """Format 1 recognized fewer time formats and group columns, so take those fields from `recorded`."""
    manifest, inferred_groups = dataset.manifest, set(_list_relative_paths(recorded))
    pairs = list(zip(recorded.records, manifest.records, strict=True))
    timed = [replace(new, time=old.time) for old, new in pairs]
    grouped = [
        replace(new, time=old.time, group=None if old.group in inferred_groups else old.group) for old, new in pairs
    ]
    calibrations = find_calibrations(manifest, correct_colour=dataset.calibrated)
    return [
        compute_fingerprint(replace(manifest, records=tuple(records)), calibrations) for records in (timed, grouped)
    ]


def _has_fractions(manifest: Manifest, fractions: SplitFractions) -> bool:
    """Format 1 did not record the requested fractions. Whole groups and rounding by class bound the deviation."""
    counts = Counter(record.split for record in manifest.records)
    largest_group = max(Counter(record.group for record in manifest.records).values())
    tolerance = largest_group * len(manifest.labels) + counts[None]
    return all(
        bool(counts[split]) == bool(fraction) and abs(counts[split] - fraction * len(manifest.records)) <= tolerance
        for split, fraction in zip(SPLITS, fractions, strict=True)
    )


def _warn_about_leakage(current: Manifest, restored: Manifest, directory: Path) -> None:
    groups = find_groups(current, find_duplicates(current).pairs)
    trained = {groups[index] for index in restored.get_indices("train")}
    if leaked := sum(groups[index] in trained for split in SPLITS[1:] for index in restored.get_indices(split)):
        logger.warning(
            "%s keeps its stored split, in which %d held-out image(s) share a source or a group with training images, "
            "so its scores are inflated. Train into another --out for a split without them.",
            directory,
            leaked,
        )
