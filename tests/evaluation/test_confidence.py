import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve

from leaf_jax.evaluation.confidence import compute_calibration_error, compute_reliability_curve, fit_temperature


def sample_logits(seed, count=200, classes=4):
    """Return perfectly calibrated logits, and targets sampled from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_the_temperature_is_recovered(temperature):
    logits, targets = sample_logits(0, 5000)
    assert fit_temperature(temperature * logits, targets) == pytest.approx(temperature, rel=0.06)


@pytest.mark.parametrize("count", [1, 5, 100])
def test_a_perfect_validation_split_does_not_give_full_confidence(count):
    targets = np.arange(count) % 3
    logits = 2.0 * np.eye(3)[targets]
    confidence = softmax(logits / fit_temperature(logits, targets), 1).max()
    assert 0.66 < confidence <= max((count + 1) / (count + 2), softmax(logits, 1).max())


def test_reliability_matches_scikit_learn():
    logits, targets = sample_logits(1, 1000)
    confidence, correct = softmax(logits, 1).max(1), logits.argmax(1) == targets
    mean_confidence, accuracy, _ = compute_reliability_curve(confidence, correct)
    np.testing.assert_allclose(
        (accuracy, mean_confidence), calibration_curve(correct, confidence, n_bins=10, strategy="uniform")
    )
    assert compute_calibration_error(np.array([0.95, 0.95, 0.55]), np.array([True, False, True])) == pytest.approx(0.45)
