"""Chart detection and matrix fitting, end to end, and `leaf-jax calibrate`."""

import csv
import json
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from leaf_jax.cli import main
from leaf_jax.colour.charts import CHARTS, PATCH_COORDINATES, compute_delta_e
from leaf_jax.colour.detection import measure_chart
from leaf_jax.colour.fitting import fit_calibration
from leaf_jax.data.synthetic import render_chart, render_cure_frame, sample_colour_cast
from leaf_jax.device.calibration import linear_to_srgb, load_calibration
from leaf_jax.device.photo import find_images, open_image
from leaf_jax.errors import LeafError

SPYDER, CLASSIC = CHARTS["spyder24"], CHARTS["classic24"]
# A point inside each corner patch, in the order of the chart's values, and the tolerance in pixels.
REAL_IMAGES = {
    "spyder24_green_cast.jpg": (SPYDER, [(1062, 229), (1036, 1599), (209, 1586), (230, 222)], 60),
    "classic24_a.jpg": (CLASSIC, [(259, 303), (510, 302), (514, 446), (260, 452)], 14),
    "passport24_b.png": (CLASSIC, [(188, 120), (390, 127), (393, 200), (177, 192)], 5),
}


def apply_colour_cast(chart, seed):
    return chart.linear @ np.transpose(sample_colour_cast(seed).matrix)


def compute_recovery_error(image, chart, seed):
    matrix = fit_calibration(measure_chart(image, chart)).calibration.matrix
    return compute_delta_e(apply_colour_cast(chart, seed) @ np.transpose(matrix), chart.lab)


def test_the_spyder_values_are_datacolors(shared):
    with (shared / "data/cards/spydercheckr24.csv").open(encoding="utf-8") as file:
        published = {row["patch"]: row for row in csv.DictReader(file)}
    rows = [published[f"{row}{column}"] for column in "HGFE" for row in range(1, 7)]
    np.testing.assert_array_equal(SPYDER.lab, [[float(row[axis]) for axis in "Lab"] for row in rows])
    srgb = [[int(row[channel]) for channel in "RGB"] for row in rows]
    assert np.abs(255 * linear_to_srgb(SPYDER.linear) - srgb).mean() < 1


def test_importing_colour_science_preserves_numpys_print_options():
    assert np.get_printoptions()["legacy"] is False


@settings(max_examples=8)
@given(st.sampled_from([SPYDER, CLASSIC]), st.integers(0, 2**32), st.booleans())
def test_a_known_matrix_is_recovered_from_a_synthetic_chart_in_any_pose(chart, seed, mirrored):
    image = render_chart(apply_colour_cast(chart, seed), seed)
    assert compute_recovery_error(np.ascontiguousarray(image[:, ::-1]) if mirrored else image, chart, seed).max() < 1


def test_nonuniform_illumination_does_not_bias_the_matrix():
    x, y = (PATCH_COORDINATES - PATCH_COORDINATES.mean(axis=0)).T
    illumination = np.exp(0.12 * x + 0.1 * y - 0.03 * (x**2 + y**2 - np.mean(x**2 + y**2)))  # varies by 3×
    measured = apply_colour_cast(SPYDER, 3) * illumination[:, None]
    assert compute_recovery_error(render_chart(measured, 3), SPYDER, 3).mean() < 0.5
    assert (
        compute_delta_e(apply_colour_cast(SPYDER, 3) @ np.linalg.lstsq(measured, SPYDER.linear)[0], SPYDER.lab).mean()
        > 2
    )


def test_clipped_patches_are_excluded():
    measured = CLASSIC.linear * (2.2, 1.5, 1.2)
    measurement = measure_chart(render_chart(measured, 0), CLASSIC)
    np.testing.assert_array_equal(measurement.clipped, ((measured > 0.97) | (measured < 0)).any(axis=1))
    matrix = fit_calibration(measurement).calibration.matrix
    np.testing.assert_allclose(matrix, np.diag(1 / np.array((2.2, 1.5, 1.2))), atol=0.01)
    with pytest.raises(LeafError, match="Change the exposure"):
        fit_calibration(measure_chart(render_chart(CLASSIC.linear * 3.5, 0), CLASSIC))


def test_a_small_chart_is_detected_in_a_barn_frame():
    frame = render_cure_frame(0.3, 0, (3264, 2448))
    frame[900:1260, 2000:2360] = render_chart(apply_colour_cast(SPYDER, 1), 1, 360)
    assert compute_recovery_error(frame, SPYDER, 1).mean() < 1


def make_tiled_wall():
    tiles = np.random.default_rng(0).integers(0, 256, (30, 1, 30, 1, 3), np.uint8).repeat(20, 1).repeat(20, 3)
    return np.pad(tiles, [(0, 0), (3, 3), (0, 0), (3, 3), (0, 0)]).reshape(780, 780, 3)


@pytest.mark.parametrize(
    "make_image",
    [
        lambda: render_cure_frame(0.5, 0, 400),
        lambda: render_chart(np.random.default_rng(0).permutation(SPYDER.linear), 0),
        lambda: render_chart(SPYDER.linear, 0)[:, :240].copy(),
        lambda: np.zeros((1, 1, 3), np.uint8),
        make_tiled_wall,
    ],
    ids=["leaves", "another palette", "half a chart", "one pixel", "tiles"],
)
def test_an_image_without_a_chart_is_rejected(make_image):
    with pytest.raises(LeafError, match=r"No SpyderCheckr 24 was found.*--corners"):
        measure_chart(make_image(), SPYDER)


