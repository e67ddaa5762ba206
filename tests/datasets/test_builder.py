import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from leaf_jax.data.synthetic import render_cure_frame, sample_colour_cast
from leaf_jax.datasets import applies_calibrations, prepare_manifest
from leaf_jax.datasets.archive import extract_archive
from leaf_jax.device.calibration import save_calibration
from leaf_jax.device.labels import CURING_STATES
from leaf_jax.device.photo import compute_digest, read_photo
from leaf_jax.errors import LeafError


def write_noise(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)).save(path)


def write_cures(directory):
    for run in range(3):
        for state in (0, 2, 6):
            path = directory / f"barn {run}" / CURING_STATES[state] / f"2024070{state + 1}_1{run}0000.jpg"
            path.parent.mkdir(parents=True)
            Image.fromarray(render_cure_frame((state + 0.5) / 7, run, 48)).save(path)
    return directory


def write_seedlings(directory, names=("Maize", "Sugar beet", "ShepherdтАЩs Purse")):
    for class_index, name in enumerate(names):
        for image_index in range(7):
            write_noise(directory / name / f"{image_index}.png", [class_index, image_index])
    return directory


def zip_with_nested_copy(directory, archive):
    archive.parent.mkdir(exist_ok=True)
    with ZipFile(archive, "w") as opened:
        for path in sorted(directory.glob("*/*")):
            opened.write(path, path.relative_to(directory))
            opened.write(path, "nonsegmentedv2" / path.relative_to(directory))
    return archive


def load_examples(name, manual_dir=None, **options):
    prepare = {"download_config": tfds.download.DownloadConfig(manual_dir=manual_dir)} if manual_dir else None
    splits, info = tfds.load(name, with_info=True, download_and_prepare_kwargs=prepare, **options)
    return [
        example
        | {key: value.decode() for key, value in example.items() if isinstance(value, bytes)}
        | {"split": split, "label": info.features["label"].int2str(example["label"])}
        for split in splits
        for example in splits[split].as_numpy_iterator()
    ]


def get_labels_by_name(examples):
    return {example["file_name"]: example["label"] for example in examples}


def test_curing_has_the_readers_pixels_and_whole_runs_in_each_split(tmp_path):
    directory = write_cures(tmp_path / "manual/tobacco_curing")
    examples = load_examples("tobacco_curing", directory.parent)
    assert len(examples) == 9
    for example in examples:
        run, state, _ = example["file_name"].split("/")
        assert (example["run"], example["label"]) == (run, state)
        assert example["time"] == f"2024-07-0{CURING_STATES.index(state) + 1}T1{run[-1]}:00:00"
        np.testing.assert_array_equal(example["image"], read_photo(directory / example["file_name"], 224))
    assert sorted(split for split, _ in {(e["split"], e["run"]) for e in examples}) == ["test", "train", "validation"]
    image, label = next(iter(tfds.load("tobacco_curing", split="train", as_supervised=True)))
    assert image.shape == (224, 224, 3) and int(label) in (0, 2, 6)


def test_only_the_corrected_config_applies_calibrations_and_it_follows_them(tmp_path):
    directory = write_cures(tmp_path / "images")
    with pytest.raises(LeafError, match="leaf-jax calibrate"):
        load_examples("tobacco_curing/corrected", directory)
    for seed in (1, 2):
        save_calibration(directory / "calibration.json", sample_colour_cast(seed))
        example = load_examples("tobacco_curing/corrected", directory)[0]
        expected = sample_colour_cast(seed).apply(read_photo(directory / example["file_name"], 224))
        np.testing.assert_array_equal(example["image"], expected)
    raw = load_examples("tobacco_curing/raw", directory)[0]
    np.testing.assert_array_equal(raw["image"], read_photo(directory / raw["file_name"], 224))
    assert applies_calibrations("tobacco_curing/corrected") and not applies_calibrations("tobacco_curing")


def test_maturity_has_position_and_maturity_whatever_classes_are_missing(tmp_path):
    for class_index, directory in enumerate(("下部叶/适熟", "Upper/Over-mature")):
        for image_index in range(10):
            write_noise(tmp_path / "images" / directory / f"{image_index}.png", [class_index, image_index])
    examples = load_examples("tobacco_maturity", tmp_path / "images")
    found = Counter((e["label"], e["position"], e["maturity"]) for e in examples)
    assert found == {("lower_mature", 0, 1): 10, ("upper_over_mature", 2, 2): 10}
    assert Counter(e["split"] for e in examples) == {"train": 14, "validation": 4, "test": 2}


@pytest.mark.parametrize("name", ["tobacco_maturity", "tobacco_curing"])
def test_without_images_the_error_shows_the_layout(name, tmp_path):
    write_seedlings(tmp_path / "tfds/downloads/manual")
    with pytest.raises(LeafError, match=rf"(?s)downloads.manual has no images.*{name}/<.*\*\.jpg.*{name}/demo"):
        tfds.load(name)
    with pytest.raises(LeafError, match=r"labels that .* does not: .*Maize"):
        load_examples(name, tmp_path / "tfds/downloads/manual")


