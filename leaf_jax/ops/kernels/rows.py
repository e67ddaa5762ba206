"""A cache-resident ring buffer of the padded float32 input rows under a sliding window."""

from typing import NamedTuple

import numpy as np
from numba import njit

from leaf_jax.ops.kernels.simd import LANES, inlined, load, load_streaming, prefetch, splat, store

TILE_WIDTH = 4  # adjacent output pixels computed per weight load


class Window(NamedTuple):
    """A sliding window, padded as in PyTorch's networks: by half its span if odd, and not at all if of size 2."""

    height: int
    width: int
    stride: int = 1
    dilation: int = 1

    def get_padding(self) -> tuple[int, int]:
        """Return the vertical and the horizontal padding, per edge."""
        return (self.height - 1) // 2 * self.dilation, (self.width - 1) // 2 * self.dilation

    def get_output_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the output's height and width for an input of `height` × `width`."""
        top, left = self.get_padding()
        rows = height + 2 * top - (self.height - 1) * self.dilation
        columns = width + 2 * left - (self.width - 1) * self.dilation
        return -(-rows // self.stride), -(-columns // self.stride)


_get_padding = inlined(Window.get_padding)


@njit
def allocate_ring(x: np.ndarray, window: Window, padding: float) -> np.ndarray:
    """Allocate a ring buffer for sliding `window` over `x`, filled with `padding`.

    Its shape is [rows, channel vectors, columns, lanes]. It is aligned to a cache line, and has spare columns for a
    partial last tile. Columns are the inner axis so that taps are contiguous and do not contend for cache sets.
    """
    rows = max((window.height - 1) * window.dilation + 1, window.stride)
    vectors, columns = (
        -(-x.shape[3] // LANES),
        (x.shape[2] + 2 * _get_padding(window)[1] + TILE_WIDTH * window.stride) | 1,
    )
    size = rows * vectors * columns * LANES
    memory = np.full(size + LANES, padding, np.float32)
    alignment_offset = np.int64(-(memory.ctypes.data // 4) % LANES)
    return memory[alignment_offset : alignment_offset + size].reshape(rows, vectors, columns, LANES)


@inlined
def get_ring_offset(ring: np.ndarray, channel: int, column: int) -> int:
    """Return the offset, within a row of `ring`, of the vector that starts at `channel` in `column`."""
    return channel * ring.shape[2] + column * LANES


@inlined
def _get_row_offset(ring: np.ndarray, padded_row: int) -> int:
    return padded_row % len(ring) * ring.shape[1] * ring.shape[2] * LANES


@inlined
def _locate_row(ring: np.ndarray, x: np.ndarray, window: Window, image: int, padded_row: int) -> tuple[int, int, bool]:
    """Return a padded row's offsets in `ring` and in `x`, and whether it lies inside `x`."""
    (top, left), (_, height, width, channels) = _get_padding(window), x.shape
    x_offset = (image * height + padded_row - top) * width * channels
    return _get_row_offset(ring, padded_row) + left * LANES, x_offset, top <= padded_row < top + height


@inlined
def fill_ring(ring: np.ndarray, x: np.ndarray, window: Window, image: int, row: int, padding: float) -> None:
    """Load into `ring` the rows of `x[image]`, or `padding`, that `window` first covers at output `row`."""
    width, channels, end = x.shape[2], x.shape[3], row * window.stride + len(ring)
    for padded_row in range(end - window.stride if row else 0, end):
        ring_offset, x_offset, is_inside = _locate_row(ring, x, window, image, padded_row)
        for channel in range(0, channels, LANES):
            for column in range(width):
                value = (
                    load_streaming(x, x_offset + column * channels + channel, channels - channel)
                    if is_inside
                    else splat(padding)
                )
                store(ring, ring_offset + get_ring_offset(ring, channel, column), LANES, value)


@inlined
def drain_ring(ring: np.ndarray, x: np.ndarray, window: Window, image: int, row: int, is_last: bool) -> None:
    """Store in `x[image]`, and zero in `ring`, the rows that `window` leaves after output `row`: all if `is_last`."""
    width, channels, start = x.shape[2], x.shape[3], row * window.stride
    for padded_row in range(start, start + window.stride + (len(ring) if is_last else 0)):
        ring_offset, x_offset, is_inside = _locate_row(ring, x, window, image, padded_row)
        for channel in range(0, channels, LANES):
            for column in range(width):
                source, target = (
                    ring_offset + get_ring_offset(ring, channel, column),
                    x_offset + column * channels + channel,
                )
                if is_inside:
                    prefetch(x, target)
                    store(x, target, channels - channel, load(ring, source, LANES))
                store(ring, source, LANES, splat(0.0))


@inlined
def locate_taps(taps: np.ndarray, ring: np.ndarray, window: Window, row: int) -> None:
    """Write to `taps` each offset in `ring` of `window` at the start of output `row`, input channels innermost."""
    depth = len(taps) // (window.height * window.width)
    for tap_row in range(window.height):
        start = _get_row_offset(ring, row * window.stride + tap_row * window.dilation)
        for tap_column in range(window.width):
            for channel in range(depth):
                taps[(tap_row * window.width + tap_column) * depth + channel] = (
                    start + tap_column * window.dilation * LANES + channel
                )
