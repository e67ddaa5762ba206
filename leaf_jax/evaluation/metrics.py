"""Classification metrics from predicted probabilities."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Int
from sklearn.metrics import average_precision_score, confusion_matrix, precision_recall_fscore_support

from leaf_jax.errors import LeafError
from leaf_jax.evaluation.confidence import compute_calibration_error
from leaf_jax.evaluation.statistics import Groups, compute_accuracy_interval, encode_groups

Targets = Int[np.ndarray, " images"]
Probabilities = Float[np.ndarray, "images classes"]


class ClassScores(TypedDict):
    """One class against the rest. The metrics are None if `count` is 0."""

    count: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: float | None


class Scores(TypedDict):
    """The `validation` and `test` sections of `metrics.json`. Metrics are from 0 to 1."""

    count: int  # of images
    accuracy: float
    interval: list[float]  # the 95% confidence interval of the accuracy
    groups: int
    precision: float  # this and the next three are macro averages over the classes that have images
    recall: float
    f1: float
    mean_average_precision: float
    calibration_error: float
    per_class: dict[str, ClassScores]
    confusion: list[list[int]]  # [true class][predicted class]


def compute_scores(
    labels: Sequence[str], targets: Targets, probabilities: Probabilities, groups: Groups = None
) -> Scores:
    """Compute the classification metrics.

    Args:
        labels: The class names, in the order of the model's outputs.
        targets: The true class index of each image.
        probabilities: The model's outputs.
        groups: The group id of each image, for the confidence interval.

    Returns:
        The metrics, as JSON-serializable values.
    """
    targets, probabilities = np.asarray(targets), np.asarray(probabilities)
    if not len(targets):
        raise LeafError("There are no labelled images to score.")
    if not np.isfinite(probabilities).all():
        raise LeafError("The model's outputs are non-finite, so its training diverged. Lower --learning-rate.")
    predicted, classes = probabilities.argmax(1), np.arange(len(labels))
    correct = predicted == targets
    *metrics, counts = precision_recall_fscore_support(
        targets, predicted, labels=classes, average=None, zero_division=0
    )
    average_precisions = [
        average_precision_score(targets == index, probabilities[:, index]) if counts[index] else 0 for index in classes
    ]
    by_class = np.stack([*metrics, average_precisions], 1)
    precision, recall, f1, mean_average_precision = (float(column[counts > 0].mean()) for column in by_class.T)
    return Scores(
        count=len(targets),
        accuracy=float(correct.mean()),
        interval=list(compute_accuracy_interval(correct, groups)),
        groups=int(encode_groups(groups, len(targets)).max()) + 1,
        precision=precision,
        recall=recall,
        f1=f1,
        mean_average_precision=mean_average_precision,
        calibration_error=compute_calibration_error(probabilities.max(1), correct),
        per_class={label: _build_class_scores(counts[index], by_class[index]) for index, label in enumerate(labels)},
        confusion=confusion_matrix(targets, predicted, labels=classes).tolist(),
    )


def _build_class_scores(count: int, metrics: np.ndarray) -> ClassScores:
    precision, recall, f1, average_precision = metrics.tolist() if count else [None] * 4
    return ClassScores(count=int(count), precision=precision, recall=recall, f1=f1, average_precision=average_precision)


def format_accuracy(scores: Scores) -> str:
    """Format the accuracy in `scores`: `96.3% (95% interval 92.9% to 98.4%) on 217 images in 200 groups`."""
    low, high = scores["interval"]
    images, groups = format_count(scores["count"], "image"), format_count(scores["groups"], "group")
    return f"{scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) on {images} in {groups}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
