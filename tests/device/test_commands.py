import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from leaf_jax.cli import main
from leaf_jax.export.bundle import write_bundle
from tests.toy_barn import STATES, run_cli, write_file, write_frames, write_model

SAMPLE = Path(__file__).parents[1] / "stored/1"


def test_predict_keeps_order_and_continues_after_failures(model, tmp_path, capsys):
    states = [index % 7 for index in range(60)]
    images = write_frames(tmp_path / "images", states)
    images[5].write_bytes(images[5].read_bytes()[:-50])
    status, lines, messages = run_cli(capsys, "predict", model, images[0].parent, tmp_path / "absent.jpg")
    assert status == 1 and "2 of 61" in messages
    assert [line["path"] for line in lines[:60]] == list(map(str, images))
    assert set(lines[5]) == set(lines[60]) == {"path", "error"}
    assert all(line["label"] == STATES[state] for line, state in zip(lines, states, strict=False) if line != lines[5])


def test_predict_warns_of_a_model_trained_on_synthetic_images(tmp_path, image_path, capsys):
    assert main(["predict", str(write_model(tmp_path / "model.onnx", synthetic=True)), str(image_path)]) == 0
    output, messages = capsys.readouterr()
    assert STATES[2] in output and "synthetic" in messages


def test_predict_imports_nothing_heavy(model, image_path):
    script = "import json, sys; from leaf_jax.cli import main; main(); print(json.dumps(list(sys.modules)))"
    output = subprocess.check_output([sys.executable, "-c", script, "predict", model, image_path], text=True)
    assert not {"jax", "tensorflow", "scipy", "cv2", "onnx", "rich"} & set(json.loads(output.splitlines()[-1]))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_csv_agrees_with_json_and_lists_failures(model, image_path, tmp_path, capsys):
    output = tmp_path / "result.csv"
    status, lines, _ = run_cli(capsys, "predict", model, image_path, tmp_path / "absent.jpg", "--csv", output)
    row, failed_row = read_csv(output)
    assert status == 1 and (row["path"], row["predicted"], row["unsure"]) == (str(image_path), STATES[2], "False")
    assert {label: float(row[f"p({label})"]) for label in STATES} == pytest.approx(lines[0]["probabilities"], abs=1e-6)
    assert row["confidence"] == row[f"p({STATES[2]})"] and row["error"] == ""
    assert {key: value for key, value in failed_row.items() if value} == lines[1]


def test_csv_escapes_formulas_and_declares_utf8(image_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = write_model(tmp_path / "model.onnx", labels=("鲜烟", 'a,"b', "=1+1"))
    run_cli(capsys, "predict", model, image_path.rename("@leaf.jpg"), "--csv", "result.csv")
    (row,) = read_csv(tmp_path / "result.csv")
    assert (row["path"], row["predicted"]) == ("'@leaf.jpg", "'=1+1") and {"p(鲜烟)", 'p(a,"b)'} < row.keys()
    assert (tmp_path / "result.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_csv_replaces_an_empty_file_and_an_earlier_result(model, image_path, tmp_path, capsys):
    output = write_file(tmp_path / "result.csv", b"")
    other_model = write_model(tmp_path / "other.onnx", labels=("a", 'b,"', "c"))
    assert run_cli(capsys, "predict", other_model, image_path, image_path, "--csv", output)[0] == 0
    assert run_cli(capsys, "predict", model, image_path, "--csv", output)[0] == 0
    assert [row["predicted"] for row in read_csv(output)] == [STATES[2]]


@pytest.mark.parametrize(
    "content",
    [b"path,label\na.jpg,ripe\n", b"path,predicted,confidence,unsure,error,p(a),notes\n", b"\nx", b"\xff" * 200_000],
    ids=["labels", "annotated result", "blank first line", "binary"],
)
def test_csv_never_overwrites_another_file(model, image_path, tmp_path, capsys, content):
    output = write_file(tmp_path / "labels.csv", content)
    status, lines, messages = run_cli(capsys, "predict", model, image_path, "--csv", output)
    assert (status, lines, output.read_bytes()) == (1, [], content) and "is not a result" in messages


@pytest.mark.parametrize("name", ["run", "absent/result.csv"])
def test_an_unusable_csv_path_is_rejected_before_any_prediction(model, image_path, tmp_path, capsys, name):
    status, lines, messages = run_cli(capsys, "predict", model, image_path, "--csv", tmp_path / name)
    assert (status, lines) == (1, []) and "--csv" in messages


def test_the_bundle_writes_csv(model, image_path, tmp_path):
    arguments = [
        write_bundle(model, tmp_path),
        "predict",
        image_path,
        image_path.parent,
        "--csv",
        tmp_path / "result.csv",
    ]
    subprocess.run([sys.executable, "-I", *arguments], check=True)
    assert [row["predicted"] for row in read_csv(tmp_path / "result.csv")] == [STATES[2]] * 2


def test_predict_accepts_a_run_without_an_export(tmp_path, capsys):
    run_directory = shutil.copytree(SAMPLE / "run", tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    status, (line,), _ = run_cli(capsys, "predict", run_directory, SAMPLE / "photo.png")
    logits = np.array(json.loads((SAMPLE / "expected.json").read_bytes())["logits"])
    scores = np.exp(logits / json.loads((run_directory / "metrics.json").read_bytes()).get("temperature", 1))
    assert status == 0 and list(line["probabilities"].values()) == pytest.approx(scores / scores.sum(), abs=1e-3)
