import pytest
from PIL import Image

from tests.toy_barn import write_frames, write_model


@pytest.fixture
def write_blank_images(tmp_path):
    """A function that saves a 64×48 image with EXIF `tags` for each name, and returns the first path."""

    def write_images(*names, tags=None):
        exif = Image.Exif()
        exif.update(tags or {})
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (64, 48), "green").save(tmp_path / name, exif=exif)
        return tmp_path / names[0]

    return write_images


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "run" / "export" / "model.onnx")


@pytest.fixture
def image_path(tmp_path):
    return write_frames(tmp_path / "images", [2])[0]
