"""Parsing and serialization of TFLite's flatbuffer format."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from leaf_jax.errors import LeafError
from leaf_jax.export.ir.graph import INPUT_NAME, OUTPUT_NAME, Graph, Op, Tensor

KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype(name)
    for name in ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
}
TYPE_CODES = {dtype: code for code, dtype in TYPES.items()}
ALIGNMENT = 16  # of constants, which the runtime reads in place


def parse_tflite(content: bytes, constants: Mapping[str, np.ndarray]) -> Graph:
    """Parse a float model that TensorFlow's converter wrote.

    Args:
        content: The flatbuffer.
        constants: Values for every input except the image, by input name.
    """
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    main = model.subgraphs[0]

    def parse_tensor(stored: schema.TensorT) -> Tensor:
        shape, dtype = tuple(map(int, () if stored.shape is None else stored.shape)), TYPES[stored.type]
        data = model.buffers[stored.buffer].data
        return Tensor(shape, dtype, None if data is None else data.view(dtype).reshape(shape))

    tensors = [parse_tensor(stored) for stored in main.tensors]
    for name, data in constants.items():
        (index,) = (index for index in main.inputs if name in main.tensors[index].name.decode())
        tensors[index] = replace(tensors[index], data=data)
    (image,) = (tensors[index] for index in main.inputs if tensors[index].data is None)

    def parse_op(stored: Any) -> Op:
        code = model.operatorCodes[stored.opcodeIndex]
        kind = KINDS[code.builtinCode]
        if kind.startswith(("STABLEHLO", "CUSTOM", "WHILE", "IF")):
            raise LeafError(f"The network needs {kind}, which LiteRT lacks. Write that layer with simpler ops.")
        inputs = tuple(tensors[index] for index in stored.inputs if index >= 0)
        return Op(kind, inputs, tuple(tensors[i] for i in stored.outputs), stored.builtinOptions, code.version)

    return Graph(image, tuple(map(parse_op, main.operators)), tuple(tensors[i] for i in main.outputs))


class _DeduplicatingBuilder(flatbuffers.Builder):
    """Aligns constants, and stores equal arrays once: repeated zero points would add 20% to a small int8 file."""

    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        key = x.dtype.str, hashlib.sha256(x.data).digest()
        if key not in self._stored:
            if x.dtype == np.uint8:
                self.Prep(ALIGNMENT, x.nbytes)
            self._stored[key] = super().CreateNumpyVector(x)
        return self._stored[key]


def serialize_tflite(graph: Graph, metadata: dict[str, bytes] | None = None) -> bytes:
    """Serialize `graph`, with an optional `metadata` buffer for each name."""
    buffers = [schema.BufferT()]  # by convention the first is empty, for computed tensors

    def add_buffer(content: bytes) -> int:
        buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
        return len(buffers) - 1

    def pack_tensor(source: Tensor) -> schema.TensorT:
        stored = schema.TensorT(np.array(source.shape, np.int32), TYPE_CODES[np.dtype(source.dtype)], hasRank=True)
        stored.name = {graph.input: INPUT_NAME, graph.outputs[0]: OUTPUT_NAME}.get(source, str(tensor_indices[source]))
        stored.buffer = 0 if source.data is None else add_buffer(source.data.tobytes())
        if params := source.quantization:
            scale, zero = np.float32(params.scale).ravel(), np.full(params.scale.size, params.zero_point, np.int64)
            stored.quantization = schema.QuantizationParametersT(scale=scale, zeroPoint=zero)
            stored.quantization.quantizedDimension = params.axis
        return stored

    def pack_op(op: Op) -> schema.OperatorT:
        stored = schema.OperatorT(codes.index((op.kind, op.version)), list_indices(op.inputs), list_indices(op.outputs))
        if op.options is not None:
            stored.builtinOptionsType = getattr(schema.BuiltinOptions, type(op.options).__name__.removesuffix("T"))
            stored.builtinOptions = op.options
        return stored

    def list_indices(tensors: tuple[Tensor, ...]) -> np.ndarray:
        return np.array([tensor_indices[tensor] for tensor in tensors], np.int32)

    used = dict.fromkeys([graph.input, *(tensor for op in graph.ops for tensor in op.inputs + op.outputs)])
    tensor_indices = {tensor: index for index, tensor in enumerate(used)}
    codes = sorted({(op.kind, op.version) for op in graph.ops})
    inputs, outputs = list_indices((graph.input,)), list_indices(graph.outputs)
    main = schema.SubGraphT([*map(pack_tensor, used)], inputs, outputs, [*map(pack_op, graph.ops)], "main")
    model = schema.ModelT(3, [_pack_operator_code(*code) for code in codes], [main], "leaf-jax", buffers)
    model.metadata = [schema.MetadataT(name, add_buffer(content)) for name, content in (metadata or {}).items()]
    builder = _DeduplicatingBuilder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _pack_operator_code(kind: str, version: int) -> schema.OperatorCodeT:
    code = getattr(schema.BuiltinOperator, kind)
    one_byte = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)  # the field that old runtimes read
    return schema.OperatorCodeT(deprecatedBuiltinCode=one_byte, version=version, builtinCode=code)
