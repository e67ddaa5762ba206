"""Load an exported model in ONNX Runtime or LiteRT, and classify image files with it."""

import io
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from leaf_jax.concurrency import map_in_threads
from leaf_jax.device.calibration import Calibration, find_calibration, load_calibration, select_calibration
from leaf_jax.device.model_info import ONNX_KEY, TFLITE_MEMBER, ModelInfo
from leaf_jax.device.photo import read_photo
from leaf_jax.device.schema import Key
from leaf_jax.errors import LeafError, suppress_stderr

BUNDLED_MODEL = "model.onnx"  # inside barn.pyz
RUN_MODEL = Path("export", "model.onnx")
MODEL_SUFFIXES = (".onnx", ".tflite", ".pyz")
SYNTHETIC_MODEL_WARNING = "This model was trained on synthetic images. Its predictions say nothing about real leaves."

Network = Callable[[np.ndarray], np.ndarray]  # uint8 [1, S, S, 3] → float32 [1, K]; safe to call from several threads


def is_model_path(path: Path) -> bool:
    """Whether `path` has a model file's suffix, or is a directory with an exported model."""
    return path.suffix.lower() in MODEL_SUFFIXES or (path / RUN_MODEL).is_file() or (path / RUN_MODEL.name).is_file()


def resolve_model_file(model: Path) -> Path:
    """Return `model` itself, or its ONNX export if it is a run directory."""
    if model.is_dir():
        for file in (model / RUN_MODEL, model / RUN_MODEL.name):
            if file.is_file():
                return file
        raise LeafError(f"{model} contains no {RUN_MODEL}. If it is a run, export it first: leaf-jax export {model}")
    if not model.exists():
        raise LeafError(f"{model} does not exist. Pass an .onnx file, a .tflite file or a run directory.")
    if model.suffix.lower() not in MODEL_SUFFIXES:
        raise LeafError(f"{model} is not a model. Pass an .onnx file, a .tflite file or a run directory.")
    return model


def open_network(file: Path, threads: int | None) -> tuple[Network, ModelInfo]:
    """Load `file` in its runtime with `threads` intra-op threads, and return the network and its metadata."""
    content, suffix = file.read_bytes(), file.suffix.lower()
    if suffix == ".tflite":
        return _open_tflite(content, file, threads)
    return _open_onnx(_read_zip_member(content, BUNDLED_MODEL, file) if suffix == ".pyz" else content, file, threads)


def _open_onnx(content: bytes, file: Path, threads: int | None) -> tuple[Network, ModelInfo]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for a host program that imported onnxruntime before leaf_jax
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # leave the cores to image decoding
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise _build_load_error(file, "onnxruntime", error) from error
    metadata = session.get_modelmeta().custom_metadata_map.get(ONNX_KEY)
    if metadata is None:
        raise LeafError(f"{file} was not written by leaf-jax, so its labels are unknown. Use `leaf-jax export`.")
    input_id, output_id = session.get_inputs()[0].name, session.get_outputs()[0].name
    return lambda batch: session.run([output_id], {input_id: batch})[0], ModelInfo.from_json(metadata, file)


def _open_tflite(content: bytes, file: Path, threads: int | None) -> tuple[Network, ModelInfo]:
    info = ModelInfo.from_json(_read_zip_member(content, TFLITE_MEMBER, file), file)
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        raise LeafError(f"{file} needs LiteRT. Install ai-edge-litert, or use the .onnx file.") from error
    try:
        with suppress_stderr():  # LiteRT logs its delegate
            interpreter = Interpreter(model_content=content, num_threads=threads)
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise _build_load_error(file, "ai-edge-litert", error) from error
    input_id, output_id = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    lock = threading.Lock()

    def run_network(batch: np.ndarray) -> np.ndarray:
        with lock:
            interpreter.set_tensor(input_id, batch)
            interpreter.invoke()
            return np.asarray(interpreter.get_tensor(output_id))

    return run_network, info


def _read_zip_member(content: bytes, name: str, file: Path) -> bytes:
    try:
        return zipfile.ZipFile(io.BytesIO(content)).read(name)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise LeafError(f"{file} is truncated or was not written by leaf-jax. Copy or export it again.") from error


