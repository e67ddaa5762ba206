"""Static int8 quantization of feature maps, by TFLite's specification. Vectors are cheap, and stay in float."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from leaf_jax.export.ir.graph import CONVOLUTION_KINDS, Graph, Op, QuantizationParams, Tensor
from leaf_jax.export.quantization.calibration import ActivationRange, Ranges
from leaf_jax.export.quantization.weights import INT8_MAX, compress_weights, quantize_weights

SAME_SCALE_KINDS = ("CONCATENATION", "MAX_POOL_2D", "PAD", "RESIZE_NEAREST_NEIGHBOR")  # they only move values
PROPAGATING_KINDS = (*SAME_SCALE_KINDS, "ADD", "HARD_SWISH", "LOGISTIC", "MUL")  # int8 if their inputs are
MIN_INT8_AVERAGE_SIZE = 28  # in pixels per axis
SIGMOID_PARAMS = QuantizationParams(np.array(1 / 256, np.float32), -128)  # fixed by the specification
# An activation's output is constant outside these limits, so its input's range is clipped to them.
SATURATION_LIMITS = {"HARD_SWISH": (-3, np.inf), "LOGISTIC": (-8, 8)}


@dataclass(frozen=True)
class Runtime:
    """The constraints of a runtime's int8 convolutions."""

    weight_limit: int  # the largest magnitude of a full convolution's quantized weights
    channel_multiple: int  # a layer whose input channel count is not a multiple of this is faster in float


LITERT = Runtime(INT8_MAX, 1)
# On an AVX2 CPU without VNNI, it adds pairs of uint8 × int8 products in 16 bits, which larger weights could saturate.
ONNX_RUNTIME = Runtime(63, 4)


def list_convolutions(graph: Graph) -> list[Op]:
    """List the layers of `graph` that can compute in int8: the network's convolutions of feature maps."""
    return [op for op in graph.network.ops if op.kind in CONVOLUTION_KINDS and _is_feature_map(op.inputs[0])]


def count_float_layers(graph: Graph) -> int:
    """Count the layers of `list_convolutions(graph)` that compute in float."""
    return sum(op.output.quantization is None for op in list_convolutions(graph))


def quantize_graph(graph: Graph, ranges: Ranges, layers: Collection[Op], runtime: Runtime) -> Graph:
    """Lower some convolutions, and the operators that follow them, to int8.

    Args:
        graph: A float graph.
        ranges: Its activation ranges.
        layers: The convolutions to compute in int8. The network's other layers get weight-only quantization.
        runtime: The constraints of the target runtime.
    """
    int8_ops = _propagate_int8(graph, [op for op in layers if op.inputs[0].shape[3] % runtime.channel_multiple == 0])
    params = _compute_params(graph, ranges, int8_ops)
    quantized = {tensor: Tensor(tensor.shape, np.int8, quantization=params[tensor]) for tensor in params}
    network_ops = set(graph.network.ops)

    def lower_op(_: Graph, op: Op) -> Iterator[Op]:
        if op in int8_ops:
            yield from _lower_hard_swish(_quantize_op(op, quantized, ranges, runtime.weight_limit))
            yield Op("DEQUANTIZE", (quantized[op.output],), op.outputs, version=2)  # dead unless a float op reads it
        else:
            yield from compress_weights(op, ranges[op.inputs[0]]) if op.has_weights and op in network_ops else [op]
            yield from (Op("QUANTIZE", (tensor,), (quantized[tensor],)) for tensor in op.outputs if tensor in quantized)

    return graph.apply_rule(lower_op)


def _is_feature_map(tensor: Tensor) -> bool:
    return len(tensor.shape) == 4 and tensor.shape[1] * tensor.shape[2] > 1


def _is_large_average(op: Op) -> bool:
    return op.is_spatial_mean and op.inputs[0].shape[1] >= MIN_INT8_AVERAGE_SIZE


def _list_activations(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.inputs if tensor.data is None]


