"""From a directory of leaf images to a small, verified model on a phone or a curing-barn controller.

Each public name is imported on first use, so that a controller without JAX can import the package.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leaf_jax.device.predictor import Predictor
    from leaf_jax.errors import LeafError
    from leaf_jax.evaluation.activation_maps import explain
    from leaf_jax.evaluation.evaluate import evaluate
    from leaf_jax.export import export_run
    from leaf_jax.pipeline import train
    from leaf_jax.runs.directory import load_run
    from leaf_jax.training.runtime import tune_process

__all__ = ["LeafError", "Predictor", "evaluate", "explain", "export_run", "load_run", "train", "tune_process"]

# These libraries read their opt-out once, on import, so it is set before any module of the package can import them.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",  # ONNX Runtime stores a device id and uploads usage events
    HF_HUB_DISABLE_TELEMETRY="1",  # huggingface_hub describes the environment, and hf_xet reports each transfer
)

_MODULES = {
    "LeafError": "errors",
    "Predictor": "device.predictor",
    "evaluate": "evaluation.evaluate",
    "explain": "evaluation.activation_maps",
    "export_run": "export",
    "load_run": "runs.directory",
    "train": "pipeline",
    "tune_process": "training.runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
