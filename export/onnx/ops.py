"""The translation of each TFLite operator to standard ONNX at opset 11. `b` is the builder throughout."""

from collections.abc import Callable
from math import prod

import numpy as np
from ai_edge_litert.schema_py_generated import Padding
from onnx import helper

from leaf_jax.export.ir.graph import CONVOLUTION_KINDS, Op, Tensor
from leaf_jax.export.onnx.builder import TO_NCHW, OnnxBuilder

SAME_NAME_OPS = ["Abs", "Add", "Div", "Equal", "Exp", "Floor", "Greater", "Less", "Log", "Mul", "Neg", "Pow", "Relu"]
SAME_NAME_OPS += ["Round", "Sqrt", "Sub", "Tanh"]
RENAMED_OPS = {"LOGISTIC": "Sigmoid", "MAXIMUM": "Max", "MINIMUM": "Min", "SELECT": "Where", "SELECT_V2": "Where"}
DIRECT_OPS = {name.upper(): name for name in SAME_NAME_OPS} | RENAMED_OPS
COMPOSITE_OPS: dict[str, Callable[..., str]] = {
    "DEQUANTIZE": lambda b, x: x,  # `get_value` dequantizes
    "GREATER_EQUAL": lambda b, x, y: b.add_node("Not", b.add_node("Less", x, y)),
    "LESS_EQUAL": lambda b, x, y: b.add_node("Not", b.add_node("Greater", x, y)),
    "HARD_SWISH": lambda b, x: b.add_node("Mul", x, b.add_node("HardSigmoid", x, alpha=1 / 6)),
    "RELU6": lambda b, x: b.add_node("Clip", x, b.add_constant(0), b.add_constant(6)),
    "RSQRT": lambda b, x: b.add_node("Reciprocal", b.add_node("Sqrt", x)),
    "SQUARE": lambda b, x: b.add_node("Mul", x, x),
    "SQUARED_DIFFERENCE": lambda b, x, y: b.add_node("Mul", difference := b.add_node("Sub", x, y), difference),
}
SIMD_WIDTH = 8  # float32 lanes
REDUCTIONS = {"MEAN": "ReduceMean", "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin", "SUM": "ReduceMean"}


def _uses_nchw(b: OnnxBuilder, op: Op) -> bool:
    return len(op.output.shape) == 4 and b.prefers_nchw(*op.inputs)


def _set_output(b: OnnxBuilder, op: Op, name: str, nchw: bool = False) -> None:
    """Apply the fused activation and bind the output. Quantization already clips to the activation's bounds."""
    low, high = op.bounds
    if low > -np.inf and not op.output.quantization:
        bounds = [] if high == np.inf else [b.add_constant(low), b.add_constant(high)]
        name = b.add_node("Clip" if bounds else "Relu", name, *bounds)
    b.set_value(op.output, name, nchw)


def _translate_elementwise(b: OnnxBuilder, op: Op) -> None:
    if op.kind == "DEQUANTIZE" and op.inputs[0].data is not None:
        return  # compressed weights, which `get_weights` dequantizes
    nchw = _uses_nchw(b, op)
    inputs = [b.get_value(tensor, nchw) for tensor in op.inputs]
    if op.kind == "CAST":
        name = b.add_node("Cast", *inputs, to=helper.np_dtype_to_tensor_dtype(np.dtype(op.output.dtype)))
    else:
        name = b.add_node(DIRECT_OPS[op.kind], *inputs) if op.kind in DIRECT_OPS else COMPOSITE_OPS[op.kind](b, *inputs)
    _set_output(b, op, name, nchw)


def _translate_quantize(b: OnnxBuilder, op: Op) -> None:
    nchw, params = _uses_nchw(b, op), op.output.quantization
    name = b.get_value(op.inputs[0], nchw)
    if params and b.graph.find_producer(op.inputs[0], "MAX_POOL_2D"):
        # A no-op within the quantized range. It stops ONNX Runtime from moving the pool into its slowest int8 kernel.
        name = b.add_node("Max", name, b.add_constant(params.scale * (-128 - params.zero_point)))
    b.set_value(op.output, name, nchw)


def _fold_padding(b: OnnxBuilder, op: Op, window_size: np.ndarray) -> tuple[str, list[int]]:
    """Return the input of a convolution or pool, and its padding (top, left, bottom, right) with any PAD folded in."""
    source, before, after = op.inputs[0], np.zeros(2, int), np.zeros(2, int)
    if op.options.padding == Padding.SAME:
        padded_size = (np.array(op.output.shape[1:3]) - 1) * (op.options.strideH, op.options.strideW) + window_size
        total = np.maximum(padded_size - source.shape[1:3], 0)
        before, after = total // 2, total - total // 2
    pad = b.graph.find_producer(source, "PAD", "PADV2")
    if pad and not pad.inputs[1].value[[0, 3]].any() and _can_fold_pad(b, pad, op):
        source, before, after = pad.inputs[0], before + pad.inputs[1].value[1:3, 0], after + pad.inputs[1].value[1:3, 1]
    return b.get_value(source, True), [*map(int, before), *map(int, after)]


