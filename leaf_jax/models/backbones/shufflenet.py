"""ShuffleNetV2 ×1.0 (Ma et al., 2018)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp

from leaf_jax.models.backbones.backbone import Backbone, ConvTop, RenameRules, interleave_channels
from leaf_jax.nn.layers import ConvNorm
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.pooling import max_pool
from leaf_jax.ops.shapes import FeatureMap

STAGES = ((116, 4), (232, 8), (464, 4))  # width, unit count

# torchvision stores each branch as an nn.Sequential, in which a BatchNorm follows its convolution.
_TORCHVISION_INDICES = {
    "body.stem": ("conv1", 0),
    "side_depthwise": ("branch1", 0),
    "side_project": ("branch1", 2),
    "main_expand": ("branch2", 0),
    "main_depthwise": ("branch2", 3),
    "main_project": ("branch2", 5),
    "head.widen": ("conv5", 0),
}
RENAMES: RenameRules = (
    *(
        (rf"{layer}\.{part}", f"{branch}.{index + offset}")
        for layer, (branch, index) in _TORCHVISION_INDICES.items()
        for offset, part in enumerate(("conv", "norm"))
    ),
    (r"^body\.unit(\d)_", r"stage\1."),
    (r"^classifier", "fc"),
)


class ShuffleUnit(nn.Module):
    """A shortcut branch and a main branch, joined by a channel shuffle."""

    width: int
    stride: int

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        def apply_separable(branch: str, x: FeatureMap) -> FeatureMap:
            depthwise = ConvNorm(
                x.shape[3], 3, self.stride, groups=x.shape[3], activation="identity", name=f"{branch}_depthwise"
            )
            return ConvNorm(self.width // 2, name=f"{branch}_project")(depthwise(x, mode), mode)

        shortcut, main = jnp.split(x, 2, 3) if self.stride == 1 else (apply_separable("side", x), x)
        return interleave_channels(
            shortcut, apply_separable("main", ConvNorm(self.width // 2, name="main_expand")(main, mode))
        )


class ShuffleNet(nn.Module):
    """Returns the stage outputs."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        stem = ConvNorm(24, 3, 2, name="stem")(x, mode)
        x = max_pool(stem, 3, mode)
        stage_outputs = [stem, x]
        for stage, (width, unit_count) in enumerate(STAGES, 2):
            for unit in range(unit_count):
                x = ShuffleUnit(width, 1 if unit else 2, name=f"unit{stage}_{unit}")(x, mode)
            stage_outputs.append(x)
        return stage_outputs


SHUFFLENETS = {"shufflenetv2": Backbone(ShuffleNet, partial(ConvTop, 1024, "relu"), RENAMES)}
