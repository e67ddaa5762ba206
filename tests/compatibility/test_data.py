"""The keys of photos.json and the dataset fingerprint, as the first release wrote them."""

import json
import shutil
from pathlib import Path

import pytest

import leaf_jax
from tests.tiny import NETWORK

SAMPLES = Path(__file__).parents[1] / "stored/1"
OPTIONS = {"network": NETWORK, "size": 32, "epochs": 1, "batch": 8, "export": False}
FINGERPRINT = "55de8584555886cfbfcc5fed01232d4e9233d93360be57f85a113efd7bc1a8f9"
RECORD_KEYS = ["path", "label", "group", "camera", "time", "side", "digest"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A table with groups, cameras and times, a calibration, and a finished run on them."""
    shutil.copytree(SAMPLES / "calibrated", tmp_path, dirs_exist_ok=True)
    shutil.copytree(SAMPLES / "resume/photos", tmp_path / "photos")
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def test_calibrated_run_keeps_its_fingerprint_and_records():
    expected = read_json("run/photos.json")
    leaf_jax.train("labels.csv", "run", **OPTIONS)
    assert read_json("run/config.json")["fingerprint"] == FINGERPRINT
    records = read_json("run/photos.json")["photos"]
    assert [{key: record[key] for key in RECORD_KEYS} for record in records] == expected["photos"]


@pytest.mark.parametrize("change", [{"card": None}, {"delta_e_before": 9.0}, {"delta_e_after": 1.0}])
def test_fingerprint_covers_the_calibration_metadata(change):
    Path("calibration.json").write_text(json.dumps(read_json("calibration.json") | change))
    with pytest.raises(leaf_jax.LeafError, match="differs in its"):
        leaf_jax.train("labels.csv", "run", **OPTIONS)


def test_new_run_writes_every_key(tmp_path):
    Path(".drawn").touch()
    leaf_jax.train("labels.csv", "new", **OPTIONS)
    manifest, released = read_json("new/photos.json"), read_json("run/photos.json")
    records = manifest.pop("photos")
    labels = ["brown", "green", "yellow"]
    assert manifest == {
        "format_version": 2,
        "root": tmp_path.as_posix(),
        "labels": labels,
        "ordered": False,
        "drawn": True,
    }
    assert {record["side"] for record in records} == {"train", "validation", "test"}
    for record, expected in zip(records, released["photos"], strict=True):
        assert list(record) == [*RECORD_KEYS, "content_hash"]
        assert record == expected | {"side": record["side"], "content_hash": record["content_hash"]}
    assert records[0]["content_hash"] == "1aeb4000eac78403cec91f01feff0017"
