from pathlib import Path

import pytest

from leaf_jax.data.manifest import ImageRecord, Manifest
from leaf_jax.reporting.summary import describe_split_problems


def build_manifest(*splits):
    records = tuple(ImageRecord(Path(f"/images/{index}.jpg"), "a", split=split) for index, split in enumerate(splits))
    return Manifest(Path("/images"), records, ("a",))


def test_images_without_a_split_are_counted():
    (problem,) = describe_split_problems(build_manifest("train", None, None), {})
    assert "2 images, such as 1.jpg" in problem


@pytest.mark.parametrize(
    ("test_accuracy", "half_width", "expected"),
    [(0.485, 0.3, "29 points"), (0.72, 0.01, "6 points"), (0.72, 0.1, None)],
)
def test_a_wide_gap_between_validation_and_test_is_stated(test_accuracy, half_width, expected):
    metrics = {
        split: {"accuracy": accuracy, "interval": [accuracy - half_width, accuracy + half_width]}
        for split, accuracy in (("validation", 0.779), ("test", test_accuracy))
    }
    problems = describe_split_problems(build_manifest("train"), metrics)
    assert [expected in problem for problem in problems] == [True] * bool(expected)
