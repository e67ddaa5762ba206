"""The IR: an immutable graph of TFLite's built-in operators in NHWC layout. Every model file is serialized from one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType
from numpy.typing import ArrayLike, DTypeLike

INPUT_NAME, OUTPUT_NAME = "image", "probabilities"
CONVOLUTION_KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D")
WEIGHTED_KINDS = (*CONVOLUTION_KINDS, "FULLY_CONNECTED")  # inputs: data, kernel, and an optional bias
FUSED_ACTIVATION_BOUNDS = {
    ActivationFunctionType.NONE: (-np.inf, np.inf),
    ActivationFunctionType.RELU: (0, np.inf),
    ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
    ActivationFunctionType.RELU6: (0, 6),
}


@dataclass(frozen=True, eq=False)
class QuantizationParams:
    """real = scale · (integer − zero_point). `scale` is per-tensor, or per-channel along `axis`."""

    scale: np.ndarray
    zero_point: int = 0
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. Tensors are compared by identity, so they need no names."""

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32
    data: np.ndarray | None = None  # None unless it is a constant
    quantization: QuantizationParams | None = None

    @property
    def value(self) -> np.ndarray:
        """`data`, for a tensor that must be a constant."""
        if self.data is None:
            raise ValueError(f"Expected a constant, but the tensor of shape {self.shape} is computed at run time.")
        return self.data


def make_constant(values: ArrayLike, dtype: DTypeLike = np.float32, params: QuantizationParams | None = None) -> Tensor:
    """Copy `values` into a constant tensor of type `dtype`, with optional quantization `params`."""
    data = np.array(values, dtype, order="C")
    return Tensor(data.shape, dtype, data, params)


@dataclass(frozen=True, eq=False)
class Op:
    """One operator in a graph."""

    kind: str  # a name in TFLite's BuiltinOperator
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    options: Any = None  # the operator's options table, from TFLite's schema
    version: int = 1

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def bounds(self) -> tuple[float, float]:
        """The range to which the fused activation clips the output."""
        return FUSED_ACTIVATION_BOUNDS[getattr(self.options, "fusedActivationFunction", ActivationFunctionType.NONE)]

    @property
    def has_weights(self) -> bool:
        return self.kind in WEIGHTED_KINDS and self.inputs[1].data is not None

    @property
    def is_spatial_mean(self) -> bool:
        """Whether it averages a feature map over its height and width."""
        return self.kind == "MEAN" and len(self.inputs[0].shape) == 4 and self.inputs[1].value.tolist() == [1, 2]

    def replace_options(self, **changes: Any) -> Op:
        """Copy the operator, with `changes` applied to its options table."""
        options = copy(self.options)
        vars(options).update(changes)
        return replace(self, options=options)

    def replace_tensors(self, mapping: Mapping[Tensor, Tensor]) -> Op:
        """Copy the operator, with each input or output that is a key of `mapping` replaced by its value."""
        inputs, outputs = (tuple(mapping.get(t, t) for t in tensors) for tensors in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)


@dataclass(frozen=True, eq=False)
class Graph:
    """A computation on one image. Passes return a new graph."""

    input: Tensor
    ops: tuple[Op, ...]  # in topological order
    outputs: tuple[Tensor, ...]

    @cached_property
    def producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    @cached_property
    def consumers(self) -> dict[Tensor, list[Op]]:
        consumers = defaultdict(list)
        for op in self.ops:
            for tensor in dict.fromkeys(op.inputs):
                consumers[tensor].append(op)
        return consumers

    @cached_property
    def network(self) -> Graph:
        """The subgraph that computes the logits (the input of the last softmax), without the OOD test."""
        logits = next(op.inputs[0] for op in reversed(self.ops) if op.kind == "SOFTMAX")
        return replace(self, outputs=(logits,)).replace_ops(self.ops)

    def find_producer(self, tensor: Tensor, *kinds: str) -> Op | None:
        """Return the operator that computes `tensor` if its kind is among `kinds`, or else None."""
        op = self.producers.get(tensor)
        return op if op and op.kind in kinds else None

    def replace_ops(self, ops: Iterable[Op]) -> Graph:
        """Build a graph with the same input and outputs from `ops`, eliminating dead code."""
        live_tensors, live_ops = set(self.outputs), []
        for op in reversed(list(ops)):
            if live_tensors.intersection(op.outputs):
                live_tensors.update(op.inputs)
                live_ops.append(op)
        return replace(self, ops=tuple(reversed(live_ops)))

    def apply_rule(self, rule: Callable[[Graph, Op], Iterable[Op] | None]) -> Graph:
        """Replace each operator by the result of `rule(graph, op)`. A result of None keeps the operator."""
        return self.replace_ops(new_op for op in self.ops for new_op in rule(self, op) or [op])

    def append_graph(self, successor: Graph) -> Graph:
        """Build the graph in which this graph's first output is the input of `successor`."""
        appended = (op.replace_tensors({successor.input: self.outputs[0]}) for op in successor.ops)
        return Graph(self.input, (*self.ops, *appended), successor.outputs)
