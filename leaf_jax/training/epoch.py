"""One epoch: train, recompute the BatchNorm statistics, validate. All randomness derives from (seed, epoch index)."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from numpy.typing import ArrayLike
from scipy.special import log_softmax, softmax

from leaf_jax.data.loader import generate_batches, oversample_rare_classes, sample_batch_indices
from leaf_jax.data.manifest import Dataset
from leaf_jax.data.transforms import Batch
from leaf_jax.errors import LeafError
from leaf_jax.models.network import STRIDE, NetworkConfig, Variables
from leaf_jax.ops.mode import get_fast_inference_mode, get_training_mode
from leaf_jax.runs.schemas import EpochSummary
from leaf_jax.training.inference import compute_logits_and_features
from leaf_jax.training.optimizers import compute_learning_rates
from leaf_jax.training.recipes import Recipe
from leaf_jax.training.sharding import build_mesh, get_host_slice, shard_batch
from leaf_jax.training.step import StepMetrics, TrainState, compute_batch_stats, train_step

BATCH_STATS_SAMPLE_COUNT = 128  # augmented samples over which the BatchNorm statistics are averaged
TEACHER_WEIGHT = 0.8  # of the teacher's probabilities in a distillation target; the label has the remainder


class Stage(NamedTuple):
    """The settings of one epoch."""

    step_sizes: tuple[int, ...]  # the input sizes that the steps cycle through
    recipe: Recipe

    @property
    def size(self) -> int:
        """The input size of an epoch's last step, of its BatchNorm statistics and of its validation."""
        return self.step_sizes[-1]

    @property
    def mean_pixel_count(self) -> int:
        return sum(size**2 for size in self.step_sizes) // len(self.step_sizes)

    def get_step_sizes(self, step_count: int) -> np.ndarray:
        """Return the input size of each of `step_count` steps, aligned so that the last step ends a cycle."""
        return np.take(self.step_sizes, np.arange(-step_count, 0), mode="wrap")


@dataclass(frozen=True)
class TrainingJob:
    """The inputs of training that stay constant across epochs."""

    dataset: Dataset  # with its splits assigned
    network: NetworkConfig
    recipe: Recipe
    seed: int
    teacher: Callable[[Batch], np.ndarray] | None = None  # returns logits, in the order of the dataset's labels

    def list_stages(self) -> list[Stage]:
        """Return the stage of each epoch. The last one always has the full input size."""
        recipe, full = self.recipe, self.dataset.images.shape[1]
        reduced = min(full, max(round(full * recipe.early_scale / STRIDE), 2) * STRIDE)
        early_count = min(round(recipe.epochs * recipe.early_share), recipe.epochs - 1)
        early_sizes = (reduced,) * (recipe.full_size_interval - 1) + (full if recipe.full_size_interval else reduced,)
        early, late = Stage(early_sizes, replace(recipe, frozen_stride=0)), Stage((full,), recipe)
        return [early] * early_count + [late] * (recipe.epochs - early_count)


def _load_host_batches(
    job: TrainingJob, indices: np.ndarray, size: int | np.ndarray, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield this host's slice of each augmented batch. `indices` has the shape (steps, batch)."""
    local, seeds = get_host_slice(job.recipe.batch), rng.integers(2**63, size=indices.shape)
    return generate_batches(job.dataset.images, indices[:, local], seeds[:, local], size, job.recipe.augmentation)


def _derive_dropout_keys(seed: int, epoch_index: int, step_count: int) -> np.ndarray:
    """Return one raw PRNG key per step. They are independent of the NumPy stream that samples the batches."""
    return np.asarray(jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), epoch_index), step_count))


def _compute_soft_targets(job: TrainingJob, images: Batch, labels: np.ndarray) -> np.ndarray:
    class_count, smoothing = job.network.classes, job.recipe.label_smoothing
    targets = (1 - smoothing) * np.eye(class_count)[labels] + smoothing / class_count
    if job.teacher:
        targets += TEACHER_WEIGHT * (softmax(job.teacher(images), axis=1) - targets)
    return targets.astype(np.float32)


def check_memory(job: TrainingJob, state: TrainState, stage: Stage) -> None:
    """Compile the step of `job` for `state` and `stage`, and raise `LeafError` if it would not fit in memory.

    The operating system would otherwise kill the process without a message.
    """
    mesh, local_size = build_mesh(job.recipe.batch), job.recipe.batch // jax.process_count()
    images = shard_batch(np.zeros((local_size, stage.size, stage.size, 3), np.uint8), mesh)
    targets = shard_batch(np.zeros((local_size, job.network.classes), np.float32), mesh)
    inputs = images, targets, np.float32(0), _derive_dropout_keys(job.seed, 0, 1)[0]
    with jax.set_mesh(mesh):
        compiled = train_step.lower(job.network, stage.recipe, get_training_mode(), state, *inputs).compile()
    required = analysis.temp_size_in_bytes if (analysis := compiled.memory_analysis()) else 0
    available = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", psutil.virtual_memory().total)
    if required > available:
        raise LeafError(
            f"A batch of {job.recipe.batch} at {stage.size} px needs {required / 1e9:.1f} GB of memory, and "
            f"{available / 1e9:.1f} GB is available. Lower --batch or --size."
        )


