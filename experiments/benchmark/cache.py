"""Building the decoded cache from 3264×2448 JPEGs, against torchvision's ImageFolder with as many workers.

leaf-jax lists the directory, hashes every file and writes the cache to disk; the baseline only decodes and resizes.
Entropy decoding costs both the same and grows with the file size, so there are two JPEG qualities.
"""

import io
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from experiments.benchmark.harness import FRAME_SHAPE, IMAGE_SIZE, SCRIPT_DIRECTORY, Baselines, Rates, measure_seconds
from leaf_jax.concurrency import get_thread_count
from leaf_jax.data.cache import decode_images
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.synthetic import render_cure_frame

UNIT = "images/s"
IMAGE_COUNT = 96
JPEG_QUALITIES = (80, 92)
SENSOR_NOISE = 4  # grey levels; without it the upscaled synthetic frame compresses unrealistically well


def measure_rates(baselines: Baselines | None) -> Rates:
    """Time both JPEG qualities, and the `baselines` if given."""
    rates, script = {}, SCRIPT_DIRECTORY / "image_folder.py"
    for quality in JPEG_QUALITIES:
        jpeg = make_barn_jpeg(quality)
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch, "images")
            for index in range(IMAGE_COUNT):
                path = directory / f"class_{index % 2}" / f"{index}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(jpeg + str(index).encode())  # makes each file unique
            row = {"ours": IMAGE_COUNT / measure_seconds(partial(_build_cache, directory), repeats=3, warm_up=1)}
            if baselines:
                row["peer"] = baselines.run_json_script(script, directory, IMAGE_SIZE, get_thread_count())
        rates[f"{len(jpeg) / 1e6:.1f} MB JPEG"] = row
    return rates


def make_barn_jpeg(quality: int) -> bytes:
    """Encode a synthetic full-size frame with sensor noise, at the JPEG `quality`."""
    upscaled = Image.fromarray(render_cure_frame(0.4, 0, 448)).resize(FRAME_SHAPE, Image.Resampling.BICUBIC)
    noise = np.random.default_rng(0).normal(0, SENSOR_NOISE, (*FRAME_SHAPE[::-1], 1)).astype(np.float32)
    file = io.BytesIO()
    Image.fromarray((np.asarray(upscaled) + noise).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return file.getvalue()


def _build_cache(directory: Path) -> None:
    with mock.patch.dict(os.environ, LEAF_JAX_CACHE=tempfile.mkdtemp(dir=directory.parent)):  # an empty cache each time
        decode_images(build_manifest(directory), IMAGE_SIZE)
