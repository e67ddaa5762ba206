"""Class activation maps of networks that classify by the colour of a patch, so that the right region is known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from leaf_jax.cli import main
from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.manifest import Dataset, ImageRecord, Manifest
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.activation_maps import METHODS, compute_activation_map, explain, overlay_heat_map
from leaf_jax.evaluation.predictions import load_predictions
from leaf_jax.models.network import NetworkConfig, initialize
from leaf_jax.nn.pyramid import PyramidConfig
from leaf_jax.training.recipes import Recipe
from leaf_jax.training.trainer import train_run

SIZE, HALF_PATCH = 160, 16
RED, GREEN = (255, 0, 0), (0, 255, 0)
NETWORKS = {
    "average": NetworkConfig("toy", classes=2),
    "differentiated": NetworkConfig("toy-squared", classes=2),
    "pyramid": NetworkConfig("toy", PyramidConfig(8, spatial_attention=False, channel_attention=False), classes=2),
}


def build_detector(config):
    """Channel 0 detects red and channel 1 green. Later layers only blur them, and each gives one class's logit."""
    variables = initialize(config)
    params, blur = variables["params"], np.outer([1, 2, 1], [1, 2, 1])[..., None, None] / 16
    for name, layer in params["body"].items():
        mixing = np.pad([[1, -1], [-1, 1], [0, 0]], ((0, 0), (0, 6))) if name == "layer0" else np.eye(8)
        layer["conv"]["kernel"][:] = blur * mixing
    params["body"]["layer0"]["norm"]["bias"][:] = -0.5
    for name, layer in params.get("head", {}).items():
        if name.startswith("lateral"):
            layer["kernel"][:] = np.eye(8)
    params["classifier"]["kernel"][:] = 10 * np.eye(8, 2)
    return variables


def paint_patch(image, colour, row, column):
    image[row - HALF_PATCH : row + HALF_PATCH, column - HALF_PATCH : column + HALF_PATCH] = colour
    return image


def create_grey_image():
    return np.full((SIZE, SIZE, 3), 120, np.uint8)


def find_peak(heat):
    return np.argwhere(heat > 0.95 * heat.max()).mean(0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("toy", NETWORKS)
def test_the_peak_is_on_the_discriminative_patch(toy, method):
    heat, logits = compute_activation_map(
        NETWORKS[toy], build_detector(NETWORKS[toy]), paint_patch(create_grey_image(), GREEN, 32, 96), method
    )
    assert logits.argmax() == 1
    assert heat.shape == (SIZE, SIZE)
    assert (heat.min(), heat.max()) == pytest.approx((0, 1), abs=1e-5)
    # A pyramid's own upsampling shifts its coarse feature maps.
    assert find_peak(heat) == pytest.approx((32, 96), abs=10 if toy == "pyramid" else 2)


@pytest.mark.parametrize("method", ["grad-cam", "score-cam"])
@pytest.mark.parametrize("toy", NETWORKS)
def test_each_class_peaks_on_its_own_patch(toy, method):
    image, positions = paint_patch(paint_patch(create_grey_image(), RED, 128, 32), GREEN, 32, 96), [(128, 32), (32, 96)]
    for target in (0, 1):
        heat, _ = compute_activation_map(NETWORKS[toy], build_detector(NETWORKS[toy]), image, method, target)
        assert find_peak(heat) == pytest.approx(positions[target], abs=10)
        assert heat[positions[1 - target]] < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_a_blank_image_gives_a_blank_map(method):
    heat, _ = compute_activation_map(
        NETWORKS["average"], build_detector(NETWORKS["average"]), create_grey_image(), method
    )
    assert not heat.any()


def test_the_overlay_is_red_where_the_heat_is_strong():
    blended = overlay_heat_map(
        np.full((30, 80, 3), 120, np.uint8), np.tile(np.linspace(0.1, 1, 32, dtype=np.float32), (32, 1))
    )
    assert blended.shape == (30, 80, 3)
    assert (blended[15, 0].argmax(), blended[15, -1].argmax()) == (2, 0)


def test_an_unknown_method_is_rejected():
    with pytest.raises(LeafError, match="grad-cam"):
        compute_activation_map(NETWORKS["average"], {}, create_grey_image(), "lime")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["maturity", "tfsnet"])
def test_a_trained_network_peaks_on_the_patch_that_determines_the_label(model, tmp_path):
    rng, colours = np.random.default_rng(0), [(40, 170, 40), (220, 200, 40), (130, 60, 20)]
    images, positions = rng.integers(90, 140, (400, 96, 96, 3)).astype(np.uint8), []
    for index, image in enumerate(images):
        position, distractor = 16 + 32 * np.stack(np.divmod(rng.permutation(9)[:2], 3), 1)
        paint_patch(paint_patch(image, colours[index % 3], *position), (40, 60, 220), *distractor)
        positions.append(position)
    splits = ["train"] * 380 + ["validation"] * 20
    records = [
        ImageRecord(Path(f"{index}.png"), "abc"[index % 3], str(index), split=split, digest=f"{index:064x}")
        for index, split in enumerate(splits)
    ]
    dataset = Dataset(Manifest(tmp_path, tuple(records), tuple("abc")), images, "patches")
    run = train_run(dataset, tmp_path / "run", model, Recipe("adam", 3e-3, "cosine", 2, 16, Augmentation(rotation=0)))
    for method in ("grad-cam", "score-cam"):
        heat_maps = [
            compute_activation_map(run.config.network, run.variables, images[index], method, index % 3, 32)[0]
            for index in range(380, 400)
        ]
        distances = [
            np.abs(find_peak(heat) - position).max() for heat, position in zip(heat_maps, positions[380:], strict=True)
        ]
        assert np.mean(np.array(distances) <= 2 * HALF_PATCH) >= 0.8, method


def test_explain_matches_the_stored_predictions_and_overwrites_nothing(curing_run, tmp_path, capsys):
    predictions = load_predictions(curing_run.folder, curing_run.index, "test")
    path, output_directory = predictions.records[0].path, tmp_path / "overlays"
    output_directory.mkdir()
    (existing := output_directory / f"{path.stem}.score-cam.png").write_text("user data")
    (broken := tmp_path / "broken.jpg").write_text("not an image")
    options = ["--method", "score-cam", "--label", "变黄", "--out", str(output_directory), "--json"]
    assert main(["explain", str(curing_run.folder), str(broken), str(path), *options]) == 1
    failure, result = map(json.loads, capsys.readouterr().out.splitlines())
    assert "broken.jpg" in failure["error"]
    assert list(result["probabilities"].values()) == pytest.approx(predictions.probabilities[0], abs=1e-4)
    assert (result["explained"], existing.read_text()) == ("yellowing", "user data")
    with Image.open(result["picture"]) as blended:
        assert blended.size == (48, 36)

    with pytest.raises(LeafError, match="Choose from fresh"):
        explain(curing_run.folder, path, label="purple")
    with pytest.raises(LeafError, match=r"no calibration\.json"):
        explain(curing_run, shutil.copy(path, tmp_path))