def test_a_poor_fit_is_rejected():
    shadowed = SPYDER.linear * np.resize((1, 0.4, 0.45, 1, 0.4), 24)[:, None]
    with pytest.raises(LeafError, match="The fit is poor"):
        fit_calibration(measure_chart(render_chart(shadowed, 0), SPYDER))


@pytest.mark.parametrize("rotation_count", range(4))
@pytest.mark.parametrize("name", REAL_IMAGES)
def test_real_charts_are_detected_in_every_rotation(name, rotation_count, shared):
    chart, corners, tolerance = REAL_IMAGES[name]
    image = np.asarray(open_image(shared / "data/cards" / name))
    for _ in range(rotation_count):
        corners = [(y, image.shape[1] - 1 - x) for x, y in corners]
        image = cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE)
    np.testing.assert_allclose(measure_chart(image, chart).corners, corners, atol=tolerance)


@pytest.mark.parametrize("name", REAL_IMAGES)
def test_the_wrong_chart_is_rejected_and_the_correct_one_named(name, shared):
    chart = REAL_IMAGES[name][0]
    with pytest.raises(LeafError, match=f"Use --card {chart.name}"):
        measure_chart(np.asarray(open_image(shared / "data/cards" / name)), CLASSIC if chart is SPYDER else SPYDER)


def test_the_green_cast_is_corrected_on_held_out_patches(shared):
    measurement = measure_chart(np.asarray(open_image(shared / "data/cards/spyder24_green_cast.jpg")), SPYDER)
    fit, usable = fit_calibration(measurement), ~measurement.clipped
    measured, lab = measurement.linear[usable], SPYDER.lab[usable]
    best_gain = compute_delta_e(np.geomspace(0.25, 4, 400)[:, None, None] * measured, lab).mean(axis=1).min()
    assert fit.delta_e_exposure_only == pytest.approx(best_gain, abs=0.02)
    assert fit.calibration.delta_e_after < fit.delta_e_held_out <= 0.6 * best_gain
    assert (
        fit.calibration.delta_e_after
        < compute_delta_e(measured @ np.linalg.lstsq(measured, SPYDER.linear[usable])[0], lab).mean()
    )


@pytest.fixture
def calibrate(tmp_path, capsys):
    Image.fromarray(render_chart(apply_colour_cast(SPYDER, 5), 5)).save(tmp_path / "色卡.jpg", quality=95)

    def run_command(out, *options):
        status = main(["calibrate", str(tmp_path / "色卡.jpg"), "--card", "spyder24", "--out", str(out), *options])
        return status, *capsys.readouterr()

    return run_command


def test_the_command_writes_a_calibration_and_a_preview_that_is_not_indexed_as_an_image(calibrate, tmp_path):
    status, out, _ = calibrate(tmp_path / "camera/calibration.json", "--json")
    result = json.loads(out)
    errors = {"delta_e_before", "delta_e_after", "delta_e_held_out", "delta_e_exposure_only"}
    assert result.keys() == {"matrix", "card", "clipped_patches", "corners", "picture", *errors}
    assert status == 0 and result["delta_e_after"] < 1 < result["delta_e_before"]
    np.testing.assert_array_equal(load_calibration(tmp_path / "camera/calibration.json").matrix, result["matrix"])
    assert len(ElementTree.parse(result["picture"]).findall(".//{*}image")) == 2
    assert find_images(tmp_path / "camera") == []

    corners = [f"{x + 3},{y - 2}" for x, y in np.array(result["corners"])[[2, 0, 1, 3]]]
    status, out, _ = calibrate(tmp_path / "camera", "--corners", *corners)
    assert status == 0 and "applies to the images under" in out
    np.testing.assert_allclose(
        load_calibration(tmp_path / "camera/calibration.json").matrix, result["matrix"], atol=0.02
    )


@pytest.mark.parametrize(
    ("corners", "message"),
    [
        ("0,0 9000,0 9000,9000 0,9000", "inside the 480×480 image"),
        ("5,5 5,5 5,5 5,5", "convex quadrilateral"),
        ("10,10 60,10 60,40 10,40", "no SpyderCheckr 24 between those corners"),
    ],
)
def test_invalid_corners_are_rejected(corners, message, calibrate, tmp_path):
    status, _, error = calibrate(tmp_path / "calibration.json", "--corners", *corners.split())
    assert status == 1 and message in error and "色卡.jpg" in error
    assert not list(tmp_path.glob("calibration.*"))


@pytest.mark.parametrize("file_name", ["calibration.json", "calibration.svg"])
def test_the_users_files_are_not_replaced(file_name, calibrate, tmp_path):
    (tmp_path / file_name).write_bytes(b"mine")
    status, _, error = calibrate(tmp_path / "calibration.json")
    assert status == 1 and file_name in error
    assert (tmp_path / file_name).read_bytes() == b"mine"
