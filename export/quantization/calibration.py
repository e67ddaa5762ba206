"""Activation ranges: their measurement on calibration images, and cross-layer equalization (Nagel et al., 2019)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from leaf_jax.data.transforms import Image
from leaf_jax.export.ir.graph import Graph, Op, Tensor, make_constant
from leaf_jax.export.tflite.runtime import evaluate_tensors

MAX_GAIN = 32  # calibration may underestimate a channel's range
# Gains cost a full convolution some weight precision. A depthwise one has a scale for each input channel.
GAIN_EXPONENT, DEPTHWISE_GAIN_EXPONENT = 0.5, 0.8


@dataclass(frozen=True)
class ActivationRange:
    """The statistics of one tensor on the calibration images."""

    minima: Float[np.ndarray, "images channels"]
    maxima: Float[np.ndarray, "images channels"]
    means: Float[np.ndarray, " channels"]
    outlier_fraction: float = 0.0  # of the images whose extremes lie outside `limits`

    @property
    def magnitudes(self) -> Float[np.ndarray, " channels"]:
        return np.maximum(-self.minima, self.maxima).max(0)

    @property
    def limits(self) -> tuple[float, float]:
        low = np.quantile(self.minima.min(1), self.outlier_fraction)
        return float(low), float(np.quantile(self.maxima.max(1), 1 - self.outlier_fraction))

    def scale_channels(self, gains: Float[np.ndarray, " channels"]) -> ActivationRange:
        """Return the statistics of the tensor after each channel is multiplied by its entry in `gains`."""
        return replace(self, minima=self.minima * gains, maxima=self.maxima * gains, means=self.means * gains)


Ranges = dict[Tensor, ActivationRange]


def measure_activation_ranges(graph: Graph, images: Iterable[Image]) -> Ranges:
    """Measure every computed float tensor of `graph` on the calibration `images`."""
    tensors = [tensor for tensor in graph.producers if tensor.shape and np.dtype(tensor.dtype) == np.float32]
    statistics: dict[Tensor, list[np.ndarray]] = {tensor: [] for tensor in tensors}
    for values in evaluate_tensors(graph, tensors, images):
        for tensor, value in zip(tensors, values, strict=True):
            rows = value.reshape(len(value[0]) if value.ndim == 4 else 1, -1, value.shape[-1])
            # Reduce one axis at a time: NumPy is slow when the last axis is short.
            statistics[tensor].append(np.stack([rows.min(0).min(0), rows.max(0).max(0), rows.mean(0).mean(0)]))
    stacks = ((tensor, np.stack(per_image, 1)) for tensor, per_image in statistics.items())
    return {tensor: ActivationRange(minima, maxima, means.mean(0)) for tensor, (minima, maxima, means) in stacks}


def equalize_channels(graph: Graph, ranges: Ranges) -> tuple[Graph, Ranges]:
    """Equalize the ranges of each tensor's channels, so that one int8 scale suits them all.

    A channel's producer multiplies it by a gain and its consumers divide by that gain, so the results do not change.

    Args:
        graph: A float graph.
        ranges: Its activation ranges.

    Returns:
        The rescaled graph and its activation ranges.
    """
    gains: dict[Tensor, np.ndarray] = {}
    for group in _find_scalable_groups(graph):
        magnitudes = np.max([ranges[tensor].magnitudes for tensor in group], 0)
        # A ReLU6 still clips at 6, so every scaled value must stay below that.
        if 0 < magnitudes.max() <= min(graph.producers[tensor].bounds[1] for tensor in group):
            mixed = any(op.has_weights and op.kind != "DEPTHWISE_CONV_2D" for t in group for op in graph.consumers[t])
            headroom = magnitudes.max() / np.maximum(magnitudes, 1e-12)
            gain = np.minimum(headroom ** (GAIN_EXPONENT if mixed else DEPTHWISE_GAIN_EXPONENT), MAX_GAIN)
            gains |= dict.fromkeys(group, gain)
    scaled = {tensor: ranges[tensor].scale_channels(gain) for tensor, gain in gains.items()}
    return graph.replace_ops(_rescale_weights(op, gains) for op in graph.ops), ranges | scaled


def _find_scalable_groups(graph: Graph) -> list[set[Tensor]]:
    """Find the sets of tensors whose channels can be scaled together without changing any other tensor."""
    groups, fixed = DisjointSet(graph.producers), {*graph.outputs}
    for op in graph.ops:
        if _can_absorb_gains(op):
            continue
        equivariant = _list_equivariant_inputs(op)
        for tensor in equivariant:
            groups.merge(tensor, op.output)
        fixed.update(tensor for tensor in op.inputs if tensor not in equivariant)
        if not equivariant:
            fixed.update(op.outputs)
    return [group for group in groups.subsets() if not group & fixed]


def _can_absorb_gains(op: Op) -> bool:
    """Whether per-channel gains on the input and output of `op` can be folded into its constants."""
    source = op.inputs[0]
    if op.kind == "MUL":
        return op.inputs[1].data is not None and source.shape == op.output.shape != ()
    return op.has_weights and op.inputs[1].shape[-1] == source.shape[-1]


def _list_equivariant_inputs(op: Op) -> tuple[Tensor, ...]:
    """List the inputs whose per-channel gains pass through to the output."""
    source, shape = op.inputs[0], op.output.shape
    if source.data is not None or source.shape[-1:] != shape[-1:] or np.dtype(source.dtype) != np.float32:
        return ()
    if op.kind in ("MAX_POOL_2D", "PAD", "RELU", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR") or op.is_spatial_mean:
        return (source,)
    if op.kind == "ADD" and op.inputs[1].data is None and op.inputs[1].shape == shape:
        return op.inputs
    if op.kind == "MUL" and source.shape == shape != op.inputs[1].shape:  # by an attention gate
        return (source,)
    return ()


def _rescale_weights(op: Op, gains: dict[Tensor, np.ndarray]) -> Op:
    source = op.inputs[0]
    if not _can_absorb_gains(op) or not (source in gains or op.output in gains):
        return op
    input_gain, gain = gains.get(source, 1), np.asarray(gains.get(op.output, 1))
    weights = op.inputs[1].value / input_gain
    kernel_gain = gain if op.kind in ("MUL", "DEPTHWISE_CONV_2D") else gain.reshape(-1, *[1] * (weights.ndim - 1))
    biases = (make_constant(bias.value * gain) for bias in op.inputs[2:])
    return replace(op, inputs=(source, make_constant(weights * kernel_gain), *biases))
