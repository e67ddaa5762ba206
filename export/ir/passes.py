"""Passes that preserve a graph's results: simplification after conversion, and tiling of global averages."""

from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from leaf_jax.export.ir.graph import CONVOLUTION_KINDS, Graph, Op, Tensor, make_constant

MAX_SUMMANDS = 64


def simplify_graph(graph: Graph) -> Graph:
    """Fold constants in `graph`, and replace operators that are slow or that older runtimes lack."""
    for rule in (_fold_transposes, _fold_input_scale, _pad_with_zeros, _lower_dense, _lower_unit_clip, _skip_maximum):
        graph = graph.apply_rule(rule)
    return graph


def _fold_transposes(graph: Graph, op: Op) -> list[Op]:
    """Transpose constants now. For deferred weights, the converter leaves that to the runtime."""
    transposes = (graph.find_producer(tensor, "TRANSPOSE") for tensor in op.inputs)
    foldable = [transpose for transpose in transposes if transpose and transpose.inputs[0].data is not None]
    folded = {t.output: make_constant(t.inputs[0].value.transpose(t.inputs[1].value)) for t in foldable}
    return [op.replace_tensors(folded)]


def _fold_input_scale(graph: Graph, op: Op) -> list[Op] | None:
    """Fold a constant per-channel multiplication, such as the image normalization, into the next kernel."""
    if op.kind not in CONVOLUTION_KINDS or not op.has_weights:
        return None
    source, kernel, *bias = op.inputs
    pad = graph.find_producer(source, "PAD")
    scaling = graph.find_producer(pad.inputs[0] if pad else source, "MUL")
    if not scaling or scaling.bounds[0] > -np.inf or scaling.inputs[0].shape[-1:] != kernel.shape[-1:]:
        return None
    unscaled, factors = scaling.inputs
    if factors.data is None or factors.shape[:-1] not in ((), (1, 1, 1)) or unscaled.shape != scaling.output.shape:
        return None
    padded = [replace(pad, inputs=(unscaled, pad.inputs[1]), outputs=(replace(source),))] if pad else []
    inputs = padded[0].output if pad else unscaled, make_constant(kernel.value * factors.data), *bias
    return [*padded, replace(op, inputs=inputs)]


def _pad_with_zeros(graph: Graph, op: Op) -> list[Op] | None:
    """After a ReLU, pad a max-pool with 0 instead of −∞. Only zero padding is accelerated and quantized."""
    if op.kind != "PADV2" or op.inputs[2].data is None or op.inputs[2].data > 0:
        return None
    source = graph.producers.get(op.inputs[0])
    if source and source.bounds[0] == 0 and all(user.kind == "MAX_POOL_2D" for user in graph.consumers[op.output]):
        return [Op("PAD", op.inputs[:2], op.outputs, schema.PadOptionsT())]
    return None


def _lower_dense(graph: Graph, op: Op) -> list[Op] | None:
    """Use version 1 of FULLY_CONNECTED, which requires a bias and a rank-2 output."""
    if op.kind != "FULLY_CONNECTED" or not op.has_weights:
        return None
    if len(op.inputs) == 2:
        op = replace(op, inputs=(*op.inputs, make_constant(np.zeros(op.output.shape[-1]))))
    return [replace(op.replace_options(keepNumDims=False), version=1) if len(op.output.shape) == 2 else op]


def _lower_unit_clip(graph: Graph, op: Op) -> list[Op] | None:
    """Replace RELU_0_TO_1, which older runtimes lack, by RELU and MINIMUM."""
    if op.kind != "RELU_0_TO_1":
        return None
    positive = Tensor(op.output.shape)
    return [Op("RELU", op.inputs, (positive,)), Op("MINIMUM", (positive, make_constant(1)), op.outputs)]


def _skip_maximum(graph: Graph, op: Op) -> list[Op]:
    """Bypass the maximum with −∞ in JAX's softmax. The converter stores it as a float32 that overflows float16."""
    bypasses = {}
    for maximum in filter(None, (graph.find_producer(tensor, "MAXIMUM") for tensor in op.inputs)):
        source, floor = sorted(maximum.inputs, key=lambda tensor: tensor.data is not None)
        is_lowest = floor.data is not None and floor.data.max() <= np.finfo(np.float32).min
        if is_lowest and source.shape == maximum.output.shape:
            bypasses[maximum.output] = source
    return [op.replace_tensors(bypasses)]


def tile_head_averages(graph: Graph) -> Graph:
    """Apply `tile_average` to the operators of `graph` that are outside the network.

    A runtime sums pixels sequentially, for a relative error of 3e-6 on a 112×112 feature map. The OOD score depends on
    small deviations from the training mean, and amplifies that error about 100 times.
    """
    network_ops = set(graph.network.ops)
    return graph.apply_rule(lambda _, op: None if op in network_ops else tile_average(graph, op))


def tile_average(graph: Graph, op: Op) -> list[Op] | None:
    """Rewrite a float average over pixels as pools that each sum at most `MAX_SUMMANDS` values.

    Args:
        graph: Unused; `Graph.apply_rule` passes it to every rule.
        op: Any operator.

    Returns:
        The operators that replace `op`, or None if it is not such an average or is already small enough.
    """
    source = op.inputs[0]
    if not op.is_spatial_mean or source.quantization:
        return None
    batch, height, width, channels = source.shape
    windows = [(rows, columns) for rows in _list_divisors(height) for columns in _list_divisors(width)]
    rows, columns = max((w for w in windows if w[0] * w[1] <= MAX_SUMMANDS), key=lambda w: (w[0] * w[1], min(w)))
    if height * width <= MAX_SUMMANDS or rows * columns == 1:
        return None
    tiles = replace(source, shape=(batch, height // rows, width // columns, channels))
    options = schema.Pool2DOptionsT(schema.Padding.VALID, columns, rows, columns, rows)
    remainder = op.replace_tensors({source: tiles})
    return [Op("AVERAGE_POOL_2D", (source,), (tiles,), options), *(tile_average(graph, remainder) or [remainder])]


def _list_divisors(length: int) -> list[int]:
    return [divisor for divisor in range(1, length + 1) if length % divisor == 0]
