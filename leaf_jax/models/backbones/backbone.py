"""The `Backbone` specification, and the blocks that several backbones use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from leaf_jax.nn.layers import KERNEL_INIT, ConvNorm
from leaf_jax.ops.activations import ACTIVATIONS, Activation
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.normalization import apply_channel_gate
from leaf_jax.ops.pooling import global_average_pool
from leaf_jax.ops.shapes import FeatureMap

# Regex substitutions that, applied in order, map a variable's dotted path to its key in the PyTorch state dict.
RenameRules = tuple[tuple[str, str], ...]


class AverageTop(nn.Module):
    """Global average pooling."""

    def __call__(self, x: FeatureMap, mode: Mode) -> dict[str, Array]:
        return {"map": x, "features": global_average_pool(x)}


class ConvTop(nn.Module):
    """A 1×1 convolution to `width` channels, then global average pooling."""

    width: int
    activation: Activation
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> dict[str, Array]:
        x = ConvNorm(self.width, activation=self.activation, epsilon=self.epsilon, name="widen")(x, mode)
        return {"map": x, "features": global_average_pool(x)}


class BiasedSqueezeExcite(nn.Module):
    """Squeeze-and-excitation as in the ImageNet networks: with biases, and configurable activations."""

    hidden_width: int
    activation: Activation = "relu"
    gate: Activation = "sigmoid"

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        hidden = nn.Dense(self.hidden_width, kernel_init=KERNEL_INIT, name="reduce")(global_average_pool(x))
        logits = nn.Dense(x.shape[3], kernel_init=KERNEL_INIT, name="expand")(ACTIVATIONS[self.activation](hidden))
        return apply_channel_gate(x, ACTIVATIONS[self.gate](logits), mode)


def select_stage_outputs(feature_maps: Sequence[FeatureMap]) -> list[FeatureMap]:
    """Return the last of `feature_maps` at each resolution."""
    return list({x.shape[1]: x for x in feature_maps}.values())


def resize_separable(
    x: FeatureMap, height: int, width: int, build_matrix: Callable[[int, int], np.ndarray]
) -> FeatureMap:
    """Resize `x` to `height` × `width` by two matrix products, which every runtime supports.

    `build_matrix(old_size, new_size)` returns one axis's interpolation matrix, of shape [new_size, old_size].
    """
    if x.shape[1:3] == (height, width):
        return x
    row_matrix, column_matrix = (
        jnp.asarray(build_matrix(*sizes).T, x.dtype) for sizes in ((x.shape[1], height), (x.shape[2], width))
    )
    planes = x.transpose(0, 3, 1, 2) @ column_matrix
    return (planes.swapaxes(2, 3) @ row_matrix).transpose(0, 3, 2, 1)


def interleave_channels(first: FeatureMap, second: FeatureMap) -> FeatureMap:
    """Alternate the channels of `first` and `second`."""
    pairs = jnp.concatenate([first.reshape(len(first), -1, 1), second.reshape(len(second), -1, 1)], 2)
    return pairs.reshape(*first.shape[:3], -1)


@dataclass(frozen=True)
class Backbone:
    """A backbone's modules, and the description of its ImageNet weights.

    Attributes:
        body: Builds the module that maps (x, mode) to the stage outputs at strides 2, 4, 8, 16 and 32.
        top: Builds the module that maps (last stage output, mode) to `map` and `features`. A pyramid replaces it.
        renames: The rules that map variable paths to PyTorch state dict keys.
        weights: The hub name of the ImageNet weights.
        licence: The licence of those weights.
        mean: The input normalization's mean per RGB channel, for pixels in [0, 1].
        std: The input normalization's standard deviation.
        requires_config: Whether loading needs timm's config.json, because weights of the same shapes exist for
            another input normalization or padding.
        kernel_gain: Multiplies the body's KERNEL_INIT kernels in `initialize`, for a backbone without BatchNorm.
    """

    body: Callable[[], nn.Module]
    top: Callable[[], nn.Module] = AverageTop
    renames: RenameRules = ()
    weights: str | None = None
    licence: str = "apache-2.0"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    requires_config: bool = False
    kernel_gain: float = 1.0
