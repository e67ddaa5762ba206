"""Out-of-distribution (OOD) detection by Mahalanobis distance, in operations that convert along with the network.

The features are the global averages of the first two stage outputs, which encode colour and texture. Later stages do
not separate OOD images: they map a wall to a point between the classes. Each stage's features are modelled by a
Gaussian with a low-rank covariance, fitted to the training images by probabilistic PCA.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from leaf_jax.ops.pooling import global_average_pool

Features = Float[Array | np.ndarray, "images channels"]

STAGE_NAMES = ("c1", "c2")
MAX_COMPONENTS = 16
MIN_RELATIVE_STD, MIN_VARIANCE = 0.1, 0.01  # keep constant channels and components from amplifying rounding errors
THRESHOLD_QUANTILE, THRESHOLD_MARGIN = 0.99, 1.6  # threshold = margin × that quantile of in-distribution distances
SATURATION = 2.0  # scores above its square need not be exact: the head's output is already flat


@dataclass(frozen=True)
class Gaussian:
    """The distribution of one stage's features on the training images, scaled so that the OOD threshold is 1."""

    mean: Float[np.ndarray, " channels"]
    gain: Float[np.ndarray, " channels"]
    components: Float[np.ndarray, "channels components"]  # orthonormal
    shrinkage: Float[np.ndarray, " components"]  # the factor that whitens each component, at most 1

    def whiten_features(self, features: Features) -> Features:
        """Map `features` to vectors whose norm is the Mahalanobis distance."""
        scaled = (features - self.mean) * self.gain
        projected = jnp.matmul(scaled, self.components, precision="highest")  # float32 on a GPU too
        return scaled - jnp.matmul(projected, (self.components * (1 - self.shrinkage)).T, precision="highest")

    def compute_distance(self, features: Features) -> Float[Array, "images 1"]:
        """Compute the squared Mahalanobis distance of `features`, relative to the threshold.

        The result is exact up to SATURATION². The two clips take effect only above that value, and leave the result
        above it. They keep every intermediate within float16's range for any input.
        """
        radius = SATURATION / (self.gain * self.shrinkage.min(initial=1))
        whitened = self.whiten_features(jnp.clip(features, self.mean - radius, self.mean + radius))
        return jnp.square(jnp.clip(whitened, -SATURATION, SATURATION)).sum(1, keepdims=True)


def pool_features(activations: Mapping[str, Array]) -> list[Features]:
    """Average each of `STAGE_NAMES` in a network's named `activations` over its pixels."""
    return [global_average_pool(activations[name]) for name in STAGE_NAMES]


def _fit_gaussian(training: Features, validation: Features) -> Gaussian:
    mean, std = training.mean(0), training.std(0)
    std = std + MIN_RELATIVE_STD * std.mean() + 1e-3  # keeps `gain` under 10,000
    _, singular_values, components = np.linalg.svd((training - mean) / std, full_matrices=False)
    variances = singular_values**2 / len(training)
    rank = min(MAX_COMPONENTS, len(variances) // 2)
    noise_variance = variances[rank:].sum() / (training.shape[1] - rank) + MIN_VARIANCE
    gain = 1 / (std * np.sqrt(noise_variance))
    shrinkage = np.sqrt(noise_variance / np.maximum(variances[:rank], noise_variance))
    gaussian = Gaussian(*(np.asarray(array, np.float32) for array in (mean, gain, components[:rank].T, shrinkage)))
    # The validation split may be a single cure, which underestimates the variance between cures.
    distances = (np.square(gaussian.whiten_features(features)).sum(1) for features in (training, validation))
    quantile = max(float(np.quantile(values, THRESHOLD_QUANTILE)) for values in distances)
    return replace(gaussian, gain=gaussian.gain * (THRESHOLD_MARGIN * max(quantile, 1)) ** -0.5)


def fit_gaussians(training: Sequence[Features], validation: Sequence[Features]) -> tuple[Gaussian, ...]:
    """Fit one Gaussian to each stage's `training` features. Those and the `validation` features set its threshold."""
    return tuple(map(_fit_gaussian, training, validation, strict=True))


def compute_ood_score(gaussians: Sequence[Gaussian], features: Sequence[Features]) -> Float[Array, "images 1"]:
    """Compute the largest distance of any stage's `features` from its entry in `gaussians`. Above 1 is OOD."""
    return reduce(jnp.maximum, map(Gaussian.compute_distance, gaussians, features, strict=True))
