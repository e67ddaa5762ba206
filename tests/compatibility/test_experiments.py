"""The records, file names and columns of studies and of prepared TFDS data, against samples from commit 2ed740f.

`studies/expected.json` lists what that commit wrote for the commands below. In `tfds/source.json`, the two absolute
paths were made relative.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored" / "1"
OPTIONS = "--data images --weights start --recipe paper --batch 8 --epochs 1 --out out"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("experiment", "study", "variant", "run_name"),
    [
        ("curing", "leakage", "augment-then-split", "custom-743fa8c21d"),
        pytest.param("maturity", "robustness", "proposed", "custom-1e6ba48405", marks=pytest.mark.slow),
    ],
)
def test_a_study_writes_the_released_files_beside_a_released_study(experiment, study, variant, run_name, tmp_path):
    shutil.copytree(STORED / "resume/photos", tmp_path / "images")
    shutil.copytree(STORED / "resume/finished", tmp_path / "start")
    output_directory = shutil.copytree(STORED / "studies", tmp_path / "out")
    arguments = f"-m experiments.{experiment} {OPTIONS} --study {study} --only {variant}".split()
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    for name in ("studies.json", f"{study}/study.json"):
        assert read_json(output_directory / name) == read_json(STORED / "studies" / name)
    expected, directory = read_json(STORED / "studies/expected.json")[study], output_directory / f"{study}-2"
    assert sorted(path.name for path in directory.iterdir()) == expected["files"]
    for name, header in expected["headers"].items():
        assert (directory / name).read_text(encoding="utf-8-sig").splitlines()[0] == header

    run_directory = output_directory / "runs" / run_name  # not the released name: the split has changed since
    assert read_json(directory / "study.json") == {"format_version": 1, "runs": {variant: [run_name]}}
    metrics = read_json(run_directory / "metrics.json")
    for section, values in expected["metrics"].items():
        assert metrics[section].keys() == values.keys()
    if study == "robustness":
        assert read_json(run_directory / "disturbed.json").keys() == read_json(STORED / "studies/disturbed.json").keys()


def test_a_released_tfds_record_keeps_its_source_and_its_keys(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    import leaf_jax.datasets  # noqa: F401

    monkeypatch.chdir(tmp_path)
    for colour, species in (("green", "Maize"), ("brown", "Charlock")):
        shutil.copytree(STORED / "resume/photos" / colour, tmp_path / "seedlings" / species)
    path = tmp_path / "tfds/plant_seedlings_v2/nonsegmented/1.0.0/source.json"
    options = {"download_config": tfds.download.DownloadConfig(manual_dir="seedlings")}
    tfds.builder("plant_seedlings_v2", data_dir=tmp_path / "tfds").download_and_prepare(**options)
    released, paths = (
        read_json(STORED / "tfds/source.json"),
        dict.fromkeys(("source", "root"), str(Path("seedlings").absolute())),
    )
    assert read_json(path) == released | paths | {"preparation_version": 2}

    path.write_text(json.dumps(released | paths))
    monkeypatch.setattr(tfds.download.DownloadManager, "download", lambda *_: pytest.fail("the source was not reused"))
    assert len(tfds.load("plant_seedlings_v2", data_dir=tmp_path / "tfds", split="all")) == 20
    assert read_json(path)["preparation_version"] == 2
    assert path.with_name("photos.json").is_file()
