"""Keeping a graph's intermediates in float16's range, in which phone GPUs compute by default."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from leaf_jax.data.transforms import Image
from leaf_jax.export.ir.graph import WEIGHTED_KINDS, Graph, Op, Tensor, make_constant
from leaf_jax.export.ir.passes import MAX_SUMMANDS, tile_average
from leaf_jax.export.ir.simam import rewrite_for_float16
from leaf_jax.export.tflite.runtime import evaluate_tensors

FLOAT16_MAX = float(np.finfo(np.float16).max)
MAX_MAGNITUDE = FLOAT16_MAX / 2  # leaves headroom for inputs that drive a tensor further than the probe images do
MIN_CLIP_BOUND = MAX_MAGNITUDE / MAX_SUMMANDS / 2
CLIP_MARGIN = 4  # a clip's bound is at least this multiple of the tensor's peak on real images


def fit_float16_range(graph: Graph, images: Iterable[Image]) -> tuple[Graph, str | None]:
    """Rewrite a graph so that it does not overflow in float16, and check the result on the probe images.

    Squares and long sums are always rewritten, with the same results. If the network still overflows, the layers that
    grow large on a probe image are clipped, far above their values on `images`.

    Args:
        graph: A float or quantized graph.
        images: Real inputs, whose results must not change. They are read only if layers have to be clipped.

    Returns:
        The rewritten graph, and a description of any overflow that remains.
    """
    graph, probes = bound_intermediates(graph), list(generate_probe_images(graph.input.shape[1]))
    if find_overflow(graph, probes) is None:
        return graph, None
    graph = _scale_averages(_clip_layers(graph, probes, images), probes)
    return graph, find_overflow(graph, probes)


def bound_intermediates(graph: Graph) -> Graph:
    """Rewrite SimAM's squares and the sums inside averages of `graph`, leaving its results unchanged."""
    return graph.apply_rule(rewrite_for_float16).apply_rule(tile_average)


def generate_probe_images(size: int) -> Iterator[Image]:
    """Generate the images that drive activations furthest: solid colours, checkerboards, stripes, dots and noise.

    Args:
        size: Height and width in pixels.

    Yields:
        uint8 RGB images, the same on every call.
    """
    colours = np.array(list(product((0, 255), repeat=3)), np.uint8)  # colours[7 - i] is the complement of colours[i]
    rows, columns = np.mgrid[:size, :size]
    rng = np.random.default_rng(0)
    yield from (colours[np.full_like(rows, index)] for index in range(8))
    for period, index in product((1, 2, 4, 16), range(4)):
        yield colours[np.where((rows // period + columns // period) % 2, index, 7 - index)]
    stripes = [axis // period % 2 for axis in (rows, columns) for period in (1, 2, 4)]
    dot = (rows == size // 2) & (columns == size // 2)
    yield from (colours[7 * mask] for mask in (*stripes, dot, ~dot, rng.integers(0, 2, rows.shape)))
    yield colours[rng.integers(0, 8, rows.shape)]
    yield rng.integers(0, 256, (size, size, 3), np.uint8)


def find_overflow(graph: Graph, images: Iterable[Image]) -> str | None:
    """Compare the float constants, the float tensors and the sums inside averages with `MAX_MAGNITUDE`.

    Args:
        graph: The graph as it is written to a file.
        images: The inputs to run it on.

    Returns:
        A description of the first operator that exceeds the limit, or None.
    """
    ops = [op for op in graph.ops if _is_float(op.output) and not _is_bounded(graph, op)]
    peaks = _measure_peaks(graph, [op.output for op in ops if op.kind != "DEQUANTIZE"], images)
    for op in ops:
        constants = [np.abs(tensor.data).max() for tensor in op.inputs if tensor.data is not None and _is_float(tensor)]
        magnitude = np.max([peaks.get(op.output, 0) * _count_summands(op), *constants])
        if not magnitude <= MAX_MAGNITUDE:
            return f"{op.kind} reaches {magnitude:.3g} on a probe image, over the float16 limit of {MAX_MAGNITUDE:.0f}"
    return None


def _measure_peaks(graph: Graph, tensors: Sequence[Tensor], images: Iterable[Image]) -> dict[Tensor, float]:
    """Measure the largest magnitude of each tensor over `images`; NaN if it ever contains one."""
    if not tensors:
        return {}
    peaks = [[np.maximum(x.max(), -x.min()) for x in values] for values in evaluate_tensors(graph, tensors, images)]
    return dict(zip(tensors, np.max(peaks, 0).tolist(), strict=True))


def _clip_layers(graph: Graph, probes: Iterable[Image], images: Iterable[Image]) -> Graph:
    """Clip each float layer or residual sum that exceeds its bound on `probes`."""
    outputs = [op.output for op in graph.network.ops if op.kind in (*WEIGHTED_KINDS, "ADD") and _is_float(op.output)]
    probe_peaks, image_peaks = (_measure_peaks(graph, outputs, inputs) for inputs in (probes, images))
    bounds = {tensor: max(MIN_CLIP_BOUND, CLIP_MARGIN * image_peaks[tensor]) for tensor in outputs}

    def clip_output(_: Graph, op: Op) -> list[Op] | None:
        if op.output not in bounds or probe_peaks[op.output] <= bounds[op.output]:
            return None
        unclipped, capped = replace(op.output), replace(op.output)
        return [
            replace(op, outputs=(unclipped,)),
            Op("MINIMUM", (unclipped, make_constant(bounds[op.output])), (capped,)),
            Op("MAXIMUM", (capped, make_constant(-bounds[op.output])), op.outputs),
        ]

    return graph.apply_rule(clip_output)


def _scale_averages(graph: Graph, probes: Iterable[Image]) -> Graph:
    """Scale down the input of each average whose sum overflows although its mean does not. Powers of two are exact."""
    averages = [op.output for op in graph.ops if _is_float(op.output) and _count_summands(op) > 1]
    peaks = _measure_peaks(graph, averages, probes)

    def scale_average(_: Graph, op: Op) -> list[Op] | None:
        if peaks.get(op.output, 0) * _count_summands(op) <= MAX_MAGNITUDE:
            return None
        source, factor = op.inputs[0], 2.0 ** (_count_summands(op) - 1).bit_length()
        scaled, mean = replace(source), replace(op.output)
        return [
            Op("MUL", (source, make_constant(1 / factor)), (scaled,), schema.MulOptionsT()),
            replace(op, inputs=(scaled, *op.inputs[1:]), outputs=(mean,)),
            Op("MUL", (mean, make_constant(factor)), op.outputs, schema.MulOptionsT()),
        ]

    return graph.apply_rule(scale_average)


def _is_float(tensor: Tensor) -> bool:
    return np.issubdtype(tensor.dtype, np.floating)


def _is_bounded(graph: Graph, op: Op) -> bool:
    """Whether it is in range by construction: a max-pool's padding of −∞, or a calibration's clipped table index."""
    is_index = {consumer.kind for consumer in graph.consumers[op.output]} == {"CAST"}
    return op.kind == "PADV2" or (is_index and graph.find_producer(op.inputs[0], "MINIMUM") is not None)


def _count_summands(op: Op) -> int:
    """Count the values that an average sums before it divides; 1 for any other operator."""
    if op.kind == "AVERAGE_POOL_2D":
        return int(op.options.filterHeight * op.options.filterWidth)
    return int(np.prod(op.inputs[0].shape) // np.prod(op.output.shape)) if op.kind == "MEAN" else 1
