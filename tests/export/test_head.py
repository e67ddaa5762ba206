"""Temperature scaling and out-of-distribution detection."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.decomposition import PCA

from leaf_jax.device.photo import read_photo
from leaf_jax.device.predictor import Predictor
from leaf_jax.evaluation.predictors import compute_unsure_threshold
from leaf_jax.export import ood
from leaf_jax.export.head import Head
from leaf_jax.export.ood import compute_ood_score, fit_gaussians
from leaf_jax.runs.directory import read_metrics

RNG = np.random.default_rng(0)
MIXING = RNG.normal(0, 1, (16, 48))


def sample_features(count):
    return np.float32(RNG.normal(0, 1, (count, 16)) @ MIXING + RNG.normal(3, 1, (count, 48)))


GAUSSIANS = fit_gaussians([sample_features(400)], [sample_features(400)])


def test_distance_matches_probabilistic_pca(monkeypatch):
    monkeypatch.setattr(ood, "MIN_VARIANCE", 0)
    training, held_out = sample_features(400), sample_features(50)
    (gaussian,) = fit_gaussians([training], [held_out])
    pca = PCA(ood.MAX_COMPONENTS).fit(training * gaussian.gain)
    log_likelihoods = pca.score_samples(held_out * gaussian.gain)
    assert np.corrcoef(gaussian.compute_distance(held_out)[:, 0], log_likelihoods)[0, 1] < -0.99999


def test_in_distribution_features_score_below_one():
    assert compute_ood_score(GAUSSIANS, [sample_features(2000)]).max() < 1


def test_constant_features_give_finite_scores():
    features = [np.ones((50, 8), np.float32)]
    gaussians = fit_gaussians(features, features)
    assert compute_ood_score(gaussians, features).max() < 1 < compute_ood_score(gaussians, [2 * features[0]]).min()


@given(st.integers(0, 1000))
def test_clipping_changes_no_distance_below_saturation(seed):
    (gaussian,), rng = GAUSSIANS, np.random.default_rng(seed)
    directions = np.concatenate([gaussian.components.T, np.eye(48), rng.normal(0, 1, (16, 48))])
    vectors = np.float32(gaussian.mean + directions * 10 ** rng.uniform(-1, 4.5, (len(directions), 1)))
    exact, clipped = np.square(gaussian.whiten_features(vectors)).sum(1), gaussian.compute_distance(vectors)[:, 0]
    saturation = ood.SATURATION**2
    np.testing.assert_allclose(np.minimum(clipped, saturation), np.minimum(exact, saturation), rtol=1e-3)
    assert clipped.max() <= saturation * 48


@given(st.integers(2, 200), st.floats(0.1, 20), st.integers(0, 1000))
def test_uniform_mixing_preserves_the_predicted_label(class_count, temperature, seed):
    logits = np.random.default_rng(seed).normal(0, 5, (64, class_count)).astype(np.float32)
    vectors = [sample_features(64) * np.geomspace(1, 100, 64, dtype=np.float32)[:, None]]
    actual = np.asarray(Head(temperature, GAUSSIANS)(logits, vectors))
    scores = compute_ood_score(GAUSSIANS, vectors)[:, 0]
    np.testing.assert_array_equal(actual.argmax(1), logits.argmax(1))
    np.testing.assert_allclose(actual.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(actual[scores < 1], softmax(logits / temperature, 1)[scores < 1], atol=1e-5)
    assert actual[scores > 1.25].max() < compute_unsure_threshold(class_count)


def test_real_scenes_are_ood_and_validation_images_are_not(exported_run, shared):
    predictor, formats = Predictor(exported_run.folder), shared / "data" / "formats"
    for scene in (formats / "orientation" / "Landscape_1.jpg", formats / "odd" / "two_frames.mpo"):
        assert predictor.compute_probabilities(read_photo(scene, predictor.info.size)).min() > 0.5 / 3, scene.name
    assert read_metrics(exported_run.folder)["export"]["unfamiliar"] == 0
