"""A network and an image directory that train in seconds. As a script: `python tiny.py IMAGES RUN`."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import leaf_jax
from leaf_jax.errors import run_with_error_handling
from leaf_jax.models.network import NetworkConfig
from leaf_jax.models.stdc import StdcConfig
from leaf_jax.options import Experiment, Options
from leaf_jax.pipeline import load_split_dataset
from leaf_jax.training import loop
from leaf_jax.training.recipes import FROM_SCRATCH
from leaf_jax.training.sharding import join_cluster
from leaf_jax.training.trainer import train_run

NETWORK = NetworkConfig(StdcConfig(widths=(32,)))
RECIPE = replace(FROM_SCRATCH, epochs=4, batch=8, minimum_steps=0, early_share=0)
COLOURS = {"brown": (130, 80, 40), "green": (60, 140, 50), "yellow": (200, 180, 50)}


def write_images(directory, colours=COLOURS, count=20, seed=0):
    rng = np.random.default_rng(seed)
    for label, colour in colours.items():
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            blotches = np.clip(rng.normal(colour, 30, (8, 8, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(blotches).resize((40, 32)).save(directory / label / f"leaf{seed}-{index}.png")
    return directory


def train_tiny(images, out, recipe=RECIPE, weights=None, teacher=None, seed=0):
    """Training alone, with no scores, export or report."""
    start = {"weights": weights and str(weights), "teacher": teacher and str(teacher), "seed": seed}
    return train_run(
        load_split_dataset(Experiment(), Options(images, **start), 32), out, "tiny", recipe, network=NETWORK, **start
    )


def run_tiny_pipeline(images, out, **options):
    return leaf_jax.train(images, out, **{"network": NETWORK, "recipe": RECIPE, "size": 32} | options)


if __name__ == "__main__":
    join_cluster()
    loop.SECONDS_BETWEEN_SAVES = 0
    recipe = replace(RECIPE, epochs=int(sys.argv[3]))
    sys.exit(run_with_error_handling(lambda: train_tiny(Path(sys.argv[1]), Path(sys.argv[2]), recipe) and 0))
