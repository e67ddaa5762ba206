"""Weight quantization: per-channel int8 with bias correction, and float16."""

from dataclasses import replace

import numpy as np
from ai_edge_litert.schema_py_generated import DequantizeOptionsT

from leaf_jax.export.ir.graph import Graph, Op, QuantizationParams, Tensor, make_constant
from leaf_jax.export.quantization.calibration import ActivationRange

INT8_MAX = 127
MAX_FLOAT16_KERNEL_SIZE = 4096  # in an int8 graph, a float layer with more weights stores them in int8
MAX_QUANTIZED_BIAS = 2**29  # leaves room for the products in the int32 accumulator


def quantize_weights(
    op: Op, input_range: ActivationRange, limit: int, input_params: QuantizationParams | None = None
) -> tuple[Tensor, Tensor]:
    """Quantize a kernel symmetrically per output channel, and correct the bias for the mean quantization error.

    Args:
        op: A convolution or dense layer with a bias.
        input_range: The statistics of its input.
        limit: The largest magnitude of a quantized weight.
        input_params: The quantization parameters of its input, if the layer computes in int8.

    Returns:
        The int8 kernel, and the bias: int32 if `input_params` is given, or else float32.
    """
    kernel, bias = op.inputs[1].value.astype(np.float64), op.inputs[2].value
    axis = 3 if op.kind == "DEPTHWISE_CONV_2D" else 0
    other_axes = tuple(index for index in range(kernel.ndim) if index != axis)
    scale = np.maximum(np.abs(kernel).max(other_axes) / limit, 1e-8)
    if input_params:
        scale = np.maximum(scale, np.abs(bias) / (input_params.scale * MAX_QUANTIZED_BIAS))
    scale = scale.astype(np.float32)
    integers = np.rint(kernel / np.expand_dims(scale, other_axes))
    if kernel.shape[-1] == len(input_range.means):
        bias = bias + ((kernel - integers * np.expand_dims(scale, other_axes)) * input_range.means).sum(other_axes)
    quantized = make_constant(integers, np.int8, QuantizationParams(scale, axis=axis))
    if input_params is None:
        return quantized, make_constant(bias)
    bias_params = QuantizationParams(scale * input_params.scale)
    return quantized, make_constant(np.rint(bias / bias_params.scale), np.int32, bias_params)


def compress_weights(op: Op, input_range: ActivationRange | None = None) -> list[Op]:
    """Apply weight-only quantization: the layer still computes in float32.

    Args:
        op: A convolution or dense layer.
        input_range: The statistics of its input. If given, a large kernel is stored in int8 instead of float16.

    Returns:
        The operators that replace `op`.
    """
    source, kernel, *bias = op.inputs
    if input_range and kernel.value.size > MAX_FLOAT16_KERNEL_SIZE:
        (stored, *bias), version = quantize_weights(op, input_range, INT8_MAX), 5
    elif np.abs(kernel.value).max() <= np.finfo(np.float16).max:
        stored, version = make_constant(kernel.value, np.float16), 3
    else:
        return [op]
    dequantize = Op("DEQUANTIZE", (stored,), (Tensor(kernel.shape),), DequantizeOptionsT(), version)
    return [dequantize, replace(op, inputs=(source, dequantize.output, *bias))]


def convert_weights_to_float16(graph: Graph) -> Graph:
    """Store the kernels of the network in `graph` in float16. The head keeps float32."""
    network_ops = set(graph.network.ops)
    return graph.apply_rule(lambda _, op: compress_weights(op) if op.has_weights and op in network_ops else None)
