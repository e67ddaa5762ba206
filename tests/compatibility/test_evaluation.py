"""The released code's scores and JSON output, which must keep every key and value. Keys may be added."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import leaf_jax
from leaf_jax.cli import main
from tests.tiny import NETWORK

SAMPLES = Path(__file__).parents[1] / "stored/1"
COMMANDS = {
    "check": ["check", "planted", "--out", "sheet.html"],
    "evaluate": ["evaluate", "ordered.onnx", "timed.csv", "--include-seen"],
    "explain": ["explain", "finished", "photos/green/leaf0-0.png", "planted/green/empty.png", "--label", "brown"],
    "models": ["models", "tfsnet"],
}
# Free text, and values that depend on how images are assigned to splits or recognized.
UNPINNED_VALUES = {"error", "problems", "split", "shortcuts", "seen"}


def write_inputs(directory):
    """Add a dataset with planted problems, a table with timestamps and a model with ordered labels."""
    shutil.copytree(SAMPLES / "resume", directory)
    planted = shutil.copytree(directory / "photos", directory / "planted")
    shutil.copy(planted / "brown/leaf0-0.png", planted / "green/duplicate.png")
    Image.new("RGB", (40, 32), (5, 5, 5)).save(planted / "yellow/dark.png")
    (planted / "green/empty.png").touch()
    rows = [
        f"photos/{label}/leaf0-{index}.png,{label},run{index % 2},2024-07-0{day + 1} {index:02}:00"
        for day, label in enumerate(("brown", "green", "yellow"))
        for index in range(10)
    ]
    (directory / "timed.csv").write_text("\n".join(["path,label,group,time", *rows]))
    model = onnx.load(SAMPLES / "run/export/model.onnx")
    (entry,) = (entry for entry in model.metadata_props if entry.key == "leaf_jax")
    entry.value = json.dumps(json.loads(entry.value) | {"ordered": True, "unsure_below": 0.0})
    onnx.save(model, directory / "ordered.onnx")


def parse_output(text):
    """Parse JSON or JSON Lines into a list, with paths relative to the working directory."""
    text = text.replace(f"{Path.cwd()}/", "")
    return json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.splitlines()]


def assert_contains(actual, expected, compare_values=True):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, compare_values and key not in UNPINNED_VALUES)
    elif not compare_values:
        assert type(actual) is type(expected)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert type(actual) is type(expected)
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    write_inputs(tmp_path / "inputs")
    monkeypatch.chdir(tmp_path / "inputs")


@pytest.mark.parametrize("command", COMMANDS)
def test_json_output_keeps_the_released_keys_and_values(command, capsys):
    main([*COMMANDS[command], "--json"])
    expected = json.loads((SAMPLES / "commands" / f"{command}.json").read_text(encoding="utf-8"))
    assert_contains(parse_output(capsys.readouterr().out), expected)


def test_rescoring_a_run_writes_the_released_files():
    run, released = Path("finished"), SAMPLES / "resume/finished"
    expected = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    (run / "metrics.json").write_text(json.dumps({key: expected[key] for key in ("format_version", "training")}))
    for name in ("predictions.csv", "probabilities.npz"):
        (run / name).unlink()
    leaf_jax.train("photos", run, network=NETWORK, size=96, epochs=8, batch=8, export=False)

    metrics = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    assert_contains(metrics, {key: expected[key] for key in ("temperature", "validation", "test")})
    with np.load(run / "probabilities.npz") as actual, np.load(released / "probabilities.npz") as stored:
        assert actual.files == stored.files == ["format_version", "validation", "test"]
        for key in stored:
            np.testing.assert_allclose(actual[key], stored[key], atol=1e-4, strict=True)
    actual_rows, stored_rows = (
        list(csv.reader((directory / "predictions.csv").read_text(encoding="utf-8").splitlines()))
        for directory in (run, released)
    )
    assert actual_rows[0] == stored_rows[0]
    assert [row[1:5] for row in actual_rows] == [row[1:5] for row in stored_rows]
