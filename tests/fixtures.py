"""Fixtures that several test directories import into their conftest.py."""

from datetime import datetime, timedelta

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.cache import decode_images
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.splitting import assign_splits
from leaf_jax.device.calibration import Calibration, save_calibration
from leaf_jax.device.labels import CURING_STATES
from leaf_jax.evaluation.predictions import score_run
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.backbones.backbone import Backbone
from leaf_jax.nn.layers import ConvNorm
from leaf_jax.training.recipes import Recipe
from leaf_jax.training.trainer import train_run


class Toy(nn.Module):
    """A backbone of five small convolutions, which compiles quickly."""

    @nn.compact
    def __call__(self, x, mode):
        feature_maps = [x]
        for index in range(5):
            feature_maps.append(ConvNorm(8, 3, 2, name=f"layer{index}")(feature_maps[-1], mode))
        return feature_maps[1:]


class SquaredTop(nn.Module):
    """Its features are not the feature map's average, so Grad-CAM needs the gradient."""

    def __call__(self, x, mode):
        return {"map": x, "features": (x**2).mean((1, 2))}


@pytest.fixture(autouse=True)
def toy_backbones(monkeypatch):
    monkeypatch.setitem(BACKBONES, "toy", Backbone(Toy))
    monkeypatch.setitem(BACKBONES, "toy-squared", Backbone(Toy, top=SquaredTop))


def save_image(path, colour, seed, **options):
    """Save a 48×36 image of block noise around `colour`. `options` go to Pillow's `save`."""
    pixels = np.random.default_rng(seed).normal(colour, 25, (12, 12, 3)).clip(0, 255).astype(np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize((48, 36), Image.Resampling.NEAREST).save(path, **options)


@pytest.fixture(scope="session")
def cures(tmp_path_factory):
    """A dataset of six timestamped, calibrated curing runs through three states."""
    root = tmp_path_factory.mktemp("cures")
    for run in range(6):
        for frame in range(9):
            time = datetime(2024, 7, 1 + 3 * run) + timedelta(hours=3 * frame)
            path = root / f"run_{run}" / CURING_STATES[frame // 3] / f"{time:%Y%m%d_%H%M%S}.png"
            save_image(path, (70 + 15 * frame, 170 - 10 * frame, 60), 9 * run + frame)
        save_calibration(root / f"run_{run}" / "calibration.json", Calibration(np.diag([1.1, 1.0, 0.9])))
    return root


def train_scored_run(data, directory, fractions=(0.6, 0.2, 0.2)):
    """Train the toy backbone on `data` for two epochs, and score it. There is no export or report."""
    dataset = assign_splits(decode_images(build_manifest(data), 32), fractions, 0)
    run = train_run(dataset, directory, "toy", Recipe("adam", 1e-2, "constant", 2, 8, Augmentation(rotation=0)))
    score_run(run, dataset)
    return run


@pytest.fixture(scope="session")
def curing_run(cures, tmp_path_factory):
    """A scored run on `cures`. Copy it before modifying it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "toy", Backbone(Toy))
        return train_scored_run(cures, tmp_path_factory.mktemp("curing") / "run")