def _build_load_error(file: Path, runtime: str, error: Exception) -> LeafError:
    cause = " ".join(str(error).split())[-160:]
    return LeafError(f"{file} is truncated, damaged or too new for this {runtime} ({cause}). Copy it again or upgrade.")


@dataclass(frozen=True)
class Prediction:
    """The result for one image. `unsure` means that the highest probability is below the model's threshold."""

    path: Annotated[Path, Key("path")]
    label: Annotated[str, Key("label")]
    probabilities: Annotated[dict[str, float], Key("probabilities")]
    unsure: Annotated[bool, Key("unsure")]


@dataclass(frozen=True)
class Failure:
    """An image that could not be classified."""

    path: Annotated[Path, Key("path")]
    error: Annotated[str, Key("error")]


class Predictor:
    """An image classifier that needs no JAX.

    Args:
        model: An `.onnx` or `.tflite` file, or the directory of an exported run.
        calibration: A colour calibration or its path, used instead of each image's `calibration.json`.
        threads: The runtime's intra-op thread count, or None for its default.
    """

    def __init__(
        self, model: Path | str, calibration: Calibration | Path | str | None = None, threads: int | None = None
    ) -> None:
        file = resolve_model_file(Path(model))
        self._bind(*open_network(file, threads), file, calibration)

    @classmethod
    def from_network(
        cls, network: Network, info: ModelInfo, file: Path, calibration: Calibration | Path | str | None = None
    ) -> Predictor:
        """Wrap a network that is not an exported file.

        Args:
            network: Thread-safe function from uint8 images [1, S, S, 3] to float32 probabilities [1, K].
            info: The network's labels, input size and thresholds.
            file: Path that names the model in messages.
            calibration: As for the constructor.
        """
        predictor = cls.__new__(cls)
        predictor._bind(network, info, file, calibration)
        return predictor

    def _bind(
        self, network: Network, info: ModelInfo, file: Path, calibration: Calibration | Path | str | None
    ) -> None:
        self._network, self.info, self.file = network, info, file
        self._calibration = load_calibration(Path(calibration)) if isinstance(calibration, Path | str) else calibration
        if self._calibration is not None:
            self._select_calibration(self.file)  # reject a mismatch once, not for every image

    def _select_calibration(self, path: Path) -> Calibration | None:
        """The correction that the image at `path` needs before it enters the network."""
        baked = self.info.baked_calibration
        if baked is None:
            return select_calibration(self.file, self.info.needs_calibration, path, self._calibration)
        calibration = self._calibration or find_calibration(path)
        if calibration is not None and not np.allclose(calibration.matrix, baked, atol=1e-4):
            raise LeafError(
                f"{self.file} has another camera's colour calibration baked in. "
                "Export it with this camera's, or with none."
            )
        return None

    def correct_colour(self, image: np.ndarray, path: Path) -> np.ndarray:
        """Colour-correct the resized `image` from the file `path`, if the model needs it."""
        calibration = self._select_calibration(path)
        return image if calibration is None else calibration.apply(image)

    def compute_probabilities(self, image: np.ndarray) -> np.ndarray:
        """Run the network on the uint8 [S, S, 3] `image`, without preprocessing. Returns float32 [K]."""
        shape = (self.info.size, self.info.size, 3)
        if image.shape != shape or image.dtype != np.uint8:
            raise LeafError(f"The model takes a uint8 image of shape {shape}, not {image.dtype} {image.shape}.")
        return self._network(np.ascontiguousarray(image[None]))[0]

    def predict(self, path: Path | str) -> Prediction:
        """Classify the image file at `path`."""
        path, labels = Path(path), self.info.labels
        scores = self.compute_probabilities(self.correct_colour(read_photo(path, self.info.size), path))
        by_label = dict(zip(labels, scores.tolist(), strict=True))
        return Prediction(path, labels[scores.argmax()], by_label, bool(scores.max() < self.info.unsure_below))

    def predict_all(self, paths: Iterable[Path]) -> Iterator[Prediction | Failure]:
        """Classify `paths` in order, on all cores and in bounded memory. Fastest with `threads=1`."""
        return map_in_threads(self._try_predict, paths)

    def _try_predict(self, path: Path) -> Prediction | Failure:
        try:
            return self.predict(path)
        except (LeafError, OSError) as error:
            return Failure(path, str(error))
