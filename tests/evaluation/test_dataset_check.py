import json
import shutil
import zlib

import pytest
from PIL import ExifTags, Image

from experiments.maturity import MATURITY
from experiments.seedlings import SEEDLINGS
from leaf_jax.cli import main
from leaf_jax.options import Options
from leaf_jax.pipeline import load_split_dataset
from tests.fixtures import save_image


def write_dataset(directory, *names, **options):
    for name in names:
        save_image(directory / name, (128, 128, 128), zlib.crc32(name.encode()), **options)


@pytest.fixture
def check(tmp_path, capsys):
    def run_check(*options, data=tmp_path):
        assert main(["check", str(data), *map(str, options)]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else output

    return run_check


def test_check_finds_planted_problems_and_changes_nothing(check, tmp_path):
    write_dataset(tmp_path, *(f"{label}/{index}.jpg" for label in "ab" for index in range(8)))
    shutil.copy(tmp_path / "a/0.jpg", tmp_path / "a/duplicate.jpg")
    Image.open(tmp_path / "a/1.jpg").save(tmp_path / "b/wrong.png")
    Image.new("RGB", (64, 64), (5, 5, 5)).save(tmp_path / "b/night.jpg")
    (tmp_path / "b/empty.jpg").touch()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    report = check("--json")
    assert report["classes"] == {"a": 9, "b": 10}
    assert report["duplicates"] == [[str(tmp_path / "a/0.jpg"), str(tmp_path / "a/duplicate.jpg")]]
    assert report["conflicts"] == [[str(tmp_path / "a/1.jpg"), str(tmp_path / "b/wrong.png")]]
    assert [failure["path"] for failure in report["unreadable"]] == [str(tmp_path / "b/empty.jpg")]
    assert report["poor"]["dark"] == [str(tmp_path / "b/night.jpg")]
    assert sum(split["photos"] for split in report["split"].values()) == 19
    assert "Training would stop: 1 image(s) cannot be read" in check()
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize("confounded", [True, False])
def test_a_date_or_camera_that_predicts_the_label_is_reported(confounded, check, tmp_path):
    for index in range(40):
        half = index // 20
        label = "ab"[half if confounded else index % 2]
        exif = Image.Exif()
        exif[ExifTags.Base.Model] = f"M{half}"
        capture_time = f"2024:05:0{half + 1} 08:{index:02}:{index**2 % 60:02}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
        write_dataset(tmp_path, f"{label}/{index}.jpg", exif=exif)
    shortcuts = check("--json")["shortcuts"]
    assert {feature: shortcut["predicts"] for feature, shortcut in shortcuts.items()} == {
        "date": confounded,
        "camera": confounded,
    }


def test_a_dataset_that_cannot_be_trained_on_is_still_described(check, tmp_path):
    write_dataset(tmp_path, "a/1.jpg")
    assert "training needs two or more" in check("--json")["problems"][0]
    (tmp_path / "a/1.jpg").write_bytes(b"")
    assert check("--json")["classes"] == {"a": 0}


def test_the_contact_sheet_escapes_names_and_replaces_only_itself(check, tmp_path):
    write_dataset(tmp_path, *(f"{label}/{index}.jpg" for label in ("[red]&'a", "b") for index in range(4)))
    sheet = tmp_path / "sheet.html"
    for _ in range(2):
        assert "[red]&'a" in check("--out", sheet)
    assert "[red]&amp;&#39;a" in sheet.read_text("utf-8")
    assert sheet.read_text("utf-8").count("<img") >= 8
    sheet.write_text("my own page")
    assert main(["check", str(tmp_path), "--out", str(sheet)]) == 1
    assert sheet.read_text() == "my own page"


@pytest.mark.parametrize(("options", "experiment"), [((), MATURITY), (("--task", "seedlings"), SEEDLINGS)])
def test_check_previews_the_split_of_the_experiment(options, experiment, check, tmp_path):
    write_dataset(tmp_path, *(f"{label}/{index}.jpg" for label in "ab" for index in range(20)))
    manifest = load_split_dataset(experiment, Options(tmp_path), 32).manifest
    previewed = {split: counts["photos"] for split, counts in check("--json", *options)["split"].items()}
    assert previewed == {split: len(manifest.get_indices(split)) for split in previewed}
    assert list(previewed.values()) == [40 * fraction for fraction in experiment.split]


def test_small_images_are_not_enlarged_in_the_cache(check, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAF_JAX_CACHE", str(tmp_path / ".cache"))
    write_dataset(tmp_path, *(f"{label}/{index}.jpg" for label in "ab" for index in range(10)))
    check()
    assert sum(path.stat().st_size for path in (tmp_path / ".cache/photos").rglob("*.*")) < 20 * 16_000


def test_check_names_the_columns_and_the_excluded_images(check, tmp_path):
    write_dataset(tmp_path, *(f"{index}.jpg" for index in range(12)))
    shutil.copy(tmp_path / "0.jpg", tmp_path / "duplicate.jpg")
    rows = [f"{index}.jpg,{'ab'[index % 2]},{['train', 'val', 'test'][index // 4]},x{index}" for index in range(12)]
    (table := tmp_path / "table.csv").write_text("\n".join(["name,grade,split,note", *rows, "duplicate.jpg,a,test,y"]))
    options = ("--path-column", "name", "--label-column", "grade")
    report = check("--json", *options, data=table)
    assert report["columns"] == {"used": {"path": "name", "label": "grade", "split": "split"}, "ignored": ["note"]}
    assert report["left_out"] == [str(tmp_path / "0.jpg")]
    assert "Ignored: 'note'" in check(*options, data=table)
