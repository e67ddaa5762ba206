"""The driver of an export. Files are staged, and reach the run's `export` directory only after every validation."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from scipy.special import softmax

from leaf_jax.data.synthetic import render_cure_frame, render_leaf
from leaf_jax.device.calibration import Calibration
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.confidence import compute_calibration_error
from leaf_jax.evaluation.predictors import build_model_info, compute_unsure_threshold
from leaf_jax.export import validation
from leaf_jax.export.bundle import BUNDLE_FILE, REQUIREMENTS_FILE, write_bundle
from leaf_jax.export.conversion import convert_network
from leaf_jax.export.head import Head, compute_head_inputs, fit_head
from leaf_jax.export.ir.graph import Graph
from leaf_jax.export.ir.passes import tile_head_averages
from leaf_jax.export.onnx.serialization import serialize_onnx
from leaf_jax.export.ood import compute_ood_score
from leaf_jax.export.quantization.int8 import LITERT, ONNX_RUNTIME, Runtime, count_float_layers, list_convolutions
from leaf_jax.export.quantization.search import MAX_FLOAT_FRACTION, PrecisionSearch, compute_margins
from leaf_jax.export.quantization.weights import convert_weights_to_float16
from leaf_jax.export.samples import SampleSequence, select_balanced_indices
from leaf_jax.export.tflite.colour import build_correction_graph, invert_calibration
from leaf_jax.export.tflite.float16 import fit_float16_range
from leaf_jax.export.tflite.metadata import LABELS_FILE, format_labels, serialize_tflite_with_metadata
from leaf_jax.export.validation import ExportResult, FileResult, HeadMetrics, Reference, SkippedFileResult
from leaf_jax.reporting.summary import RECOMMENDED_AGREEMENT
from leaf_jax.runs.directory import Run, update_metrics
from leaf_jax.storage import write_atomically, write_versioned

logger = logging.getLogger(__name__)

EXPORT_DIRECTORY, STAGING_DIRECTORY = "export", ".export.partial"
ONNX_FILES = ONNX, ONNX_INT8 = "model.onnx", "model.int8.onnx"
TFLITE_FILES = TFLITE, TFLITE_FLOAT16, TFLITE_INT8 = "model.tflite", "model.fp16.tflite", "model.int8.tflite"
MODEL_FILES = (*ONNX_FILES, *TFLITE_FILES)
TEST_IMAGE_FILE, TEST_SCORES_FILE, LICENCE_FILE = "test_picture.png", "test_scores.json", "LICENCE.txt"
AUXILIARY_FILES = LABELS_FILE, TEST_IMAGE_FILE, TEST_SCORES_FILE, LICENCE_FILE, BUNDLE_FILE, REQUIREMENTS_FILE
TEST_SCORES_VERSION = 1
TRAINING_IMAGE_COUNT, TRAINING_SAMPLE_COUNT, MIN_VALIDATION_SAMPLES = 256, 448, 500
OOD_BRIGHTNESS, OOD_NOISE = 0.25, 0.03  # variation in exposure and sensor noise that must count as in-distribution
MAX_QUANTIZED_PARAMETERS = 10_000_000  # larger networks are baselines, and are not deployed


@dataclass(frozen=True)
class _FittedHead:
    """The head, and the by-products of fitting it that later stages need."""

    head: Head
    reference: Reference
    training: SampleSequence
    validation_margins: np.ndarray
    metrics: HeadMetrics


@dataclass(frozen=True)
class _ModelWriter:
    """Writes the files of one backend, and validates each."""

    directory: Path
    serialize: Callable[[Graph], bytes]
    reference: Reference
    runtime: Runtime
    correction: Graph | None = None  # a colour correction that precedes the network

    def write_float32(self, name: str, graph: Graph) -> FileResult:
        return validation.check_float_tolerance(name, self._write_graph(name, tile_head_averages(graph)))

    def write_float16(self, name: str, graph: Graph) -> FileResult:
        """This file targets GPU delegates, so it is withheld if it overflows float16."""
        result = self._write_graph(name, convert_weights_to_float16(graph))
        overflow = result["float16_overflow"]
        return result | {"withheld": overflow} if overflow else validation.apply_agreement_threshold(result)

    def write_int8(self, name: str, search: PrecisionSearch) -> FileResult | SkippedFileResult:
        """Keep the first candidate that reaches `RECOMMENDED_AGREEMENT`, or else the last."""
        result = None
        try:
            for graph in search.generate_candidates(self.runtime):
                result = self._write_graph(name, graph)
                result |= {"float_layers": count_float_layers(graph), "layers": len(list_convolutions(graph))}
                if result["agreement"] >= RECOMMENDED_AGREEMENT:
                    break
        except (LeafError, RuntimeError) as error:  # runtimes reject some extreme scales; the float files are valid
            cause = " ".join(str(error).split())[-160:]
            return validation.make_skipped_result(f"the runtime could not load it ({cause})")
        if result is None:
            return validation.make_skipped_result(f"over {MAX_FLOAT_FRACTION:.0%} of its convolutions need float")
        return validation.apply_agreement_threshold(result)

    def _write_graph(self, name: str, graph: Graph) -> FileResult:
        graph = self.correction.append_graph(graph) if self.correction else graph
        overflow = None
        if self.runtime is LITERT:  # the ONNX files run in float32, on a CPU
            graph, overflow = fit_float16_range(graph, self.reference.samples)
        (self.directory / name).write_bytes(self.serialize(graph))
        return validation.validate_file(self.directory / name, self.reference) | {"float16_overflow": overflow}


def export_run(run: Run, calibration: Calibration | None = None, float_only: bool = False) -> ExportResult:
    """Write a run's model files and barn bundle into its `export` directory.

    Args:
        run: A trained run.
        calibration: The colour calibration to embed in the TFLite files. The ONNX files omit it, so that they serve
            any calibrated camera.
        float_only: Whether to skip the float16 and int8 files.

    Returns:
        The results, which are also saved as the `export` section of the run's metrics.json.

    Raises:
        LeafError: If the network cannot be converted, or a float32 file differs from it. An earlier export is kept.
    """
    if calibration is not None and not run.config.calibrated:
        raise LeafError(f"{run.folder} was trained on uncorrected images. Omit the calibration.")
    logger.info("Exporting %s.", run.folder)
    fitted, staging = _fit_run_head(run), run.folder / STAGING_DIRECTORY
    shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
    staging.mkdir()
    try:
        info = build_model_info(run)
        files = _write_models(run, info, fitted, calibration, float_only, staging)
        for name in (name for name in files if files[name]["withheld"]):
            (staging / name).unlink(missing_ok=True)
        _write_auxiliary_files(staging, info, [name for name in MODEL_FILES if (staging / name).exists()])
        write_bundle(staging / ONNX, staging)
        _publish_files(staging, run.folder / EXPORT_DIRECTORY)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    result: ExportResult = {
        "files": {name: files[name] for name in MODEL_FILES},
        **fitted.metrics,
        "drawn": info.synthetic,
    }
    update_metrics(run.folder, export=result)
    logger.info("%s", validation.format_summary(result))
    return result


def _fit_run_head(run: Run) -> _FittedHead:
    manifest, images, augmentation = run.index, run.dataset().images, run.config.recipe.augmentation
    indices, all_targets = manifest.get_indices("validation"), manifest.get_targets()
    targets, image_count = all_targets[indices], len(indices)
    training_indices = select_balanced_indices(manifest.get_indices("train"), all_targets, TRAINING_IMAGE_COUNT)
    training = SampleSequence(images, training_indices, augmentation, TRAINING_SAMPLE_COUNT)
    held_out = SampleSequence(images, indices, augmentation, MIN_VALIDATION_SAMPLES)
    # For the OOD fit only: noise that the network was not trained on would overstate the quantization error.
    ood_augmentation = replace(augmentation, brightness=OOD_BRIGHTNESS, noise=OOD_NOISE, noise_share=1.0)
    run_network = partial(compute_head_inputs, run.config.network, run.variables)
    logits, features = run_network(held_out)
    if not np.isfinite(logits).all():
        raise LeafError(f"The network in {run.folder} gives non-finite logits on the validation split. Train it again.")
    head = fit_head(run_network(replace(training, augmentation=ood_augmentation)), (logits, features), targets)
    reference = Reference(held_out, np.asarray(head(logits, features)), targets)
    correct = logits[:image_count].argmax(1) == targets
    metrics: HeadMetrics = {
        "photos": image_count,
        "augmented_views": len(held_out) - image_count,
        "temperature": head.temperature,
        "calibration_error_before": compute_calibration_error(softmax(logits[:image_count], 1).max(1), correct),
        "calibration_error": compute_calibration_error(reference.probabilities[:image_count].max(1), correct),
        "unsure_below": compute_unsure_threshold(len(manifest.labels)),
        "unfamiliar": float((np.asarray(compute_ood_score(head.gaussians, features))[:image_count] > 1).mean()),
    }
    return _FittedHead(head, reference, training, compute_margins(logits) / head.temperature, metrics)


def _write_models(
    run: Run, info: ModelInfo, fitted: _FittedHead, calibration: Calibration | None, float_only: bool, directory: Path
) -> validation.FileResults:
    graph = convert_network(run.config.network, run.variables, info.size, fitted.head)
    onnx = _ModelWriter(directory, partial(serialize_onnx, info=info), fitted.reference, ONNX_RUNTIME)
    tflite = _build_tflite_writer(run, info, fitted, calibration, directory)
    results: validation.FileResults = {ONNX: onnx.write_float32(ONNX, graph)}
    if tflite:
        results[TFLITE] = tflite.write_float32(TFLITE, graph)
    else:
        reason = "it needs the phone camera's colour calibration: export with --calibration FILE"
        results |= {name: validation.make_skipped_result(reason) for name in TFLITE_FILES}
    if float_only or sum(map(np.size, jax.tree.leaves(run.variables["params"]))) > MAX_QUANTIZED_PARAMETERS:
        reason = "only float32 was requested" if float_only else "the network has over 10 M parameters"
        return {name: validation.make_skipped_result(reason) for name in MODEL_FILES} | results
    search = PrecisionSearch(graph, fitted.training, fitted.validation_margins)
    results[ONNX_INT8] = onnx.write_int8(ONNX_INT8, search)
    if tflite:
        results[TFLITE_FLOAT16] = tflite.write_float16(TFLITE_FLOAT16, graph)
        results[TFLITE_INT8] = tflite.write_int8(TFLITE_INT8, search)
    return results


def _build_tflite_writer(
    run: Run, info: ModelInfo, fitted: _FittedHead, calibration: Calibration | None, directory: Path
) -> _ModelWriter | None:
    """Return None if the run needs a colour calibration and `calibration` is None."""
    if calibration is None:
        serialize = partial(serialize_tflite_with_metadata, info=info)
        return None if info.needs_calibration else _ModelWriter(directory, serialize, fitted.reference, LITERT)
    # Validate on the images as that camera would have recorded them.
    uncorrected = fitted.reference.samples.map_images(invert_calibration(calibration).apply)
    head_inputs = compute_head_inputs(run.config.network, run.variables, uncorrected.map_images(calibration.apply))
    reference = replace(fitted.reference, samples=uncorrected, probabilities=np.asarray(fitted.head(*head_inputs)))
    serialize = partial(serialize_tflite_with_metadata, info=replace(info, baked_calibration=calibration.matrix))
    return _ModelWriter(directory, serialize, reference, LITERT, build_correction_graph(calibration, info.size))


def _write_auxiliary_files(directory: Path, info: ModelInfo, model_files: list[str]) -> None:
    """Write the labels, a test image with the expected scores of each of `model_files`, and the weights' licence."""
    (directory / LABELS_FILE).write_bytes(format_labels(info.labels).encode())
    # Synthetic, so that no user image is distributed with a model; at the model's size, so that it needs no resizing.
    image = render_cure_frame(0.35, 0, info.size) if info.ordered else render_leaf(1, 1, 0, info.size)
    Image.fromarray(image).save(directory / TEST_IMAGE_FILE)
    scores = {
        name: Predictor(directory / name, threads=1).compute_probabilities(image).tolist() for name in model_files
    }
    fields = {"picture": TEST_IMAGE_FILE, "labels": info.labels, "unsure_below": info.unsure_below, "scores": scores}
    write_versioned(directory / TEST_SCORES_FILE, fields, TEST_SCORES_VERSION)
    if info.licence:
        notice = f"These models derive from pretrained weights, whose terms still apply:\n\n{info.licence}\n"
        (directory / LICENCE_FILE).write_bytes(notice.encode())


def _publish_files(staging: Path, directory: Path) -> None:
    """Replace each exported file atomically, and delete those that are now withheld.

    `directory` is not replaced as a whole, because it may also hold the user's files.
    """
    directory.mkdir(exist_ok=True)
    for name in (*MODEL_FILES, *AUXILIARY_FILES):
        if (staging / name).exists():
            write_atomically(directory / name, (staging / name).read_bytes())
        else:
            (directory / name).unlink(missing_ok=True)
