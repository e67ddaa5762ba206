import pytest

from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.device.labels import CURING_STATES
from leaf_jax.errors import LeafError

LAYOUTS = {  # directory: label, group, camera, split
    "labels": {"Fat Hen": ("Fat Hen",), "maize": ("maize",)},
    "one class": {"Fresh": ("fresh",)},
    "positions": {"1_下部叶/适熟": ("lower_mature",), "Upper/2 Over-mature": ("upper_over_mature",)},
    "positions, other labels": {"lower/a": ("lower_a",), "upper/a": ("upper_a",)},
    "plots": {"p1/lower/mature": ("lower_mature", "p1"), "p2/lower/mature": ("lower_mature", "p2")},
    "runs": {"r1/1_ripe": ("1_ripe", "r1"), "r2/Ripe": ("1_ripe", "r2")},
    "cameras": {"r1/a/变黄": ("yellowing", "r1", "a"), "r1/b/fresh": ("fresh", "r1", "b"), "r2/fresh": ("fresh", "r2")},
    "cameras of one run": {"cam1/fresh": ("fresh", None, "cam1"), "cam2/fresh": ("fresh", None, "cam2")},
    "state, then run": {"fresh/r1": ("fresh", "r1"), "yellowing/r1": ("yellowing", "r1")},
    "wrapped": {"photos/a": ("a",), "photos/b": ("b",)},
    "wrapped runs": {"x/run_1/fresh": ("fresh", "run_1"), "x/run_2/fresh": ("fresh", "run_2")},
    "predefined splits": {"x/Train/a": ("a", None, None, "train"), "x/val/A": ("a", None, None, "validation")},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, write_images, tmp_path):
    write_images(*(f"{directory}/1.jpg" for directory in layout))
    found = {p.path.parent: (p.label, p.group, p.camera, p.split) for p in build_manifest(tmp_path).records}
    assert found == {tmp_path / directory: (*expected, None, None, None)[:4] for directory, expected in layout.items()}


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ([], "holds no images"),
        (["."], "have no labels"),
        (["train", "test"], "have no labels"),
        (["train/a", "train/b", "test"], "not a label directory"),
        (["a", "b", "copy/a"], "different layouts"),
        (["lower/mature", "lower/matrue"], "different layouts, or a name is misspelled"),
        (["maize/p1", "wheat/p2"], "could be 'maize' or 'p1'"),
        (["maize/plant1", "wheat/plant1"], "could be"),
        (["a/b/c/d", "e/b/c/d"], "too deeply"),
        (["fresh", "yelowing"], "misspelling of 'yellowing'"),
    ],
)
def test_ambiguous_layouts_are_refused(directories, message, write_images, tmp_path):
    for directory in directories:
        write_images(f"{directory}/1.jpg")
    with pytest.raises(LeafError, match=message):
        build_manifest(tmp_path)


def test_a_missing_directory_is_refused(tmp_path):
    with pytest.raises(LeafError, match="does not exist"):
        build_manifest(tmp_path / "gone")


def test_a_few_unlabelled_images_are_skipped_and_many_are_refused(write_images, tmp_path, caplog):
    write_images("a/1.jpg", "b/1.jpg", "card.jpg")
    assert len(build_manifest(tmp_path).records) == 2
    assert "Skipped 1 unlabelled image" in caplog.text
    write_images(*(f"{n}.jpg" for n in range(5)))
    with pytest.raises(LeafError, match="both images and image directories"):
        build_manifest(tmp_path)


@pytest.mark.parametrize(
    ("names", "labels", "ordered"),
    [
        ([f"{state}/1.jpg" for state in CURING_STATES], CURING_STATES, True),
        ([f"r{r}/{s}/20240501_0800.jpg" for r in "12" for s in ("10_c", "2_b")], ("2_b", "10_c"), True),
        ([f"r{r}/{s}/20240501_0800.jpg" for r in "12" for s in ("1_green", "2_fresh")], ("1_green", "fresh"), True),
        (["10_c/1.jpg", "2_b/1.jpg"], ("2_b", "10_c"), False),
        (["lower/mature/1.jpg", "lower/under mature/1.jpg"], ("lower_under_mature", "lower_mature"), False),
    ],
)
def test_order_of_labels(names, labels, ordered, write_images, tmp_path):
    write_images(*names)
    manifest = build_manifest(tmp_path)
    assert (manifest.labels, manifest.ordered) == (labels, ordered)


def test_directories_are_not_labels_beside_a_table_with_other_labels(write_images, tmp_path):
    write_images("north/1.jpg", "south/1.jpg")
    (tmp_path / "weather.csv").write_text("day,rain\n1,0\n")
    assert build_manifest(tmp_path).labels == ("north", "south")
    (tmp_path / "list.csv").write_text("path,label,group\nnorth/1.jpg,a,1_fresh\nsouth/1.jpg,b,2_fresh\n")
    with pytest.raises(LeafError, match="Give that file"):
        build_manifest(tmp_path)
    assert [record.group for record in build_manifest(tmp_path / "list.csv").records] == ["1_fresh", "2_fresh"]
