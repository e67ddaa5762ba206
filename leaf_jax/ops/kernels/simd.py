"""Sixteen float32 channels as one Numba value, which LLVM maps to AVX-512, AVX2 or NEON registers.

Channel counts are too small and irregular for LLVM's auto-vectorizer. Arrays are float32, or bfloat16 viewed as
uint16, and are addressed by flat offset with no bounds check.

This is the only module that uses llvmlite and Numba's internals (`numba.core`, `_nrt`).
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, overload, register_model

LANES = 16
PREFETCH_DISTANCE = 4096  # in array elements
Vector = Any  # exists only inside compiled code

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` to run without the GIL, cached on disk if Numba finds a writable directory."""
    dispatcher = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # "no locator available": the installation and the home directory are read-only
        dispatcher.enable_caching()
    return dispatcher


# With error_model="numpy", `%` and `//` carry no check for zero. _nrt=False disables reference counting.
inlined: Decorator = njit(forceinline=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]
intrinsic: Decorator = extending.intrinsic  # callers omit its first argument, the typing context

_I32, _BYTE_POINTER = ir.IntType(32), ir.IntType(8).as_pointer()
_F32_VECTOR, _I32_VECTOR, _I16_VECTOR = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), _I32, ir.IntType(16)))


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


_vector = _VectorType()
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _F32_VECTOR))


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _I32(0)), empty, _I32_VECTOR([0] * LANES))


def _as_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type) -> ir.Value:
    return (
        value if numba_type == _vector else _broadcast(builder, context.cast(builder, value, numba_type, types.float32))
    )


def _get_masked_address(
    context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """For the arguments (array, offset, count), return the address, whether all lanes are active, and the mask."""
    array, offset, count = arguments[:3]
    address = builder.gep(context.make_array(signature.args[0])(context, builder, array).data, [offset])
    lanes = _F32_VECTOR if signature.args[0].dtype == types.float32 else _I16_VECTOR
    mask = builder.icmp_signed("<", _I32_VECTOR(list(range(LANES))), _broadcast(builder, builder.trunc(count, _I32)))
    return builder.bitcast(address, lanes.as_pointer()), builder.icmp_signed(">=", count, count.type(LANES)), mask


def _call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function = get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(function, arguments)


def _call_masked(builder: ir.IRBuilder, action: str, lanes: ir.Type, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    return _call_intrinsic(
        builder, f"llvm.masked.{action}.v{LANES}{'f32' if lanes == _F32_VECTOR else 'i16'}.p0", result, *arguments
    )


@intrinsic
def load(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load up to `count` values of `array` from `offset`. The remaining lanes are zero."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address, is_full, mask = _get_masked_address(context, builder, signature, arguments)
        lanes = _F32_VECTOR if array.dtype == types.float32 else _I16_VECTOR
        with builder.if_else(is_full, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                full = builder.load(address, align=2, typ=lanes), builder.block
            with some_lanes:
                partial = (
                    _call_masked(builder, "load", lanes, lanes, address, _I32(2), mask, lanes(None)),
                    builder.block,
                )
        value = builder.phi(lanes)
        value.add_incoming(*full)
        value.add_incoming(*partial)
        if lanes == _F32_VECTOR:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, _I32_VECTOR), _I32_VECTOR([16] * LANES)), _F32_VECTOR)

    return _vector(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Store up to `count` lanes of `vector` in `array` at `offset`, rounding to nearest for a bfloat16 array."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        (address, is_full, mask), value = _get_masked_address(context, builder, signature, arguments), arguments[3]
        if array.dtype != types.float32:
            biased = builder.add(builder.bitcast(value, _I32_VECTOR), _I32_VECTOR([0x8000] * LANES))
            value = builder.trunc(builder.lshr(biased, _I32_VECTOR([16] * LANES)), _I16_VECTOR)
        with builder.if_else(is_full, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(value, address, align=2)
            with some_lanes:
                _call_masked(builder, "store", value.type, ir.VoidType(), value, address, _I32(2), mask)

    return types.void(array, types.intp, types.intp, _vector), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch `array` at `offset` + PREFETCH_DISTANCE. An address out of bounds is ignored."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(data, [builder.add(arguments[1], arguments[1].type(PREFETCH_DISTANCE))])
        _call_intrinsic(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            builder.bitcast(address, _BYTE_POINTER),
            _I32(0),
            _I32(2),
            _I32(1),
        )

    return types.void(array, types.intp), emit


@inlined
def load_streaming(array: Any, offset: int, count: int) -> Vector:
    """`load` with a prefetch, for an `array` that is read sequentially."""
    prefetch(array, offset)
    return load(array, offset, count)


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to every lane."""
    return _vector(scalar), lambda context, builder, _, arguments: _as_vector(context, builder, arguments[0], scalar)


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `then if left < right else otherwise` per lane. Each argument is a vector or a scalar."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        a, b, x, y = (_as_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True))
        return builder.select(builder.fcmp_ordered("<", a, b), x, y)

    return _vector(left, right, then, otherwise), emit


def _overload_operators(operations: tuple[Callable[..., Any], ...], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            operands = (_as_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True))
            return getattr(builder, instruction)(*operands, flags=["contract"])  # allows fused multiply-add

        return _vector(left, right), emit

    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if _vector in (left, right) else None

    for operation in operations:
        overload(operation, strict=False, jit_options={"forceinline": True})(select_implementation)


_overload_operators((operator.add, operator.iadd), "fadd")
_overload_operators((operator.sub,), "fsub")
_overload_operators((operator.mul, operator.imul), "fmul")
_overload_operators((operator.truediv,), "fdiv")
