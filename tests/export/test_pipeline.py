"""The files of an export, read back with the real runtimes."""

import errno
import json
import logging
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from scipy.special import softmax

import leaf_jax
from leaf_jax.cli import main
from leaf_jax.data.duplicates.provenance import find_seen_images
from leaf_jax.device.calibration import CALIBRATION_FILE, load_calibration
from leaf_jax.device.photo import read_photo
from leaf_jax.device.predictor import Predictor
from leaf_jax.errors import LeafError
from leaf_jax.export import export_run, pipeline
from leaf_jax.export.conversion import convert_network
from leaf_jax.export.ir.graph import make_constant
from leaf_jax.export.pipeline import MODEL_FILES, TFLITE_FILES
from leaf_jax.runs.directory import load_run, read_metrics
from leaf_jax.training.inference import compute_logits_and_features
from tests.bare import bare_python  # noqa: F401

LIBRARY_LOG_PATTERN = "(?i)tensorflow|xnnpack|info|warning"


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def list_paths(run, split):
    return [record.path for record in run.index.records if record.split == split]


def predict_with_jax(run, split):
    logits, _ = compute_logits_and_features(
        run.config.network, run.variables, run.dataset().images, run.index.get_indices(split)
    )
    return softmax(logits / read_metrics(run.folder)["export"]["temperature"], 1)


def predict_with_file(model, paths):
    predictor = Predictor(model)
    return np.array([[*predictor.predict(path).probabilities.values()] for path in paths])


def corrupt_classifier(graph):
    last = next(op for op in reversed(graph.network.ops) if op.kind == "FULLY_CONNECTED")
    corrupted = replace(last, inputs=(*last.inputs[:2], make_constant(last.inputs[2].value + np.array((9, 0, 0)))))
    return graph.replace_ops(corrupted if op is last else op for op in graph.ops)


@pytest.fixture
def copied_run(exported_run, tmp_path):
    return load_run(shutil.copytree(exported_run.folder, tmp_path / "run"))


def test_every_file_is_written_and_recorded(exported_run):
    result, directory = read_metrics(exported_run.folder)["export"], exported_run.folder / "export"
    others = {"labels.txt", "barn.pyz", "requirements.txt", "test_picture.png", "test_scores.json", "LICENCE.txt"}
    assert {file.name for file in directory.iterdir()} == {*MODEL_FILES, *others}
    assert result["photos"] + result["augmented_views"] == 500
    assert (directory / "labels.txt").read_text("utf-8").splitlines() == list(exported_run.index.labels)
    assert "apache-2.0" in (directory / "LICENCE.txt").read_text("utf-8")
    targets = exported_run.index.get_targets()[exported_run.index.get_indices("validation")]
    for name, file_result in result["files"].items():
        labels = predict_with_file(directory / name, list_paths(exported_run, "validation")).argmax(1)
        assert file_result["accuracy"] == (labels == targets).mean() > 0.6
        assert file_result["bytes"] == (directory / name).stat().st_size
        assert file_result["agreement"] >= 0.99
        assert file_result["float16_overflow"] is None


@pytest.mark.parametrize("name", ["model.onnx", "model.tflite"])
def test_float_files_match_jax_on_the_test_split(exported_run, name):
    actual = predict_with_file(exported_run.folder / "export" / name, list_paths(exported_run, "test"))
    np.testing.assert_allclose(actual, predict_with_jax(exported_run, "test"), atol=1e-4)


@pytest.mark.parametrize("name", MODEL_FILES)
def test_test_image_gives_its_stored_scores(exported_run, name):
    directory = exported_run.folder / "export"
    expected = json.loads((directory / "test_scores.json").read_text("utf-8"))["scores"][name]
    (actual,) = predict_with_file(directory / name, [directory / "test_picture.png"])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("name", MODEL_FILES)
def test_ood_images_get_flat_unsure_probabilities(exported_run, ood_images, name):
    predictor = Predictor(exported_run.folder / "export" / name)
    for image_name, image in ood_images.items():
        probabilities = predictor.compute_probabilities(image)
        assert 0.5 / 3 < probabilities.min() <= probabilities.max() < predictor.info.unsure_below, image_name
        assert probabilities.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("name", "opset"), [("model.onnx", 11), ("model.int8.onnx", 13)])
def test_onnx_files_use_only_standard_operators(exported_run, name, opset):
    model = onnx.load(exported_run.folder / "export" / name)
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]


def test_files_identify_seen_images_without_storing_paths(exported_run):
    info = Predictor(exported_run.folder).info
    records = exported_run.index.records
    assert find_seen_images(info, records).tolist() == [record.split != "test" for record in records]
    for name in MODEL_FILES:
        assert str(exported_run.index.root).encode() not in (exported_run.folder / "export" / name).read_bytes()


def test_tflite_files_carry_english_and_chinese_labels(exported_run):
    with zipfile.ZipFile(exported_run.folder / "export" / "model.tflite") as archive:
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
        assert archive.read("labels.txt").decode().split() == list(exported_run.index.labels)
        assert "欠熟" in archive.read("labels_zh.txt").decode().split()[0]


