"""Detect unusable frames: dark, glaring, blurred or out of distribution."""

from typing import Literal

import numpy as np

QualityIssue = Literal["blurred", "dark", "glare"]

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
DARK_LEVEL, DARK_FRACTION = 32, 0.95
GLARE_LEVEL, GLARE_FRACTION = 235, 0.2
OVEREXPOSED_LEVEL, OVEREXPOSED_FRACTION = 170, 0.99
BACKDROP_LEVEL, BACKDROP_FRACTION = 200, 0.9
MIN_SHARPNESS = 0.45
ROUNDING_VARIANCE = float(LUMA @ LUMA) / 12  # what 8-bit channels add to the luma


def find_quality_issue(image: np.ndarray) -> QualityIssue | None:
    """Return the quality issue, if any, of the uint8 [H, W, 3] `image`, which has the network's input size."""
    luma = image @ LUMA
    if np.mean(luma < DARK_LEVEL) > DARK_FRACTION:
        return "dark"
    is_overexposed = np.mean(luma > OVEREXPOSED_LEVEL) > OVEREXPOSED_FRACTION
    if is_overexposed or (np.mean(luma > GLARE_LEVEL) > GLARE_FRACTION and not _has_white_backdrop(image)):
        return "glare"
    return "blurred" if min(_compute_sharpness(luma), _compute_sharpness(luma.T)) < MIN_SHARPNESS else None


def is_out_of_distribution(probabilities: np.ndarray, unsure_below: float) -> bool:
    """Whether `probabilities` are near uniform and all below `unsure_below`: an export's output for an OOD image.

    Probability that is divided between two states does not count, since it is still evidence.
    """
    return bool(probabilities.max() < unsure_below and probabilities.min() > 0.5 / len(probabilities))


def _compute_sharpness(luma: np.ndarray) -> float:
    """RMS second difference over RMS first difference, along rows.

    An edge blurred by a Gaussian of σ pixels gives about 0.7 / σ whatever its contrast, so a brown leaf in a dim barn
    scores like a green one. A sharp image gives about 1, and a featureless one 0.
    """
    gradient = np.diff(luma)
    curvature = np.mean(np.square(np.diff(gradient))) - 6 * ROUNDING_VARIANCE
    return float(np.sqrt(max(curvature, 0) / (np.mean(np.square(gradient)) + 1)))


def _has_white_backdrop(image: np.ndarray) -> bool:
    """A backdrop surrounds its subject, which a lamp's reflection does not."""
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]).min(axis=1)
    return bool(np.mean(border > BACKDROP_LEVEL) > BACKDROP_FRACTION)
