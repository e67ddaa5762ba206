"""The training loop. Interrupted at any point and resumed, it produces the same weights."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from leaf_jax.models.network import Variables
from leaf_jax.runs.checkpoints import Tree, load_progress, save_progress
from leaf_jax.runs.schemas import HISTORY_COLUMNS, EpochSummary
from leaf_jax.training.epoch import TrainingJob, check_memory, run_epoch
from leaf_jax.training.sharding import broadcast_from_first_host, build_mesh, is_first_host, replicate_tree
from leaf_jax.training.step import TrainState, create_train_state

logger = logging.getLogger(__name__)
SECONDS_BETWEEN_SAVES = 20.0  # saving would otherwise dominate short epochs
SPEED_WINDOW_STEPS = 12  # consecutive steps may differ in input size, so the speed shown is a moving average


class _ProgressBar(Progress):
    """Measures progress in pixels, not steps, so that the time estimate allows for the later epochs' larger inputs."""

    def __init__(self, job: TrainingJob, completed_epochs: int) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), TextColumn("left")
        console = Console(stderr=True)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._pixel_counts = counts = [stage.mean_pixel_count for stage in job.list_stages()]
        self._task = self.add_task("compiling", total=sum(counts), completed=sum(counts[:completed_epochs]))
        self._step_times = deque([time.perf_counter()], maxlen=SPEED_WINDOW_STEPS + 1)
        self._batch_size, self._epoch_image_count = job.recipe.batch, 0

    def record_step(self, epoch_index: int, step_count: int) -> None:
        self._step_times.append(time.perf_counter())
        self._epoch_image_count = step_count * self._batch_size
        speed = self._batch_size * (len(self._step_times) - 1) / (self._step_times[-1] - self._step_times[0])
        description = f"epoch {epoch_index + 1}/{len(self._pixel_counts)}  {speed:4.0f} images/s"
        self.update(self._task, advance=self._pixel_counts[epoch_index] / step_count, description=description)

    def log_epoch(self, summary: EpochSummary) -> None:
        percent, speed = 100 * summary.validation_accuracy, self._epoch_image_count / summary.seconds
        template = "epoch %3d/%d  %d px  loss %.3f  validation %5.1f%%  %.0f images/s"
        logger.info(template, summary.epoch, len(self._pixel_counts), summary.size, summary.loss, percent, speed)


def select_best_epoch(history: Sequence[EpochSummary]) -> EpochSummary:
    """Return the entry of `history` with the highest validation accuracy, then lowest loss, at the largest size."""
    return max(history, key=lambda summary: (summary.size, summary.validation_accuracy, -summary.validation_loss))


def _encode_progress(job: TrainingJob, state: TrainState, best: Variables, history: Sequence[EpochSummary]) -> Tree:
    """Build the checkpoint tree. The history table has a fixed shape, with zeros for the epochs still to come."""
    table = np.zeros((job.recipe.epochs, len(HISTORY_COLUMNS)))
    for index, entry in enumerate(msgspec.to_builtins(history)):
        table[index] = [entry[column] for column in HISTORY_COLUMNS]
    # The stored checksum depends on the order of the leaves, and JAX would sort the keys of a plain dict.
    stored_state = OrderedDict([("params", state.params), ("optimizer", state.optimizer_state)])
    return {"state": stored_state, "best": best, "history": table}


def _decode_progress(tree: Tree) -> tuple[TrainState, Variables, list[EpochSummary]]:
    entries = [dict(zip(HISTORY_COLUMNS, values, strict=True)) for values in tree["history"].tolist() if any(values)]
    history = msgspec.convert(entries, list[EpochSummary], strict=False)  # not strict: the table stores ints as floats
    return TrainState(tree["state"]["params"], tree["state"]["optimizer"]), tree["best"], history


def fit(job: TrainingJob, initial_variables: Variables, directory: Path) -> tuple[Variables, list[EpochSummary]]:
    """Train for the remaining epochs of a job.

    Args:
        job: What to train.
        initial_variables: The variables to start from, unless `directory` has a checkpoint.
        directory: The run directory, in which progress is saved and from which it is resumed.

    Returns:
        The best epoch's variables, and the summary of every epoch.
    """
    tree = _encode_progress(job, create_train_state(job.recipe, initial_variables), initial_variables, [])
    tree = broadcast_from_first_host(load_progress(directory, tree) if is_first_host() else tree)
    state, best, history = _decode_progress(tree)
    state, last_save_time = replicate_tree(state, build_mesh(job.recipe.batch)), time.monotonic()
    with _ProgressBar(job, len(history)) as bar:
        # Fail now, not after hours of reduced-size epochs.
        for stage in dict.fromkeys(job.list_stages()[len(history) :]):
            check_memory(job, state, stage)
        while len(history) < job.recipe.epochs:
            state, variables, summary = run_epoch(job, state, history, partial(bar.record_step, len(history)))
            bar.log_epoch(summary)
            history.append(summary)
            if select_best_epoch(history) is summary:
                best = variables
            if is_first_host() and time.monotonic() - last_save_time >= SECONDS_BETWEEN_SAVES:
                save_progress(directory, len(history), _encode_progress(job, state, best, history))
                last_save_time = time.monotonic()
    return best, history
