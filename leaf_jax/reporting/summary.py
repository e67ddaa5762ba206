"""The summary at the top of a report: the accuracy, the weakest class, the file to deploy, and any warnings."""

from collections.abc import Mapping, Sequence
from typing import Any

from leaf_jax.data.manifest import Manifest, Split, format_relative_path
from leaf_jax.evaluation.metrics import Scores, format_count
from leaf_jax.evaluation.statistics import MIN_GROUP_COUNT
from leaf_jax.reporting.page import SYNTHETIC_DATA_WARNING, Finding

RECOMMENDED_AGREEMENT = 0.99  # the fraction of the trained network's predictions that a recommended file must match
# In order of preference. The first runs on a CPU and on a GPU delegate, and nearly every run has it; int8 depends on
# the run, and is not always faster.
PHONE_FILES = ("model.fp16.tflite", "model.tflite")
BARN_FILE = "model.onnx"
MAX_ACCURACY_GAP = 0.1  # between validation and test


def build_findings(
    split: Split, scores: Scores, labels: Sequence[str], export: Mapping[str, Any] | None
) -> list[Finding]:
    """Build a report's headline results.

    Args:
        split: The reported split.
        scores: Its metrics.
        labels: The display names of the classes.
        export: The `export` section of `metrics.json`, if there is one.

    Returns:
        The accuracy, the weakest class and the file to deploy.
    """
    low, high = scores["interval"]
    images, groups = format_count(scores["count"], f"{split} image"), format_count(scores["groups"], "group")
    interval = f"95% interval {low:.1%} to {high:.1%}, from {images} in {groups}."
    return [
        Finding(f"{split.capitalize()} accuracy", f"{scores['accuracy']:.1%}", interval),
        Finding("Weakest class", *_describe_weakest_class(scores, labels)),
        Finding("File to deploy", *_describe_deployment(export)),
    ]


def list_warnings(manifest: Manifest, split: Split, scores: Scores, labels: Sequence[str]) -> list[str]:
    """List the reasons to distrust the `scores` on `split` of `manifest`. `labels` are the classes' display names."""
    warnings = [SYNTHETIC_DATA_WARNING] if manifest.synthetic else []
    if split != "test":
        warnings.append("There is no test split. The validation images selected the epoch, so these scores are biased.")
    if scores["groups"] < MIN_GROUP_COUNT:
        warnings.append(
            f"The {split} images come from only {format_count(scores['groups'], 'group')} (a run, plant or burst), "
            "too few to estimate the accuracy on a new one. Add more, or cross-validate with --folds."
        )
    if absent := [label for label, one in zip(labels, scores["per_class"].values(), strict=True) if not one["count"]]:
        warnings.append(f"Not scored, for lack of {split} images: {', '.join(absent)}.")
    return warnings


def recommend_phone_file(files: Mapping[str, Any]) -> str | None:
    """Choose the file to copy into an app. The report and the export's summary both name this one.

    Args:
        files: The `files` of an export's results: each file's record, by name.

    Returns:
        The first of `PHONE_FILES` that passed its checks, or None.
    """
    return next((name for name in PHONE_FILES if _is_deployable(files, name)), None)


def describe_phone_file(files: Mapping[str, Any]) -> str:
    """Describe the choice of `recommend_phone_file` among `files`, in one sentence."""
    if not (name := recommend_phone_file(files)):
        return "There is no file for a phone; the export table says why."
    restriction = ", on the CPU only: it overflows in float16" if files[name].get("float16_overflow") else ""
    return f"For a phone: {name} ({files[name]['bytes'] / 1e6:.2f} MB){restriction}."


def _is_deployable(files: Mapping[str, Any], name: str) -> bool:
    return name in files and not files[name]["withheld"] and files[name]["agreement"] >= RECOMMENDED_AGREEMENT


def _describe_deployment(export: Mapping[str, Any] | None) -> tuple[str, str]:
    if not export:
        return "Not exported", "leaf-jax export RUN writes and validates the files."
    files = export["files"]
    barn_file = BARN_FILE if _is_deployable(files, BARN_FILE) else None
    if not (name := recommend_phone_file(files) or barn_file):
        return "None", "No file passed its checks. The export table says why."
    return name, describe_phone_file(files) + (f" For a computer or a barn: {barn_file}." if barn_file else "")


def _describe_weakest_class(scores: Scores, labels: Sequence[str]) -> tuple[str, str]:
    matrix = scores["confusion"]
    recalls = {index: row[index] / sum(row) for index, row in enumerate(matrix) if sum(row) > row[index]}
    if not recalls:
        return "No errors", f"All {format_count(scores['count'], 'prediction')} were correct."
    index = min(recalls, key=recalls.__getitem__)
    row = matrix[index]
    confused = labels[max((other for other in range(len(row)) if other != index), key=row.__getitem__)]
    return labels[index], f"{row[index]} of {sum(row)} correct ({recalls[index]:.0%}). Most confused with {confused}."


def describe_split_problems(manifest: Manifest, metrics: Mapping[str, Any]) -> list[str]:
    """Warn of images that are in no split, and of a wide gap between validation and test accuracy.

    Args:
        manifest: The run's images, with their splits.
        metrics: The run's `metrics.json`.

    Returns:
        A sentence or two for each problem.
    """
    problems = []
    if excluded := [record for record in manifest.records if not record.split]:
        problems.append(
            f"Excluded from training and scoring: {format_count(len(excluded), 'image')}, such as "
            f"{format_relative_path(excluded[0].path, manifest.root)}. They would leak from one split into another, "
            "or a study excluded them. In photos.json, their key 'side' is null."
        )
    validation, test = metrics.get("validation"), metrics.get("test")
    if validation and test:
        gap = abs(validation["accuracy"] - test["accuracy"])
        lower, upper = sorted((validation["interval"], test["interval"]))
        if gap >= MAX_ACCURACY_GAP or lower[1] < upper[0]:
            problems.append(
                f"Validation accuracy ({validation['accuracy']:.1%}) and test accuracy ({test['accuracy']:.1%}) differ "
                f"by {100 * gap:.0f} points, so accuracy depends on which groups are held out. Trust neither figure "
                "alone: cross-validate with --folds."
            )
    return problems
