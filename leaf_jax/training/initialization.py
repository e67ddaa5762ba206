"""The initial weights of a run (random, ImageNet or an earlier run's), and its distillation teacher."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from leaf_jax.data.transforms import Batch
from leaf_jax.device.labels import match_label
from leaf_jax.errors import LeafError
from leaf_jax.models.network import Variables, initialize
from leaf_jax.models.weights import load_pretrained
from leaf_jax.ops.mode import get_fast_inference_mode
from leaf_jax.runs.directory import Run, RunConfig, is_run_directory, load_run
from leaf_jax.training.inference import compute_logits_and_features


def _find_output_indices(run: Run, labels: Sequence[str]) -> list[int | None]:
    """Return the index of each label among the outputs of `run`, or None where it has no such class."""
    run_labels = run.index.labels
    return [run_labels.index(match) if (match := match_label(label, run_labels)) else None for label in labels]


def _transfer_weights(initial: Variables, run: Run, labels: Sequence[str]) -> Variables:
    """Return the variables of `run` with a classifier for `labels`. New classes keep their `initial` weights."""
    classifier = jax.tree.map(np.array, initial["params"]["classifier"])
    variables = run.variables | {"params": run.variables["params"] | {"classifier": classifier}}
    if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, initial):
        raise LeafError(f"{run.folder} has the weights of another network, {run.config.model}. Omit --model.")
    for index, source_index in enumerate(_find_output_indices(run, labels)):
        if source_index is not None:
            for name, source in run.variables["params"]["classifier"].items():
                classifier[name][..., index] = source[..., source_index]
    return variables


def load_initial_variables(config: RunConfig, labels: Sequence[str]) -> tuple[Variables, str | None]:
    """Load the variables that a run starts from.

    Args:
        config: Gives the network, the seed and the source of the weights.
        labels: The class names, in output order. They are matched by name with those of an earlier run.

    Returns:
        The variables, and the licence of the pretrained weights that they derive from, if any.
    """
    initial = initialize(config.network, config.seed)
    if config.weights is None:
        return initial, None
    if is_run_directory(config.weights):
        run = load_run(config.weights)
        return _transfer_weights(initial, run, labels), run.config.licence
    pretrained = load_pretrained(config.network, initial, config.weights)
    return pretrained.variables, pretrained.licence


def build_teacher(run: Run, labels: Sequence[str]) -> Callable[[Batch], np.ndarray]:
    """Return a function from images to the logits of `run` for `labels`, computed at the run's own input size."""
    indices = _find_output_indices(run, labels)
    if None in indices:
        raise LeafError(f"The teacher {run.folder} has no class {labels[indices.index(None)]!r}. Train one that has.")
    network, variables = run.config.network, jax.device_put(run.variables)
    predict = partial(
        compute_logits_and_features, network, variables, size=run.config.size, mode=get_fast_inference_mode()
    )
    return lambda images: predict(images)[0][:, np.array(indices)]
