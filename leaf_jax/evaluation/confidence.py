"""Confidence calibration: temperature scaling, the reliability curve and the expected calibration error."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

BIN_COUNT = 10
TEMPERATURE_BOUNDS = (0.1, 20.0)


def fit_temperature(logits: Float[np.ndarray, "images classes"], targets: Int[np.ndarray, " images"]) -> float:
    """Fit the temperature T that minimizes the cross-entropy of softmax(logits / T).

    Maximum likelihood drives T to 0 when every prediction is correct. So, as in Platt scaling, the targets of N images
    are smoothed to (N + 1) / (N + 2), and a standard normal prior on log T keeps T near 1 while N is small.

    Args:
        logits: The network's outputs on validation images.
        targets: The true class indices.

    Returns:
        T, or 1 if `logits` is empty, non-finite or has one class.
    """
    logits = np.asarray(logits, np.float64)
    image_count, class_count = logits.shape
    if not image_count or class_count < 2 or not np.isfinite(logits).all():
        return 1.0
    soft_targets = np.full(logits.shape, 1 / ((image_count + 2) * (class_count - 1)))
    soft_targets[np.arange(image_count), targets] = (image_count + 1) / (image_count + 2)

    def compute_loss(log_temperature: float) -> float:
        return -(soft_targets * log_softmax(logits / np.exp(log_temperature), axis=1)).sum() + log_temperature**2 / 2

    return float(np.exp(minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS), method="bounded").x))


def compute_reliability_curve(
    confidence: Float[np.ndarray, " images"], correct: Bool[np.ndarray, " images"]
) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, " bins"], Int[np.ndarray, " bins"]]:
    """Bin predictions by confidence, in `BIN_COUNT` bins of equal width.

    Args:
        confidence: The highest probability of each prediction.
        correct: Whether each prediction is correct.

    Returns:
        The mean confidence, accuracy and image count of each non-empty bin.
    """
    bins = np.searchsorted(np.linspace(0, 1, BIN_COUNT + 1)[1:-1], confidence)
    used, counts = np.unique(bins, return_counts=True)
    return np.bincount(bins, confidence)[used] / counts, np.bincount(bins, correct)[used] / counts, counts


def compute_calibration_error(confidence: Float[np.ndarray, " images"], correct: Bool[np.ndarray, " images"]) -> float:
    """Compute the expected calibration error (ECE): the mean gap between `confidence` and `correct`, over the bins."""
    mean_confidence, accuracy, counts = compute_reliability_curve(confidence, correct)
    return float(np.average(np.abs(mean_confidence - accuracy), weights=counts))
