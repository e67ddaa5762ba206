import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from leaf_jax.data.synthetic import render_cure_frame
from leaf_jax.device.photo import find_images, open_image, read_photo
from leaf_jax.device.quality import find_quality_issue


def add_reflection(image):
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).circle((image.width * 0.6, image.height * 0.4), image.height * 0.4, fill=255)
    return Image.composite(Image.new("RGB", image.size, "white"), image, mask.filter(ImageFilter.GaussianBlur(8)))


CORRUPTIONS = {
    "none": (None, lambda image: image),
    "dim": (None, lambda image: ImageEnhance.Brightness(image).enhance(0.6)),
    "lamp off": ("dark", lambda image: ImageEnhance.Brightness(image).enhance(0.1)),
    "out of focus": ("blurred", lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 25))),
    "overexposed": ("glare", lambda image: ImageEnhance.Brightness(image).enhance(6)),
    "veiled": ("glare", lambda image: Image.blend(image, Image.new("RGB", image.size, "white"), 0.75)),
    "reflection": ("glare", add_reflection),
}


@pytest.mark.parametrize("size", [64, 224])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corruption_is_detected_at_every_stage_of_a_cure(corruption, size):
    expected, corrupt = CORRUPTIONS[corruption]
    for seed, progress in enumerate((0.05, 0.5, 0.95)):
        frame = corrupt(Image.fromarray(render_cure_frame(progress, seed, (256, 192))))
        assert find_quality_issue(np.asarray(frame.resize((size, size), Image.Resampling.BILINEAR))) == expected


def test_real_images_pass_until_they_are_blurred(shared):
    """The bananas lie on a white backdrop, which is not glare."""
    ripening = find_images(shared / "data" / "ripening")
    for path in ripening + find_images(shared / "data" / "seedlings")[::100]:
        assert find_quality_issue(read_photo(path, 224)) is None, path
    for path in ripening[::10]:
        blurred = open_image(path).resize((224, 224)).filter(ImageFilter.GaussianBlur(3))
        assert find_quality_issue(np.asarray(blurred)) == "blurred", path
