"""Pooling and upsampling, in forms that are fast on a CPU and that convert to built-in TFLite ops."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from leaf_jax.ops.convolution import convolve
from leaf_jax.ops.kernels import pooling as kernels
from leaf_jax.ops.kernels.launch import launch_kernel
from leaf_jax.ops.kernels.rows import Window
from leaf_jax.ops.mode import EXPORT, Mode
from leaf_jax.ops.shapes import FeatureMap, PerImageChannel


def max_pool(x: FeatureMap, size: int, mode: Mode) -> FeatureMap:
    """Max-pool `x` over `size` × `size` windows at stride 2. Only an odd `size` is padded."""
    if mode.tuned:
        return _max_pool(x, Window(size, size, 2))
    padding = ((size - 1) // 2,) * 2
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), ((0, 0), padding, padding, (0, 0)))


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _max_pool(x: FeatureMap, window: Window) -> FeatureMap:
    return _max_pool_forward(x, window)[0]


def _max_pool_forward(x: FeatureMap, window: Window) -> tuple[FeatureMap, tuple[FeatureMap, FeatureMap]]:
    shape = (*window.get_output_shape(*x.shape[1:3]), x.shape[3])
    y, argmax = launch_kernel(kernels.forward, [(shape, x.dtype)] * 2, [x], static_args=[window])
    return y, (x[:0], argmax)  # the backward pass needs only the shape and dtype of x


def _max_pool_backward(
    window: Window, residuals: tuple[FeatureMap, FeatureMap], grad_y: FeatureMap
) -> tuple[FeatureMap]:
    template, argmax = residuals
    return (
        launch_kernel(kernels.backward, [(template.shape[1:], template.dtype)], [grad_y, argmax], static_args=[window])[
            0
        ],
    )


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


def average_pool(x: FeatureMap, mode: Mode) -> FeatureMap:
    """Average `x` over 3×3 windows at stride 2, padding included. A convolution, as TFLite has no sum pooling."""
    return convolve(x, jnp.full((3, 3, 1, x.shape[3]), 1 / 9), 2, 1, mode)


def global_average_pool(x: FeatureMap) -> PerImageChannel:
    """Return the spatial mean of `x`, in float32."""
    return x.mean((1, 2), dtype=jnp.float32)


def upsample(x: FeatureMap, mode: Mode) -> FeatureMap:
    """Double the height and width of `x` by nearest-neighbour interpolation."""
    batch, height, width, channels = x.shape
    if mode == EXPORT and height > 1:  # converts to one resize op, unless the input is a single pixel
        return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")
    repeated_columns = jnp.concatenate([x, x], 3).reshape(batch, height, 2 * width, channels)
    return jnp.concatenate([repeated_columns, repeated_columns], 2).reshape(batch, 2 * height, 2 * width, channels)
