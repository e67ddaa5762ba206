"""SimAM's energy, (x − μ)² · k / (c σ² + λ), rewritten in the form that suits each runtime."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from leaf_jax.export.ir.graph import Graph, Op, Tensor, make_constant

MAX_SCALED_VALUE = 16  # 64 of its squares, the most that one average sums, add up to a quarter of float16's range
MIN_DENOMINATOR = 2**-14  # the smallest normal float16; GPUs may flush smaller numbers to zero


@dataclass(frozen=True)
class InstanceNormOptions:
    epsilon: float


@dataclass(frozen=True)
class _Energy:
    """The energy as (x − μ)² / (variance_gain · σ² + offset), where x is `source`."""

    source: Tensor
    variance_gain: float
    offset: float


def rewrite_as_instance_norm(graph: Graph, op: Op) -> list[Op] | None:
    """If `op` of `graph` computes the energy, square an instance normalization instead: one ONNX operator for five."""
    if not (energy := _match_energy(graph, op)):
        return None
    normalized, gain = Tensor(op.output.shape), make_constant(np.full(op.output.shape[3], energy.variance_gain**-0.5))
    options = InstanceNormOptions(energy.offset / energy.variance_gain)
    return [Op("INSTANCE_NORM", (energy.source, gain), (normalized,), options), replace(op, inputs=(normalized,) * 2)]


def rewrite_for_float16(graph: Graph, op: Op) -> list[Op] | None:
    """Scale each channel down to `MAX_SCALED_VALUE` before it is squared, and the offset with it.

    The scale cancels in the quotient. `MIN_DENOMINATOR` takes effect only where a channel's standard deviation is
    below 0.03% of its maximum, which float16 cannot resolve.

    Args:
        graph: The graph that holds `op`.
        op: Any operator.

    Returns:
        The operators that replace `op`, or None if its output is not SimAM's energy.
    """
    if not (energy := _match_energy(graph, op)):
        return None
    source, ops = energy.source, []
    _, height, width, channels = source.shape
    vector, axes = (1, 1, 1, channels), make_constant([1, 2], np.int32)

    def append_op(kind: str, *inputs: Tensor, shape: tuple[int, ...] = vector, options: Any = None) -> Tensor:
        ops.append(Op(kind, inputs, (Tensor(shape),), options))
        return ops[-1].output

    def append_mean(tensor: Tensor) -> Tensor:
        return append_op("MEAN", tensor, axes, options=schema.ReducerOptionsT(keepDims=True))

    def append_product(first: Tensor, second: Tensor) -> Tensor:
        return append_op("MUL", first, second, shape=first.shape, options=schema.MulOptionsT())

    def append_quotient(numerator: float, denominator: Tensor, minimum: float) -> Tensor:
        bounded = append_op("MAXIMUM", denominator, make_constant(minimum))
        return append_op("DIV", make_constant(numerator), bounded, options=schema.DivOptionsT())

    # A pool, since more delegates have it than REDUCE_MAX. Runtimes refuse a strided 1×1 window.
    window = schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, width, height)
    scale = append_quotient(MAX_SCALED_VALUE, append_op("MAX_POOL_2D", source, options=window), MAX_SCALED_VALUE)
    scaled = append_product(source, scale)
    squares = append_op("SQUARED_DIFFERENCE", scaled, append_mean(scaled), shape=source.shape)
    variance = append_product(append_mean(squares), make_constant(energy.variance_gain))
    offset = append_product(append_product(scale, scale), make_constant(energy.offset))
    factor = append_quotient(1, append_op("ADD", variance, offset, options=schema.AddOptionsT()), MIN_DENOMINATOR)
    return [*ops, replace(op, inputs=(squares, factor))]


def _match_energy(graph: Graph, op: Op) -> _Energy | None:
    if op.kind != "MUL" or len(op.output.shape) != 4:
        return None
    squares, factor = op.inputs[0], op.inputs[-1]
    pattern = ("DIV", 1), ("ADD", 0), ("MUL", 0), ("MEAN", 0), ("MUL", 0), ("SUB", 1), ("MEAN", 0)
    if not (chain := _match_chain(graph, factor, *pattern)):
        return None
    divide, add, multiply, variance, square, centre, mean = chain
    scalars = divide.inputs[0], add.inputs[1], multiply.inputs[1]
    if (
        square.output is not squares
        or square.inputs[0] is not square.inputs[1]
        or centre.inputs[0] is not mean.inputs[0]
        or any(average.inputs[1].value.tolist() != [1, 2] for average in (mean, variance))
        or any(scalar.data is None or scalar.data.size != 1 or scalar.data.item() <= 0 for scalar in scalars)
        or any(step.bounds[0] > -np.inf for step in chain)
    ):
        return None
    k, regularizer, c = (scalar.value.item() for scalar in scalars)
    return _Energy(mean.inputs[0], c / k, regularizer / k)


def _match_chain(graph: Graph, tensor: Tensor, *steps: tuple[str, int]) -> list[Op]:
    """Match the producers of `tensor` against `steps`, each an operator kind and the index of the input to follow."""
    chain = []
    for kind, input_index in steps:
        while (reshape := graph.find_producer(tensor, "RESHAPE")) and tensor.shape[-1] == np.prod(tensor.shape):
            tensor = reshape.inputs[0]  # reshaping a vector changes only its rank
        if not (op := graph.find_producer(tensor, kind)):
            return []
        chain.append(op)
        tensor = op.inputs[input_index]
    return chain
