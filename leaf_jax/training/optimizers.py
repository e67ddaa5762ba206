"""Optimizers and learning-rate schedules. The rate is an input of the step, so one compiled step serves them all."""

from collections.abc import Sequence

import jax
import numpy as np
import optax
from jaxtyping import Float

from leaf_jax.training.recipes import Recipe

WARMUP_FRACTION = 0.08  # of all steps

_PLATEAU = optax.contrib.reduce_on_plateau(factor=0.5, patience=5, rtol=0, atol=1e-4)
_update_plateau = jax.jit(_PLATEAU.update)


def build_optimizer(recipe: Recipe) -> optax.GradientTransformation:
    """Return the optimizer of `recipe`, without the scaling by the negative learning rate.

    Adam and RMSprop use Keras's constants, and SGD follows PyTorch. AdamW decays only the kernels.
    """
    if recipe.optimizer == "adamw":
        kernel_decay = optax.add_decayed_weights(recipe.weight_decay, lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
        return optax.chain(optax.scale_by_adam(b2=0.99), kernel_decay)
    transformation = {
        "adam": optax.scale_by_adam(eps=1e-7),
        "rmsprop": optax.scale_by_rms(0.9, eps=1e-7, eps_in_sqrt=recipe.epsilon_in_sqrt),
        "sgd": optax.trace(recipe.momentum),
    }[recipe.optimizer]
    return optax.chain(optax.add_decayed_weights(recipe.weight_decay), transformation)


def _compute_plateau_scale(validation_losses: Sequence[float]) -> float:
    """Keras's ReduceLROnPlateau, replayed from `validation_losses` so that it has no state to checkpoint."""
    state = _PLATEAU.init(np.zeros((), np.float32))
    for loss in validation_losses:
        _, state = _update_plateau((), state, value=np.float32(loss))
    return float(state.scale)


def compute_learning_rates(
    recipe: Recipe, step_count: int, validation_losses: Sequence[float]
) -> Float[np.ndarray, " steps"]:
    """Return the learning rate of each step of the next epoch.

    Args:
        recipe: Gives the schedule, the peak rate and the number of epochs.
        step_count: The number of steps in the epoch.
        validation_losses: One loss for each completed epoch.
    """
    if recipe.schedule == "cosine":
        progress = (len(validation_losses) + (np.arange(step_count) + 0.5) / step_count) / recipe.epochs
        with jax.enable_x64():  # in float32, 1 + cos(x) loses most of its digits near the end of the schedule
            scale = np.asarray(optax.warmup_cosine_decay_schedule(0, 1, WARMUP_FRACTION, 1)(progress))
    else:
        scale = np.full(step_count, _compute_plateau_scale(validation_losses) if recipe.schedule == "plateau" else 1.0)
    return (recipe.learning_rate * scale).astype(np.float32)
