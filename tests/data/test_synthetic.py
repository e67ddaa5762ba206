from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from leaf_jax.colour.charts import CHARTS
from leaf_jax.colour.detection import measure_chart
from leaf_jax.colour.fitting import fit_calibration
from leaf_jax.data.cache import decode_images
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.synthetic import CHART_IMAGE_NAME, get_synthetic_directory, render_cure_frame, render_leaf
from leaf_jax.device.calibration import find_calibration
from leaf_jax.device.labels import CURING_STATES, MATURITY_LABELS
from leaf_jax.device.photo import open_image
from leaf_jax.device.quality import find_quality_issue


def compute_linear_accuracy(dataset, groups):
    """The cross-validated accuracy of logistic regression on colour quantiles, which are invariant to rotation."""
    pixels = dataset.images.reshape(len(groups), -1, 3).astype(float)
    channels = np.concatenate([pixels, pixels - np.roll(pixels, 1, axis=2)], axis=2)
    features = np.quantile(channels, np.linspace(0.05, 0.95, 10), axis=1).transpose(1, 0, 2).reshape(len(groups), -1)
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    return cross_val_score(model, features, dataset.manifest.get_targets(), groups=groups, cv=GroupKFold(3)).mean()


def test_the_synthetic_leaves_can_be_learnt_but_overlap():
    manifest = build_manifest(get_synthetic_directory("maturity"))
    assert manifest.synthetic and manifest.labels == MATURITY_LABELS and len(manifest.records) == 540
    assert 0.45 < compute_linear_accuracy(decode_images(manifest, 32), np.arange(540)) < 0.98


def test_the_synthetic_cures_run_forwards_and_can_be_learnt_across_runs():
    manifest = build_manifest(get_synthetic_directory("curing"))
    assert manifest.synthetic and manifest.ordered and manifest.labels == CURING_STATES
    runs = [record.group for record in manifest.records]
    assert len(set(runs)) == 10
    frames = sorted(zip(runs, [record.time for record in manifest.records], manifest.get_targets(), strict=True))
    assert frames == sorted(frames, key=lambda frame: (frame[0], frame[2], frame[1]))
    dataset = decode_images(manifest, 32)
    assert dataset.calibrated and 0.7 < compute_linear_accuracy(dataset, runs) < 0.995
    assert {find_quality_issue(image) for image in decode_images(manifest, 96, correct_colour=False).images} == {None}


def test_a_runs_chart_gives_its_calibration():
    chart_path = get_synthetic_directory("curing") / "run_03" / CHART_IMAGE_NAME
    fitted = fit_calibration(measure_chart(np.asarray(open_image(chart_path)), CHARTS["spyder24"])).calibration
    np.testing.assert_allclose(fitted.matrix, find_calibration(chart_path).matrix, atol=0.03)


def test_rendering_is_seeded_and_takes_any_size():
    np.testing.assert_array_equal(render_leaf(1, 2, 7), render_leaf(1, 2, 7))
    np.testing.assert_array_equal(render_cure_frame(1, 7, 32), render_cure_frame(1, 7, 32))
    assert (render_cure_frame(0.5, 7) != render_cure_frame(0.501, 7)).mean() > 0.5
    assert render_cure_frame(0, 7, (816, 612)).shape == (612, 816, 3)


def test_the_directory_is_complete_after_an_interruption_and_for_concurrent_callers(tmp_path, monkeypatch):
    def interrupt(path, image):
        if "middle" in path.parent.name:
            raise KeyboardInterrupt
        path.parent.mkdir(exist_ok=True)
        path.with_stem("stale").touch()

    monkeypatch.setenv("LEAF_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr("leaf_jax.data.synthetic.LEAVES_PER_CLASS", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("leaf_jax.data.synthetic._save_image", interrupt)
        get_synthetic_directory("maturity")
    with ThreadPoolExecutor() as pool:
        counts = pool.map(lambda kind: len(build_manifest(get_synthetic_directory(kind)).records), ["maturity"] * 2)
    assert list(counts) == [18, 18]
