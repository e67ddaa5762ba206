import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image


@pytest.fixture
def write_images(tmp_path):
    """A function that saves a distinct image for each name beneath `tmp_path`, and returns the first path."""

    def write_images(*names, capture_time=None, tags=None):
        for name in names:
            pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (12, 12, 3), np.uint8)
            exif = Image.Exif()
            exif.update(tags or {})
            if capture_time:
                exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((64, 48), Image.Resampling.BICUBIC).save(tmp_path / name, exif=exif)
        return tmp_path / names[0]

    return write_images
