"""BatchNorm, SimAM and channel gates, in plain JAX or as one fused CPU op. `mode` selects the implementation."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from leaf_jax.ops import modulation
from leaf_jax.ops.activations import ACTIVATIONS, Activation
from leaf_jax.ops.kernels.activations import FUSED_ACTIVATIONS
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.modulation import CoefficientFunction, Moments
from leaf_jax.ops.shapes import FeatureMap, PerChannel, PerImageChannel


def compute_moments(x: FeatureMap, mode: Mode) -> Moments:
    """Return the spatial mean and variance of each image and channel of `x`."""
    if mode.tuned:
        return modulation.compute_moments(x)
    axes = tuple(range(1, x.ndim - 1))
    return Moments(x.mean(axes, jnp.float32), x.astype(jnp.float32).var(axes))


def combine_moments(moments: Moments) -> tuple[PerChannel, PerChannel]:
    """Return the batch's mean and variance from per-image `moments`, by the law of total variance."""
    return moments.mean.mean(0), moments.variance.mean(0) + moments.mean.var(0)


def fold_batch_norm(
    mean: PerChannel, variance: PerChannel, scale: PerChannel, bias: PerChannel, epsilon: float
) -> tuple[PerChannel, PerChannel]:
    """Return the gain and offset that equal `scale` · (x − `mean`) / √(`variance` + `epsilon`) + `bias`."""
    gain = scale * lax.rsqrt(variance + epsilon)
    return gain, bias - mean * gain


def _modulate(
    x: FeatureMap,
    parameters: tuple[Array, ...],
    compute_coefficients: CoefficientFunction,
    activation: Activation,
    mode: Mode,
) -> tuple[FeatureMap, Moments]:
    if mode.tuned and activation in FUSED_ACTIVATIONS:
        return modulation.modulate(x, parameters, compute_coefficients, activation)
    if mode.tuned:
        z, moments = modulation.modulate(x, parameters, compute_coefficients, "identity")
    else:
        moments = compute_moments(x, mode)
        gain, offset = compute_coefficients(moments, parameters)
        z = x * gain + offset
    return ACTIVATIONS[activation](z).astype(x.dtype), moments


def apply_affine(x: FeatureMap, gain: PerChannel, offset: PerChannel, activation: Activation, mode: Mode) -> FeatureMap:
    """Return `activation`(`x` · `gain` + `offset`), in the dtype of `x`."""
    if mode.tuned:
        return _modulate(x, (gain, offset), lambda _, gain_and_offset: gain_and_offset, activation, mode)[0]
    return ACTIVATIONS[activation](x * gain + offset).astype(x.dtype)


def batch_norm(
    x: FeatureMap, scale: PerChannel, bias: PerChannel, epsilon: float, activation: Activation, mode: Mode
) -> tuple[FeatureMap, PerChannel, PerChannel]:
    """Apply BatchNorm with the batch's statistics, then an activation.

    Args:
        x: The input feature map.
        scale: The learned scale, γ.
        bias: The learned offset, β.
        epsilon: Added to the variance.
        activation: Applied to the normalized values.
        mode: Selects the implementation.

    Returns:
        The output, the batch mean and the biased batch variance.
    """

    def compute_coefficients(
        moments: Moments, parameters: tuple[PerChannel, PerChannel]
    ) -> tuple[PerChannel, PerChannel]:
        return fold_batch_norm(*combine_moments(moments), *parameters, epsilon)

    y, moments = _modulate(x, (scale, bias), compute_coefficients, activation, mode)
    return y, *combine_moments(moments)


def apply_channel_gate(x: FeatureMap, gate: PerImageChannel, mode: Mode) -> FeatureMap:
    """Multiply each image and channel of `x` by its value in `gate`."""
    if mode.tuned:
        return apply_affine(x, gate, jnp.zeros(()), "identity", mode)
    return (x * gate[:, None, None]).astype(x.dtype)


def simam(x: FeatureMap, regularizer: float, mode: Mode) -> FeatureMap:
    """Return x · sigmoid((x − μ)² / (4 (σ² + λ)) + ½), where λ is `regularizer`.

    μ and σ² are the spatial mean and unbiased variance of each image and channel of `x`.
    """
    pixel_count = x.shape[1] * x.shape[2]

    def compute_energy_scale(variance: Array) -> Array:
        return 0.25 / (variance * (pixel_count / max(pixel_count - 1, 1)) + regularizer)

    def compute_coefficients(moments: Moments, _: tuple[()]) -> tuple[PerImageChannel, PerImageChannel]:
        gain = jnp.sqrt(compute_energy_scale(moments.variance))
        return gain, -moments.mean * gain

    if mode.tuned:
        return modulation.modulate(x, (), compute_coefficients, "simam")[0]
    squared_deviation = jnp.square(x - x.mean((1, 2), jnp.float32, keepdims=True))
    return (
        x
        * jax.nn.sigmoid(squared_deviation * compute_energy_scale(squared_deviation.mean((1, 2), keepdims=True)) + 0.5)
    ).astype(x.dtype)