def test_command_is_reproducible_and_keeps_user_files(copied_run, capfd):
    directory = copied_run.folder / "export"
    (directory / "notes.txt").write_text("mine")
    before = read_files(directory)
    assert main(["export", str(copied_run.folder), "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out) == read_metrics(copied_run.folder)["export"]
    assert not re.search(LIBRARY_LOG_PATTERN, printed.err)
    assert read_files(directory) == before


@pytest.mark.slow
def test_fresh_process_prints_no_library_logs(copied_run):
    command = [sys.executable, "-c", "import sys; from leaf_jax.cli import main; sys.exit(main())"]
    process = subprocess.run([*command, "export", copied_run.folder, "--json"], capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == read_metrics(copied_run.folder)["export"]
    assert not re.search(LIBRARY_LOG_PATTERN, process.stderr)


def test_float_mismatch_aborts_the_export(copied_run, monkeypatch):
    before = read_files(copied_run.folder)
    monkeypatch.setattr(pipeline, "convert_network", lambda *args: corrupt_classifier(convert_network(*args)))
    with pytest.raises(LeafError, match="differs from the trained network"):
        export_run(copied_run)
    assert read_files(copied_run.folder) == before


def test_full_disk_preserves_the_previous_export(copied_run, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = read_files(copied_run.folder / "export")
    monkeypatch.setattr(pipeline, "write_bundle", raise_disk_full)
    assert main(["export", str(copied_run.folder), "--float-only"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert read_files(copied_run.folder / "export") == before
    assert not (copied_run.folder / pipeline.STAGING_DIRECTORY).exists()


def test_quantized_file_with_low_agreement_is_withheld(copied_run, monkeypatch):
    monkeypatch.setattr(pipeline, "convert_weights_to_float16", corrupt_classifier)
    results = export_run(copied_run)["files"]
    assert "under 97%" in results["model.fp16.tflite"]["withheld"]
    assert [name for name in MODEL_FILES if not (copied_run.folder / "export" / name).exists()] == ["model.fp16.tflite"]


def test_float16_file_is_withheld_if_it_overflows(copied_run, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "leaf_jax")
    monkeypatch.setattr(pipeline, "fit_float16_range", lambda graph, _: (graph, "MUL overflows"))
    assert export_run(copied_run)["files"]["model.fp16.tflite"]["withheld"] == "MUL overflows"
    assert not (copied_run.folder / "export" / "model.fp16.tflite").exists()
    assert re.search(r"For a phone: model\.tflite .* CPU only", caplog.text)


def test_int8_files_compute_most_convolutions_in_int8(exported_run):
    interpreter = Interpreter(str(exported_run.folder / "export" / "model.int8.tflite"))
    dtypes = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    ops = [op for op in interpreter._get_ops_details() if op["op_name"].endswith("CONV_2D")]
    assert np.mean([dtypes[op["outputs"][0]] == np.int8 for op in ops]) >= 2 / 3
    nodes = onnx.load(exported_run.folder / "export" / "model.int8.onnx").graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert np.mean([set(node.input) <= dequantized for node in nodes if node.op_type == "Conv"]) >= 2 / 3


def test_calibrated_run_has_tflite_files_only_with_a_calibration(calibrated_run):
    directory, paths = calibrated_run.folder / "export", list_paths(calibrated_run, "test")
    calibration = load_calibration(calibrated_run.index.root / CALIBRATION_FILE)
    assert not any(result["withheld"] for result in export_run(calibrated_run, calibration)["files"].values())
    predictor = Predictor(directory / "model.tflite")
    actual = [predictor.compute_probabilities(read_photo(path, predictor.info.size)) for path in paths]
    np.testing.assert_allclose(actual, predict_with_jax(calibrated_run, "test"), atol=1e-4)
    np.testing.assert_allclose(actual, predict_with_file(directory / "model.onnx", paths), atol=1e-4)

    results = export_run(calibrated_run, float_only=True)["files"]
    assert all(
        "--calibration" in results[name]["withheld"] and not (directory / name).exists() for name in TFLITE_FILES
    )


def test_uncorrected_run_rejects_a_calibration(exported_run, calibrated_run):
    with pytest.raises(LeafError, match="uncorrected images"):
        export_run(exported_run, load_calibration(calibrated_run.index.root / CALIBRATION_FILE))


def test_command_rejects_a_directory_that_is_not_a_run(tmp_path, capsys):
    assert main(["export", str(tmp_path)]) == 1
    assert "not a run" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_int8_onnx_file_keeps_its_predictions_on_the_controller_cpu(exported_run, bare_python):  # noqa: F811
    directory, paths = (
        exported_run.folder / "export",
        list_paths(exported_run, "validation") + list_paths(exported_run, "test"),
    )
    lines = bare_python(directory / "barn.pyz", "predict", directory / "model.int8.onnx", *paths, "--json").splitlines()
    emulated = {Path(line["path"]): [*line["probabilities"].values()] for line in map(json.loads, lines)}
    emulated, native = (
        np.array([emulated[path] for path in paths]),
        predict_with_file(directory / "model.int8.onnx", paths),
    )
    np.testing.assert_allclose(emulated, native, atol=0.03)
    np.testing.assert_array_equal(emulated.argmax(1), predict_with_file(directory / "model.onnx", paths).argmax(1))


@pytest.mark.slow
def test_default_network_exports_in_every_format(leaf_directory, tmp_path):
    """Every format is built and run. After two epochs the margins are small, so an int8 file may be withheld."""
    run = leaf_jax.train(leaf_directory, tmp_path / "run", model="mobilenetv3-large", size=64, epochs=2)
    results, directory = read_metrics(run.folder)["export"]["files"], run.folder / "export"
    for name in MODEL_FILES:
        assert results[name]["agreement"] >= (0.9 if "int8" in name else 0.99), name
        assert (directory / name).exists() == (results[name]["withheld"] is None), name
    assert results["model.fp16.tflite"]["withheld"] is None
    for name in ("model.onnx", "model.tflite"):
        actual = predict_with_file(directory / name, list_paths(run, "test"))
        np.testing.assert_allclose(actual, predict_with_jax(run, "test"), atol=1e-4)
