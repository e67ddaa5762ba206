"""Depthwise convolution, and dense convolution of inputs with few channels, such as RGB images.

Feature maps are [images, height, width, channels], and weights are [taps, outputs]. A depthwise tap loads a channel
vector; a dense tap broadcasts one input channel to every lane.
"""

import numpy as np

from leaf_jax.ops.kernels.rows import (
    TILE_WIDTH,
    Window,
    allocate_ring,
    drain_ring,
    fill_ring,
    get_ring_offset,
    locate_taps,
)
from leaf_jax.ops.kernels.simd import LANES, Vector, inlined, kernel, load, prefetch, splat, store

Tile = tuple[Vector, Vector, Vector, Vector]


@inlined
def _load_tile(ring: np.ndarray, offset: int, step: int, is_dense: bool) -> Tile:
    if is_dense:
        flat = ring.flat
        return (
            splat(flat[offset]),
            splat(flat[offset + step]),
            splat(flat[offset + 2 * step]),
            splat(flat[offset + 3 * step]),
        )
    first, second = load(ring, offset, LANES), load(ring, offset + step, LANES)
    return first, second, load(ring, offset + 2 * step, LANES), load(ring, offset + 3 * step, LANES)


@inlined
def _multiply_add(sums: Tile, left: Tile, right: Tile) -> Tile:
    first, second = sums[0] + left[0] * right[0], sums[1] + left[1] * right[1]
    return first, second, sums[2] + left[2] * right[2], sums[3] + left[3] * right[3]


@inlined
def _store_tile(array: np.ndarray, offset: int, step: int, count: int, pixel_count: int, tile: Tile) -> None:
    store(array, offset, count, tile[0])
    if pixel_count > 1:
        store(array, offset + step, count, tile[1])
    if pixel_count > 2:
        store(array, offset + 2 * step, count, tile[2])
    if pixel_count > 3:
        store(array, offset + 3 * step, count, tile[3])


@inlined
def _repeat_vector(vector: Vector) -> Tile:
    return vector, vector, vector, vector


@kernel
def forward(y: np.ndarray, x: np.ndarray, weights: np.ndarray, window: Window, is_dense: bool) -> None:
    """Write `y`, the convolution of `x` with `weights` over `window`: depthwise unless `is_dense`."""
    images, height, width, channels = y.shape
    ring, taps, step = allocate_ring(x, window, 0.0), np.empty(len(weights), np.int64), window.stride * LANES
    for image in range(images):
        for row in range(height):
            fill_ring(ring, x, window, image, row, 0.0)
            locate_taps(taps, ring, window, row)
            for channel in range(0, channels, LANES):
                count, start = channels - channel, get_ring_offset(ring, 0 if is_dense else channel, 0)
                for column in range(0, width, TILE_WIDTH):
                    sums = _repeat_vector(splat(0.0))
                    for tap in range(len(taps)):
                        weight = _repeat_vector(load(weights, tap * channels + channel, count))
                        sums = _multiply_add(
                            sums, _load_tile(ring, taps[tap] + start + column * step, step, is_dense), weight
                        )
                    offset = ((image * height + row) * width + column) * channels + channel
                    for pixel in range(TILE_WIDTH):
                        prefetch(y, offset + pixel * channels)
                    _store_tile(y, offset, channels, count, width - column, sums)


@kernel
def backward(
    grad_x: np.ndarray,
    grad_weights: np.ndarray,
    grad_y: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    window: Window,
    is_dense: bool,
) -> None:
    """Write `grad_x` and per-image `grad_weights` of `forward`, given `grad_y`. If `is_dense`, skip `grad_x`."""
    images, height, width, channels = grad_y.shape
    unit_window, taps, step = Window(1, 1, 1, 1), np.empty(len(weights), np.int64), window.stride * LANES
    ring, grad_x_ring, grad_y_ring = (
        allocate_ring(x, window, 0.0),
        allocate_ring(x, window, 0.0),
        allocate_ring(grad_y, unit_window, 0.0),
    )
    for image in range(images):
        grad_weights[image].fill(0)
        for row in range(height):
            fill_ring(ring, x, window, image, row, 0.0)
            fill_ring(grad_y_ring, grad_y, unit_window, image, row, 0.0)
            locate_taps(taps, ring, window, row)
            for channel in range(0, channels, LANES):
                count, start = channels - channel, get_ring_offset(ring, 0 if is_dense else channel, 0)
                for tap in range(len(taps)):
                    weight, sums = (
                        _repeat_vector(load(weights, tap * channels + channel, count)),
                        _repeat_vector(splat(0.0)),
                    )
                    first = taps[tap] + start
                    for column in range(0, width, TILE_WIDTH):
                        offset, gradient = (
                            first + column * step,
                            _load_tile(grad_y_ring, get_ring_offset(grad_y_ring, channel, column), LANES, False),
                        )
                        sums = _multiply_add(sums, _load_tile(ring, offset, step, is_dense), gradient)
                        if not is_dense:
                            accumulated = _multiply_add(_load_tile(grad_x_ring, offset, step, False), gradient, weight)
                            _store_tile(grad_x_ring, offset, step, LANES, TILE_WIDTH, accumulated)
                    offset = (image * len(taps) + tap) * channels + channel
                    store(
                        grad_weights,
                        offset,
                        count,
                        load(grad_weights, offset, count) + (sums[0] + sums[1]) + (sums[2] + sums[3]),
                    )
            if not is_dense:
                drain_ring(grad_x_ring, grad_x, window, image, row, row == height - 1)