def test_changed_images_are_never_served_stale(tmp_path):
    directory = write_seedlings(tmp_path / "images", ("Maize", "Charlock"))
    expected = get_labels_by_name(load_examples("plant_seedlings_v2", directory))
    record = next(tmp_path.rglob("dataset_info.json"))
    written = record.stat().st_mtime_ns
    assert get_labels_by_name(load_examples("plant_seedlings_v2")) == expected
    assert record.stat().st_mtime_ns == written

    write_noise(directory / "Maize/added.png", 99)
    (directory / "Maize/0.png").unlink()
    (directory / "Maize/1.png").rename(directory / "Charlock/moved.png")
    with pytest.raises(LeafError, match="have changed"):
        load_examples("plant_seedlings_v2", download=False)
    del expected["Maize/0.png"], expected["Maize/1.png"]
    expected |= {"Maize/added.png": "Maize", "Charlock/moved.png": "Charlock"}
    assert get_labels_by_name(load_examples("plant_seedlings_v2")) == expected

    other = write_seedlings(tmp_path / "other", ("Cleavers", "Fat Hen"))
    assert {e["label"] for e in load_examples("plant_seedlings_v2", other)} == {"Cleavers", "Fat Hen"}


def test_data_from_an_earlier_release_is_prepared_again(tmp_path):
    expected = get_labels_by_name(load_examples("plant_seedlings_v2", write_seedlings(tmp_path / "images")))
    record_file, info_file = (next(tmp_path.rglob(name)) for name in ("source.json", "dataset_info.json"))
    record, written = json.loads(record_file.read_text()), info_file.stat().st_mtime_ns
    del record["preparation_version"]
    record_file.write_text(json.dumps(record))
    with pytest.raises(LeafError, match="another version of leaf-jax"):
        load_examples("plant_seedlings_v2", download=False)
    assert get_labels_by_name(load_examples("plant_seedlings_v2")) == expected  # from the remembered manual_dir
    assert info_file.stat().st_mtime_ns > written


def test_a_damaged_source_record_is_named(tmp_path):
    load_examples("plant_seedlings_v2", write_seedlings(tmp_path / "images"))
    record_file = next(tmp_path.rglob("source.json"))
    record_file.write_text('{"format_version": 1, "source": 3}')
    with pytest.raises(LeafError, match=r"source\.json is damaged"):
        load_examples("plant_seedlings_v2")
    record_file.unlink()
    assert len(load_examples("plant_seedlings_v2", tmp_path / "images")) == 21


def test_a_recycle_bin_is_not_indexed_as_the_seedlings(tmp_path):
    write_seedlings(tmp_path / "mount/@Recycle")
    write_seedlings(tmp_path / "mount/images", ("Cleavers", "Fat Hen"))
    assert {example["label"] for example in load_examples("plant_seedlings_v2", tmp_path / "mount")} == {
        "Cleavers",
        "Fat Hen",
    }


@pytest.mark.parametrize("layout", ["zip", "zip itself", "extracted"])
def test_the_nested_copy_does_not_double_the_seedlings(layout, tmp_path):
    directory = write_seedlings(tmp_path / "images")
    shutil.copy(directory / "Maize/0.png", directory / "Maize/copy.png")
    archive = zip_with_nested_copy(directory, tmp_path / "manual/archive.zip")
    (tmp_path / "manual/another dataset.zip").write_bytes(b"half a download")
    if layout == "extracted":
        shutil.unpack_archive(archive, tmp_path / "manual/archive")
        archive.unlink()
    examples = load_examples("plant_seedlings_v2", archive if layout == "zip itself" else archive.parent)
    assert Counter(e["label"] for e in examples) == {"Maize": 7, "Sugar Beet": 7, "Shepherd’s Purse": 7}


def test_the_seedlings_download_once_and_a_broken_link_names_the_alternative(served_archive, tmp_path):
    with pytest.raises(LeafError, match=r"(?s)cannot be downloaded.*Kaggle"):
        load_examples("plant_seedlings_v2")
    served_archive.write_text("<html>Moved</html>", "utf-8")
    with pytest.raises(LeafError, match=r"(?s)did not send a zip.*Kaggle"):
        load_examples("plant_seedlings_v2")
    zip_with_nested_copy(write_seedlings(tmp_path / "images"), served_archive)
    assert len(load_examples("plant_seedlings_v2")) == 21
    served_archive.unlink()
    assert len(load_examples("plant_seedlings_v2")) == 21


