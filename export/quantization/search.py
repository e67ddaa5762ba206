"""Mixed-precision search: the layers that must stay in float for an int8 graph to keep the network's predictions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
from jaxtyping import Float

from leaf_jax.data.transforms import Image
from leaf_jax.export.ir.graph import Graph, Op
from leaf_jax.export.quantization.calibration import Ranges, equalize_channels, measure_activation_ranges
from leaf_jax.export.quantization.int8 import LITERT, Runtime, count_float_layers, list_convolutions, quantize_graph
from leaf_jax.export.samples import SampleSequence
from leaf_jax.export.tflite.runtime import evaluate_tensors

CALIBRATION_IMAGE_COUNT = 128
TRIAL_IMAGE_COUNT, SENSITIVITY_IMAGE_COUNT = 48, 12
OUTLIER_FRACTIONS = (0.005, 0.08, 0.3)  # in some networks, a few images have 10 times the range of the others
GROUP_COUNT = 16  # adjacent layers stay in float together, which also saves conversions between them
MAX_FLOAT_GROUPS = 5
MAX_FLOAT_FRACTION = 1 / 3  # of the convolutions; a graph with more in float does not count as int8
MAX_DISAGREEMENT = 0.004  # the estimate must be well under 1%, for 1% to hold on new images

Logits = Float[np.ndarray, "images classes"]


def compute_margins(logits: Logits) -> Float[np.ndarray, " images"]:
    """Compute each image's logit margin: the difference between its two largest `logits`."""
    return np.diff(np.sort(logits)[:, -2:])[:, 0]


def _compute_logits(graph: Graph, images: Iterable[Image]) -> Logits:
    return np.concatenate([logits for (logits,) in evaluate_tensors(graph, graph.network.outputs, images)])


def _clip_outliers(ranges: Ranges, fraction: float) -> Ranges:
    return {tensor: replace(measured, outlier_fraction=fraction) for tensor, measured in ranges.items()}


class PrecisionSearch:
    """Calibrates int8 graphs and estimates how often each would change a prediction.

    Changed predictions are too rare to count on a few images. So a trial measures how far quantization shifts the
    logit margins of the hardest training images, and compares those shifts with the held-out margins.

    Args:
        graph: The float graph.
        training: Training samples. No other image is run.
        validation_margins: The logit margins of the float graph on held-out images.
    """

    def __init__(self, graph: Graph, training: SampleSequence, validation_margins: np.ndarray) -> None:
        ranges = measure_activation_ranges(graph, islice(training, CALIBRATION_IMAGE_COUNT))
        self._graph, ranges = equalize_channels(graph, ranges)
        hardest_indices = np.argsort(compute_margins(_compute_logits(graph, training)))[:TRIAL_IMAGE_COUNT]
        self._trial_images = [training[index] for index in hardest_indices]
        self._float_logits = _compute_logits(graph, self._trial_images)
        self._validation_margins = np.sort(validation_margins)
        self._layers = list_convolutions(self._graph)
        clipped_ranges = (_clip_outliers(ranges, fraction) for fraction in OUTLIER_FRACTIONS)
        self._ranges = min(clipped_ranges, key=self._measure_mean_shift)

    def generate_candidates(self, runtime: Runtime) -> Iterator[Graph]:
        """Yield the graphs within `MAX_DISAGREEMENT`, fewest float layers first, and finally the most accurate one.

        None has more than `MAX_FLOAT_FRACTION` of its convolutions in float. Nothing is yielded if the constraints of
        `runtime` alone keep more than that in float.
        """
        disagreements: dict[Graph, float] = {}
        last_yielded = None
        for float_layers in self._generate_float_layer_sets():
            graph = quantize_graph(self._graph, self._ranges, set(self._layers) - float_layers, runtime)
            if count_float_layers(graph) > MAX_FLOAT_FRACTION * len(self._layers):
                break
            disagreements[graph] = self._estimate_disagreement(graph)
            if disagreements[graph] <= MAX_DISAGREEMENT:
                yield (last_yielded := graph)
        most_accurate = min(disagreements, key=disagreements.__getitem__, default=None)
        if most_accurate and most_accurate is not last_yielded:
            yield most_accurate

    def _generate_float_layer_sets(self) -> Iterator[set[Op]]:
        yield set()  # before the sensitivity analysis, which is often not needed
        for count in range(1, min(MAX_FLOAT_GROUPS + 1, len(self._groups_by_sensitivity))):
            yield {layer for group in self._groups_by_sensitivity[:count] for layer in group}

    @cached_property
    def _groups_by_sensitivity(self) -> list[Sequence[Op]]:
        """Groups of adjacent layers, in descending order of the logit noise that quantizing each one adds."""
        partition = np.array_split(np.arange(len(self._layers)), min(GROUP_COUNT, len(self._layers)))
        images = self._trial_images[:SENSITIVITY_IMAGE_COUNT]
        baseline = _compute_logits(quantize_graph(self._graph, self._ranges, (), LITERT), images)

        def measure_noise(group: Sequence[Op]) -> float:
            errors = _compute_logits(quantize_graph(self._graph, self._ranges, group, LITERT), images) - baseline
            return float(errors.var(1).mean())

        groups = ([self._layers[index] for index in indices] for indices in partition)
        return sorted(groups, key=measure_noise, reverse=True)

    def _measure_mean_shift(self, ranges: Ranges) -> float:
        return float(self._measure_shifts(quantize_graph(self._graph, ranges, self._layers, LITERT)).mean())

    def _measure_shifts(self, graph: Graph) -> np.ndarray:
        """Measure the absolute change in each trial image's logit margin."""
        errors = _compute_logits(graph, self._trial_images) - self._float_logits
        return np.abs(np.diff(np.take_along_axis(errors, np.argsort(self._float_logits)[:, -2:], 1)))

    def _estimate_disagreement(self, graph: Graph) -> float:
        smaller_margin_counts = np.searchsorted(self._validation_margins, self._measure_shifts(graph))
        return float(smaller_margin_counts.mean() / len(self._validation_margins) / 2)  # half the shifts are harmless
