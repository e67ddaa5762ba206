import tracemalloc

import numpy as np
import pytest
from PIL import Image

from leaf_jax.data.cache import decode_images
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.splitting import assign_splits

IMAGE_COUNT, SIZE = 50_000, 64


@pytest.mark.slow
def test_50000_images_keep_no_pixels_and_no_table_of_pairs_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(IMAGE_COUNT):
        (tmp_path / str(index % 9)).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(tmp_path / str(index % 9) / f"{index}.bmp")
    tracemalloc.start()
    try:
        manifest = assign_splits(decode_images(build_manifest(tmp_path), SIZE), (0.7, 0.15, 0.15), 0).manifest
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    print(f"peak {peak / 1e6:.0f} MB")
    assert len({record.group for record in manifest.records}) == IMAGE_COUNT
    assert peak < IMAGE_COUNT * SIZE * SIZE * 3 / 4
