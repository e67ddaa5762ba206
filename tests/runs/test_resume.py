"""Runs written by the first release resume with their own split and recipe, and their images stay known."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import leaf_jax
from experiments.curing import CURING
from experiments.maturity import MATURITY
from leaf_jax.data.table_options import TableOptions
from leaf_jax.options import Experiment, Options, get_run_directory
from leaf_jax.pipeline import load_split_dataset, plan_run
from leaf_jax.runs.directory import RunConfig, read_metrics
from leaf_jax.runs.resume import restore_recipe
from tests.tiny import NETWORK, write_images

SAMPLES = Path(__file__).parents[1] / "stored/1/resume"
OPTIONS = {"network": NETWORK, "size": 96, "epochs": 8, "batch": 8, "export": False}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "leaf_jax")
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "copy"))


def count_logged_epochs(caplog):
    return sum(message.startswith("epoch") for message in caplog.messages)


def read_splits(run_directory):
    return [(image["path"], image["group"], image["side"]) for image in read_json(run_directory, "photos")["photos"]]


def read_json(run_directory, name):
    return json.loads(Path(run_directory, f"{name}.json").read_text(encoding="utf-8"))


def test_a_finished_run_is_found_finished(caplog):
    leaf_jax.train("photos", "finished", **OPTIONS)
    assert "The report is" in caplog.text and count_logged_epochs(caplog) == 0
    assert len(Path("finished/history.csv").read_text(encoding="utf-8").splitlines()) == 1 + OPTIONS["epochs"]
    assert read_splits("finished") == read_splits(SAMPLES / "finished")
    assert all(read_json("finished", name) == read_json(SAMPLES / "finished", name) for name in ("config", "metrics"))


def test_an_unfinished_run_resumes_with_its_split_and_recipe(caplog):
    for expected_epochs in (5, 5):  # cumulative: the second call trains no epoch
        run = leaf_jax.train("labels.csv", "unfinished", **OPTIONS)
        assert count_logged_epochs(caplog) == expected_epochs
    assert read_splits("unfinished") == read_splits(SAMPLES / "unfinished")
    assert read_json("unfinished", "config") == read_json(SAMPLES / "unfinished", "config")
    assert [epoch["size"] for epoch in read_metrics(run.folder)["training"]["history"]] == [64] * 7 + [96]
    assert "held-out image(s) share a source or a group" in caplog.text  # the release ignored `plant_no`


@pytest.mark.parametrize(
    "change", [{"epochs": 9}, {"learning_rate": 0.1}, {"seed": 1}, {"split": (0.4, 0.3, 0.3)}, {"recipe": "paper"}]
)
def test_other_options_are_refused(change):
    with pytest.raises(leaf_jax.LeafError, match="differs in its"):
        leaf_jax.train("labels.csv", "unfinished", **OPTIONS | change)


@pytest.mark.parametrize("change", ["label", "pixels", "count"])
def test_other_images_are_refused(change):
    table = Path("labels.csv")
    if change == "pixels":
        Image.new("RGB", (40, 32)).save("photos/green/leaf0-0.png")
    else:
        line = "photos/green/leaf0-0.png,green,g0\n"
        table.write_text(table.read_text().replace(line, line.replace(",green", ",brown") * (change == "label")))
    with pytest.raises(leaf_jax.LeafError, match="images or their split"):
        leaf_jax.train(table, "unfinished", **OPTIONS)


def test_options_added_since_the_release_select_other_default_directories():
    added = [{}, {"learning_rate": 0.1}, {"learning_rate": 0.2}, {"table": TableOptions(group_column="plant")}]
    names = [get_run_directory(MATURITY, Options("photos", epochs=3, **options)).name for options in added]
    assert names[0] == "maturity-510295" and len(set(names)) == len(added)


@pytest.mark.parametrize("files_remain", [True, False])
def test_reencoded_images_keep_their_split_in_fine_tuning(files_remain):
    manifest = read_json("finished", "photos") | {"root": str(Path("photos").absolute()) if files_remain else "gone"}
    Path("finished/photos.json").write_text(json.dumps(manifest))
    write_images(Path("next"), count=5, seed=1)
    expected = {}
    for image in manifest["photos"]:
        name = image["path"].replace("leaf", "renamed") if files_remain else image["path"]
        Image.open(Path("photos", image["path"])).save(Path("next", name), "JPEG", quality=90, comment="edited")
        expected[Path("next", name).absolute()] = image["side"]
    records = load_split_dataset(Experiment(), Options("next", weights="finished", seed=5), 32).manifest.records
    assert {record.path: record.split for record in records if record.path in expected} == expected


def test_a_released_model_recognizes_retagged_images_through_its_run():
    run = shutil.copytree(SAMPLES.parent / "run", Path("released"))
    images = write_images(Path("released images"), count=7)
    (run / "photos.json").write_text(json.dumps(read_json(run, "photos") | {"root": str(images.absolute())}))
    for path in images.rglob("*.png"):
        Image.open(path).copy().save(path, dpi=(300, 300))
    assert leaf_jax.evaluate(run, images)["seen"] == sum(split != "test" for _, _, split in read_splits(run))


@pytest.mark.parametrize("experiment", [MATURITY, CURING])
@pytest.mark.parametrize("options", [Options(), Options("photos"), Options("photos", recipe="paper")])
def test_every_preset_resumes_with_its_released_values(experiment, options):
    requested = plan_run(experiment, options).recipe
    released = replace(
        requested,
        epsilon_in_sqrt=True,
        full_size_interval=0,
        early_share=0.75 if options.data is None else requested.early_share,
        augmentation=replace(requested.augmentation, text_probability=0.0),
    )
    assert restore_recipe(requested, RunConfig("custom", NETWORK, released)) == released
