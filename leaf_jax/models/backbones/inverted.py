"""The blocks of the MobileNets and EfficientNets, and the body that stacks them from an `ArchitectureConfig`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from leaf_jax.models.backbones.backbone import BiasedSqueezeExcite, RenameRules, select_stage_outputs
from leaf_jax.nn.layers import BatchNorm, Conv, ConvNorm
from leaf_jax.ops.activations import Activation
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.shapes import FeatureMap


@dataclass(frozen=True)
class BlockConfig:
    """A sequence of identical blocks.

    Attributes:
        block_type: The subclass of `Block`.
        width: The number of output channels.
        kernel_size: The size of the main spatial convolution. 0 omits it from a `UniversalBlock`.
        stride: The stride of the first repeat.
        expansion: The ratio of hidden to input channels.
        repeats: The number of blocks.
        squeeze_excite: Whether to apply squeeze-and-excitation before the projection.
        activation: Overrides the architecture's activation.
        start_kernel_size: The size of a `UniversalBlock`'s first depthwise convolution. 0 omits it.
        residual: Whether to add the input where it has the output's shape.
    """

    block_type: type[Block]
    width: int
    kernel_size: int = 3
    stride: int = 1
    expansion: float = 1
    repeats: int = 1
    squeeze_excite: bool = False
    activation: Activation | None = None
    start_kernel_size: int = 0
    residual: bool = True


@dataclass(frozen=True)
class ArchitectureConfig:
    """A stem and stages of blocks.

    Attributes:
        stem_width: The number of output channels of the stem.
        activation: The default activation.
        stages: The blocks of each stage, grouped as in timm.
        linear_bottleneck: Whether to omit the activation after a block's projection.
        hard_squeeze_excite: Whether to use MobileNetV3's squeeze-and-excitation instead of EfficientNet's.
        tensorflow_padding: Whether strided convolutions use TensorFlow's asymmetric "SAME" padding.
        epsilon: BatchNorm's epsilon.
    """

    stem_width: int
    activation: Activation
    stages: tuple[tuple[BlockConfig, ...], ...]
    linear_bottleneck: bool = True
    hard_squeeze_excite: bool = False
    tensorflow_padding: bool = False
    epsilon: float = 1e-5

    def build_conv(
        self, name: str, width: int, size: int, stride: int, groups: int = 1, activation: Activation | None = None
    ) -> ConvNorm:
        """Return a `ConvNorm` to `width` channels with this architecture's padding, epsilon and default activation."""
        layer_type = TensorFlowConvNorm if self.tensorflow_padding and stride > 1 else ConvNorm
        activation = activation or self.activation
        return layer_type(width, size, stride, groups=groups, activation=activation, epsilon=self.epsilon, name=name)


def round_channels(width: float) -> int:
    """Round `width` to the nearest multiple of 8 that is at least 90% of it."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


class TensorFlowConvNorm(ConvNorm):
    """`ConvNorm` with "SAME" padding: at stride 2, windows are centred on odd pixels instead of even ones."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        shift = self.stride - 1
        x = jnp.pad(x, ((0, 0), (shift, 0), (shift, 0), (0, 0)))
        x = Conv(self.features, self.size, self.stride, groups=self.groups, name="conv")(x, mode)
        return BatchNorm(self.activation, self.epsilon, name="norm")(x[:, shift:, shift:], mode)


