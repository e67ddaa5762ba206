"""The jitted training step, and the mask of the parameters that fine-tuning freezes."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from leaf_jax.models.network import Images, Network, NetworkConfig, Variables
from leaf_jax.ops.mode import EXPORT, Mode, get_training_compiler_options
from leaf_jax.training.optimizers import build_optimizer
from leaf_jax.training.recipes import Recipe

PROBE_SIZE = 256  # the input size at which strides are measured; any valid size gives the same mask


class TrainState(NamedTuple):
    params: Any
    optimizer_state: optax.OptState


class StepMetrics(NamedTuple):
    loss: Array
    accuracy: Array


def create_train_state(recipe: Recipe, variables: Variables) -> TrainState:
    """Return the `params` of `variables` with a new state for the optimizer of `recipe`."""
    return TrainState(variables["params"], jax.jit(build_optimizer(recipe).init)(variables["params"]))


@cache
def build_frozen_mask(network: NetworkConfig, stride: int) -> Any:
    """Return a pytree that is True for each backbone parameter of `network` whose output stride is at most `stride`.

    Those layers have few parameters and the largest feature maps, so skipping their backward pass saves much time.
    """
    init = partial(Network(network).init, mode=EXPORT, mutable=True, capture_intermediates=True)
    shapes = jax.eval_shape(init, jax.random.key(0), jax.ShapeDtypeStruct((1, PROBE_SIZE, PROBE_SIZE, 3), np.uint8))
    frozen_modules = {
        ("body", *path[:-1])
        for path, (output, *_) in flatten_dict(shapes["intermediates"]["body"]).items()
        if len(shape := getattr(output, "shape", ())) == 4 and min(shape[1:3]) * stride >= PROBE_SIZE
    }

    def is_frozen(path: tuple[jax.tree_util.DictKey, ...], _: Any) -> bool:
        return any(tuple(entry.key for entry in path[:depth]) in frozen_modules for depth in range(len(path)))

    return jax.tree.map_with_path(is_frozen, shapes["params"])


def _apply_network(network: NetworkConfig, mode: Mode, params: Any, images: Images, key: Array | None) -> Any:
    rngs = None if key is None else {"dropout": key}
    return Network(network).apply({"params": params}, images, mode, mutable="batch_stats", rngs=rngs)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3, compiler_options=get_training_compiler_options())
def train_step(
    network: NetworkConfig,
    recipe: Recipe,
    mode: Mode,
    state: TrainState,
    images: Images,
    targets: Float[Array, "batch classes"],
    learning_rate: Float[Array, ""],
    key: Array | None = None,
) -> tuple[TrainState, StepMetrics]:
    """Take one optimizer step on the softmax cross-entropy.

    Args:
        network: The network.
        recipe: Gives the optimizer and `frozen_stride`.
        mode: The lowering and precision, with `training=True`.
        state: The current state. It is donated; do not reuse it.
        images: A batch of RGB images from 0 to 255.
        targets: The target class probabilities of each image.
        learning_rate: This step's rate.
        key: The PRNG key of the `dropout` stream. Only a network with dropout needs it.

    Returns:
        The updated state, and the batch's loss and accuracy before the update.
    """

    def merge_frozen(frozen_params: Any, params: Any) -> Any:
        if not recipe.frozen_stride:
            return params
        mask = build_frozen_mask(network, recipe.frozen_stride)
        return jax.tree.map(lambda is_frozen, old, new: old if is_frozen else new, mask, frozen_params, params)

    def compute_loss(params: Any) -> tuple[Array, StepMetrics]:
        (logits, _), _ = _apply_network(network, mode, merge_frozen(jax.lax.stop_gradient(params), params), images, key)
        loss = optax.softmax_cross_entropy(logits, targets).mean()
        return loss, StepMetrics(loss, jnp.mean(logits.argmax(1) == targets.argmax(1)))

    gradients, metrics = jax.grad(compute_loss, has_aux=True)(state.params)
    updates, optimizer_state = build_optimizer(recipe).update(gradients, state.optimizer_state, state.params)
    params = jax.tree.map(lambda value, update: value - learning_rate * update, state.params, updates)
    return TrainState(merge_frozen(state.params, params), optimizer_state), metrics


@partial(jax.jit, static_argnums=(0, 1))
def compute_batch_stats(network: NetworkConfig, mode: Mode, params: Any, images: Images, key: Array) -> Any:
    """Return the BatchNorm statistics of `images` alone under `params`. The other arguments are `train_step`'s."""
    return _apply_network(network, mode, params, images, key)[1].get("batch_stats", {})
