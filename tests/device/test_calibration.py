import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.colour.charts import colour
from leaf_jax.device.calibration import Calibration, find_calibration, load_calibration, save_calibration
from leaf_jax.errors import LeafError


@given(st.integers(0, 2**32))
def test_correction_matches_colour_science(seed):
    rng = np.random.default_rng(seed)
    image, matrix = rng.integers(0, 256, (2, 9, 7, 3), np.uint8), np.eye(3) + rng.normal(0, 0.4, (3, 3))
    linear = colour.algebra.vecmul(matrix, colour.cctf_decoding(image / 255, "sRGB"))
    expected = 255 * colour.cctf_encoding(linear.clip(0, 1), "sRGB")
    np.testing.assert_allclose(Calibration(matrix).apply(image), expected, atol=0.55)


def test_the_identity_changes_no_code_value():
    greys = np.arange(256, dtype=np.uint8)[:, None].repeat(3, axis=1)
    np.testing.assert_array_equal(Calibration(np.eye(3)).apply(greys), greys)


def test_the_nearest_calibration_above_an_image_applies(tmp_path, monkeypatch):
    (tmp_path / "barn/left/fresh").mkdir(parents=True)
    outer, inner = Calibration(np.eye(3)), Calibration(2 * np.eye(3), "spyder24", 9.0, 3.0)
    save_calibration(tmp_path / "barn/calibration.json", outer)
    save_calibration(tmp_path / "barn/left/calibration.json", inner)
    assert find_calibration(tmp_path / "barn/left/fresh/1.jpg") == inner
    assert find_calibration(tmp_path / "barn/right/1.jpg") == outer
    assert find_calibration(tmp_path / "1.jpg") is None
    monkeypatch.chdir(tmp_path / "barn/left/fresh")
    assert find_calibration("1.jpg") == inner
    assert find_calibration("../../1.jpg") == outer


def test_a_dangling_link_to_a_calibration_is_an_error(tmp_path):
    save_calibration(tmp_path / "calibration.json", Calibration(np.eye(3)))
    (tmp_path / "left").mkdir()
    (tmp_path / "left/calibration.json").symlink_to(tmp_path / "unmounted/calibration.json")
    with pytest.raises(LeafError, match="no calibration file at"):
        find_calibration(tmp_path / "left/1.jpg")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"matrix": np.eye(3).tolist()}, "not written by leaf-jax"),
        ({"format_version": 2, "matrix": np.eye(3).tolist()}, "Upgrade"),
        ({"format_version": 1}, "no usable"),
        ({"format_version": 1, "matrix": np.eye(2).tolist()}, "no usable"),
        ({"format_version": 1, "matrix": np.ones((3, 3)).tolist()}, "no usable"),
        ({"format_version": 1, "matrix": np.diag([1, 1, np.nan]).tolist()}, "no usable"),
        ({"format_version": 1, "matrix": "red"}, "no usable"),
    ],
)
def test_a_bad_calibration_is_refused(fields, message, tmp_path):
    (tmp_path / "calibration.json").write_text(json.dumps(fields), "utf-8")
    with pytest.raises(LeafError, match=message):
        load_calibration(tmp_path / "calibration.json")


def test_format_1_opens_even_after_notepad_has_saved_it(tmp_path):
    text = '{"format_version": 1, "matrix": [[2, 0, 0], [0, 1, 0], [0, 0, 1]], "card": "classic24"}'
    (tmp_path / "camera.json").write_text(text, "utf-8-sig")
    assert load_calibration(tmp_path / "camera.json") == Calibration(np.diag([2, 1, 1]), "classic24")


def test_the_stored_keys_and_the_repr_in_fingerprints_are_stable(tmp_path):
    matrix = [[2.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    save_calibration(path := tmp_path / "calibration.json", Calibration(matrix, "classic24", 9.5, 2))
    expected = {"format_version": 1, "matrix": matrix, "card": "classic24", "delta_e_before": 9.5, "delta_e_after": 2}
    assert json.loads(path.read_bytes()) == expected
    assert repr(load_calibration(path)) == (
        "Calibration(matrix=((2.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)), card='classic24', "
        "delta_e_before=9.5, delta_e_after=2)"
    )
