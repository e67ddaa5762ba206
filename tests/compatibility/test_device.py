"""The stored formats of `predict` and `watch`, pinned by their literal keys.

stored/1/watch is the output directory of release 0.1 in mid-cure, with its model. `resumed.json` holds what format 2
records when it continues from there.
"""

import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import leaf_jax
from leaf_jax.cli import main

SAMPLE = Path(__file__).parents[1] / "stored/1/watch"
SAMPLE_ROOT = "/tmp/barn3"  # the parent of the sample's camera directories
SAMPLE_TIME = datetime(2024, 7, 1, 8, 50, tzinfo=UTC)  # of its last frame
MATRIX = [[1.6, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]  # turns class 2 of the model into class 3
DESCRIPTION = {  # no value is a default
    "name": "pinned",
    "labels": list("abcdefg"),
    "size": 32,
    "unsure_below": 0.999,
    "ordered": True,
    "state_hours": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
    "needs_calibration": True,
    "baked_calibration": MATRIX,
    "drawn": True,
    "licence": "Apache-2.0",
    "seen": "AAECAwQF",
}


def write_model(path, **description):
    model = onnx.load(SAMPLE / "model.onnx")
    onnx.helper.set_model_props(model, {"leaf_jax": json.dumps({"format_version": 1} | DESCRIPTION | description)})
    onnx.save(model, path)
    return path


def write_image(path, class_index, seed=0):
    """The model reads the class from the mean of the red channel."""
    noise = np.random.RandomState(seed).randint(-20, 21, (32, 32, 1))
    Image.fromarray((noise + np.array([50 + 25 * class_index, 110, 50])).astype(np.uint8)).save(path)
    return path


def run_command(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def flatten_json(value, path=()):
    if not isinstance(value, dict | list) or not value:
        return {path: repr(value) if isinstance(value, dict | list) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf: item for key, child in items for leaf, item in flatten_json(child, (*path, key)).items()}


@pytest.mark.parametrize("added", [{}, {"format_version": 2, "seen_content": "BgcICQoL"}], ids=["1", "2"])
def test_model_description_keeps_every_key(tmp_path, added):
    written = json.loads(leaf_jax.Predictor(write_model(tmp_path / "model.onnx", **added)).info.to_json())
    assert "32x32" in written.pop("preparation")
    assert written == {"format_version": 2, "seen_content": ""} | DESCRIPTION | added


def test_needs_calibration_and_calibration_json_take_effect(tmp_path):
    predictor = leaf_jax.Predictor(write_model(tmp_path / "model.onnx", baked_calibration=None))
    image = write_image(tmp_path / "leaf.png", 2)
    with pytest.raises(leaf_jax.LeafError, match=r"calibration\.json"):
        predictor.predict(image)
    calibration = {"format_version": 1, "matrix": MATRIX, "card": "classic24", "delta_e_before": 9, "delta_e_after": 2}
    (tmp_path / "calibration.json").write_text(json.dumps(calibration))
    assert predictor.predict(image).label == "d"


def test_predict_json_keys(tmp_path, capsys):
    image, missing = write_image(tmp_path / "leaf.png", 2), tmp_path / "missing.png"
    prediction, failure = run_command(capsys, "predict", write_model(tmp_path / "model.onnx"), image, missing)
    assert list(prediction.pop("probabilities")) == DESCRIPTION["labels"]
    assert prediction == {"path": str(image), "label": "c", "unsure": True}
    assert failure.keys() == {"path", "error"} and failure["path"] == str(missing)


@pytest.fixture
def barn_directory(tmp_path):
    """The sample, relocated to `out` in this directory, with placeholders for the frames that it has read."""
    root = tmp_path.resolve()
    output_directory = shutil.copytree(SAMPLE, root / "out")
    for name in ("status.json", "frames.jsonl"):
        (output_directory / name).write_bytes((SAMPLE / name).read_bytes().replace(SAMPLE_ROOT.encode(), bytes(root)))
    line_start = (output_directory / "frames.jsonl").read_bytes()[:-1].rindex(b"\n") + 1
    with closing(sqlite3.connect(output_directory / "journal.sqlite")) as database, database:
        database.execute("UPDATE frames SET camera = CAST(replace(camera, ?, ?) AS BLOB)", (SAMPLE_ROOT, str(root)))
        database.execute(
            """UPDATE cure SET state = replace(state, :old, :new), line = CAST(replace(line, :old, :new) AS BLOB),
            line_start = :line_start""",
            {"old": SAMPLE_ROOT, "new": str(root), "line_start": line_start},
        )
        for camera, name, size, file_time in database.execute("SELECT camera, name, size, written FROM frames"):
            path = Path(os.fsdecode(camera), os.fsdecode(name))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(bytes(size))
            os.utime(path, (file_time, file_time))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield root
    time.tzset()


def watch_once(root, capsys, now, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", now.timestamp)
        paths = root / "out/model.onnx", root / "left", root / "right"
        return run_command(capsys, "watch", *paths, "--once", "--out", root / "out", "--barn", "barn3", *options)


def continue_cure(root, capsys):
    """Set the state and read three frames, with a restart after each. Return everything that is stored."""
    printed = watch_once(root, capsys, SAMPLE_TIME, "--set-state", "yellowing_and_withering")
    for index in range(1, 4):
        now = SAMPLE_TIME + index * timedelta(minutes=10)
        path = write_image(root / f"left/{now - timedelta(hours=3):%Y%m%d_%H%M%S}.png", 3, index)
        os.utime(path, (now.timestamp(), now.timestamp()))
        printed += watch_once(root, capsys, now)
    lines = [json.loads(line) for line in (root / "out/frames.jsonl").read_bytes().splitlines()]
    assert lines[36:] == printed
    with closing(sqlite3.connect(root / "out/journal.sqlite")) as database:
        database.row_factory = sqlite3.Row
        state = json.loads(database.execute("SELECT state FROM cure").fetchone()[0])
        row = dict(database.execute("SELECT * FROM frames ORDER BY id DESC").fetchone())
    row |= {"camera": row["camera"].decode(), "name": row["name"].decode(), "digest": len(row["digest"])}
    assert row.pop("size") == path.stat().st_size  # like the digest, it depends on the PNG encoder
    files = {name: json.loads((root / "out" / name).read_bytes()) for name in ("status.json", "set-state.json")}
    stored = files | {"frames.jsonl": printed, "cure": state, "frames": row}
    return json.loads(json.dumps(stored).replace(str(root), SAMPLE_ROOT))


def test_released_journal_resumes_with_the_same_status(barn_directory, capsys):
    status_file = barn_directory / "out/status.json"
    expected = json.loads(status_file.read_bytes())
    expected["model"]["file"] = str(barn_directory / "out/model.onnx")
    assert watch_once(barn_directory, capsys, SAMPLE_TIME) == []
    assert json.loads(status_file.read_bytes()) == expected


def test_watch_stores_the_pinned_keys_positions_and_values(barn_directory, capsys):
    expected = json.loads((SAMPLE / "resumed.json").read_bytes())
    actual = continue_cure(barn_directory, capsys)
    assert flatten_json(actual) == pytest.approx(flatten_json(expected), abs=2e-4)
