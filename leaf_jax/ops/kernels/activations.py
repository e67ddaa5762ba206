"""The activations that a kernel can fuse with z = x · gain + offset, and their derivatives."""

from leaf_jax.ops.kernels.simd import Vector, inlined, splat, where_less

FUSED_ACTIVATIONS = ("identity", "relu", "relu6", "hard_swish", "silu", "simam")
IDENTITY, RELU, RELU6, HARD_SWISH, SILU, SIMAM = range(len(FUSED_ACTIVATIONS))


@inlined
def _clip(z: Vector, low: float, high: float) -> Vector:
    return where_less(z, low, low, where_less(high, z, high, z))


@inlined
def _sigmoid(z: Vector) -> Vector:
    """Approximate the sigmoid to 1e-6, computing exp(−z) as the 32nd power of a short Taylor series."""
    t = _clip(z, -18.0, 18.0) * (-1 / 32)
    e = 1.0 + t * (1.0 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720))))))
    for _ in range(5):
        e *= e
    return 1.0 / (1.0 + e)


@inlined
def evaluate_activation(activation: int, x: Vector, z: Vector) -> tuple[Vector, Vector, Vector]:
    """Return f(x, z), ∂f/∂z and ∂f/∂x for the index `activation`. LLVM eliminates unused results."""
    zero = splat(0.0)
    if activation == RELU:
        return where_less(z, 0.0, 0.0, z), where_less(0.0, z, 1.0, 0.0), zero
    if activation == RELU6:
        return _clip(z, 0.0, 6.0), where_less(0.0, z, where_less(z, 6.0, 1.0, 0.0), 0.0), zero
    if activation == HARD_SWISH:
        slope = where_less(-3.0, z, where_less(z, 3.0, z * (1 / 3) + 0.5, 1.0), 0.0)
        return z * _clip(z * (1 / 6) + 0.5, 0.0, 1.0), slope, zero
    if activation == SILU:
        gate = _sigmoid(z)
        return z * gate, gate * (1.0 + z * (1.0 - gate)), zero
    if activation == SIMAM:
        gate = _sigmoid(z * z + 0.5)
        return x * gate, x * gate * (1.0 - gate) * 2.0 * z, gate
    return z, splat(1.0), zero