def _check_finite_loss(loss: ArrayLike, epoch_index: int, recipe: Recipe) -> None:
    if not np.isfinite(loss):
        raise LeafError(
            f"Non-finite loss ({loss!s}) in epoch {epoch_index + 1} at learning_rate={recipe.learning_rate:g}. "
            "Check any --weights, or lower --learning-rate and choose another --out."
        )


def _average_trees(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.mean(leaves, 0), *trees)


def _recompute_batch_stats(
    job: TrainingJob, params: Any, indices: np.ndarray, keys: np.ndarray, size: int, rng: np.random.Generator
) -> Variables:
    """Return `params` with BatchNorm statistics measured for them. A running average would lag behind."""
    mesh, batch_count = build_mesh(job.recipe.batch), -(-BATCH_STATS_SAMPLE_COUNT // job.recipe.batch)
    with jax.set_mesh(mesh):
        statistics = [
            jax.device_get(
                compute_batch_stats(job.network, get_training_mode(), params, shard_batch(images, mesh), key)
            )
            for images, key in zip(_load_host_batches(job, indices[:batch_count], size, rng), keys, strict=False)
        ]
    return {"params": params, "batch_stats": _average_trees(statistics)}


def _compute_validation_metrics(job: TrainingJob, variables: Variables, size: int) -> tuple[float, float]:
    """Return the cross-entropy and the accuracy on the validation split."""
    indices = job.dataset.manifest.get_indices("validation")
    labels = job.dataset.manifest.get_targets()[indices]
    logits, _ = compute_logits_and_features(
        job.network, variables, job.dataset.images, indices, size, get_fast_inference_mode()
    )
    loss = -log_softmax(logits, axis=1)[np.arange(len(indices)), labels].mean()
    return float(loss), float(np.mean(logits.argmax(1) == labels))


def run_epoch(
    job: TrainingJob, state: TrainState, history: Sequence[EpochSummary], on_step: Callable[[int], None]
) -> tuple[TrainState, Variables, EpochSummary]:
    """Train and validate the epoch that follows `history`.

    Args:
        job: What to train.
        state: The state after `history`. It is donated to `train_step`; do not reuse it.
        history: The summaries of the completed epochs.
        on_step: Called after each step with the epoch's number of steps.

    Returns:
        The state after the last step, the variables that were validated, and the epoch's summary.
    """
    start_time, epoch_index, manifest = time.perf_counter(), len(history), job.dataset.manifest
    stage = job.list_stages()[epoch_index]
    size, recipe = stage.size, stage.recipe
    rng, mesh = np.random.default_rng((job.seed, epoch_index)), build_mesh(recipe.batch)
    all_labels = manifest.get_targets()
    oversampled = oversample_rare_classes(manifest.get_indices("train"), all_labels, recipe.rarest_share, rng)
    indices = sample_batch_indices(oversampled, recipe.batch, recipe.passes, recipe.minimum_steps, rng)
    step_count = len(indices)
    rates = compute_learning_rates(recipe, step_count, [summary.validation_loss for summary in history])
    keys = _derive_dropout_keys(job.seed, epoch_index, step_count)
    step_labels = all_labels[indices[:, get_host_slice(recipe.batch)]]
    step_metrics: list[StepMetrics] = []
    snapshots, snapshot_steps = [], np.ceil(np.linspace(0, step_count, recipe.snapshots + 1))
    batches = _load_host_batches(job, indices, stage.get_step_sizes(step_count), rng)
    for images, labels, rate, key in zip(batches, step_labels, rates, keys, strict=True):
        inputs = shard_batch(images, mesh), shard_batch(_compute_soft_targets(job, images, labels), mesh), rate, key
        with jax.set_mesh(mesh):
            state, metrics = train_step(job.network, recipe, get_training_mode(), state, *inputs)
        step_metrics.append(metrics)
        if len(step_metrics) in snapshot_steps:
            snapshots.append(jax.tree.map(np.array, state.params))  # a copy: the next step donates the buffers
        # Blocking on the previous step, not this one, keeps the device busy while the next batch is prepared.
        _check_finite_loss(step_metrics[-2:][0].loss, epoch_index, recipe)
        on_step(step_count)
    variables = _recompute_batch_stats(job, _average_trees(snapshots), indices, keys, size, rng)
    validation = _compute_validation_metrics(job, variables, size)
    _check_finite_loss(validation[0], epoch_index, recipe)
    loss, accuracy = np.mean(jax.device_get(step_metrics), 0).tolist()
    seconds = time.perf_counter() - start_time
    summary = EpochSummary(epoch_index + 1, size, float(rates.mean()), loss, accuracy, *validation, seconds)
    return state, variables, summary
