"""Elementwise kernels and spatial reductions.

Feature maps are [images, pixels, channels]. Coefficients and moments are [images, channels].
"""

import numpy as np

from leaf_jax.ops.kernels.activations import evaluate_activation
from leaf_jax.ops.kernels.simd import LANES, inlined, kernel, load, load_streaming, prefetch, splat, store

# Pixels per block: few enough to stay in the L1 cache while each channel vector iterates over them with its
# coefficients and accumulators in registers. Blockwise summation also limits float32 rounding error.
BLOCK_SIZE = 8


@inlined
def _get_block_offsets(x: np.ndarray, image: int, first_pixel: int, channel: int) -> range:
    """Return the flat offsets of one channel vector in a block of pixels."""
    _, pixels, channels = x.shape
    start = (image * pixels + first_pixel) * channels + channel
    return range(start, start + min(BLOCK_SIZE, pixels - first_pixel) * channels, channels)


@kernel
def compute_moments(mean: np.ndarray, variance: np.ndarray, x: np.ndarray) -> None:
    """Write the spatial `mean` and `variance` of `x`, shifted by the first pixel to avoid cancellation."""
    images, pixels, channels = x.shape
    for image in range(images):
        for first in range(0, pixels, BLOCK_SIZE):
            for channel in range(0, channels, LANES):
                index, count = image * channels + channel, channels - channel
                pivot = load(x, image * pixels * channels + channel, count)
                total = squares = splat(0.0)
                for offset in _get_block_offsets(x, image, first, channel):
                    deviation = load_streaming(x, offset, count) - pivot
                    total += deviation
                    squares += deviation * deviation
                if first:
                    total, squares = total + load(mean, index, count), squares + load(variance, index, count)
                if first + BLOCK_SIZE >= pixels:
                    shift = total / pixels
                    total, squares = pivot + shift, squares / pixels - shift * shift
                store(mean, index, count, total)
                store(variance, index, count, squares)


@kernel
def apply_transform(y: np.ndarray, x: np.ndarray, gains: np.ndarray, offsets: np.ndarray, activation: int) -> None:
    """Write `y` = f(`x` · `gains` + `offsets`), where `activation` is f's index in FUSED_ACTIVATIONS."""
    images, pixels, channels = x.shape
    for image in range(images):
        for first in range(0, pixels, BLOCK_SIZE):
            for channel in range(0, channels, LANES):
                index, count = image * channels + channel, channels - channel
                gain, shift = load(gains, index, count), load(offsets, index, count)
                for offset in _get_block_offsets(x, image, first, channel):
                    value = load_streaming(x, offset, count)
                    prefetch(y, offset)
                    store(y, offset, count, evaluate_activation(activation, value, value * gain + shift)[0])


@kernel
def compute_coefficient_gradients(
    grad_gains: np.ndarray,
    grad_offsets: np.ndarray,
    grad_y: np.ndarray,
    x: np.ndarray,
    gains: np.ndarray,
    offsets: np.ndarray,
    activation: int,
) -> None:
    """Write `grad_gains` and `grad_offsets` of `apply_transform`, given `grad_y` and its inputs."""
    images, pixels, channels = x.shape
    for image in range(images):
        for first in range(0, pixels, BLOCK_SIZE):
            for channel in range(0, channels, LANES):
                index, count = image * channels + channel, channels - channel
                gain, shift = load(gains, index, count), load(offsets, index, count)
                grad_gain = grad_shift = splat(0.0)
                for offset in _get_block_offsets(x, image, first, channel):
                    value = load_streaming(x, offset, count)
                    grad_z = (
                        load_streaming(grad_y, offset, count)
                        * evaluate_activation(activation, value, value * gain + shift)[1]
                    )
                    grad_gain += grad_z * value
                    grad_shift += grad_z
                if first:
                    grad_gain, grad_shift = (
                        grad_gain + load(grad_gains, index, count),
                        grad_shift + load(grad_offsets, index, count),
                    )
                store(grad_gains, index, count, grad_gain)
                store(grad_offsets, index, count, grad_shift)


@kernel
def compute_input_gradient(
    grad_x: np.ndarray,
    grad_y: np.ndarray,
    x: np.ndarray,
    gains: np.ndarray,
    offsets: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    activation: int,
) -> None:
    """Write `grad_x` of `apply_transform`, given `grad_y` and its inputs.

    The gradient through the moments, `x` · `slopes` + `intercepts`, is added in the same pass.
    """
    images, pixels, channels = x.shape
    for image in range(images):
        for first in range(0, pixels, BLOCK_SIZE):
            for channel in range(0, channels, LANES):
                index, count = image * channels + channel, channels - channel
                gain, shift = load(gains, index, count), load(offsets, index, count)
                slope, intercept = load(slopes, index, count), load(intercepts, index, count)
                for offset in _get_block_offsets(x, image, first, channel):
                    value = load_streaming(x, offset, count)
                    _, dy_dz, dy_dx = evaluate_activation(activation, value, value * gain + shift)
                    direct = load_streaming(grad_y, offset, count) * (dy_dz * gain + dy_dx)
                    prefetch(grad_x, offset)
                    store(grad_x, offset, count, direct + (value * slope + intercept))
