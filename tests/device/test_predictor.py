import numpy as np
import onnx
import pytest

from leaf_jax.device.calibration import Calibration, save_calibration
from leaf_jax.device.predictor import Predictor
from leaf_jax.errors import LeafError
from tests.toy_barn import STATES, encode_jpeg, generate_pixels, write_file, write_model

RED_GAIN = Calibration(np.diag([1.6, 1, 1]))  # turns state 2 into state 3


def test_a_run_directory_resolves_to_its_export(model, image_path):
    prediction = Predictor(model.parents[1]).predict(image_path)
    assert (prediction.label, prediction.unsure) == (STATES[2], False)
    assert list(prediction.probabilities) == list(STATES) and sum(prediction.probabilities.values()) == pytest.approx(1)


def test_a_uniform_prediction_is_unsure(model, tmp_path):
    assert Predictor(model).predict(write_file(tmp_path / "wall.jpg", encode_jpeg(generate_pixels("empty", 0)))).unsure


def test_a_corrected_model_needs_a_calibration(tmp_path, image_path):
    model = write_model(tmp_path / "model.onnx", needs_calibration=True)
    with pytest.raises(LeafError, match="leaf-jax calibrate"):
        Predictor(model).predict(image_path)
    assert Predictor(model, RED_GAIN).predict(image_path).label == STATES[3]
    save_calibration(image_path.parent / "calibration.json", RED_GAIN)
    assert Predictor(model).predict(image_path).label == STATES[3]


def test_a_baked_calibration_is_not_applied_again_nor_used_for_another_camera(tmp_path, image_path):
    model = write_model(tmp_path / "model.onnx", needs_calibration=True, baked_calibration=RED_GAIN.matrix)
    expected = Predictor(model).predict(image_path)
    save_calibration(image_path.parent / "calibration.json", RED_GAIN)
    assert Predictor(model).predict(image_path) == Predictor(model, RED_GAIN).predict(image_path) == expected
    save_calibration(image_path.parent / "calibration.json", Calibration(np.eye(3)))
    with pytest.raises(LeafError, match="another camera"):
        Predictor(model).predict(image_path)


def test_an_uncalibrated_model_never_gets_corrected_images(model, image_path):
    save_calibration(image_path.parent / "calibration.json", RED_GAIN)
    assert Predictor(model).predict(image_path).label == STATES[2]
    with pytest.raises(LeafError, match="uncorrected"):
        Predictor(model, RED_GAIN)


def test_a_truncated_model_is_refused(model):
    content = model.read_bytes()
    for length in range(0, len(content), 7):
        model.write_bytes(content[:length])
        with pytest.raises(LeafError, match=r"truncated|not written by leaf-jax"):
            Predictor(model)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "not written by leaf-jax"), ('{"format_version": 99}', "Upgrade"), ('{"format_version": 1}', "incomplete")],
)
def test_foreign_and_newer_models_are_refused(model, metadata, message):
    graph = onnx.load(model)
    onnx.helper.set_model_props(graph, {"leaf_jax": metadata} if metadata else {})
    onnx.save(graph, model)
    with pytest.raises(LeafError, match=message):
        Predictor(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.tflite", "truncated"), ("a.pyz", "truncated"), ("a.jpg", "not a model"), ("b", "not exist"), ("", "export")],
)
def test_what_is_not_a_model_is_refused(tmp_path, name, message):
    if "." in name:
        (tmp_path / name).write_bytes(b"\x1c\0\0\0TFL3")
    with pytest.raises(LeafError, match=message):
        Predictor(tmp_path / name)


@pytest.mark.parametrize("core_count", [1, 2, 13, 256])
def test_predict_all_has_bounded_read_ahead(model, image_path, core_count, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: core_count)
    paths = iter([image_path] * 1000)
    next(Predictor(model).predict_all(paths))
    read_count = 1000 - len(list(paths))
    assert read_count <= 4 * min(core_count, 16) + 1  # 4 for each of at most 16 threads, and the result
