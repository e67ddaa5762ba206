"""A variant's results over its seeds and folds: scores, out-of-fold predictions, and file size and latency."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from experiments.studies.records import DeploymentMetrics
from experiments.studies.trials import Trial, VariantTrials
from leaf_jax.data.cache import get_cache_directory
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.metrics import Scores
from leaf_jax.evaluation.predictions import Predictions, write_predictions
from leaf_jax.evaluation.statistics import compute_accuracy_interval, compute_paired_p_value
from leaf_jax.runs.directory import Run, load_run, lock_run_directory, read_metrics, update_metrics

logger = logging.getLogger(__name__)


class VariantResult(VariantTrials):
    """A trained variant. Folds are pooled, so each image has one prediction per seed; scores are means over seeds."""

    @cached_property
    def pooled(self) -> list[Predictions]:
        """The held-out predictions of all folds, by seed."""
        return [_pool_predictions(folds) for folds in self.by_seed]

    @cached_property
    def seed_scores(self) -> list[Scores]:
        return [predictions.compute_scores() for predictions in self.pooled]

    @cached_property
    def correct_counts(self) -> np.ndarray:
        """For each image, the number of seeds that classify it correctly."""
        return np.sum([predictions.correct for predictions in self.pooled], axis=0)

    @cached_property
    def interval(self) -> tuple[float, float]:
        return compute_accuracy_interval(self.correct_counts / len(self.by_seed), self.pooled[0].groups)

    @property
    def seed_std(self) -> float | None:
        return _compute_std([scores["accuracy"] for scores in self.seed_scores])

    @property
    def fold_std(self) -> float | None:
        by_fold = zip(*self.by_seed, strict=True)
        return _compute_std([fmean(trial.predictions.correct.mean() for trial in trials) for trials in by_fold])

    def average_score(self, key: str) -> float:
        """Average the score `key` over the seeds."""
        return fmean(cast(Any, scores)[key] for scores in self.seed_scores)

    def average_class_score(self, label: str, key: str) -> float | None:
        """Average the score `key` of class `label` over the seeds. None if any seed leaves it undefined."""
        values = [cast(Any, scores["per_class"][label])[key] for scores in self.seed_scores]
        return None if None in values else fmean(values)

    def average_metric(self, section: str, key: str) -> float | None:
        """Average `key` in the metrics' `section` over the runs that have it."""
        sections: list[Any] = [read_metrics(trial.directory).get(section, {}) for trial in self.trials]
        values = [metrics[key] for metrics in sections if key in metrics]
        return fmean(values) if values else None

    def compute_p_value(self, baseline: VariantResult) -> float:
        """Run the paired test against `baseline`."""
        return compute_paired_p_value(baseline.correct_counts, self.correct_counts, self.pooled[0].groups)


def _pool_predictions(folds: Sequence[Trial]) -> Predictions:
    indices = np.concatenate([trial.predictions.indices for trial in folds])
    probabilities = np.concatenate([trial.predictions.probabilities for trial in folds])
    return Predictions(folds[0].dataset.manifest, indices, probabilities)


def _compute_std(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def write_out_of_fold_predictions(result: VariantResult, directory: Path) -> None:
    """Write `predictions-<variant>.csv` in `directory`: one row per image and seed of `result`, with folds from 1."""
    labels = result.first_trial.dataset.manifest.labels
    parts = {(trial.seed, fold): trial.predictions for folds in result.by_seed for fold, trial in enumerate(folds, 1)}
    write_predictions(directory / f"predictions-{result.name}.csv", labels, ["seed", "fold"], parts)


def measure_deployment(trial: Trial) -> DeploymentMetrics:
    """Measure the float32 ONNX file of `trial`, and cache the result in the run's metrics.

    Returns:
        Its size and latency; empty if the network cannot be converted, so that the other tables are still written.
    """
    with lock_run_directory(trial.directory):
        if "deployment" not in read_metrics(trial.directory):
            try:
                update_metrics(trial.directory, deployment=_measure_onnx(load_run(trial.directory)))
            except LeafError as error:
                logger.warning("Cannot measure the size and latency of %s: %s", trial.plan.model, error)
        return cast(DeploymentMetrics, read_metrics(trial.directory).get("deployment", {}))


def _measure_onnx(run: Run) -> DeploymentMetrics:
    """Run only the conversion, which takes seconds; most of an export is the quantization search."""
    from leaf_jax.export.conversion import convert_network
    from leaf_jax.export.onnx.serialization import serialize_onnx
    from leaf_jax.export.validation import measure_latency_ms

    size = run.config.size
    graph, info = convert_network(run.config.network, run.variables, size), ModelInfo("", run.index.labels, size)
    with TemporaryDirectory(dir=get_cache_directory("scratch")) as directory:
        path = Path(directory, "model.onnx")
        byte_count = path.write_bytes(serialize_onnx(graph, info))
        predictor = Predictor(path, threads=1)
    image = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    return {"bytes": byte_count, "latency_ms": measure_latency_ms(predictor, image)}
