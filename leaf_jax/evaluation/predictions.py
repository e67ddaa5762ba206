"""A run's predictions on its held-out splits: computing, storing and loading them."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from zipfile import BadZipFile

import numpy as np
from scipy.special import softmax

from leaf_jax.data.manifest import Dataset, ImageRecord, Manifest, Split
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.confidence import fit_temperature
from leaf_jax.evaluation.metrics import Probabilities, Scores, Targets, compute_scores
from leaf_jax.evaluation.statistics import Correct
from leaf_jax.runs.directory import Run, read_metrics, update_metrics
from leaf_jax.storage import write_atomically, write_csv
from leaf_jax.training.inference import compute_logits_and_features

FORMAT_VERSION = 1
PREDICTIONS_FILE, PROBABILITIES_FILE = "predictions.csv", "probabilities.npz"
HELD_OUT_SPLITS: tuple[Split, ...] = ("validation", "test")


@dataclass(frozen=True)
class Predictions:
    """A model's probabilities for some records of a manifest."""

    manifest: Manifest
    indices: np.ndarray  # of the records in the manifest
    probabilities: Probabilities

    @property
    def records(self) -> list[ImageRecord]:
        return [self.manifest.records[index] for index in self.indices]

    @property
    def groups(self) -> list[str | None]:
        return [record.group for record in self.records]

    @property
    def targets(self) -> Targets:
        return self.manifest.get_targets()[self.indices]

    @property
    def predicted(self) -> Targets:
        return self.probabilities.argmax(1)

    @property
    def correct(self) -> Correct:
        return self.predicted == self.targets

    def compute_scores(self) -> Scores:
        """Compute the metrics of these predictions."""
        return compute_scores(self.manifest.labels, self.targets, self.probabilities, self.groups)


def get_reported_split(manifest: Manifest) -> Literal["validation", "test"]:
    """Return the split whose scores are reported: test, or validation if `manifest` has no test split."""
    return "test" if len(manifest.get_indices("test")) else "validation"


def score_run(run: Run, dataset: Dataset | None = None) -> None:
    """Write `predictions.csv`, `probabilities.npz`, and the `temperature`, `validation` and `test` of `metrics.json`.

    Args:
        run: A trained run.
        dataset: The run's dataset, if it is already decoded.
    """
    manifest, images = run.index, (dataset or run.dataset()).images
    indices = {split: manifest.get_indices(split) for split in HELD_OUT_SPLITS if len(manifest.get_indices(split))}
    logits = {
        split: compute_logits_and_features(run.config.network, run.variables, images, indices[split])[0]
        for split in indices
    }
    temperature = 1.0
    if "validation" in indices:
        temperature = fit_temperature(logits["validation"], manifest.get_targets()[indices["validation"]])
    probabilities = {split: softmax(logits[split] / temperature, axis=1) for split in indices}
    parts = {(split,): Predictions(manifest, indices[split], probabilities[split]) for split in indices}
    scores = {split: parts[(split,)].compute_scores() for split in indices}
    write_predictions(run.folder / PREDICTIONS_FILE, manifest.labels, ["side"], parts)
    np.savez(archive := io.BytesIO(), allow_pickle=False, format_version=FORMAT_VERSION, **probabilities)
    write_atomically(run.folder / PROBABILITIES_FILE, archive.getvalue())
    update_metrics(run.folder, temperature=temperature, **scores)  # last, since it marks the run as scored


def is_scored(run_directory: Path) -> bool:
    """Return whether `score_run` has completed in `run_directory`."""
    return (run_directory / PROBABILITIES_FILE).is_file() and "temperature" in read_metrics(run_directory)


def load_predictions(run_directory: Path, manifest: Manifest, split: Split) -> Predictions:
    """Load the predictions that `score_run` stored in `run_directory` for one `split` of `manifest`."""
    path = run_directory / PROBABILITIES_FILE
    try:
        with np.load(path) as stored:
            if stored["format_version"] > FORMAT_VERSION:
                raise LeafError(f"{path} has a newer format than this leaf-jax reads. Upgrade leaf-jax.")
            return Predictions(manifest, manifest.get_indices(split), stored[split])
    except (FileNotFoundError, BadZipFile, EOFError, KeyError, ValueError) as error:
        raise LeafError(f"{path} is missing or damaged. Delete it and repeat the training command.") from error


def write_predictions[Key: tuple[object, ...]](
    path: Path, labels: Sequence[str], key_columns: Sequence[str], parts: Mapping[Key, Predictions]
) -> None:
    """Write a CSV with one row for each prediction.

    Args:
        path: The output file.
        labels: The class names. Each gets a probability column.
        key_columns: The names of the columns that identify a part, such as its split or its fold.
        parts: The predictions, by their values of `key_columns`.
    """
    header = ["path", *key_columns, "group", "label", "predicted", "confidence", *(f"p({label})" for label in labels)]
    rows = []
    for key, part in parts.items():
        probabilities = part.probabilities.astype(float).round(6).tolist()
        for record, predicted, row in zip(part.records, part.predicted, probabilities, strict=True):
            rows.append([record.path, *key, record.group, record.label, labels[predicted], max(row), *row])
    write_csv(path, header, rows)
