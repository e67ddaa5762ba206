"""The keys, file names and tensor names of an export, against those that the first release wrote."""

import json
import shutil
import zipfile
from pathlib import Path

import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import leaf_jax

SAMPLES = Path(__file__).parents[1] / "stored" / "1"
RELEASED = json.loads((SAMPLES / "run" / "metrics.json").read_text("utf-8"))["export"]
MODEL_FILES = ["model.onnx", "model.int8.onnx", "model.tflite", "model.fp16.tflite", "model.int8.tflite"]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run that the first release trained, exported by the current code."""
    directory = shutil.copytree(SAMPLES / "resume", tmp_path_factory.mktemp("export"), dirs_exist_ok=True)
    manifest_file = directory / "finished" / "photos.json"
    manifest = json.loads(manifest_file.read_text("utf-8")) | {"root": str(directory / "photos")}
    manifest_file.write_text(json.dumps(manifest), "utf-8")
    result = leaf_jax.export_run(leaf_jax.load_run(directory / "finished"))
    assert result == json.loads((directory / "finished" / "metrics.json").read_text("utf-8"))["export"]
    return directory / "finished"


def test_export_section_keeps_its_keys_and_value_types(run_directory):
    section = json.loads((run_directory / "metrics.json").read_text("utf-8"))["export"]
    assert {key: type(section[key]) for key in RELEASED} == {key: type(value) for key, value in RELEASED.items()}
    assert list(section["files"]) == list(RELEASED["files"]) == MODEL_FILES
    for name, expected in RELEASED["files"].items():
        expected_types = {key: type(value) for key, value in expected.items()} | {"float16_overflow": type(None)}
        assert {key: type(value) for key, value in section["files"][name].items()} == expected_types


def test_export_directory_keeps_its_file_names(run_directory):
    others = ["labels.txt", "test_picture.png", "test_scores.json", "barn.pyz", "requirements.txt"]
    assert {path.name for path in (run_directory / "export").iterdir()} >= {*MODEL_FILES, *others}


def test_test_scores_keep_their_keys(run_directory):
    stored = json.loads((run_directory / "export" / "test_scores.json").read_text("utf-8"))
    assert list(stored.pop("scores")) == MODEL_FILES
    labels = ["brown", "green", "yellow"]
    assert stored == {"format_version": 1, "picture": "test_picture.png", "labels": labels, "unsure_below": 2 / 3}


@pytest.mark.parametrize("name", MODEL_FILES)
def test_models_keep_their_input_output_and_metadata_names(run_directory, name):
    path = run_directory / "export" / name
    if path.suffix == ".onnx":
        model = onnx.load(path)
        assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["image", "probabilities"]
        assert [entry.key for entry in model.metadata_props] == ["leaf_jax"]
    else:
        interpreter = Interpreter(str(path))
        tensors = interpreter.get_input_details() + interpreter.get_output_details()
        assert [tensor["name"] for tensor in tensors] == ["image", "probabilities"]
        with zipfile.ZipFile(path) as archive:
            assert archive.namelist() == ["labels.txt", "leaf_jax.json"]
