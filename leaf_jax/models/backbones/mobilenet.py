"""MobileNet V1 (Howard et al., 2017), V2 (Sandler et al., 2018), V3 (Howard et al., 2019) and V4 (Qin et al., 2024)."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array

from leaf_jax.models.backbones.backbone import Backbone, ConvTop
from leaf_jax.models.backbones.inverted import (
    RENAMES,
    ArchitectureConfig,
    BlockConfig,
    ConvBlock,
    InvertedResidualBlock,
    MobileBody,
    SeparableBlock,
    UniversalBlock,
)
from leaf_jax.nn.layers import KERNEL_INIT, ConvNorm
from leaf_jax.ops.activations import ACTIVATIONS
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.pooling import global_average_pool
from leaf_jax.ops.shapes import FeatureMap

# Positional arguments: width, kernel size, stride, expansion, repeats.
conv = partial(BlockConfig, ConvBlock, residual=False)
separable = partial(BlockConfig, SeparableBlock, residual=False)
inverted = partial(BlockConfig, InvertedResidualBlock)
inverted_relu = partial(inverted, activation="relu")
inverted_se = partial(inverted, squeeze_excite=True)
universal = partial(BlockConfig, UniversalBlock)

V1 = ArchitectureConfig(
    stem_width=32,
    activation="relu6",
    linear_bottleneck=False,
    stages=(
        (separable(64),),
        (separable(128, 3, 2, repeats=2),),
        (separable(256, 3, 2, repeats=2),),
        (separable(512, 3, 2, repeats=6),),
        (separable(1024, 3, 2, repeats=2),),
    ),
)
V2 = ArchitectureConfig(
    stem_width=32,
    activation="relu6",
    stages=(
        (separable(16),),
        (inverted(24, 3, 2, 6, 2),),
        (inverted(32, 3, 2, 6, 3),),
        (inverted(64, 3, 2, 6, 4),),
        (inverted(96, 3, 1, 6, 3),),
        (inverted(160, 3, 2, 6, 3),),
        (inverted(320, 3, 1, 6),),
    ),
)
V3_SMALL = ArchitectureConfig(
    stem_width=16,
    activation="hard_swish",
    hard_squeeze_excite=True,
    stages=(
        (separable(16, 3, 2, squeeze_excite=True, activation="relu"),),
        (inverted_relu(24, 3, 2, 4.5), inverted_relu(24, 3, 1, 3.67)),
        (inverted_se(40, 5, 2, 4), inverted_se(40, 5, 1, 6, 2)),
        (inverted_se(48, 5, 1, 3, 2),),
        (inverted_se(96, 5, 2, 6, 3),),
        (conv(576, 1),),
    ),
)
V3_LARGE = ArchitectureConfig(
    stem_width=16,
    activation="hard_swish",
    hard_squeeze_excite=True,
    stages=(
        (separable(16, activation="relu", residual=True),),
        (inverted_relu(24, 3, 2, 4), inverted_relu(24, 3, 1, 3)),
        (inverted_relu(40, 5, 2, 3, 3, squeeze_excite=True),),
        (inverted(80, 3, 2, 6), inverted(80, 3, 1, 2.5), inverted(80, 3, 1, 2.3, 2)),
        (inverted_se(112, 3, 1, 6, 2),),
        (inverted_se(160, 5, 2, 6, 3),),
        (conv(960, 1),),
    ),
)
V4_CONV_SMALL = ArchitectureConfig(
    stem_width=32,
    activation="relu",
    stages=(
        (conv(32, 3, 2), conv(32, 1)),
        (conv(96, 3, 2), conv(64, 1)),
        (
            universal(96, 5, 2, 3, start_kernel_size=5),
            universal(96, 3, 1, 2, 4),
            universal(96, 0, 1, 4, start_kernel_size=3),
        ),
        (
            universal(128, 3, 2, 6, start_kernel_size=3),
            universal(128, 5, 1, 4, start_kernel_size=5),
            universal(128, 5, 1, 4),
            universal(128, 5, 1, 3),
            universal(128, 3, 1, 4, 2),
        ),
        (conv(960, 1),),
    ),
)


class V3Top(nn.Module):
    """Global average pooling, then a dense layer to `width` features."""

    width: int

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> dict[str, Array]:
        features = nn.Dense(self.width, kernel_init=KERNEL_INIT, name="pooled")(global_average_pool(x))
        return {"map": x, "features": ACTIVATIONS["hard_swish"](features)}


class V4Top(nn.Module):
    """Global average pooling, then a 1×1 convolution with BatchNorm."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> dict[str, Array]:
        return {
            "map": x,
            "features": ConvNorm(1280, name="pooled")(global_average_pool(x)[:, None, None], mode)[:, 0, 0],
        }


MOBILENETS = {
    "mobilenetv1": Backbone(
        partial(MobileBody, V1),
        renames=RENAMES,
        weights="timm/mobilenetv1_100.ra4_e3600_r224_in1k",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
    ),
    "mobilenetv2": Backbone(
        partial(MobileBody, V2), partial(ConvTop, 1280, "relu6"), RENAMES, "timm/mobilenetv2_100.ra_in1k"
    ),
    **{
        name: Backbone(partial(MobileBody, architecture), top, RENAMES, weights, requires_config=True)
        for name, architecture, top, weights in (
            ("mobilenetv3-small", V3_SMALL, partial(V3Top, 1024), "timm/mobilenetv3_small_100.lamb_in1k"),
            ("mobilenetv3-large", V3_LARGE, partial(V3Top, 1280), "timm/mobilenetv3_large_100.ra_in1k"),
            ("mobilenetv4", V4_CONV_SMALL, partial(V4Top), "timm/mobilenetv4_conv_small.e2400_r224_in1k"),
        )
    },
}
