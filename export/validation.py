"""Validation of each model file in its target runtime, and the schema and summary of an export's results."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np

from leaf_jax.concurrency import get_thread_count
from leaf_jax.device.predictor import Predictor
from leaf_jax.errors import LeafError
from leaf_jax.export.samples import SampleSequence
from leaf_jax.reporting.summary import RECOMMENDED_AGREEMENT, describe_phone_file

FLOAT_TOLERANCE = 1e-4
WITHHOLDING_AGREEMENT = 0.97  # a file with a lower agreement is withheld
LATENCY_REPEATS = 21
MAX_WORKERS = 4


class FileResult(TypedDict):
    """The entry in `ExportResult` of a model file that was built and validated."""

    bytes: int
    accuracy: float
    agreement: float  # the fraction of the samples on which it predicts JAX's label
    largest_difference: float  # between one of its probabilities and JAX's
    unsure: float  # the fraction of the validation images that it is unsure of
    latency_ms: float
    withheld: str | None  # why the file is not in the export directory
    float16_overflow: str | None  # the first operator that overflows float16
    float_layers: NotRequired[int]  # int8 files only: the convolutions that compute in float
    layers: NotRequired[int]  # int8 files only: all convolutions


class SkippedFileResult(TypedDict):
    """The entry of a model file that was not built."""

    bytes: None
    accuracy: None
    agreement: None
    largest_difference: None
    unsure: None
    latency_ms: None
    float16_overflow: None
    withheld: str


FileResults = dict[str, FileResult | SkippedFileResult]  # by file name


class HeadMetrics(TypedDict):
    """The head's results on the validation split."""

    photos: int  # the number of validation images
    augmented_views: int  # the number of augmented samples added to them
    temperature: float
    calibration_error_before: float
    calibration_error: float
    unsure_below: float
    unfamiliar: float  # the fraction of the validation images that are flagged as OOD


class ExportResult(HeadMetrics):
    """The `export` section of metrics.json."""

    files: FileResults
    drawn: bool  # whether the images are synthetic


@dataclass(frozen=True)
class Reference:
    """The inputs on which files are validated, and their expected outputs."""

    samples: SampleSequence  # the validation images, followed by any augmented samples
    probabilities: np.ndarray  # from JAX, for each sample
    targets: np.ndarray  # for each validation image


def validate_file(path: Path, reference: Reference) -> FileResult:
    """Run the model file at `path` in its runtime, and compare its outputs with `reference`."""
    samples, targets = reference.samples, reference.targets
    predictors = [Predictor(path, threads=1) for _ in range(min(get_thread_count(), MAX_WORKERS))]

    def predict_shard(predictor: Predictor, indices: np.ndarray) -> list[np.ndarray]:
        return [predictor.compute_probabilities(samples[index]) for index in indices]

    with ThreadPoolExecutor(len(predictors)) as pool:
        shards = pool.map(predict_shard, predictors, np.array_split(np.arange(len(samples)), len(predictors)))
        probabilities = np.stack([vector for shard in shards for vector in shard])
    unaugmented = probabilities[: len(targets)]
    return {
        "bytes": path.stat().st_size,
        "accuracy": float((unaugmented.argmax(1) == targets).mean()),
        "agreement": float((probabilities.argmax(1) == reference.probabilities.argmax(1)).mean()),
        "largest_difference": float(np.abs(probabilities - reference.probabilities).max()),
        "unsure": float((unaugmented.max(1) < predictors[0].info.unsure_below).mean()),
        "latency_ms": measure_latency_ms(predictors[0], samples[0]),
        "withheld": None,
        "float16_overflow": None,
    }


def check_float_tolerance(name: str, result: FileResult) -> FileResult:
    """Return the `result` of the float32 file `name`, or raise `LeafError` if it exceeds `FLOAT_TOLERANCE`."""
    if not (difference := result["largest_difference"]) <= FLOAT_TOLERANCE:
        raise LeafError(
            f"{name} differs from the trained network by {difference:.2g} (tolerance {FLOAT_TOLERANCE:g}), so nothing "
            "was exported. An undertrained network with a small input can amplify rounding errors that far: raise "
            "--epochs or --size. Otherwise install the versions that leaf-jax requires, and check any custom layer."
        )
    return result


def apply_agreement_threshold(result: FileResult) -> FileResult:
    """Mark the `result` of a quantized file as withheld if its agreement is under `WITHHOLDING_AGREEMENT`."""
    if result["agreement"] >= WITHHOLDING_AGREEMENT:
        return result
    reason = f"its agreement with the trained network is {result['agreement']:.1%}, under {WITHHOLDING_AGREEMENT:.0%}"
    return result | {"withheld": reason}


def make_skipped_result(reason: str) -> SkippedFileResult:
    """Make the result of a file that was not built, because of `reason`."""
    return cast(SkippedFileResult, dict.fromkeys(SkippedFileResult.__annotations__) | {"withheld": reason})


def measure_latency_ms(predictor: Predictor, image: np.ndarray) -> float:
    """Measure the median wall time of `predictor` on `image`, in milliseconds."""
    timestamps = [time.perf_counter()]
    for _ in range(LATENCY_REPEATS):
        predictor.compute_probabilities(image)
        timestamps.append(time.perf_counter())
    return round(1000 * float(np.median(np.diff(timestamps))), 2)


def format_summary(result: ExportResult) -> str:
    """Format an export's `result` as a table for the terminal."""
    augmented = f" and {result['augmented_views']} augmented samples" if result["augmented_views"] else ""
    lines = [
        f"{'file':18} {'size':>10} {'accuracy':>9} {'agreement':>10} {'latency':>9}",
        *(_format_row(name, file_result) for name, file_result in result["files"].items()),
        f"Agreement is with JAX's label, on {result['photos']} validation images{augmented}. Latency is on one thread.",
        f"Temperature scaling (T = {result['temperature']:.2f}) changes the calibration error from "
        f"{result['calibration_error_before']:.3f} to {result['calibration_error']:.3f}. "
        f"{result['unfamiliar']:.1%} of the validation images are flagged as out-of-distribution.",
        describe_phone_file(result["files"]),
        *(["The images are synthetic, so this accuracy is no result."] if result["drawn"] else []),
    ]
    return "\n".join(lines)


def _format_row(name: str, result: FileResult | SkippedFileResult) -> str:
    if result["bytes"] is None or result["withheld"]:
        return f"{name:18} withheld: {result['withheld']}"
    size, latency = f"{result['bytes'] / 1000:,.0f} kB", f"{result['latency_ms']:.1f} ms"
    row = f"{name:18} {size:>10} {result['accuracy']:9.1%} {result['agreement']:10.1%} {latency:>9}"
    if result.get("float_layers"):
        row += f"  {result['float_layers']} of {result['layers']} convolutions compute in float"
    if result["float16_overflow"]:
        row += f"  CPU only: {result['float16_overflow']}"
    return row + (f"  (under {RECOMMENDED_AGREEMENT:.0%})" if result["agreement"] < RECOMMENDED_AGREEMENT else "")
