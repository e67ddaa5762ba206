"""Max pooling. Feature maps are [images, height, width, channels]."""

import numpy as np

from leaf_jax.ops.kernels.rows import Window, allocate_ring, drain_ring, fill_ring, get_ring_offset, locate_taps
from leaf_jax.ops.kernels.simd import LANES, kernel, load, load_streaming, splat, store, where_less


@kernel
def forward(y: np.ndarray, argmax: np.ndarray, x: np.ndarray, window: Window) -> None:
    """Write `y`, the maximum of `x` over `window`, and `argmax`, the index of the first tap that attains it."""
    images, height, width, channels = y.shape
    ring, taps = allocate_ring(x, window, -np.inf), np.empty(window.height * window.width, np.int64)
    for image in range(images):
        for row in range(height):
            fill_ring(ring, x, window, image, row, -np.inf)
            locate_taps(taps, ring, window, row)
            for column in range(width):
                for channel in range(0, channels, LANES):
                    maximum, max_tap, tap_index = splat(-np.inf), splat(0.0), splat(0.0)
                    for tap in range(len(taps)):
                        value = load(ring, taps[tap] + get_ring_offset(ring, channel, column * window.stride), LANES)
                        maximum, max_tap = (
                            where_less(maximum, value, value, maximum),
                            where_less(maximum, value, tap_index, max_tap),
                        )
                        tap_index += 1.0
                    offset = ((image * height + row) * width + column) * channels + channel
                    store(y, offset, channels - channel, maximum)
                    store(argmax, offset, channels - channel, max_tap)


@kernel
def backward(grad_x: np.ndarray, grad_y: np.ndarray, argmax: np.ndarray, window: Window) -> None:
    """Write `grad_x` by routing each value of `grad_y` to the tap of `window` that `argmax` names."""
    images, height, width, channels = grad_y.shape
    grad_x_ring, taps = allocate_ring(grad_x, window, 0.0), np.empty(window.height * window.width, np.int64)
    for image in range(images):
        for row in range(height):
            locate_taps(taps, grad_x_ring, window, row)
            for column in range(width):
                for channel in range(0, channels, LANES):
                    offset, count = ((image * height + row) * width + column) * channels + channel, channels - channel
                    gradient, tap_distance = (
                        load_streaming(grad_y, offset, count),
                        load_streaming(argmax, offset, count),
                    )
                    for tap in range(len(taps)):
                        target = taps[tap] + get_ring_offset(grad_x_ring, channel, column * window.stride)
                        routed = where_less(tap_distance * tap_distance, 0.5, gradient, 0.0)
                        store(grad_x_ring, target, LANES, load(grad_x_ring, target, LANES) + routed)
                        tap_distance = tap_distance - 1.0
            drain_ring(grad_x_ring, grad_x, window, image, row, row == height - 1)
