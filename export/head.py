"""The head that an export appends to the network: temperature scaling, and flat probabilities for OOD images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from leaf_jax.evaluation.confidence import fit_temperature
from leaf_jax.export.ood import Features, Gaussian, compute_ood_score, fit_gaussians, pool_features
from leaf_jax.export.samples import SampleSequence
from leaf_jax.models.network import Images, Network, NetworkConfig, Outputs, Variables
from leaf_jax.ops.mode import Mode, get_inference_mode
from leaf_jax.training.inference import map_padded_batches

Logits = Float[Array | np.ndarray, "images classes"]
HeadInputs = tuple[Logits, Sequence[Features]]
HeadArrays = tuple[np.ndarray, list[np.ndarray]]  # the same, on the host

MAX_UNIFORM_WEIGHT = 0.95  # below 1, so that mixing preserves the order of the classes
RAMP_WIDTH = 0.25  # in OOD score; with a hard threshold, rounding errors could make two runtimes disagree sharply


def apply_network(config: NetworkConfig, variables: Variables, images: Images, mode: Mode) -> HeadInputs:
    """Compute the logits and OOD features of `images` with the network of `config` and `variables`, in `mode`."""
    logits, activations = cast(Outputs, Network(config).apply(variables, images, mode))
    return logits, pool_features(activations)


_apply_network_jit = jax.jit(apply_network, static_argnums=(0, 3))


def compute_head_inputs(config: NetworkConfig, variables: Variables, samples: SampleSequence) -> HeadArrays:
    """Run `apply_network` with `config` and `variables` on all `samples`, in batches.

    This uses the kernels that evaluated the run, not those that are converted, so it is an independent reference.
    """
    variables = jax.device_put(variables)

    def apply_to_batch(indices: np.ndarray) -> Any:
        images = np.stack([samples[index] for index in indices])
        return _apply_network_jit(config, variables, images, get_inference_mode())

    return map_padded_batches(apply_to_batch, np.arange(len(samples)))


@dataclass(frozen=True)
class Head:
    """Maps logits and OOD features to probabilities, mixed with the uniform distribution if the OOD score exceeds 1."""

    temperature: float
    gaussians: tuple[Gaussian, ...]

    def __call__(self, logits: Logits, features: Sequence[Features]) -> Float[Array, "images classes"]:
        probabilities = jax.nn.softmax(logits * (1 / self.temperature))
        ramp = jnp.clip((compute_ood_score(self.gaussians, features) - 1) * (1 / RAMP_WIDTH), 0, 1)
        uniform_weight = MAX_UNIFORM_WEIGHT * ramp
        return probabilities * (1 - uniform_weight) + uniform_weight * (1 / logits.shape[1])


def fit_head(training: HeadInputs, validation: HeadInputs, targets: np.ndarray) -> Head:
    """Fit the temperature and the OOD detector.

    Args:
        training: The network's outputs on training samples.
        validation: Its outputs on the validation images, followed by those on any augmented samples.
        targets: The class index of each validation image.
    """
    temperature = fit_temperature(np.asarray(validation[0][: len(targets)]), targets)
    return Head(temperature, fit_gaussians(training[1], validation[1]))
