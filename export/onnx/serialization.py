"""Serialization of a graph as an ONNX model."""

import numpy as np
import onnx
from onnx import helper

from leaf_jax.device.model_info import ONNX_KEY, ModelInfo
from leaf_jax.errors import LeafError
from leaf_jax.export.ir.graph import INPUT_NAME, OUTPUT_NAME, Graph, Tensor
from leaf_jax.export.ir.simam import rewrite_as_instance_norm
from leaf_jax.export.onnx.builder import OnnxBuilder
from leaf_jax.export.onnx.ops import TRANSLATIONS

FLOAT_OPSET, INT8_OPSET = 11, 13  # 13 is the first with per-channel scales


def serialize_onnx(graph: Graph, info: ModelInfo | None = None) -> bytes:
    """Translate a graph to ONNX.

    Args:
        graph: A float or quantized graph.
        info: The description to store in the model's metadata.

    Raises:
        LeafError: If an operator has no translation.
    """
    graph = graph.apply_rule(rewrite_as_instance_norm)
    builder = OnnxBuilder(graph, INPUT_NAME)
    for op in graph.ops:
        try:
            TRANSLATIONS.get(op.kind, _reject_op)(builder, op)
        except NotImplementedError as error:
            remedy = "Write that layer with simpler ops, or add it to export/onnx/ops.py."
            raise LeafError(f"The network's {op.kind} has no ONNX translation. {remedy}") from error
    names = [OUTPUT_NAME + (f"_{index}" if index else "") for index in range(len(graph.outputs))]
    for tensor, name in zip(graph.outputs, names, strict=True):
        builder.add_node("Identity", builder.get_value(tensor))
        builder.nodes[-1].output[0] = name

    nodes, live_names = [], set(names)
    for node in reversed(builder.nodes):  # dead-code elimination: a folded PAD has no consumer
        if node.output[0] in live_names:
            live_names.update(node.input)
            nodes.append(node)
    constants = [constant for constant in builder.constants if constant.name in live_names]
    signature = [_declare_tensor(graph.input, INPUT_NAME)], [*map(_declare_tensor, graph.outputs, names, strict=True)]
    body = helper.make_graph(nodes[::-1], "leaf-jax", *signature, constants)
    is_quantized = any(op.output.quantization for op in graph.ops)
    opsets = [helper.make_opsetid("", INT8_OPSET if is_quantized else FLOAT_OPSET)]
    model = helper.make_model_gen_version(body, opset_imports=opsets, producer_name="leaf-jax")
    if info:
        helper.set_model_props(model, {ONNX_KEY: info.to_json()})
    return bytes(model.SerializeToString())


def _reject_op(*_: object) -> None:
    raise NotImplementedError


def _declare_tensor(tensor: Tensor, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), tensor.shape)
