"""Convolution and BatchNorm layers over the tuned ops."""

import flax.linen as nn
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from leaf_jax.ops.activations import Activation
from leaf_jax.ops.convolution import convolve
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.normalization import apply_affine, batch_norm, fold_batch_norm
from leaf_jax.ops.shapes import FeatureMap, PerChannel

# PyTorch's default: uniform within ±1/√fan_in.
KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
MOMENTUM = 0.9  # of running statistics, in Flax's convention; PyTorch's default


class Conv(nn.Module):
    """A 2D convolution with PyTorch's symmetric padding.

    Attributes:
        features: The number of output channels.
        size: The kernel size, or its height and width.
        stride: The stride on both spatial axes.
        dilation: The dilation on both spatial axes.
        groups: The number of channel groups: the number of input channels for a depthwise convolution.
        use_bias: Whether to add a bias.
        kernel_init: The kernel's initializer.
    """

    features: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    use_bias: bool = False
    kernel_init: Initializer = KERNEL_INIT

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        kernel = self.param("kernel", self.kernel_init, (*size, x.shape[3] // self.groups, self.features))
        y = convolve(x, kernel, self.stride, self.dilation, mode)
        if self.use_bias:
            y = (y + self.param("bias", nn.initializers.zeros, (self.features,))).astype(y.dtype)
        return y


def get_batch_stats(layer: nn.Module, shape: tuple[int, ...]) -> tuple[PerChannel, PerChannel]:
    """Return the stored mean and variance of `layer`, declaring them with `shape` during initialization."""
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape)
    return mean.value, layer.variable("batch_stats", "var", jnp.ones, shape).value


def update_batch_stats(layer: nn.Module, mean: PerChannel, variance: PerChannel, momentum: float) -> None:
    """Write a batch's statistics to the mutable `batch_stats` collection.

    Args:
        layer: The normalization layer that owns the statistics.
        mean: The batch mean.
        variance: The batch variance.
        momentum: The weight of the previous statistics, if `apply` received any. Otherwise the batch's are stored.
    """
    for name, value, initializer in (("mean", mean, jnp.zeros), ("var", variance, jnp.ones)):
        has_previous = layer.has_variable("batch_stats", name)
        statistic = layer.variable("batch_stats", name, initializer, value.shape)
        if not layer.is_initializing():
            statistic.value = momentum * statistic.value + (1 - momentum) * value if has_previous else value


class BatchNorm(nn.Module):
    """BatchNorm, fused with an activation.

    In training, `batch_stats` must be mutable. If it is passed to `apply`, it is updated as a running average. If not,
    it receives the batch's statistics, from which the built-in trainer recomputes them after each epoch.

    Attributes:
        activation: Applied to the normalized values.
        epsilon: Added to the variance.
        momentum: The decay of the running average.
    """

    activation: Activation = "identity"
    epsilon: float = 1e-5
    momentum: float = MOMENTUM

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        shape = x.shape[-1:]
        scale, bias = self.param("scale", nn.initializers.ones, shape), self.param("bias", nn.initializers.zeros, shape)
        if not mode.training:
            gain, offset = fold_batch_norm(*get_batch_stats(self, shape), scale, bias, self.epsilon)
            return apply_affine(x, gain, offset, self.activation, mode)
        y, mean, variance = batch_norm(x, scale, bias, self.epsilon, self.activation, mode)
        update_batch_stats(self, mean, variance, self.momentum)
        return y


class ConvNorm(nn.Module):
    """`Conv` followed by `BatchNorm` and its activation, with the attributes of both."""

    features: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    use_bias: bool = False
    activation: Activation = "relu"
    epsilon: float = 1e-5
    momentum: float = MOMENTUM

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        conv = Conv(self.features, self.size, self.stride, self.dilation, self.groups, self.use_bias, name="conv")
        return BatchNorm(self.activation, self.epsilon, name="norm")(conv(x, mode), mode)
