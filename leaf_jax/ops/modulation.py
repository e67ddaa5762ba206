"""Fused y = f(x · gain + offset), where gain and offset may depend on each image's channel means and variances.

BatchNorm with its activation, SimAM, channel gates and biases all have this form. On a CPU it takes two passes over
the feature map forward and two backward, where autodiff would take about ten.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from leaf_jax.ops.kernels import channels as kernels
from leaf_jax.ops.kernels.activations import FUSED_ACTIVATIONS
from leaf_jax.ops.kernels.launch import launch_kernel
from leaf_jax.ops.shapes import FeatureMap, PerImageChannel


class Moments(NamedTuple):
    """The spatial mean and biased variance of each image and channel."""

    mean: PerImageChannel
    variance: PerImageChannel


CoefficientFunction = Callable[[Moments, Any], tuple[Array, Array]]  # (moments, parameters) → gain, offset


def _flatten_pixels(x: FeatureMap) -> Array:
    return x.reshape(len(x), -1, x.shape[-1])


def _broadcast_per_image(x: FeatureMap, *arrays: Array) -> list[PerImageChannel]:
    return [jnp.broadcast_to(array, (len(x), x.shape[-1])).astype(jnp.float32) for array in arrays]


def _launch_elementwise(
    kernel: Callable[..., None], template: FeatureMap, inputs: list[Array], activation: str
) -> FeatureMap:
    (y,) = launch_kernel(
        kernel,
        [(_flatten_pixels(template).shape[1:], template.dtype)],
        inputs,
        static_args=[FUSED_ACTIVATIONS.index(activation)],
    )
    return y.reshape(template.shape)


def _launch_reduction(kernel: Callable[..., None], inputs: list[Array], *static_args: int) -> list[PerImageChannel]:
    return launch_kernel(kernel, [(inputs[0].shape[-1:], jnp.float32)] * 2, inputs, static_args=static_args)


def _backpropagate_moments(x: FeatureMap, mean: PerImageChannel, grad_moments: Moments) -> list[PerImageChannel]:
    """Return the slope and intercept of the gradient through the moments, which is affine in `x`."""
    pixel_count = math.prod(x.shape[1:-1])
    slope = 2 * grad_moments.variance / pixel_count
    return [slope, grad_moments.mean / pixel_count - slope * mean]


@jax.custom_vjp
def compute_moments(x: FeatureMap) -> Moments:
    """Return the spatial moments of `x`."""
    return Moments(*_launch_reduction(kernels.compute_moments, [_flatten_pixels(x)]))


def _moments_forward(x: FeatureMap) -> tuple[Moments, tuple[FeatureMap, PerImageChannel]]:
    moments = compute_moments(x)
    return moments, (x, moments.mean)


def _moments_backward(residuals: tuple[FeatureMap, PerImageChannel], grad_moments: Moments) -> tuple[FeatureMap]:
    x, mean = residuals
    return (
        _launch_elementwise(
            kernels.apply_transform, x, [_flatten_pixels(x), *_backpropagate_moments(x, mean, grad_moments)], "identity"
        ),
    )


compute_moments.defvjp(_moments_forward, _moments_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def modulate(
    x: FeatureMap, parameters: Any, compute_coefficients: CoefficientFunction, activation: str
) -> tuple[FeatureMap, Moments]:
    """Apply an affine transform and an activation in one kernel.

    Args:
        x: The input feature map.
        parameters: A differentiable pytree for `compute_coefficients`.
        compute_coefficients: Maps the moments of `x` and `parameters` to the gain and the offset.
        activation: A name in FUSED_ACTIVATIONS.

    Returns:
        y, and the moments of `x`. XLA eliminates their computation if they are unused.
    """
    moments = compute_moments(x)
    gain_and_offset = _broadcast_per_image(x, *compute_coefficients(moments, parameters))
    return _launch_elementwise(kernels.apply_transform, x, [_flatten_pixels(x), *gain_and_offset], activation), moments


def _modulate_forward(
    x: FeatureMap, parameters: Any, compute_coefficients: CoefficientFunction, activation: str
) -> tuple[Any, Any]:
    y, moments = modulate(x, parameters, compute_coefficients, activation)
    return (y, moments), (x, parameters, moments)


def _modulate_backward(
    compute_coefficients: CoefficientFunction, activation: str, residuals: Any, gradients: Any
) -> tuple[FeatureMap, Any]:
    (x, parameters, moments), (grad_y, grad_output_moments) = residuals, gradients
    gain_and_offset, vjp = jax.vjp(
        lambda *inputs: _broadcast_per_image(x, *compute_coefficients(*inputs)), moments, parameters
    )
    inputs = [_flatten_pixels(grad_y), _flatten_pixels(x), *gain_and_offset]
    grad_moments, grad_parameters = vjp(
        _launch_reduction(kernels.compute_coefficient_gradients, inputs, FUSED_ACTIVATIONS.index(activation))
    )
    slope_and_intercept = _backpropagate_moments(
        x, moments.mean, jax.tree.map(jnp.add, grad_moments, grad_output_moments)
    )
    return _launch_elementwise(
        kernels.compute_input_gradient, x, inputs + slope_and_intercept, activation
    ), grad_parameters


modulate.defvjp(_modulate_forward, _modulate_backward)