@pytest.mark.parametrize("name", ["../out.png", "Maize/../../out.png", "/out.png", "..\\out.png", "C:/out.png"])
def test_an_archive_with_a_path_outside_it_is_rejected(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAF_JAX_CACHE", str(tmp_path / "cache"))
    with ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr("Maize/1.png", b"image")
        archive.writestr(name, b"image")
    with pytest.raises(LeafError, match="outside the archive"):
        extract_archive(tmp_path / "bad.zip")
    assert not list(tmp_path.rglob("*.png"))


def test_a_truncated_archive_is_named(tmp_path):
    archive = zip_with_nested_copy(write_seedlings(tmp_path / "images"), tmp_path / "manual/NonsegmentedV2.zip")
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(LeafError, match=r"NonsegmentedV2\.zip cannot be extracted"):
        load_examples("plant_seedlings_v2", archive.parent)


@pytest.mark.skipif(sys.platform == "win32", reason="array_record has no Windows build")
def test_data_source_gives_random_access(tmp_path):
    write_cures(tmp_path / "records/downloads/manual/tobacco_curing")
    options = {"data_dir": tmp_path / "records", "builder_kwargs": {"file_format": "array_record"}}
    source = tfds.data_source("tobacco_curing", split="train", **options)
    assert len(source) == 3
    assert source[2]["image"].shape == (224, 224, 3)


def test_training_gets_the_examples_labels_and_splits(tmp_path, capsys):
    directory = write_cures(tmp_path / "tfds/downloads/manual/tobacco_curing")
    manifest = prepare_manifest("tobacco_curing")
    assert not capsys.readouterr().out
    assert manifest.ordered and not manifest.synthetic
    found = {(record.path, record.label, record.split) for record in manifest.records}
    assert found == {(directory / e["file_name"], e["label"], e["split"]) for e in load_examples("tobacco_curing")}
    with pytest.raises(LeafError, match="tobacco_curing/demo"):
        prepare_manifest("tobacco_cure")


@pytest.mark.parametrize("name", ["tobacco_maturity", "tobacco_curing", "plant_seedlings_v2"])
def test_each_builder_states_its_source(name):
    info = tfds.builder(name).info
    assert "@article" in info.citation and "split" in info.description and info.as_proto.redistribution_info.license


def run_python(tmp_path, *command):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    result = subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_the_demos_load_outside_the_checkout_without_tensorflows_noise(tmp_path):
    script = """
import json, leaf_jax.datasets, tensorflow_datasets as tfds
summaries = []
for name in ("tobacco_maturity/demo", "tobacco_curing/demo"):
    manifest = leaf_jax.datasets.prepare_manifest(name)
    missing_count = len(manifest.records) - len(tfds.load(name, split="all"))
    summaries.append([manifest.synthetic, len(manifest.labels), missing_count])
print(json.dumps(summaries))
"""
    result = run_python(tmp_path, "-c", script)
    assert json.loads(result.stdout) == [[True, 9, 0], [True, 7, 0]]
    assert not any(noise in result.stderr for noise in ("oneDNN", "cuda", "absl", ".cc:"))


@pytest.mark.slow
def test_without_the_import_tfds_serves_the_last_prepared_data(tmp_path):
    """The limitation that docs/tfds.md states."""
    directory = write_seedlings(tmp_path / "images")
    assert len(load_examples("plant_seedlings_v2", directory)) == 21
    write_noise(directory / "Maize/added.png", 99)
    script = """
import tensorflow_datasets as tfds
stale_count = len(tfds.load("plant_seedlings_v2", split="all"))
import leaf_jax.datasets
print(stale_count, len(tfds.load("plant_seedlings_v2", split="all")))
"""
    assert run_python(tmp_path, "-c", script).stdout.split()[-2:] == ["21", "22"]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("apache_beam"), reason="the tfds command needs the `tfds` extra")
@pytest.mark.parametrize("selector", ["name", "directory"])
def test_tfds_build(selector, tmp_path):
    directory = Path(tfds.builder_cls("tobacco_curing").pkg_dir_path)
    target = ["tobacco_curing", "--imports", "leaf_jax.datasets"] if selector == "name" else [str(directory)]
    images = write_cures(tmp_path / "images")
    options = ["--config", "raw", "--manual_dir", str(images), "--data_dir", str(tmp_path / "tfds")]
    run_python(tmp_path, "-m", "tensorflow_datasets.scripts.cli.main", "build", *target, *options)
    assert len(load_examples("tobacco_curing", download=False)) == 9


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["directory", "zip"])
def test_each_real_seedling_appears_once(layout, shared, tmp_path):
    directory = shared / "data/seedlings"
    source = (
        directory if layout == "directory" else zip_with_nested_copy(directory, tmp_path / "manual/archive.zip").parent
    )
    names = [example["file_name"] for example in load_examples("plant_seedlings_v2", source)]
    paths = list(directory.glob("*/*.jpg"))
    assert (len(paths), len(names)) == (4709, 4706)
    assert sorted(compute_digest((directory / n).read_bytes()) for n in names) == sorted(
        {compute_digest(p.read_bytes()) for p in paths}
    )
