"""Image directory → run → exported files → prediction, through the commands and the API."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

import leaf_jax
from leaf_jax.cli import main
from leaf_jax.evaluation.predictions import PROBABILITIES_FILE
from leaf_jax.runs.directory import read_metrics
from tests.tiny import COLOURS, run_tiny_pipeline, write_images

FILES = ["model.onnx", "model.int8.onnx", "model.tflite", "model.fp16.tflite", "model.int8.tflite"]
GPS_VALUE, OLD_TIMESTAMP = "the north field", 10**9


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Read-only images, each with a GPS tag."""
    directory, tags = write_images(tmp_path_factory.mktemp("images")), Image.Exif()
    tags[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: GPS_VALUE}
    for path in directory.rglob("*.png"):
        Image.open(path).copy().save(path, exif=tags)
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o555)
        os.utime(path, (OLD_TIMESTAMP, OLD_TIMESTAMP))
    return directory


@pytest.fixture(scope="module")
def run(image_directory, tmp_path_factory):
    return run_tiny_pipeline(image_directory, tmp_path_factory.mktemp("run")).folder


def run_json_command(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_run_has_every_documented_file(run):
    assert {"config.json", "metrics.json", "history.csv", "predictions.csv", "report.html", "checkpoints"} <= {
        p.name for p in run.iterdir()
    }
    assert {*FILES, "labels.txt", "barn.pyz", "requirements.txt"} <= {p.name for p in (run / "export").iterdir()}


def test_nothing_is_written_in_the_image_directory(image_directory, run):
    assert {path.stat().st_mtime for path in (image_directory, *image_directory.rglob("*"))} == {
        OLD_TIMESTAMP
    }  # root may write anywhere


def test_no_file_of_a_run_contains_an_images_gps_tag(image_directory, run):
    assert GPS_VALUE.encode() in next(image_directory.rglob("*.png")).read_bytes()
    contents = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    with zipfile.ZipFile(run / "export" / "barn.pyz") as bundle:
        contents += map(bundle.read, bundle.namelist())
    assert not any(GPS_VALUE.encode() in content for content in contents)


def test_pickled_probabilities_are_rejected_unloaded_and_the_remedy_works(image_directory, run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "unpickled",)

    run_copy = shutil.copytree(run, tmp_path / "run")
    np.savez(run_copy / PROBABILITIES_FILE, format_version=np.array(Payload()))
    with pytest.raises(leaf_jax.LeafError, match="Delete it and repeat"):
        run_tiny_pipeline(image_directory, run_copy)
    assert not (tmp_path / "unpickled").exists()
    (run_copy / PROBABILITIES_FILE).unlink()
    run_tiny_pipeline(image_directory, run_copy)
    assert (run_copy / "predictions.csv").read_bytes() == (run / "predictions.csv").read_bytes()


def test_predict_prints_nothing_to_stderr(run, image_directory, capfd):
    assert main(["predict", str(run / "export" / "model.tflite"), str(next(image_directory.rglob("*.png")))]) == 0
    assert capfd.readouterr().err == ""


def test_a_repeated_call_does_not_evaluate_or_export_again(image_directory, run):
    def get_modification_times():
        return [(run / name).stat().st_mtime_ns for name in ("metrics.json", "predictions.csv", "export/model.onnx")]

    before = get_modification_times()
    run_tiny_pipeline(image_directory, run)
    assert get_modification_times() == before


@pytest.mark.parametrize("file", FILES)
def test_every_file_classifies_new_images(run, file, tmp_path, capsys):
    predictions = run_json_command(capsys, "predict", run / "export" / file, write_images(tmp_path, count=1, seed=5))
    assert [prediction["label"] for prediction in predictions] == list(COLOURS)


def test_evaluate_excludes_training_and_validation_images(image_directory, run, capsys):
    (scores,), test = run_json_command(capsys, "evaluate", run, image_directory), read_metrics(run)["test"]
    assert (scores["count"], scores["confusion"]) == (test["count"], test["confusion"])
    assert scores["seen"] == 60 - test["count"]
    assert run_json_command(capsys, "evaluate", run, image_directory, "--include-seen")[0]["count"] == 60


@pytest.mark.parametrize("save_options", [{"format": "PNG", "dpi": (300, 300)}, {"format": "JPEG", "comment": "2025"}])
def test_a_model_alone_recognizes_its_images_after_reencoding(image_directory, run, save_options, tmp_path):
    for path in image_directory.rglob("*.png"):
        (tmp_path / "images" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(tmp_path / "images" / path.parent.name / f"new-{path.name}", **save_options)
    scores = leaf_jax.evaluate(shutil.copy(run / "export" / "model.int8.tflite", tmp_path), tmp_path / "images")
    assert scores["count"] == read_metrics(run)["test"]["count"] == 60 - scores["seen"]


def test_evaluate_matches_labels_by_name(run, tmp_path):
    scores = leaf_jax.evaluate(run, write_images(tmp_path, {"Yellow": COLOURS["yellow"]}, count=3, seed=6))
    assert scores["confusion"] == [[0, 0, 0], [0, 0, 0], [0, 0, 3]]


def test_evaluate_refuses_unknown_labels_and_a_dataset_of_only_seen_images(run, tmp_path):
    with pytest.raises(leaf_jax.LeafError, match="does not know blue"):
        leaf_jax.evaluate(run, write_images(tmp_path / "new", {"blue": (0, 0, 200)}, count=1))
    seen = next(record for record in leaf_jax.load_run(run).index.records if record.split == "train")
    (tmp_path / "old" / seen.label).mkdir(parents=True)
    shutil.copy(seen.path, tmp_path / "old" / seen.label / "renamed.png")
    with pytest.raises(leaf_jax.LeafError, match="pass --include-seen"):
        leaf_jax.evaluate(run, tmp_path / "old")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 100}, "multiple of 32"),
        ({"epochs": 0}, "at least one"),
        ({"batch": 1}, "2 to"),
        ({"seed": -1}, "from 0"),
        ({"learning_rate": 0.0}, "learning_rate must be positive"),
        ({"learning_rate": float("nan")}, "learning_rate must be positive"),
    ],
)
def test_bad_options_are_reported_before_anything_is_written(image_directory, tmp_path, options, message):
    with pytest.raises(leaf_jax.LeafError, match=message):
        run_tiny_pipeline(image_directory, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["maturity", "curing"])
def test_an_experiment_with_no_arguments_learns_the_synthetic_dataset(experiment, tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", f"experiments.{experiment}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "synthetic" in process.stderr and "tensorflow" not in process.stderr.lower()
    assert read_metrics(tmp_path / "runs" / experiment)["test"]["accuracy"] > 0.5
    assert (tmp_path / "runs" / experiment / "export" / "model.tflite").exists()