def _can_fold_pad(b: OnnxBuilder, pad: Op, window: Op) -> bool:
    """Whether the built-in padding of `window` gives the same result as `pad`."""
    if window.kind != "MAX_POOL_2D":
        return pad.kind == "PAD" and window.kind != "AVERAGE_POOL_2D"
    if pad.kind == "PADV2":
        return bool(pad.inputs[2].value <= np.finfo(np.float32).min)
    source, params = b.graph.producers.get(pad.inputs[0]), pad.output.quantization
    return params.zero_point == -128 if params else bool(source and source.bounds[0] == 0)


def _translate_convolution(b: OnnxBuilder, op: Op) -> None:
    (source, kernel, *bias), options = op.inputs, op.options
    dilations = [options.dilationHFactor, options.dilationWFactor]
    x, pads = _fold_padding(b, op, (np.array(kernel.shape[1:3]) - 1) * dilations + 1)
    depthwise = op.kind == "DEPTHWISE_CONV_2D"
    weights = b.get_weights(kernel, (3, 0, 1, 2) if depthwise else TO_NCHW), *map(b.get_weights, bias)
    strides, group = [options.strideH, options.strideW], source.shape[3] // (1 if depthwise else kernel.shape[3])
    _, height, width, outputs = op.output.shape
    is_column = kernel.shape[1] > 1 and kernel.shape[2] == group == max(strides) == 1 and not any(pads[1::2])
    if is_column and outputs < SIMD_WIDTH and not op.output.quantization:
        # Too few channels to fill a SIMD vector. Use a 1-D convolution, dilated by the row length.
        flat = b.add_reshape(x, [1, source.shape[3], -1])
        kernel_1d = b.add_reshape(weights[0], [outputs, source.shape[3], -1])
        window = {"dilations": [dilations[0] * width], "pads": np.multiply(pads[::2], width)}
        name = b.add_node("Conv", flat, kernel_1d, *weights[1:], **window)
        name = b.add_reshape(name, [1, outputs, height, width])
    else:
        window = {"kernel_shape": kernel.shape[1:3], "strides": strides, "dilations": dilations, "pads": pads}
        name = b.add_node("Conv", x, *weights, group=group, **window)
    _set_output(b, op, name, True)


def _translate_instance_norm(b: OnnxBuilder, op: Op) -> None:
    source, gain = op.inputs
    inputs = b.get_value(source, True), b.get_value(gain), b.add_constant(np.zeros(gain.shape))
    b.set_value(op.output, b.add_node("InstanceNormalization", *inputs, epsilon=op.options.epsilon), True)


def _translate_pool(b: OnnxBuilder, op: Op) -> None:
    size, strides = [op.options.filterHeight, op.options.filterWidth], [op.options.strideH, op.options.strideW]
    x, pads = _fold_padding(b, op, np.array(size))
    kind = "MaxPool" if op.kind == "MAX_POOL_2D" else "AveragePool"
    _set_output(b, op, b.add_node(kind, x, kernel_shape=size, strides=strides, pads=pads), True)


