"""ResNet (He et al., 2016), with a bottleneck's stride in its 3×3 convolution as in torchvision and timm."""

from functools import partial

import flax.linen as nn

from leaf_jax.models.backbones.backbone import Backbone
from leaf_jax.nn.layers import ConvNorm
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.pooling import max_pool
from leaf_jax.ops.shapes import FeatureMap

RENAMES = (
    (r"^body\.stem", "body.unit1"),
    (r"unit(\d)\.conv", r"conv\1"),
    (r"unit(\d)\.norm", r"bn\1"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
    (r"block(\d)_", r"layer\1."),
    (r"^body\.", ""),
    (r"^classifier", "fc"),
)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions or, if `bottleneck`, 1×1, 3×3 and 1×1 to four times `width`, plus a shortcut."""

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        width, stride = self.width, self.stride
        *hidden, last = (
            ((width, 1, 1), (width, 3, stride), (4 * width, 1, 1))
            if self.bottleneck
            else ((width, 3, stride), (width, 3, 1))
        )
        y = x
        for index, shape in enumerate(hidden, 1):
            y = ConvNorm(*shape, name=f"unit{index}")(y, mode)
        y = ConvNorm(*last, activation="identity", name=f"unit{len(hidden) + 1}")(y, mode)
        if x.shape != y.shape:
            x = ConvNorm(y.shape[3], 1, stride, activation="identity", name="shortcut")(x, mode)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Returns the stage outputs. `depths` is the number of blocks in each stage."""

    depths: tuple[int, ...]
    bottleneck: bool

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        stage_outputs = [ConvNorm(64, 7, 2, name="stem")(x, mode)]
        x = max_pool(stage_outputs[0], 3, mode)
        for stage, depth in enumerate(self.depths, 1):
            for block in range(depth):
                stride = 2 if stage > 1 and block == 0 else 1
                x = ResidualBlock(32 * 2**stage, stride, self.bottleneck, name=f"block{stage}_{block}")(x, mode)
            stage_outputs.append(x)
        return stage_outputs


RESNETS = {
    name: Backbone(partial(ResNet, depths, bottleneck), renames=RENAMES, weights=f"timm/{name}.a1_in1k")
    for name, depths, bottleneck in (("resnet18", (2, 2, 2, 2), False), ("resnet50", (3, 4, 6, 3), True))
}
