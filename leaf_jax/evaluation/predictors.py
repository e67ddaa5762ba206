"""Open any model for inference: an exported file, or the checkpoint of a run that has no export.

Importing this module needs only what `leaf_jax.device` needs. JAX is imported when a checkpoint is opened.
"""

from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from leaf_jax.device.calibration import Calibration
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor, is_model_path
from leaf_jax.device.tracker import estimate_state_hours

if TYPE_CHECKING:
    from leaf_jax.runs.directory import Run


def open_predictor(
    model: Path | str, calibration: Calibration | Path | str | None = None, threads: int | None = None
) -> Predictor:
    """Open an exported model in its runtime, or an unexported run's checkpoint in JAX.

    A checkpoint's probabilities are temperature-scaled, but only an export has the out-of-distribution detector.

    Args:
        model: An `.onnx` or `.tflite` file, or a run directory.
        calibration: A colour calibration or its path, used in place of each image's `calibration.json`.
        threads: Thread count of an exported model's runtime. None leaves it to the runtime.

    Returns:
        The predictor.
    """
    path = Path(model)
    if is_model_path(path) or not (path / "config.json").is_file() or not find_spec("jax"):
        return Predictor(path, calibration, threads)

    import jax

    from leaf_jax.ops.mode import get_inference_mode
    from leaf_jax.runs.directory import load_run, read_metrics

    run, lock = load_run(path), Lock()
    variables, temperature = jax.device_put(run.variables), read_metrics(path).get("temperature", 1.0)

    @jax.jit
    def compute_probabilities(variables: dict, batch: np.ndarray) -> jax.Array:
        return jax.nn.softmax(run.model.apply(variables, batch, get_inference_mode())[0] / temperature)

    def run_network(batch: np.ndarray) -> np.ndarray:
        with lock:  # callers use several threads, and one call already uses every core
            return np.asarray(compute_probabilities(variables, batch))

    return Predictor.from_network(run_network, build_model_info(run), path, calibration)


def build_model_info(run: Run) -> ModelInfo:
    """Build the metadata of `run`'s model, as its exported files store it."""
    from leaf_jax.data.duplicates.provenance import record_seen_images

    manifest = run.index
    info = ModelInfo(
        run.config.model,
        manifest.labels,
        run.config.size,
        unsure_below=compute_unsure_threshold(len(manifest.labels)),
        ordered=manifest.ordered,
        state_hours=estimate_state_hours(
            [record for record in manifest.records if record.split != "test"], manifest.labels
        ),
        needs_calibration=run.config.calibrated,
        synthetic=manifest.synthetic,
        licence=run.config.licence or "",
    )
    return record_seen_images(info, [record for record in run.known_records if record.split != "test"])


def compute_unsure_threshold(class_count: int) -> float:
    """Return the confidence below which a prediction is unsure: halfway from 1 / `class_count` to 1."""
    return (1 + 1 / class_count) / 2
