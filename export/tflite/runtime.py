"""LiteRT: the passes that suit its CPU kernels, and evaluation of a graph's tensors in its interpreter."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from leaf_jax.data.transforms import Image
from leaf_jax.errors import suppress_stderr
from leaf_jax.export.ir.graph import Graph, Op, Tensor, make_constant
from leaf_jax.export.tflite.flatbuffer import serialize_tflite


def evaluate_tensors(graph: Graph, tensors: Sequence[Tensor], images: Iterable[Image]) -> Iterator[list[np.ndarray]]:
    """Run `graph` on each of `images`, and yield the values of `tensors`."""
    content = serialize_tflite(optimize_for_litert(replace(graph, outputs=tuple(tensors)).replace_ops(graph.ops)))
    with suppress_stderr():  # the interpreter logs the creation of its delegate
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
    source, outputs = interpreter.get_input_details()[0], interpreter.get_output_details()
    for image in images:
        interpreter.set_tensor(source["index"], np.ascontiguousarray(image[None]))
        interpreter.invoke()
        yield [interpreter.get_tensor(output["index"]) for output in outputs]


def optimize_for_litert(graph: Graph) -> Graph:
    """Rewrite `graph` for the kernels of XNNPACK, LiteRT's CPU backend, without changing its results."""
    return graph.apply_rule(_flatten_rows).apply_rule(_skip_reshapes)


def _flatten_rows(graph: Graph, op: Op) -> list[Op] | None:
    """Merge the width and channel axes. XNNPACK calls these kernels once per pixel; per row they are 10× as fast."""
    source, shape = op.inputs[0], op.output.shape
    if len(shape) != 4 or source.data is not None or any(tensor.data is None for tensor in op.inputs[1:]):
        return None
    consumer_kinds = {consumer.kind for consumer in graph.consumers[op.output]}
    if op.kind == "PAD" and consumer_kinds == {"MAX_POOL_2D"} and not op.inputs[1].value[3].any():
        _, rows, columns, _ = op.inputs[1].value
        operands = [make_constant([(0, 0), (0, 0), rows, columns * shape[3]], np.int32)]
    elif op.kind in ("SUB", "QUANTIZE") and source.shape == shape == graph.input.shape:
        operands = [make_constant(np.broadcast_to(t.value, (1, 1, *shape[2:])).ravel()) for t in op.inputs[1:]]
    else:
        return None
    before, after = (replace(t, shape=(1, 1, t.shape[1], t.shape[2] * t.shape[3])) for t in (source, op.output))
    flattened = replace(op, inputs=(before, *operands), outputs=(after,))
    return [_make_reshape(source, before), flattened, _make_reshape(after, op.output)]


def _make_reshape(source: Tensor, output: Tensor) -> Op:
    return Op("RESHAPE", (source, make_constant(output.shape, np.int32)), (output,))


def _skip_reshapes(graph: Graph, op: Op) -> list[Op]:
    """Bypass two consecutive reshapes that cancel."""
    bypasses = {}
    for tensor in op.inputs:
        second = graph.find_producer(tensor, "RESHAPE")
        first = second and graph.find_producer(second.inputs[0], "RESHAPE")
        if first and first.inputs[0].shape == tensor.shape:
            bypasses[tensor] = first.inputs[0]
    return [op.replace_tensors(bypasses)]
