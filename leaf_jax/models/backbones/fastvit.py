"""FastViT-T8 (Vasu et al., 2023) in its training form: parallel branches are not reparameterized."""

import flax.linen as nn
from jaxtyping import Array

from leaf_jax.models.backbones.backbone import Backbone, BiasedSqueezeExcite, interleave_channels
from leaf_jax.nn.layers import BatchNorm, Conv, ConvNorm
from leaf_jax.ops.activations import ACTIVATIONS
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.pooling import global_average_pool
from leaf_jax.ops.shapes import FeatureMap

STEM_WIDTH, DEPTHS = 48, (2, 2, 4, 2)  # the width doubles at each stage
RENAMES = (
    (r"\.norm\.(?=\w+$)", ".bn."),
    (r"^body\.stem(\d)", r"stem.\1"),
    (r"^body\.(large|small)(\d)", r"stages.\2.downsample.proj.0.\1_conv"),
    (r"^body\.embed(\d)", r"stages.\1.downsample.proj.1"),
    (r"^body\.block(\d)_", r"stages.\1.blocks."),
    (r"\.spread\.", ".mlp.conv."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"\.mixer\.", ".token_mixer.mixer."),
    (r"\.unmixed\.", ".token_mixer.norm.identity."),
    (r"\.mixer_scale\.weight", ".token_mixer.layer_scale.gamma"),
    (r"\.mlp_scale\.weight", ".layer_scale.gamma"),
    (r"\.window\.", ".conv_kxk.0."),
    (r"\.centre\.", ".conv_scale."),
    (r"\.se\.reduce", ".se.fc1"),
    (r"\.se\.expand", ".se.fc2"),
    (r"^head(\.widen)?", "final_conv"),
    (r"^classifier", "head.fc"),
)

gelu = ACTIVATIONS["gelu"]


def _convolve_depthwise(x: FeatureMap, width: int, size: int, stride: int, name: str, mode: Mode) -> FeatureMap:
    """Implement a depth multiplier of 2 by duplicating each channel, so that the tuned depthwise kernel applies."""
    x = x if width == x.shape[3] else interleave_channels(x, x)
    return ConvNorm(width, size, stride, groups=width, activation="identity", name=name)(x, mode)


class MobileOneBlock(nn.Module):
    """The sum of a convolution, a 1×1 convolution and, if shapes match, the input, each with its own BatchNorm."""

    width: int
    size: int = 1
    stride: int = 1
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        def apply_branch(size: int, name: str) -> FeatureMap:
            if self.depthwise:
                return _convolve_depthwise(x, self.width, size, self.stride, name, mode)
            return ConvNorm(self.width, size, self.stride, activation="identity", name=name)(x, mode)

        y = apply_branch(self.size, "window")
        if self.size > 1:
            y += apply_branch(1, "centre")
        return y + BatchNorm(name="identity")(x, mode) if x.shape == y.shape else y


class LayerScale(nn.Module):
    """A learned scale per channel."""

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        return (x * self.param("scale", nn.initializers.ones, x.shape[3:])).astype(x.dtype)


class RepMixerBlock(nn.Module):
    """A depthwise token mixer and a convolutional feed-forward network, each with a residual connection."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        width = x.shape[3]
        mixed = MobileOneBlock(width, 3, depthwise=True, name="mixer")(x, mode) - BatchNorm(name="unmixed")(x, mode)
        x += LayerScale(name="mixer_scale")(mixed)
        y = gelu(Conv(3 * width, use_bias=True, name="fc1")(_convolve_depthwise(x, width, 7, 1, "spread", mode), mode))
        return x + LayerScale(name="mlp_scale")(Conv(width, use_bias=True, name="fc2")(y, mode))


class FastVit(nn.Module):
    """Returns the stage outputs."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        stage_outputs = [gelu(MobileOneBlock(STEM_WIDTH, 3, 2, name="stem0")(x, mode))]
        x = gelu(MobileOneBlock(STEM_WIDTH, 3, 2, depthwise=True, name="stem1")(stage_outputs[0], mode))
        x = gelu(MobileOneBlock(STEM_WIDTH, name="stem2")(x, mode))
        for stage, depth in enumerate(DEPTHS):
            if stage:
                width = 2 * x.shape[3]
                large = _convolve_depthwise(x, width, 7, 2, f"large{stage}", mode)
                small = _convolve_depthwise(x, width, 3, 2, f"small{stage}", mode)
                x = gelu(MobileOneBlock(width, name=f"embed{stage}")(large + small, mode))
            for block in range(depth):
                x = RepMixerBlock(name=f"block{stage}_{block}")(x, mode)
            stage_outputs.append(x)
        return stage_outputs


class FastVitTop(nn.Module):
    """A depthwise expansion and squeeze-and-excitation, then global average pooling."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> dict[str, Array]:
        x = MobileOneBlock(2 * x.shape[3], 3, depthwise=True, name="widen")(x, mode)
        x = gelu(BiasedSqueezeExcite(x.shape[3] // 16, name="se")(x, mode))
        return {"map": x, "features": global_average_pool(x)}


FASTVITS = {"fastvit": Backbone(FastVit, FastVitTop, RENAMES, "timm/fastvit_t8.apple_in1k", licence="fastvit-license")}
