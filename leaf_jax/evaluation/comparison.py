"""A paired comparison of two runs, on the images that both held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from leaf_jax.data.duplicates.content_hash import match_hashes, parse_hashes
from leaf_jax.data.duplicates.provenance import find_earlier_splits
from leaf_jax.data.grouping import find_connected_components
from leaf_jax.data.manifest import MANIFEST_FILE, ImageRecord, Manifest, Split, load_manifest
from leaf_jax.device.labels import match_label
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.predictions import HELD_OUT_SPLITS, load_predictions
from leaf_jax.evaluation.statistics import compute_accuracy_interval, compute_paired_p_value, encode_groups
from leaf_jax.runs.directory import load_run_records


class RunAccuracy(TypedDict):
    """One run's result on the compared images."""

    path: str
    accuracy: float
    interval: list[float]
    only_correct: int  # images that this run classifies correctly and the other does not


class Comparison(TypedDict):
    """The output of `leaf-jax compare --json`."""

    runs: list[RunAccuracy]
    count: int
    groups: int
    difference: float  # the second run's accuracy minus the first's
    p_value: float
    validation_count: int  # compared images that are in the validation split of either run
    excluded_trained: int  # matched images that a run or one of its ancestors trained on
    excluded_label_mismatch: int  # matched images whose true label differs between the runs
    synthetic: bool


@dataclass(frozen=True)
class _ScoredRun:
    manifest: Manifest
    records: Sequence[ImageRecord]  # the manifest's, with content hashes
    inherited: Sequence[ImageRecord]
    correct: dict[int, bool]  # by record index, for the selected splits


def compare_runs(first: Path, second: Path, splits: Sequence[Split] = HELD_OUT_SPLITS) -> Comparison:
    """Test whether two runs differ in accuracy, from their stored predictions.

    Args:
        first: A scored run's directory.
        second: Another. Its images may have other paths or encodings, and its labels another order.
        splits: The held-out splits to take images from.

    Returns:
        The accuracies and the paired test, over the images that are in `splits` of both runs.
    """
    runs = _load_scored_run(first, splits), _load_scored_run(second, splits)
    pairs = _match_records(runs[0].records, runs[1].records)
    pairs = pairs[[index in runs[0].correct and other in runs[1].correct for index, other in pairs.tolist()]]
    records = np.array([[runs[0].records[index], runs[1].records[other]] for index, other in pairs]).reshape(-1, 2)
    is_trained = _find_trained(records.ravel().tolist(), runs).reshape(-1, 2).any(1)
    spellings = {label: match_label(label, runs[1].manifest.labels) for label in runs[0].manifest.labels}
    is_mismatch = ~is_trained & np.array([spellings[one.label] != other.label for one, other in records], bool)
    is_included = ~is_trained & ~is_mismatch
    if not is_included.any():
        raise LeafError(
            f"{first} and {second} have no {' or '.join(splits)} image in common to compare ({is_trained.sum()} "
            f"excluded as training images, {is_mismatch.sum()} for different labels). Train both on the same data with "
            "the same --seed and --split, or run `leaf-jax evaluate` on new images."
        )
    pairs, records = pairs[is_included], records[is_included]
    correct = np.array([[runs[0].correct[index], runs[1].correct[other]] for index, other in pairs]).T
    groups = _merge_groups(records)
    return Comparison(
        runs=[
            RunAccuracy(
                path=str(path),
                accuracy=float(own.mean()),
                interval=list(compute_accuracy_interval(own, groups)),
                only_correct=int((own & ~other).sum()),
            )
            for path, own, other in zip((first, second), correct, correct[::-1], strict=True)
        ],
        count=len(pairs),
        groups=len(set(groups)),
        difference=float(correct[1].mean() - correct[0].mean()),
        p_value=compute_paired_p_value(correct[0], correct[1], groups),
        validation_count=sum(any(record.split == "validation" for record in pair) for pair in records),
        excluded_trained=int(is_trained.sum()),
        excluded_label_mismatch=int(is_mismatch.sum()),
        synthetic=any(run.manifest.synthetic for run in runs),
    )


def _load_scored_run(directory: Path, splits: Sequence[Split]) -> _ScoredRun:
    known, manifest = load_run_records(directory), load_manifest(directory / MANIFEST_FILE)
    correct: dict[int, bool] = {}
    for split in splits:
        if len(indices := manifest.get_indices(split)):
            correct.update(zip(indices.tolist(), load_predictions(directory, manifest, split).correct, strict=True))
    return _ScoredRun(manifest, known[: len(manifest.records)], known[len(manifest.records) :], correct)


def _match_records(first: Sequence[ImageRecord], second: Sequence[ImageRecord]) -> np.ndarray:
    """Return one-to-one pairs of indices: by file digest, and then by content hash. Duplicates count once."""
    by_digest = {record.digest: index for index, record in enumerate(second)}
    matches = {by_digest[record.digest]: index for index, record in enumerate(first) if record.digest in by_digest}
    hashes = (parse_hashes([record.content_hash for record in records]) for records in (first, second))
    for index, other in enumerate(match_hashes(*hashes).tolist()):
        if other >= 0 and first[index].digest not in by_digest:
            matches.setdefault(by_digest[second[other].digest], index)
    return np.array([(index, other) for other, index in matches.items()], int).reshape(-1, 2)


def _find_trained(records: Sequence[ImageRecord], runs: Sequence[_ScoredRun]) -> np.ndarray:
    """Inherited records are searched separately, or a record's exact match with itself would hide them."""
    sources = [source for run in runs for source in (run.records, run.inherited)]
    return np.array([[split == "train" for split in find_earlier_splits(records, one)] for one in sources], bool).any(0)


def _merge_groups(records: np.ndarray) -> np.ndarray:
    """Return a group index for each pair of records, so that images grouped in either run stay in one group."""
    first, second = (encode_groups([record.group for record in column], len(records)) for column in records.T)
    return find_connected_components(2 * len(records), np.stack([first, len(records) + second], 1))[first]