def _translate_dense(b: OnnxBuilder, op: Op) -> None:
    source, kernel, *bias = op.inputs
    x = _reshape_if_needed(
        b, b.get_value(source), source.shape, (prod(source.shape) // kernel.shape[1], kernel.shape[1])
    )
    name = b.add_node("Gemm", x, b.get_weights(kernel), *map(b.get_weights, bias), transB=1)
    _set_output(b, op, _reshape_if_needed(b, name, (prod(op.output.shape[:-1]), kernel.shape[0]), op.output.shape))


def _reshape_if_needed(b: OnnxBuilder, name: str, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> str:
    return name if shape == new_shape else b.add_reshape(name, new_shape)


def _translate_reduction(b: OnnxBuilder, op: Op) -> None:
    source, shape = op.inputs[0], op.output.shape
    axes = sorted(int(axis) % len(source.shape) for axis in op.inputs[1].value.ravel())
    is_spatial = len(source.shape) == 4 and axes == [1, 2]
    nchw = is_spatial or _uses_nchw(b, op)
    if is_spatial and op.kind != "REDUCE_MIN":
        kind = "GlobalMaxPool" if op.kind == "REDUCE_MAX" else "GlobalAveragePool"
        name = b.add_node(kind, b.get_value(source, True))
    else:
        layout_axes = [TO_NCHW.index(axis) for axis in axes] if nchw else axes
        keepdims = nchw or op.options.keepDims
        name = b.add_node(REDUCTIONS[op.kind], b.get_value(source, nchw), axes=layout_axes, keepdims=keepdims)
    if op.kind == "SUM":  # ReduceSum takes its axes differently from opset 13 on
        name = b.add_node("Mul", name, b.add_constant(prod(source.shape) // prod(shape)))
    b.set_value(op.output, name, nchw)


def _translate_concatenation(b: OnnxBuilder, op: Op) -> None:
    nchw, axis = _uses_nchw(b, op), op.options.axis % len(op.output.shape)
    inputs = [b.get_value(tensor, nchw) for tensor in op.inputs]
    _set_output(b, op, b.add_node("Concat", *inputs, axis=TO_NCHW.index(axis) if nchw else axis), nchw)


def _translate_resize(b: OnnxBuilder, op: Op) -> None:
    scales = np.divide(op.output.shape, op.inputs[0].shape)[[*TO_NCHW]]
    if (scales % 1).any() or op.options.alignCorners:
        raise NotImplementedError
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    inputs = b.get_value(op.inputs[0], True), b.add_constant([]), b.add_constant(scales)
    b.set_value(op.output, b.add_node("Resize", *inputs, **modes), True)


def _translate_slice(b: OnnxBuilder, op: Op) -> None:
    source, rank = op.inputs[0], len(op.inputs[0].shape)
    starts, steps = op.inputs[1].value % source.shape, np.ones(rank, int)
    if op.kind == "STRIDED_SLICE":
        begin_mask = op.options.beginMask >> np.arange(rank) & 1
        starts, steps = starts * (1 - begin_mask), op.inputs[3].value
    if len(op.output.shape) != rank or (steps < 1).any():
        raise NotImplementedError
    nchw = _uses_nchw(b, op)
    order = [*(TO_NCHW if nchw else range(rank))]
    ends = starts + (np.array(op.output.shape) - 1) * steps + 1
    bounds = starts[order], ends[order], np.arange(rank), steps[order]
    b.set_value(op.output, b.add_node("Slice", b.get_value(source, nchw), *map(b.add_integers, bounds)), nchw)


def _translate_pad(b: OnnxBuilder, op: Op) -> None:
    nchw = _uses_nchw(b, op)
    widths = op.inputs[1].value[[*TO_NCHW]] if nchw else op.inputs[1].value
    fill = [b.get_value(value) for value in op.inputs[2:]]
    name = b.add_node("Pad", b.get_value(op.inputs[0], nchw), b.add_integers(widths.T.ravel()), *fill)
    b.set_value(op.output, name, nchw)


def _translate_matmul(b: OnnxBuilder, op: Op) -> None:
    def get_operand(tensor: Tensor, transposed: bool) -> str:
        rank = len(tensor.shape)
        return b.get_weights(tensor, (*range(rank - 2), rank - 1, rank - 2) if transposed else None)

    operands = map(get_operand, op.inputs, (op.options.adjX, op.options.adjY), strict=True)
    b.set_value(op.output, b.add_node("MatMul", *operands))


def _translate_softmax(b: OnnxBuilder, op: Op) -> None:
    x, beta = b.get_value(op.inputs[0]), op.options.beta
    scaled = x if beta == 1 else b.add_node("Mul", x, b.add_constant(beta))
    b.set_value(op.output, b.add_node("Softmax", scaled, axis=-1))


def _translate_reshape(b: OnnxBuilder, op: Op) -> None:
    kind = "Expand" if op.kind == "BROADCAST_TO" else "Reshape"
    b.set_value(op.output, b.add_node(kind, b.get_value(op.inputs[0]), b.add_integers(op.output.shape)))


def _translate_transpose(b: OnnxBuilder, op: Op) -> None:
    b.set_value(op.output, b.get_weights(op.inputs[0], tuple(op.inputs[1].value.tolist())))


TRANSLATIONS: dict[str, Callable[[OnnxBuilder, Op], None]] = {
    **dict.fromkeys([*DIRECT_OPS, *COMPOSITE_OPS, "CAST"], _translate_elementwise),
    **dict.fromkeys(REDUCTIONS, _translate_reduction),
    **dict.fromkeys(CONVOLUTION_KINDS, _translate_convolution),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], _translate_pool),
    **dict.fromkeys(["BROADCAST_TO", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"], _translate_reshape),
    **dict.fromkeys(["PAD", "PADV2"], _translate_pad),
    **dict.fromkeys(["SLICE", "STRIDED_SLICE"], _translate_slice),
    "BATCH_MATMUL": _translate_matmul,
    "CONCATENATION": _translate_concatenation,
    "FULLY_CONNECTED": _translate_dense,
    "INSTANCE_NORM": _translate_instance_norm,
    "QUANTIZE": _translate_quantize,
    "RESIZE_NEAREST_NEIGHBOR": _translate_resize,
    "SOFTMAX": _translate_softmax,
    "TRANSPOSE": _translate_transpose,
}
