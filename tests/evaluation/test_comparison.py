"""`leaf-jax compare`, on run directories whose splits and predictions are set by the test."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from leaf_jax.cli import main
from tests.fixtures import save_image

STORED = Path(__file__).parents[1] / "stored/1"
IMAGE_COUNT = 20


@pytest.fixture
def write_run(tmp_path):
    """Return a function that writes a run of format 1. `overrides` are stored record fields, by image index."""
    for index in range(IMAGE_COUNT):
        save_image(tmp_path / f"{index}.png", (128, 128, 128), index)

    def write_run(name, errors=(), overrides=None, labels=("a", "b"), inherited=()):
        records = [
            {"path": f"{index}.png", "label": "ab"[index % 2], "group": str(index), "side": "test"}
            | {"digest": f"{index:032x}"}
            | (overrides or {}).get(index, {})
            for index in range(IMAGE_COUNT)
        ]
        (directory := tmp_path / name).mkdir()
        shutil.copy(STORED / "resume/finished/config.json", directory)
        for file, contents in (("photos.json", records), ("inherited.json", inherited)):
            manifest = {"format_version": 1, "root": str(tmp_path), "labels": labels, "photos": contents}
            (directory / file).write_text(json.dumps(manifest))
        predicted = [labels.index(record["label"]) ^ (index in errors) for index, record in enumerate(records)]
        splits = np.array([record["side"] for record in records])
        probabilities = {split: np.eye(2)[predicted][splits == split] for split in ("validation", "test")}
        np.savez(directory / "probabilities.npz", format_version=1, **probabilities)
        return directory

    return write_run


@pytest.fixture
def compare(capsys):
    def run_compare(*arguments):
        assert main(["compare", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_compare


def test_ungrouped_images_get_mcnemars_test_whatever_the_label_order(write_run, compare, capsys):
    runs = write_run("first", errors=range(10)), write_run("second", errors=(0, 19), labels=("b", "a"))
    result = compare(*runs)
    assert [(run["accuracy"], run["only_correct"]) for run in result["runs"]] == [(0.5, 1), (0.9, 9)]
    assert (result["count"], result["groups"], result["difference"]) == (20, 20, pytest.approx(0.4))
    assert result["p_value"] == pytest.approx(binomtest(9, 10).pvalue)
    main(["compare", *map(str, runs)])
    assert f"+40.0 points, p = 0.021. {runs[1]} is more accurate." in capsys.readouterr().out


def test_the_groups_of_both_runs_are_merged(write_run, compare):
    # Pairs (0, 1), (2, 3), ... in one run and (1, 2), (3, 4), ... in the other chain together, except from 9 to 10.
    first = write_run("first", range(20), {index: {"group": str(index // 2)} for index in range(20)})
    second = write_run(
        "second",
        (),
        {index: {"group": str((index + 1) // 2)} for index in range(20) if index != 9} | {9: {"group": "x"}},
    )
    result = compare(first, second)
    assert (result["groups"], result["p_value"]) == (2, 0.5)


def test_training_images_and_label_mismatches_are_excluded(write_run, compare, tmp_path):
    Image.open(tmp_path / "3.png").save(tmp_path / "ancestor.jpg", quality=95)
    ancestor = {"path": "ancestor.jpg", "label": "b", "side": "train", "digest": "f" * 32}
    first = write_run("first", range(4), {0: {"side": "train"}, 4: {"side": "validation"}})
    second = write_run("second", (), {1: {"side": "train"}, 2: {"label": "b"}}, inherited=[ancestor])
    result = compare(first, second)
    assert [result[key] for key in ("count", "excluded_trained", "excluded_label_mismatch")] == [16, 1, 1]
    assert (result["difference"], result["validation_count"]) == (0, 1)
    assert compare(first, second, "--only", "test")["count"] == 15


def test_renamed_and_reencoded_images_are_matched_by_content(write_run, compare, tmp_path):
    overrides = {}
    for index in range(IMAGE_COUNT):
        source = IMAGE_COUNT - 1 - index
        Image.open(tmp_path / f"{source}.png").save(tmp_path / f"new-{index}.jpg", quality=95)
        overrides[index] = {"path": f"new-{index}.jpg", "label": "AB"[source % 2], "digest": f"{index + 99:032x}"}
    result = compare(write_run("first", (0, 1)), write_run("second", (19, 18), overrides, ("A", "B")))
    assert (result["count"], [run["only_correct"] for run in result["runs"]]) == (20, [0, 0])


def test_runs_with_no_common_held_out_image_are_rejected(write_run, tmp_path, capsys):
    first = write_run("first", (), {index: {"side": "train"} for index in range(10)})
    second = write_run("second", (), {index: {"side": "train"} for index in range(10, 20)})
    for other, message in ((second, "no validation or test image in common"), (tmp_path, "config.json")):
        assert main(["compare", str(first), str(other)]) == 1
        assert message in capsys.readouterr().err


def test_a_released_run_matches_its_own_metrics(compare):
    run = STORED / "resume/finished"
    expected, result = json.loads((run / "metrics.json").read_text())["test"], compare(run, run, "--only", "test")
    assert (result["count"], result["runs"][0]["accuracy"]) == (expected["count"], expected["accuracy"])
    assert result["p_value"] == 1
