"""Inference on one thread, against the PyTorch reference's ONNX files: in float32, and the fastest file of each.

The leaf-jax files also normalize the input and compute the out-of-distribution score; the reference's do not. The
weights are random, so every layer is quantized. `leaf-jax export` prints the latency of a trained run's files.
"""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quant_pre_process, quantize_static

from experiments.benchmark.harness import (
    IMAGE_SIZE,
    NETWORK_NAMES,
    Baselines,
    Rates,
    create_session,
    measure_interleaved,
)
from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.synthetic import render_leaf
from leaf_jax.data.transforms import Batch
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor
from leaf_jax.export.conversion import convert_network
from leaf_jax.export.head import compute_head_inputs, fit_head
from leaf_jax.export.onnx.serialization import serialize_onnx
from leaf_jax.export.quantization.calibration import measure_activation_ranges
from leaf_jax.export.quantization.int8 import LITERT, ONNX_RUNTIME, list_convolutions, quantize_graph
from leaf_jax.export.samples import SampleSequence
from leaf_jax.export.tflite.float16 import bound_intermediates
from leaf_jax.export.tflite.metadata import serialize_tflite_with_metadata
from leaf_jax.models.network import Network, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.ops.mode import Mode

UNIT = "images/s"
FLOAT_FILE = "model.onnx"

InferenceCalls = dict[str, Callable[[], object]]  # by file name


def measure_rates(baselines: Baselines | None) -> Rates:
    """Time both papers' networks, and the `baselines` if given."""
    rates, images = {}, np.stack([render_leaf(seed % 3, seed // 3 % 3, seed, IMAGE_SIZE) for seed in range(16)])
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        if baselines:
            baselines.export_onnx(directory)
        for name in NETWORK_NAMES:
            functions = {("ours", file): function for file, function in _export_files(name, images, directory).items()}
            if baselines:
                baseline = _quantize_baseline(directory / f"{name}.onnx", images)
                functions |= {("peer", file): function for file, function in baseline.items()}
            by_file: Rates = {}
            for (key, file), rate in measure_interleaved(functions, 15, repeats=9).items():
                by_file.setdefault(key, {})[file] = rate
            rates[f"{name}, float32 ONNX"] = {key: values[FLOAT_FILE] for key, values in by_file.items()}
            fastest = max(by_file["ours"], key=by_file["ours"].__getitem__)
            rates[f"{name}, fastest file ({fastest})"] = {key: max(values.values()) for key, values in by_file.items()}
    return rates


def _export_files(name: str, images: Batch, directory: Path) -> InferenceCalls:
    config = network_named(name)
    variables = initialize(config)
    update_statistics = jax.jit(partial(Network(config).apply, mode=Mode(training=True), mutable=["batch_stats"]))
    # With the initial BatchNorm statistics, the activations vanish.
    variables |= jax.device_get(update_statistics({"params": variables["params"]}, images[:4])[1])
    samples = SampleSequence(images, np.arange(len(images)), Augmentation(), min_length=32)
    observed = compute_head_inputs(config, variables, samples)
    graph = convert_network(config, variables, IMAGE_SIZE, fit_head(observed, observed, observed[0].argmax(1)))
    quantize_for = partial(quantize_graph, graph, measure_activation_ranges(graph, images), list_convolutions(graph))
    info = ModelInfo(name, tuple(map(str, range(config.classes))), IMAGE_SIZE)
    contents = {
        FLOAT_FILE: serialize_onnx(graph, info),
        "model.int8.onnx": serialize_onnx(quantize_for(ONNX_RUNTIME), info),
        "model.tflite": serialize_tflite_with_metadata(bound_intermediates(graph), info),
        "model.int8.tflite": serialize_tflite_with_metadata(bound_intermediates(quantize_for(LITERT)), info),
    }
    for file, content in contents.items():
        (directory / file).write_bytes(content)
    return {file: partial(Predictor(directory / file, threads=1).compute_probabilities, images[0]) for file in contents}


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, inputs: list[dict[str, np.ndarray]]) -> None:
        self._inputs = iter(inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _quantize_baseline(model: Path, images: Batch) -> InferenceCalls:
    """Load `model` in float32 and in both of ONNX Runtime's int8 formats, with the fastest settings for x86."""
    name = create_session(model).get_inputs()[0].name
    inputs = [{name: np.ascontiguousarray(image.transpose(2, 0, 1)[None] / np.float32(255))} for image in images]
    prepared, files = model.with_suffix(".prepared.onnx"), {FLOAT_FILE: model}
    quant_pre_process(model, prepared, skip_symbolic_shape=True)
    logging.disable(logging.WARNING)  # quantize_static logs advice for each format
    try:
        for quant_format in QuantFormat:
            files[quant_format.name] = path = model.with_suffix(f".{quant_format.name}.onnx")
            types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
            quantize_static(prepared, path, _CalibrationReader(inputs), quant_format, per_channel=True, **types)
    finally:
        logging.disable(logging.NOTSET)
    return {label: partial(create_session(file).run, None, inputs[0]) for label, file in files.items()}
