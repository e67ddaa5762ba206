"""A camera's colour correction as a graph, so that a TFLite file applies it with no code in the app."""

from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import DTypeLike

from leaf_jax.device.calibration import Calibration, build_lookup_tables
from leaf_jax.export.ir.graph import Graph, Op, Tensor, make_constant

# Sums are in units of this many linear steps, to stay in float16's range. Scaling by a power of two is exact.
STEPS_PER_UNIT = 256
MAX_UNITS = 255  # every larger step also encodes to 255, and the index 255 × 256 is a finite float16


def build_correction_graph(calibration: Calibration, size: int) -> Graph:
    """Build a graph for `size` × `size` images that is bit-identical to `calibration.apply`.

    It uses the same lookup tables, and the same sums in the same order.
    """
    decoding_table, encoding_table = build_lookup_tables()
    image, area, ops = Tensor((1, size, size, 3), np.uint8), size * size, []
    shape, plane_shape = (area, 1, 3), (area, 1)

    def append_op(kind: str, dims: tuple[int, ...], dtype: DTypeLike, *inputs: Tensor, options: Any = None) -> Tensor:
        ops.append(Op(kind, inputs, (Tensor(dims, dtype),), options))
        return ops[-1].output

    def append_lookup(table: np.ndarray, indices: Tensor) -> Tensor:
        values = make_constant(table, table.dtype)
        return append_op("GATHER", shape, table.dtype, values, indices, options=schema.GatherOptionsT())

    def append_sum(first: Tensor, second: Tensor, activation: int = schema.ActivationFunctionType.NONE) -> Tensor:
        return append_op("ADD", shape, np.float32, first, second, options=schema.AddOptionsT(activation))

    integers = append_op("CAST", image.shape, np.int32, image)
    rgb = append_op("RESHAPE", (area, 3), np.int32, integers, _make_ints(area, 3))
    planes = [append_op("SLICE", plane_shape, np.int32, rgb, _make_ints(0, c), _make_ints(area, 1)) for c in range(3)]
    terms = decoding_table[None, :, None] * np.array(calibration.matrix, np.float32).T[:, None]  # [in, code, out]
    red, green, blue = map(append_lookup, terms / STEPS_PER_UNIT, planes, strict=True)
    total = append_sum(append_sum(red, green), blue)
    mixed = append_sum(total, make_constant(0.5 / STEPS_PER_UNIT), schema.ActivationFunctionType.RELU)
    clipped = append_op("MINIMUM", shape, np.float32, mixed, make_constant(MAX_UNITS))
    steps = append_op("MUL", shape, np.float32, clipped, make_constant(STEPS_PER_UNIT), options=schema.MulOptionsT())
    encoded = append_lookup(encoding_table, append_op("CAST", shape, np.int32, steps))
    corrected = append_op("RESHAPE", image.shape, np.uint8, encoded, _make_ints(*image.shape))
    return Graph(image, tuple(ops), (corrected,))


def invert_calibration(calibration: Calibration) -> Calibration:
    """Return the transform from true colours to those that the camera of `calibration` records."""
    return replace(calibration, matrix=np.linalg.inv(calibration.matrix).tolist())


def _make_ints(*values: int) -> Tensor:
    return make_constant(values, np.int32)
