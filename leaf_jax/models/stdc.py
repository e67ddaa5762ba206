"""The curing paper's backbone: a stem and four short-term dense concatenate (STDC) modules."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp

from leaf_jax.nn.attention import ATTENTION
from leaf_jax.nn.layers import BatchNorm, Conv, ConvNorm
from leaf_jax.ops.convolution import convolve
from leaf_jax.ops.mode import EXPORT, Mode
from leaf_jax.ops.pooling import average_pool, max_pool
from leaf_jax.ops.shapes import FeatureMap


@dataclass(frozen=True)
class StdcConfig:
    """An STDC backbone. The defaults are TFSNet's, and the field names are stored in run configs.

    Attributes:
        widths: The number of output channels of each module.
        separable_stem: SSC: 3×1 and 1×3 convolutions and max pooling, instead of one 3×3 convolution at stride 2.
        depthwise: DSC: depthwise-separable convolutions in the modules.
        dilated: DC: dilated convolutions in the modules.
        downsample_first: Apply the stride in a depthwise convolution before X2, as the original STDC does.
        attention: The key in ATTENTION of the block after each module, or None.
    """

    widths: tuple[int, ...] = (128, 256, 256, 512)
    separable_stem: bool = True
    depthwise: bool = True
    dilated: bool = True
    downsample_first: bool = False
    attention: str | None = "simam"


class SeparableStem(nn.Module):
    """3×1, 1×3, BatchNorm, ReLU."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        vertical, horizontal = Conv(3, (3, 1), name="rows"), Conv(32, (1, 3), name="conv")
        if mode.tuned:
            # Compose both into one 3×3 kernel, their impulse response, to avoid a full-resolution input gradient.
            response = horizontal(vertical(jnp.eye(27).reshape(27, 3, 3, 3), EXPORT), EXPORT)
            x = convolve(x, response[:, 1, 1].reshape(3, 3, 3, -1), 1, 1, mode)
        else:
            x = horizontal(vertical(x, mode), mode)
        return BatchNorm("relu", name="norm")(x, mode)


class StdcModule(nn.Module):
    """Concatenates four successively narrower branches into `width` channels, at stride 2."""

    width: int
    config: StdcConfig

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        config, stride = self.config, 2
        x = ConvNorm(self.width // 2, name="x1")(x, mode)
        branches = [average_pool(x, mode)]
        if config.downsample_first:
            x = ConvNorm(x.shape[3], 3, stride, groups=x.shape[3], activation="identity", name="downsample")(x, mode)
            stride = 1
        for name, divisor, dilation in (("x2", 4, 2), ("x3", 8, 3), ("x4", 8, 3)):
            dilation = dilation if config.dilated else 1
            if config.depthwise:
                x = Conv(x.shape[3], 3, stride, dilation, groups=x.shape[3], name=f"{name}_depthwise")(x, mode)
                x = ConvNorm(self.width // divisor, use_bias=True, name=name)(x, mode)
            else:
                x = ConvNorm(self.width // divisor, 3, stride, dilation, name=name)(x, mode)
            branches.append(x)
            stride = 1
        x = jnp.concatenate(branches, 3)
        return ATTENTION[config.attention](name="attention")(x, mode) if config.attention else x


class Stdc(nn.Module):
    """Returns the outputs of the stem and of each module."""

    config: StdcConfig

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        if self.config.separable_stem:
            x = max_pool(SeparableStem(name="stem")(x, mode), 3, mode)
        else:
            x = ConvNorm(32, 3, 2, name="stem")(x, mode)
        stage_outputs = [x]
        for index, width in enumerate(self.config.widths, 1):
            stage_outputs.append(StdcModule(width, self.config, name=f"module{index}")(stage_outputs[-1], mode))
        return stage_outputs
