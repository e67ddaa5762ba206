"""Score a model on a labelled dataset, in the runtime that deploys it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, cast

import numpy as np

from leaf_jax.concurrency import map_in_threads
from leaf_jax.data.cache import decode_images
from leaf_jax.data.duplicates.provenance import find_seen_images, record_seen_images
from leaf_jax.data.grouping import find_groups
from leaf_jax.data.manifest import MANIFEST_FILE, Manifest, load_known_records
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.table_options import ColumnsJson, TableOptions
from leaf_jax.device.calibration import Calibration
from leaf_jax.device.labels import match_label
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor
from leaf_jax.device.quality import find_quality_issue
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.metrics import Scores, compute_scores
from leaf_jax.evaluation.predictors import open_predictor
from leaf_jax.evaluation.tracking import TrackingScores, score_tracking


class Evaluation(Scores):
    """The result of `evaluate`, and the output of `leaf-jax evaluate --json`."""

    seen: int  # images that the model was trained or validated on
    unsure: int  # predictions below the model's confidence threshold
    drawn: bool  # the model's training images or these images are synthetic
    tracking: TrackingScores | None  # for ordered labels with timestamps
    columns: NotRequired[ColumnsJson]  # this and `encoding` only for a table
    encoding: NotRequired[str | None]


def evaluate(
    model: Path | str,
    folder: Path | str,
    calibration: Calibration | Path | None = None,
    include_seen: bool = False,
    **table_options: Any,
) -> Evaluation:
    """Score a model on the images that it was neither trained nor validated on.

    Args:
        model: An `.onnx` or `.tflite` file, or a run directory. A run with no export is evaluated in JAX.
        folder: A directory of labelled images, or a table that lists them.
        calibration: Used in place of each image's `calibration.json`.
        include_seen: Whether to score the training and validation images too.
        **table_options: The fields of `TableOptions`.

    Returns:
        The metrics, as a JSON-serializable dict.
    """
    predictor = open_predictor(model, calibration, threads=1)
    manifest = _map_to_model_labels(build_manifest(Path(folder), TableOptions(**table_options)), predictor)
    info = predictor.info
    dataset = decode_images(manifest, info.size, correct_colour=False)
    is_seen = find_seen_images(_load_provenance(predictor), dataset.manifest.records)
    indices = np.flatnonzero(include_seen | ~is_seen)
    if not len(indices):
        raise LeafError(
            f"The model was trained or validated on all {len(is_seen)} images in {folder}, so its scores would be "
            "biased. Use new images, or pass --include-seen."
        )

    def classify_image(index: int) -> tuple[np.ndarray, bool]:
        image = dataset.images[index]
        is_usable = info.ordered and find_quality_issue(image) is None
        return predictor.compute_probabilities(predictor.correct_colour(image, manifest.records[index].path)), is_usable

    probabilities, usable = map(np.array, zip(*map_in_threads(classify_image, indices.tolist()), strict=True))
    records = [manifest.records[index] for index in indices]
    result: Evaluation = {
        **compute_scores(
            info.labels, manifest.get_targets()[indices], probabilities, [record.group for record in records]
        ),
        "seen": int(is_seen.sum()),
        "unsure": int((probabilities.max(1) < info.unsure_below).sum()),
        "drawn": info.synthetic or manifest.synthetic,
        "tracking": score_tracking(records, probabilities, info, usable) or None,
    }
    return cast(Evaluation, {**result, **manifest.table.to_json()}) if manifest.table else result


def _map_to_model_labels(manifest: Manifest, predictor: Predictor) -> Manifest:
    """Match labels by name, since a dataset may have only some of the model's classes, and assign groups."""
    labels = predictor.info.labels
    spellings = {label: match_label(label, labels) for label in {record.label for record in manifest.records}}
    if unknown := sorted(label for label, match in spellings.items() if match is None):
        raise LeafError(
            f"{predictor.file} does not know {', '.join(unknown)}. Its labels are {', '.join(labels)}. "
            "Rename or remove those classes."
        )
    records = (
        replace(record, label=str(spellings[record.label]), group=group)
        for record, group in zip(manifest.records, find_groups(manifest), strict=True)
    )
    return replace(manifest, records=tuple(records), labels=labels)


def _load_provenance(predictor: Predictor) -> ModelInfo:
    """A model file of format 1 stores only file digests. Inside its run, add the content hashes of those files."""
    info, run_directory = predictor.info, predictor.file.resolve().parent.parent
    if info.seen_content or not (run_directory / MANIFEST_FILE).is_file():
        return info
    seen = [record for record in load_known_records(run_directory) if info.has_seen(record.digest)]
    return replace(record_seen_images(info, seen), seen=info.seen)