class Block(nn.Module):
    """A branch with an optional residual connection. A subclass defines `path_prefix` and `compute_branch`."""

    path_prefix: ClassVar[str]  # of the block's name in variable paths, which checkpoints store
    config: BlockConfig
    architecture: ArchitectureConfig

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        y = self.compute_branch(x, mode)
        return x + y if self.config.residual and x.shape == y.shape else y

    def compute_branch(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        """Return the block's output for `x`, before the residual connection."""
        raise NotImplementedError

    def _build_spatial(self, name: str, width: int, groups: int = 1) -> ConvNorm:
        config = self.config
        return self.architecture.build_conv(name, width, config.kernel_size, config.stride, groups, config.activation)

    def _expand(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        width = round_channels(x.shape[3] * self.config.expansion)
        return self.architecture.build_conv("expand", width, 1, 1, activation=self.config.activation)(x, mode)

    def _convolve_depthwise(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        return self._build_spatial("depthwise", x.shape[3], groups=x.shape[3])(x, mode)

    def _project(self, x: FeatureMap, input_width: int, mode: Mode) -> FeatureMap:
        """Apply any squeeze-and-excitation, then the 1×1 projection. `input_width` is that of the block's input."""
        config, architecture = self.config, self.architecture
        if config.squeeze_excite and architecture.hard_squeeze_excite:
            x = BiasedSqueezeExcite(round_channels(x.shape[3] / 4), "relu", "hard_sigmoid", name="se")(x, mode)
        elif config.squeeze_excite:
            x = BiasedSqueezeExcite(input_width // 4, architecture.activation, name="se")(x, mode)
        activation = "identity" if architecture.linear_bottleneck else config.activation
        return architecture.build_conv("project", config.width, 1, 1, activation=activation)(x, mode)


class ConvBlock(Block):
    """One dense convolution."""

    path_prefix = "plain"

    def compute_branch(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        return self._build_spatial("only", self.config.width)(x, mode)


class SeparableBlock(Block):
    """MobileNetV1's depthwise-separable convolution: depthwise, then a 1×1 projection."""

    path_prefix = "separable"

    def compute_branch(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        return self._project(self._convolve_depthwise(x, mode), x.shape[3], mode)


class InvertedResidualBlock(Block):
    """MobileNetV2's inverted residual (MBConv): a 1×1 expansion, depthwise, then a 1×1 projection."""

    path_prefix = "inverted"

    def compute_branch(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        return self._project(self._convolve_depthwise(self._expand(x, mode), mode), x.shape[3], mode)


class FusedBlock(Block):
    """EfficientNetV2's Fused-MBConv: a dense spatial expansion, then a 1×1 projection."""

    path_prefix = "fused"

    def compute_branch(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        expand = self._build_spatial("expand", round_channels(x.shape[3] * self.config.expansion))
        return self._project(expand(x, mode), x.shape[3], mode)


class UniversalBlock(Block):
    """MobileNetV4's universal inverted bottleneck: optional depthwise convolutions before and after the expansion."""

    path_prefix = "universal"

    def compute_branch(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        width = x.shape[3]
        if size := self.config.start_kernel_size:
            x = self.architecture.build_conv("front", width, size, 1, groups=width, activation="identity")(x, mode)
        x = self._expand(x, mode)
        return self._project(self._convolve_depthwise(x, mode) if self.config.kernel_size else x, width, mode)


class MobileBody(nn.Module):
    """The stem and blocks of `architecture`. Returns the stage outputs."""

    architecture: ArchitectureConfig

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        architecture = self.architecture
        outputs = [architecture.build_conv("stem", architecture.stem_width, 3, 2)(x, mode)]
        for stage_index, stage in enumerate(architecture.stages):
            blocks = [replace(item, stride=1) if repeat else item for item in stage for repeat in range(item.repeats)]
            for index, config in enumerate(blocks):
                name = f"{config.block_type.path_prefix}{stage_index}_{index}"
                outputs.append(config.block_type(config, architecture, name=name)(outputs[-1], mode))
        return select_stage_outputs(outputs)


# timm's names for each layer's convolution and BatchNorm
_TIMM_LAYER_NAMES = {
    ("plain", "only"): ("conv", "bn1"),
    ("separable", "depthwise"): ("conv_dw", "bn1"),
    ("separable", "project"): ("conv_pw", "bn2"),
    ("inverted", "expand"): ("conv_pw", "bn1"),
    ("inverted", "depthwise"): ("conv_dw", "bn2"),
    ("inverted", "project"): ("conv_pwl", "bn3"),
    ("fused", "expand"): ("conv_exp", "bn1"),
    ("fused", "project"): ("conv_pwl", "bn2"),
    ("universal", "front"): ("dw_start.conv", "dw_start.bn"),
    ("universal", "expand"): ("pw_exp.conv", "pw_exp.bn"),
    ("universal", "depthwise"): ("dw_mid.conv", "dw_mid.bn"),
    ("universal", "project"): ("pw_proj.conv", "pw_proj.bn"),
}
RENAMES: RenameRules = (
    *(
        (rf"({prefix}\w+)\.{layer}\.{our_name}\b", rf"\1.{timm_name}")
        for (prefix, layer), names in _TIMM_LAYER_NAMES.items()
        for our_name, timm_name in zip(("conv", "norm"), names, strict=True)
    ),
    (r"^body\.[a-z]+(\d+)_(\d+)", r"blocks.\1.\2"),
    (r"\.se\.", ".se.conv_"),
    (r"^body\.stem\.conv", "conv_stem"),
    (r"^body\.stem\.norm", "bn1"),
    (r"^head\.\w+\.conv", "conv_head"),
    (r"^head\.widen\.norm", "bn2"),
    (r"^head\.pooled\.norm", "norm_head"),
    (r"^head\.pooled", "conv_head"),
)
