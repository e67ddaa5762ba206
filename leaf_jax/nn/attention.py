"""Attention blocks. Each reweights a feature map and preserves its shape and dtype."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp

from leaf_jax.nn.layers import KERNEL_INIT, BatchNorm, Conv
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.normalization import apply_channel_gate, simam
from leaf_jax.ops.pooling import global_average_pool
from leaf_jax.ops.shapes import FeatureMap, PerImageChannel


class Excitation(nn.Module):
    """The two dense layers of squeeze-and-excitation, before the sigmoid. `reduction` divides the hidden width."""

    reduction: int

    @nn.compact
    def __call__(self, pooled: PerImageChannel) -> PerImageChannel:
        channels = pooled.shape[-1]
        reduce = nn.Dense(max(channels // self.reduction, 1), use_bias=False, kernel_init=KERNEL_INIT, name="reduce")
        return nn.Dense(channels, use_bias=False, kernel_init=KERNEL_INIT, name="expand")(nn.relu(reduce(pooled)))


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation without biases (Hu et al., 2018)."""

    reduction: int = 16

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        return apply_channel_gate(
            x, nn.sigmoid(Excitation(self.reduction, name="excite")(global_average_pool(x))), mode
        )


class SpatialAttention(nn.Module):
    """A per-pixel gate: a `size` × `size` convolution of the channel mean and maximum, then a sigmoid."""

    size: int = 3
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        x_float32 = x.astype(jnp.float32)
        pooled = jnp.concatenate([x_float32.mean(3, keepdims=True), x_float32.max(3, keepdims=True)], 3)
        gate = nn.sigmoid(Conv(1, self.size, use_bias=self.use_bias, name="conv")(pooled, mode))
        return (x * gate).astype(x.dtype)


class Cbam(nn.Module):
    """Channel attention from the mean and the maximum, then spatial attention (Woo et al., 2018)."""

    reduction: int = 16

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        excite = Excitation(self.reduction, name="excite")
        gate = nn.sigmoid(excite(global_average_pool(x)) + excite(x.max((1, 2))))
        return SpatialAttention(7, use_bias=False, name="spatial")(apply_channel_gate(x, gate, mode), mode)


class EfficientChannelAttention(nn.Module):
    """A channel gate from a 1D convolution of `size` over the channel means (Wang et al., 2020)."""

    size: int = 3

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        logits = Conv(1, (1, self.size), name="conv")(global_average_pool(x)[:, None, :, None], mode)
        return apply_channel_gate(x, nn.sigmoid(logits[:, 0, :, 0]), mode)


class CoordinateAttention(nn.Module):
    """One gate for each row and one for each column (Hou et al., 2021)."""

    reduction: int = 16

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        height, channels = x.shape[1], x.shape[3]
        strips = jnp.concatenate([x.mean(2, jnp.float32), x.mean(1, jnp.float32)], 1)[:, None]
        hidden = Conv(max(channels // self.reduction, 1), name="reduce")(strips, mode)
        hidden = BatchNorm("relu", name="norm")(hidden, mode)
        row_gate = nn.sigmoid(Conv(channels, name="rows")(hidden[:, :, :height], mode))
        column_gate = nn.sigmoid(Conv(channels, name="columns")(hidden[:, :, height:], mode))
        return (x * row_gate.swapaxes(1, 2) * column_gate).astype(x.dtype)


class SimAm(nn.Module):
    """Parameter-free attention that weights pixels by their deviation from the channel mean (Yang et al., 2021)."""

    regularizer: float = 1e-4

    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        return simam(x, self.regularizer, mode)


ATTENTION: dict[str, Callable[..., nn.Module]] = {
    "se": SqueezeExcite,
    "ca": CoordinateAttention,
    "cbam": Cbam,
    "eca": EfficientChannelAttention,
    "simam": SimAm,
}
