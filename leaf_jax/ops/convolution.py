"""Convolution, by XLA or by the tuned CPU kernels."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from leaf_jax.ops.kernels import convolution as kernels
from leaf_jax.ops.kernels.launch import launch_kernel
from leaf_jax.ops.kernels.rows import Window
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.shapes import FeatureMap

Kernel = Float[Array, "rows columns inputs_per_group outputs"]
Matrix = Float[Array, "inputs outputs"]

MAX_DIRECT_CHANNELS = 3  # up to this many input channels, direct convolution is faster than im2col


def convolve(x: FeatureMap, kernel: Kernel, stride: int, dilation: int, mode: Mode) -> FeatureMap:
    """Convolve with PyTorch's symmetric padding.

    Args:
        x: The input feature map.
        kernel: The weights. Their input axis determines the number of groups.
        stride: The stride on both spatial axes.
        dilation: The dilation on both spatial axes.
        mode: Selects the implementation.
    """
    window = Window(kernel.shape[0], kernel.shape[1], stride, dilation)
    channels, groups = x.shape[3], x.shape[3] // kernel.shape[2]
    if mode.tuned and groups == 1 and kernel.shape[:2] == (1, 1):
        return _convolve_pointwise(x[:, ::stride, ::stride], kernel[0, 0])
    if mode.tuned and (groups == channels == kernel.shape[3] or (groups == 1 and channels <= MAX_DIRECT_CHANNELS)):
        return _convolve_direct(x, kernel, window)
    return _convolve_xla(x, kernel, window)


def _convolve_xla(x: FeatureMap, kernel: Kernel, window: Window) -> FeatureMap:
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        window_strides=(window.stride,) * 2,
        padding=[(padding, padding) for padding in window.get_padding()],
        rhs_dilation=(window.dilation,) * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
    )


@jax.custom_vjp
def _convolve_pointwise(x: FeatureMap, matrix: Matrix) -> FeatureMap:
    return (x.reshape(-1, x.shape[3]) @ matrix.astype(x.dtype)).reshape(*x.shape[:3], -1)


def _pointwise_backward(residuals: tuple[FeatureMap, Matrix], grad_y: FeatureMap) -> tuple[FeatureMap, Matrix]:
    x, matrix = residuals
    # XLA multiplies a transposed bfloat16 operand in float32, at half the speed. The barrier hides the transpose.
    transposed = lax.optimization_barrier(matrix.T.astype(x.dtype).ravel()).reshape(matrix.shape[::-1])
    flat_x, flat_grad_y = x.reshape(-1, x.shape[3]), grad_y.reshape(-1, grad_y.shape[3])
    return _convolve_pointwise(grad_y, transposed), jnp.einsum(
        "pi,po->io", flat_x, flat_grad_y, preferred_element_type=jnp.float32
    )


_convolve_pointwise.defvjp(lambda x, matrix: (_convolve_pointwise(x, matrix), (x, matrix)), _pointwise_backward)


def _is_dense(x: FeatureMap, kernel: Kernel) -> bool:
    return kernel.shape[2] == x.shape[3]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_direct(x: FeatureMap, kernel: Kernel, window: Window) -> FeatureMap:
    shape, weights = (*window.get_output_shape(*x.shape[1:3]), kernel.shape[3]), kernel.reshape(-1, kernel.shape[3])
    return launch_kernel(kernels.forward, [(shape, x.dtype)], [x], [weights], (window, _is_dense(x, kernel)))[0]


def _direct_backward(
    window: Window, residuals: tuple[FeatureMap, Kernel], grad_y: FeatureMap
) -> tuple[FeatureMap, Kernel]:
    x, kernel = residuals
    weights, is_dense = kernel.reshape(-1, kernel.shape[3]), _is_dense(x, kernel)
    shapes = [((1, 1, 1) if is_dense else x.shape[1:], x.dtype), (weights.shape, jnp.float32)]
    grad_x, grad_weights = launch_kernel(kernels.backward, shapes, [grad_y, x], [weights], (window, is_dense))
    if is_dense:  # x is usually the input image, whose unused gradient XLA eliminates
        (grad_x,) = jax.linear_transpose(lambda x: _convolve_xla(x, kernel, window), x)(grad_y)
    return grad_x, grad_weights.sum(0).reshape(kernel.shape)


_convolve_direct.defvjp(lambda x, kernel, window: (_convolve_direct(x, kernel, window), (x, kernel)), _direct_backward)
