"""From a 3264×2448 JPEG to a prediction on one thread.

The baseline decodes and resizes with Pillow, then runs the ONNX file of the PyTorch reference implementation. Both use
this environment's Pillow and onnxruntime. Entropy decoding grows with the file size, so there are two JPEG qualities.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from experiments.benchmark.cache import JPEG_QUALITIES, make_barn_jpeg
from experiments.benchmark.harness import (
    IMAGE_SIZE,
    NETWORK_NAMES,
    Baselines,
    Rates,
    create_session,
    measure_interleaved,
)
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor
from leaf_jax.export.conversion import convert_network
from leaf_jax.export.onnx.serialization import serialize_onnx
from leaf_jax.models.network import initialize
from leaf_jax.models.registry import network_named

UNIT = "images/s"


def measure_rates(baselines: Baselines | None) -> Rates:
    """Time both networks on both files, and the `baselines` if given."""
    rates = {}
    with tempfile.TemporaryDirectory() as scratch:
        directory, paths = Path(scratch), [Path(scratch, f"{quality}.jpg") for quality in JPEG_QUALITIES]
        for path, quality in zip(paths, JPEG_QUALITIES, strict=True):
            path.write_bytes(make_barn_jpeg(quality))
        if baselines:
            baselines.export_onnx(directory)
        for name in NETWORK_NAMES:
            predictor = Predictor(write_untrained_model(name, directory), threads=1)
            functions: dict[str, Callable[[Path], object]] = {"ours": predictor.predict}
            if baselines:
                functions["peer"] = _build_baseline(directory / f"{name}.onnx")
            for path in paths:
                calls = {key: partial(function, path) for key, function in functions.items()}
                rates[f"{name}, {path.stat().st_size / 1e6:.1f} MB JPEG"] = measure_interleaved(calls, 9, repeats=5)
    return rates


def write_untrained_model(name: str, directory: Path) -> Path:
    """Write the network `name` to an ONNX file in `directory`. Latency does not depend on the weights."""
    config = network_named(name)
    info = ModelInfo(name, tuple(map(str, range(config.classes))), IMAGE_SIZE, ordered=True)
    path = directory / f"untrained-{name}.onnx"
    path.write_bytes(serialize_onnx(convert_network(config, initialize(config), IMAGE_SIZE), info))
    return path


def _build_baseline(model: Path) -> Callable[[Path], int]:
    session = create_session(model)
    input_name = session.get_inputs()[0].name

    def predict_class(path: Path) -> int:
        image = Image.open(path).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
        batch = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        return int(session.run(None, {input_name: batch})[0].argmax())

    return predict_class
