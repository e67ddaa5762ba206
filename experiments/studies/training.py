"""Train a study's runs in sequence, after checking their initial weights and estimating their duration."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain
from pathlib import Path
from timeit import repeat

import jax
import numpy as np
from scipy.special import softmax

from experiments.studies.records import StudyMetrics
from experiments.studies.trials import Trial, VariantTrials, get_leaky_test_indices, open_leaky_dataset
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.metrics import format_count
from leaf_jax.evaluation.predictions import Predictions, is_scored
from leaf_jax.models.network import NetworkConfig, initialize
from leaf_jax.reporting.report import write_report
from leaf_jax.runs.checkpoints import is_trained
from leaf_jax.runs.directory import RunConfig, lock_run_directory, read_metrics, update_metrics
from leaf_jax.training.epoch import BATCH_STATS_SAMPLE_COUNT, TrainingJob
from leaf_jax.training.inference import INFERENCE_BATCH_SIZE, compute_logits_and_features
from leaf_jax.training.initialization import load_initial_variables
from leaf_jax.training.trainer import train_run

logger = logging.getLogger(__name__)
STEP_COST, FROZEN_STEP_COST = 3.0, 2.0  # per training image, relative to a forward pass
COMPILE_COST = 5.0  # per input size, relative to compiling the forward pass
OVERHEAD_SECONDS = 4.0  # to save, evaluate and report one run


def check_initial_weights(variants: Sequence[VariantTrials]) -> None:
    """Load the initial weights of all `variants` before training, so that a missing file fails early."""
    errors: dict[str, str] = {}
    for item in variants:
        plan, dataset = item.first_trial.plan, item.first_trial.dataset
        if plan.weights and not all(is_trained(trial.directory) for trial in item.trials):
            config = RunConfig(plan.model, plan.network, plan.recipe, plan.size, weights=plan.weights)
            try:
                load_initial_variables(config, dataset.manifest.labels)
            except LeafError as error:
                errors[item.name] = str(error)
    if errors:
        runnable = dict.fromkeys(item.name for item in variants if item.name not in errors)
        reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(errors.values()))
        remedy = f"\nTo run the others, add --only {','.join(runnable)}" if runnable else ""
        raise LeafError(
            f"Nothing was trained, since {', '.join(errors)} cannot load initial weights:{reasons}\n"
            f"In a study, a --weights file applies to the backbone of --model, or else of the paper's network.{remedy}"
        )


def train_variants(variants: Sequence[VariantTrials]) -> dict[Path, str]:
    """Train the unfinished runs of `variants`. A run that fails does not stop the others.

    Returns:
        The error message of each failed run, by run directory.
    """
    # Interleave the variants, so that one that fails does so early.
    named_trials = ([(item.name, trial) for trial in item.trials] for item in variants)
    unique = {trial.directory: (name, trial) for name, trial in chain.from_iterable(zip(*named_trials, strict=True))}
    pending = [(name, trial) for name, trial in unique.values() if not _is_finished(trial.directory)]
    logger.info("%s, of which %d finished earlier.", format_count(len(unique), "run"), len(unique) - len(pending))
    networks = [trial.plan.network for _, trial in pending]
    estimates = [_estimate_seconds(trial, trial.plan.network in networks[:i]) for i, (_, trial) in enumerate(pending)]
    failures, start = {}, time.monotonic()
    for i, (name, trial) in enumerate(pending):
        correction = (time.monotonic() - start) / sum(estimates[:i]) if i else 1.0
        minutes = max(1, round(correction * sum(estimates[i:]) / 60))
        remaining = f"{minutes} min" if minutes < 100 else f"{minutes / 60:.1f} h"
        message = "About %s remaining. Run %d of %d: %s, seed %d, in %s"
        logger.info(message, remaining, i + 1, len(pending), name, trial.seed, trial.directory)
        try:
            _run_trial(trial)
        except LeafError as error:
            failures[trial.directory] = str(error)
            logger.warning("%s failed: %s", name, error)
    return failures


def _is_finished(directory: Path) -> bool:
    return is_scored(directory) and "study" in read_metrics(directory)


def _run_trial(trial: Trial) -> None:
    plan, directory, multiplicity = trial.plan, trial.directory, trial.leaky_multiplicity
    leaky_context = open_leaky_dataset(trial.dataset, multiplicity, plan.recipe.augmentation)
    with leaky_context if multiplicity else nullcontext(trial.dataset) as dataset:
        fit = partial(train_run, network=plan.network, weights=plan.weights, teacher=trial.teacher, seed=trial.seed)
        run = fit(dataset, directory, plan.model, plan.recipe)
        with lock_run_directory(directory):
            write_report(run, dataset)
            metrics = StudyMetrics()
            if multiplicity:
                indices = get_leaky_test_indices(dataset)
                logits, _ = compute_logits_and_features(plan.network, run.variables, dataset.images, indices)
                predictions = Predictions(dataset.manifest, indices, softmax(logits, 1))
                metrics["own_split_accuracy"] = predictions.compute_scores()["accuracy"]
            update_metrics(directory, study=metrics)


def _estimate_seconds(trial: Trial, is_compiled: bool) -> float:
    """Extrapolate a run's duration from timing the forward pass, which validation has to compile in any case."""
    plan, dataset = trial.plan, trial.dataset
    compile_seconds, image_seconds = _time_forward_pass(plan.network, plan.size)
    stages = TrainingJob(dataset, plan.network, plan.recipe, trial.seed).list_stages()
    step_pixels, validation_pixels = np.array([(stage.mean_pixel_count, stage.size**2) for stage in stages]).T
    step_costs = np.array([FROZEN_STEP_COST if stage.recipe.frozen_stride else STEP_COST for stage in stages])
    image_count = len(dataset.manifest.get_indices("train")) * max(trial.leaky_multiplicity, 1)
    sample_count = max(image_count * plan.recipe.passes, plan.recipe.minimum_steps * plan.recipe.batch)
    forward_count = min(sample_count, BATCH_STATS_SAMPLE_COUNT) + len(dataset.manifest.get_indices("validation"))
    cost = np.sum(step_costs * sample_count * step_pixels + forward_count * validation_pixels) / plan.size**2
    compilation = 0 if is_compiled else COMPILE_COST * compile_seconds * len(set(stages))
    return float(image_seconds * cost + OVERHEAD_SECONDS + compilation)


@cache
def _time_forward_pass(network: NetworkConfig, size: int) -> tuple[float, float]:
    """Return the seconds to compile, and the seconds per image of a batch."""
    variables, images = jax.device_put(initialize(network)), np.zeros((INFERENCE_BATCH_SIZE, size, size, 3), np.uint8)
    first, *rest = repeat(lambda: compute_logits_and_features(network, variables, images), repeat=3, number=1)
    return max(first - min(rest), 0), min(rest) / INFERENCE_BATCH_SIZE
