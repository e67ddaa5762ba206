"""The maturity paper's head: a feature pyramid with spatial and channel attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from leaf_jax.nn.attention import Excitation, SpatialAttention
from leaf_jax.nn.layers import MOMENTUM, Conv, get_batch_stats, update_batch_stats
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.modulation import Moments
from leaf_jax.ops.normalization import apply_channel_gate, combine_moments, compute_moments, fold_batch_norm
from leaf_jax.ops.pooling import global_average_pool, upsample
from leaf_jax.ops.shapes import FeatureMap, PerImageChannel


@dataclass(frozen=True)
class PyramidConfig:
    """The configuration of a `Pyramid`. The field names are stored in run configs.

    Attributes:
        width: The number of channels of every pyramid level.
        spatial_attention: Whether to apply spatial attention to P2.
        channel_attention: Whether to apply squeeze-and-excitation to P1.
        reduction: The reduction ratio of that squeeze-and-excitation.
    """

    width: int = 64
    spatial_attention: bool = True
    channel_attention: bool = True
    reduction: int = 32


class PooledNorm(nn.Module):
    """`BatchNorm` followed by global average pooling, computed from per-image moments.

    Returns the pooled features and the normalized feature map.
    """

    epsilon: float = 1e-5
    momentum: float = MOMENTUM

    @nn.compact
    def __call__(self, moments: Moments, feature_map: FeatureMap, mode: Mode) -> tuple[PerImageChannel, FeatureMap]:
        shape = feature_map.shape[3:]
        scale, bias = self.param("scale", nn.initializers.ones, shape), self.param("bias", nn.initializers.zeros, shape)
        mean, variance = combine_moments(moments) if mode.training else get_batch_stats(self, shape)
        if mode.training:
            update_batch_stats(self, mean, variance, self.momentum)
        gain, offset = fold_batch_norm(mean, variance, scale, bias, self.epsilon)
        return moments.mean * gain + offset, feature_map * gain + offset


class Pyramid(nn.Module):
    """Maps stage outputs, finest first, to `p1` … `p5`, the final feature `map` and its spatial mean, `features`.

    In inference the features depend only on the mean of P1, which is lateral(mean(C1)) + mean(P2). Under `jit`, P1 is
    therefore computed only if the caller uses it.
    """

    config: PyramidConfig

    @nn.compact
    def __call__(self, stage_outputs: Sequence[FeatureMap], mode: Mode) -> dict[str, Array]:
        config = self.config
        laterals = [
            Conv(config.width, use_bias=True, name=f"lateral{index + 1}") for index in range(len(stage_outputs))
        ]
        outputs = {f"p{len(stage_outputs)}": laterals[-1](stage_outputs[-1], mode)}
        for level in range(len(stage_outputs) - 1, 0, -1):
            merged = laterals[level - 1](stage_outputs[level - 1], mode) + upsample(outputs[f"p{level + 1}"], mode)
            if level == 2 and config.spatial_attention:
                merged = SpatialAttention(name="spatial")(merged, mode)
            outputs[f"p{level}"] = merged

        feature_map = outputs["p1"]
        mean, variance = compute_moments(feature_map, mode)
        if not mode.training:
            mean = laterals[0](global_average_pool(stage_outputs[0])[:, None, None], mode)[
                :, 0, 0
            ] + global_average_pool(outputs["p2"])
        if config.channel_attention:
            gate = nn.sigmoid(Excitation(config.reduction, name="excite")(mean))
            mean, variance, feature_map = (
                mean * gate,
                variance * jnp.square(gate),
                apply_channel_gate(feature_map, gate, mode),
            )
        outputs["features"], outputs["map"] = PooledNorm(name="norm")(Moments(mean, variance), feature_map, mode)
        return outputs