def _propagate_int8(graph: Graph, layers: Collection[Op]) -> set[Op]:
    """Extend `layers` by the operators around them that can also compute in int8."""
    ops = set(layers)
    for op in graph.ops:
        if not (_is_large_average(op) or (op.kind in PROPAGATING_KINDS and _is_feature_map(op.output))):
            continue
        if any(tensor.data is not None and np.dtype(tensor.dtype) == np.float32 for tensor in op.inputs):
            continue
        # An attention gate does not count: it is quantized if the feature map is.
        feature_maps = [t for t in _list_activations(op) if op.kind != "MUL" or t.shape == op.output.shape]
        is_int8 = [graph.producers.get(tensor) in ops for tensor in feature_maps]
        pads_int8_layer = op.kind == "PAD" and ops.issuperset(graph.consumers[op.output])
        if pads_int8_layer or (any(is_int8) and (all(is_int8) or op.kind == "ADD")):
            ops.add(op)
    # An average is more precise in float, and no slower if its input is dequantized anyway.
    return ops - {op for op in ops if op.kind == "MEAN" and not ops.issuperset(graph.consumers[op.inputs[0]])}


def _compute_params(graph: Graph, ranges: Ranges, int8_ops: set[Op]) -> dict[Tensor, QuantizationParams]:
    """Compute asymmetric per-tensor parameters for the inputs and outputs of `int8_ops`."""
    groups = DisjointSet(tensor for op in int8_ops for tensor in (*_list_activations(op), op.output))
    for op in int8_ops:
        for tensor in _list_activations(op) if op.kind in SAME_SCALE_KINDS else ():
            groups.merge(tensor, op.output)
    params: dict[Tensor, QuantizationParams] = {}
    for group in groups.subsets():
        limits = np.array([_compute_limits(graph, tensor, ranges[tensor]) for tensor in group])
        low, high = min(limits.min(), 0), max(limits.max(), 1e-3)
        scale = (high - low) / 255
        has_sigmoid = any(graph.find_producer(tensor, "LOGISTIC") in int8_ops for tensor in group)
        fitted = QuantizationParams(np.array(scale, np.float32), round(-128 - low / scale))
        params |= dict.fromkeys(group, SIGMOID_PARAMS if has_sigmoid else fitted)
    return params


def _compute_limits(graph: Graph, tensor: Tensor, measured: ActivationRange) -> np.ndarray:
    if graph.find_producer(tensor, "MEAN"):  # with headroom, since OOD detection depends on unusual averages
        return 2 * np.array(replace(measured, outlier_fraction=0).limits)
    consumers = graph.consumers[tensor]
    consumer_kind = consumers[0].kind if len(consumers) == 1 else ""
    return np.clip(measured.limits, *SATURATION_LIMITS.get(consumer_kind, (-np.inf, np.inf)))


def _lower_hard_swish(op: Op) -> list[Op]:
    """Compute a hard-swish in float. XNNPACK has no int8 kernel for it, and LiteRT's fallback is slow."""
    if op.kind != "HARD_SWISH":
        return [op]
    inputs, outputs = (Tensor(op.output.shape),), (Tensor(op.output.shape),)
    dequantize = Op("DEQUANTIZE", op.inputs, inputs, version=2)
    return [dequantize, Op(op.kind, inputs, outputs), Op("QUANTIZE", outputs, op.outputs)]


def _quantize_op(op: Op, quantized: dict[Tensor, Tensor], ranges: Ranges, weight_limit: int) -> Op:
    if op.kind not in CONVOLUTION_KINDS:
        return replace(op.replace_tensors(quantized), version=max(op.version, 2))
    source, limit = quantized[op.inputs[0]], weight_limit if op.kind == "CONV_2D" else INT8_MAX
    weights = quantize_weights(op, ranges[op.inputs[0]], limit, source.quantization)
    return replace(op, inputs=(source, *weights), outputs=(quantized[op.output],), version=max(op.version, 3))
