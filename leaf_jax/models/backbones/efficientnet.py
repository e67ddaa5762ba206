"""EfficientNet (Tan and Le, 2019) and EfficientNetV2 (Tan and Le, 2021)."""

from dataclasses import replace
from functools import partial
from math import ceil

from leaf_jax.models.backbones.backbone import Backbone, ConvTop
from leaf_jax.models.backbones.inverted import (
    RENAMES,
    ArchitectureConfig,
    BlockConfig,
    ConvBlock,
    FusedBlock,
    InvertedResidualBlock,
    MobileBody,
    SeparableBlock,
)

# Positional arguments: width, kernel size, stride, expansion, repeats.
inverted = partial(BlockConfig, InvertedResidualBlock, squeeze_excite=True)
fused = partial(BlockConfig, FusedBlock)

B0 = ArchitectureConfig(
    stem_width=32,
    activation="silu",
    stages=(
        (BlockConfig(SeparableBlock, 16, squeeze_excite=True),),
        (inverted(24, 3, 2, 6, 2),),
        (inverted(40, 5, 2, 6, 2),),
        (inverted(80, 3, 2, 6, 3),),
        (inverted(112, 5, 1, 6, 3),),
        (inverted(192, 5, 2, 6, 4),),
        (inverted(320, 3, 1, 6),),
    ),
)
B1 = replace(B0, stages=tuple((replace(block, repeats=ceil(1.1 * block.repeats)),) for (block,) in B0.stages))
V2_S = ArchitectureConfig(
    stem_width=24,
    activation="silu",
    tensorflow_padding=True,  # its only ImageNet weights were trained in TensorFlow
    epsilon=1e-3,
    stages=(
        (BlockConfig(ConvBlock, 24, repeats=2),),
        (fused(48, 3, 2, 4, 4),),
        (fused(64, 3, 2, 4, 4),),
        (inverted(128, 3, 2, 4, 6),),
        (inverted(160, 3, 1, 6, 9),),
        (inverted(256, 3, 2, 6, 15),),
    ),
)


def _build_efficientnet(architecture: ArchitectureConfig, weights: str) -> Backbone:
    top = partial(ConvTop, 1280, "silu", architecture.epsilon)
    return Backbone(partial(MobileBody, architecture), top, RENAMES, weights, requires_config=True)


EFFICIENTNETS = {
    "efficientnet-b0": _build_efficientnet(B0, "timm/efficientnet_b0.ra_in1k"),
    "efficientnet-b1": _build_efficientnet(B1, "timm/efficientnet_b1.ft_in1k"),
    "efficientnetv2-s": replace(
        _build_efficientnet(V2_S, "timm/tf_efficientnetv2_s.in1k"), mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)
    ),
}
