"""A builder of ONNX nodes, which tracks each tensor's layout to keep feature maps in NCHW with few transposes."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from leaf_jax.export.ir.graph import Graph, QuantizationParams, Tensor

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class OnnxBuilder:
    """Maps the tensors of `graph` to ONNX values: in the graph's own shape or, where `nchw` is true, in NCHW."""

    def __init__(self, graph: Graph, input_name: str) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names: dict[Tensor, dict[bool, str]] = {graph.input: {False: input_name}}

    def add_node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node of type `kind` with `inputs` and `attributes`, and return the name of its output."""
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """Add an initializer with `values` of type `dtype`, and return its name."""
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add_integers(self, values: ArrayLike) -> str:
        """Add an int64 initializer with `values`, and return its name."""
        return self.add_constant(values, np.int64)

    def add_reshape(self, name: str, shape: ArrayLike) -> str:
        """Add a node that reshapes the value `name` to `shape`, and return the name of its output."""
        return self.add_node("Reshape", name, self.add_integers(shape))

    def prefers_nchw(self, *tensors: Tensor) -> bool:
        """Whether any of `tensors` is the image, or was computed in NCHW."""
        return any(tensor is self.graph.input or next(iter(self._names.get(tensor, [False]))) for tensor in tensors)

    def get_value(self, tensor: Tensor, nchw: bool = False) -> str:
        """Return the name of `tensor` in the layout `nchw`, dequantized. The runtime fuses that into its consumer."""
        if tensor.data is not None:
            return self.get_weights(tensor, TO_NCHW if nchw else None)
        names = self._names[tensor]
        if nchw not in names:
            names[nchw] = self._convert_layout(names[not nchw], tensor.shape, nchw)
        name, params = names[nchw], tensor.quantization
        return self.add_node("DequantizeLinear", name, *self._add_params(params)) if params else name

    def set_value(self, tensor: Tensor, name: str, nchw: bool = False) -> None:
        """Bind `tensor` to the float value `name` in the layout `nchw`, quantizing it if `tensor` is quantized."""
        if tensor.quantization:
            name = self.add_node("QuantizeLinear", name, *self._add_params(tensor.quantization))
        self._names[tensor] = {nchw: name}

    def get_weights(self, tensor: Tensor, order: tuple[int, ...] | None = None) -> str:
        """Return the name of `tensor` in float, with its axes in `order`. A constant is transposed at export time."""
        dequantize = self.graph.find_producer(tensor, "DEQUANTIZE")
        if tensor.data is None and not (dequantize and dequantize.inputs[0].data is not None):
            name = self.get_value(tensor)
            return self.add_node("Transpose", name, perm=order) if order else name
        stored = dequantize.inputs[0] if dequantize else tensor
        values = np.array(stored.value, ndmin=len(order)).transpose(order) if order else stored.value
        name, params = self.add_constant(values, stored.dtype), stored.quantization
        axis = order.index(params.axis) if params and order else 0
        if dequantize:  # weight-only quantization: the runtime folds a Cast once, when it loads the model
            name = self.add_node("Cast", name, to=onnx.TensorProto.FLOAT)
            scale_shape = [-1 if index == axis else 1 for index in range(values.ndim)]
            return self.add_node("Mul", name, self.add_constant(params.scale.reshape(scale_shape))) if params else name
        if params:
            scale = params.scale.squeeze()
            zeros = self.add_constant(np.full(scale.shape, params.zero_point), stored.dtype)
            return self.add_node("DequantizeLinear", name, self.add_constant(scale), zeros, axis=axis)
        return name

    def _add_params(self, params: QuantizationParams) -> tuple[str, str]:
        """Add a scale and a uint8 zero point, shifted by 128: x86 multiplies unsigned activations by int8 weights."""
        return self.add_constant(params.scale.item()), self.add_constant(params.zero_point + 128, np.uint8)

    def _convert_layout(self, name: str, shape: tuple[int, ...], to_nchw: bool) -> str:
        shape_4d = (1,) * (4 - len(shape)) + shape
        if shape_4d[3] == 1 or shape_4d[1] * shape_4d[2] == 1:  # both layouts have the same memory order
            return self.add_reshape(name, np.take(shape_4d, TO_NCHW) if to_nchw else shape)
        if to_nchw:
            name = name if shape_4d == shape else self.add_reshape(name, shape_4d)
            return self.add_node("Transpose", name, perm=TO_NCHW)
        name = self.add_node("Transpose", name, perm=TO_NHWC)
        return name if shape_4d == shape else self.add_reshape(name, shape)
