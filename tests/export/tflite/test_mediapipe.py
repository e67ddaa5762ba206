"""The TFLite files in MediaPipe's own ImageClassifier.

It reports usage over the network, so it runs offline, in the environment that LEAF_JAX_MEDIAPIPE_PYTHON names.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from leaf_jax.data.synthetic import render_leaf
from leaf_jax.device.calibration import CALIBRATION_FILE, load_calibration
from leaf_jax.device.labels import get_chinese_name
from leaf_jax.device.predictor import Predictor
from leaf_jax.export import export_run
from tests.manual import DOCS, extract_blocks

pytestmark = pytest.mark.slow

FILES = ("model.tflite", "model.fp16.tflite", "model.int8.tflite")


@pytest.fixture(scope="module")
def offline_python():
    if "LEAF_JAX_MEDIAPIPE_PYTHON" not in os.environ:
        pytest.skip("set LEAF_JAX_MEDIAPIPE_PYTHON to a Python that has mediapipe")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare -n`, to keep MediaPipe off the network")

    def run(*arguments, cwd=None):
        command = ["unshare", "-n", os.environ["LEAF_JAX_MEDIAPIPE_PYTHON"], *arguments]
        process = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run


@pytest.fixture(scope="module")
def classify(offline_python):
    script = Path(__file__).with_name("mediapipe_classify.py")
    return lambda model, paths, locale="en": json.loads(offline_python(script, model, locale, *paths))


def list_paths(run):
    return [record.path for record in run.index.records]


def assert_matches_predictor(classify, model, paths):
    predictor = Predictor(model)
    for path, categories in zip(paths, classify(model, paths), strict=True):
        prediction = predictor.predict(path)
        expected = (
            {}
            if prediction.unsure
            else {prediction.label: pytest.approx(prediction.probabilities[prediction.label], abs=1e-4)}
        )
        assert {category["category_name"]: category["score"] for category in categories} == expected


@pytest.mark.parametrize("name", FILES)
def test_scores_match_the_predictor(classify, exported_run, name):
    assert_matches_predictor(classify, exported_run.folder / "export" / name, list_paths(exported_run))


@pytest.mark.parametrize("name", FILES)
def test_ood_images_get_no_category(classify, exported_run, ood_images, name, tmp_path):
    for image_name, image in ood_images.items():
        Image.fromarray(image).save(tmp_path / f"{image_name}.png")
    assert classify(exported_run.folder / "export" / name, list(tmp_path.iterdir())) == [[]] * len(ood_images)


def test_large_noisy_images_keep_their_labels(classify, exported_run, tmp_path):
    """MediaPipe resizes without antialiasing, so noise that the image reader averages out reaches the network."""
    rng, paths = np.random.default_rng(0), [tmp_path / f"{seed}.jpg" for seed in range(60)]
    for seed, path in enumerate(paths):
        large = np.asarray(Image.fromarray(render_leaf(0, seed % 3, 100 + seed, 64)).resize((1024, 768)))
        Image.fromarray(np.uint8((large + rng.normal(0, 5, (768, 1024, 1))).clip(0, 255))).save(path, quality=92)
    model = exported_run.folder / "export" / "model.int8.tflite"
    pairs = zip(map(Predictor(model).predict, paths), classify(model, paths), strict=True)
    names = [(prediction, [category["category_name"] for category in categories]) for prediction, categories in pairs]
    matches = [[prediction.label] == actual for prediction, actual in names if not prediction.unsure]
    assert len(matches) > 30
    assert np.mean(matches) >= 0.9


def test_colour_corrected_models_match_the_predictor(classify, calibrated_run):
    export_run(calibrated_run, load_calibration(calibrated_run.index.root / CALIBRATION_FILE))
    for name in FILES:
        assert_matches_predictor(classify, calibrated_run.folder / "export" / name, list_paths(calibrated_run))


def test_display_names_are_chinese(classify, exported_run):
    results = classify(exported_run.folder / "export" / FILES[0], list_paths(exported_run), "zh")
    names = {(category["category_name"], category["display_name"]) for result in results for category in result}
    assert names == {(label, get_chinese_name(label)) for label in exported_run.index.labels}


def test_documented_example_matches_the_predictor_on_a_display_p3_image(offline_python, exported_run, display_p3_image):
    (example,) = [block for block in extract_blocks(DOCS / "phone.md", "python") if "mediapipe" in block]
    directory = shutil.copytree(exported_run.folder / "export", display_p3_image.parent, dirs_exist_ok=True)
    expected = Predictor(directory / "model.fp16.tflite").predict(display_p3_image)
    label, score = offline_python("-c", example + "print(categories[0].score)", cwd=directory).split()
    assert (label, float(score)) == (expected.label, pytest.approx(expected.probabilities[expected.label], abs=1e-4))
