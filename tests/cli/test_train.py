"""`leaf-jax train`, and the experiment commands that are presets over it."""

import json
from pathlib import Path

import pytest

from experiments import command
from experiments.curing import CURING
from leaf_jax import pipeline
from leaf_jax.cli import main
from leaf_jax.models.registry import NETWORKS
from tests.tiny import COLOURS, NETWORK, write_images

QUICK_OPTIONS = ["--model", "tiny", "--size", "32", "--epochs", "1", "--batch", "8", "--no-export"]
CURING_STATES = dict(zip(["fresh", "yellowing", "dry flake"], COLOURS.values(), strict=True))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(NETWORKS, "tiny", NETWORK)


def run_json_command(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize(("colours", "task"), [(COLOURS, "maturity"), (CURING_STATES, "curing")])
def test_the_default_task_makes_the_split_that_check_previews(colours, task, capsys):
    write_images(Path("images"), colours)
    preview = run_json_command(capsys, "check", "images")["split"]
    result = run_json_command(capsys, "train", "images", *QUICK_OPTIONS, "--learning-rate", "0.002")
    directory = Path(result["run"])
    splits = [image["side"] for image in read_json(directory / "photos.json")["photos"]]
    assert {split: splits.count(split) for split in splits} == {split: preview[split]["photos"] for split in preview}
    assert result["task"] == task and directory.name.startswith(task)
    assert {"format_version": 2, **result["metrics"]} == read_json(directory / "metrics.json")
    assert read_json(directory / "config.json")["recipe"]["learning_rate"] == 0.002


def test_an_experiment_command_passes_the_same_options_as_train_with_its_task(monkeypatch):
    calls = []

    def record_call(*arguments, **keywords):
        calls.append((arguments, keywords))
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "run_experiment", record_call)
    options = [*QUICK_OPTIONS, "--seed", "3", "--split", "60/40/0", "--group-column", "barn"]
    main(["train", "labels.csv", "--task", "curing", *options])
    command.main(CURING, None, ["--data", "labels.csv", *options])
    assert calls == [calls[0]] * 2 and calls[0][0][0] is CURING


@pytest.mark.slow
def test_a_study_prints_only_json_on_standard_output(capsys):
    write_images(Path("images"))
    result = run_json_command(capsys, "train", "images", *QUICK_OPTIONS, "--seeds", "2")
    assert [Path(directory, "report.html").is_file() for directory in result["studies"]] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["images", "--study", "unknown"], "unknown"), (["images", "--seeds", "0"], "--seeds"), (["missing"], "missing")],
)
def test_a_bad_argument_is_reported_before_anything_is_written(arguments, message, capsys):
    write_images(Path("images"), count=3)
    assert main(["train", *arguments]) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()
