"""Pins what training stores: JSON keys, checkpoint trees and default run directory names.

The samples were written by release 0.1. Only documented imports, commands and literal stored keys are used.
"""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import leaf_jax
from leaf_jax.models.registry import TFSNET
from leaf_jax.training.recipes import FROM_SCRATCH

SAMPLES = Path(__file__).parents[1] / "stored/1"
HISTORY_KEYS = "epoch size learning_rate loss accuracy validation_loss validation_accuracy seconds"
# No value equals its default, so a key that is ignored on loading is detected.
CONFIG = {
    "format_version": 2,
    "model": "custom",
    "network": {
        "backbone": {
            "widths": [8],
            "separable_stem": False,
            "depthwise": False,
            "dilated": False,
            "downsample_first": True,
            "attention": "eca",
        },
        "pyramid": {"width": 16, "spatial_attention": False, "channel_attention": False, "reduction": 4},
        "classes": 3,
    },
    "recipe": {
        "optimizer": "sgd",
        "learning_rate": 0.25,
        "schedule": "plateau",
        "epochs": 2,
        "batch": 8,
        "augmentation": {
            "rotation": 10.0,
            "mirror": False,
            "brightness": 0.11,
            "noise": 0.12,
            "zoom": 0.13,
            "shift": 0.14,
            "noise_share": 0.15,
            "sharp_share": 0.16,
            "text_probability": 0.17,
        },
        "momentum": 0.5,
        "weight_decay": 0.01,
        "passes": 3,
        "minimum_steps": 5,
        "label_smoothing": 0.2,
        "rarest_share": 0.3,
        "early_scale": 0.4,
        "early_share": 0.6,
        "frozen_stride": 4,
        "snapshots": 7,
        "epsilon_in_sqrt": False,
        "full_size_interval": 6,
    },
    "size": 64,
    "seed": 9,
    "weights": "earlier",
    "teacher": "larger",
    "licence": "apache-2.0",
    "calibrated": True,
    "fingerprint": "0123",
    "split": [0.5, 0.3, 0.2],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    for name in ("resume", "training"):
        shutil.copytree(SAMPLES / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def list_key_paths(record, prefix=()):
    if not isinstance(record, dict):
        return [prefix]
    return [path for key, value in record.items() for path in list_key_paths(value, (*prefix, key))]


def list_values(config):
    """Flatten a config, as JSON or as dataclasses, into its values without their names."""
    if isinstance(config, list | tuple):
        return [value for item in config for value in list_values(item)]
    if isinstance(config, dict) or hasattr(config, "__dataclass_fields__"):
        return list_values(list((config if isinstance(config, dict) else vars(config)).values()))
    return [config]


def read_splits(*paths):
    return {image["digest"]: image["side"] for path in paths for image in read_json(path)["photos"]}


def test_every_config_key_is_loaded():
    Path("finished/config.json").write_text(json.dumps(CONFIG))
    assert list_values(leaf_jax.load_run("finished").config) == list_values(CONFIG)[1:]


def test_a_released_fine_tuning_run_passes_on_its_inherited_splits_in_the_pinned_keys():
    shutil.copytree("photos", "subset", ignore=shutil.ignore_patterns("green"))
    leaf_jax.train("subset", "next", weights="fine-tuned", epochs=1, batch=8, seed=4, export=False)
    expected = read_splits("fine-tuned/photos.json", "fine-tuned/inherited.json")
    assert read_splits("next/photos.json", "next/inherited.json") == expected

    released, written = read_json("fine-tuned/inherited.json"), read_json("next/inherited.json")
    assert written.keys() == released.keys()
    assert written["photos"][0].keys() == released["photos"][0].keys() | {"content_hash"}
    assert written["labels"] == ["green"]

    without_pyramid = CONFIG | {"network": CONFIG["network"] | {"pyramid": None}}
    assert list_key_paths(read_json("next/config.json")) == list_key_paths(without_pyramid)
    training = read_json("next/metrics.json")["training"]
    assert list(training) == ["history", "best_epoch", "seconds"]
    assert list(training["history"][0]) == HISTORY_KEYS.split()
    trees = [read_json(f"{run}/checkpoints/best/_METADATA")["tree_metadata"] for run in ("next", "finished")]
    assert trees[0].keys() == trees[1].keys()


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "sgd"])
def test_a_released_checkpoint_restores_its_optimizer_state_and_history_columns(optimizer):
    network = replace(TFSNET, backbone=replace(TFSNET.backbone, widths=(8,)))
    recipe = replace(FROM_SCRATCH, optimizer=optimizer, momentum=0.9, epochs=2, batch=8, minimum_steps=0, early_share=0)
    leaf_jax.train("photos", optimizer, network=network, recipe=recipe, size=32, export=False)
    history = read_json(f"{optimizer}/metrics.json")["training"]["history"]
    assert history[0] == read_json("first_epochs.json")[optimizer]
    assert [entry["epoch"] for entry in history] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("maturity", ""),
        ("maturity-510295", "--data photos --epochs 3"),
        (
            "curing-97fb1d",
            "--data 照片's --recipe paper --model tfsnet --weights none --teacher finished --epochs 2 --size 64 "
            "--batch 8 --seed 5 --split 80/20/0",
        ),
    ],
)
def test_default_run_directory_names(name, arguments, monkeypatch, capsys):
    directory = Path("runs", name)
    directory.mkdir(parents=True)
    (directory / "notes.txt").touch()  # the command rejects the directory by name, before it trains
    monkeypatch.setattr("sys.argv", ["experiment", *arguments.split()])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module(f"experiments.{name.split('-')[0]}", run_name="__main__")
    assert f"error: {directory} " in capsys.readouterr().err
