"""Random augmentation of one image: affine transform, brightness, noise and text overlays.

Colour is the label, so no transform changes hue. The text, which imitates the timestamp that an IP camera burns into
its frames, is white or black for the same reason.
"""

import string
from functools import cache

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from leaf_jax.data.augmentation import Augmentation

Image = UInt8[np.ndarray, "size size 3"]
Batch = UInt8[np.ndarray, "batch size size 3"]
Mask = UInt8[np.ndarray, "height width"]  # opacity, from 0 to 255

CHARACTERS = 5 * string.digits + 3 * "-:/ " + string.ascii_letters  # repeats set each character's frequency
GLYPH_HEIGHT, GLYPH_WIDTH = 24, 16  # in pixels, before a line is resized
MAX_LINE_COUNT = 3
LINE_LENGTH_RANGE = (6, 30)  # in characters
LINE_HEIGHT_RANGE = (0.025, 0.14)  # as a fraction of the image size
WIDTH_SCALE_RANGE = (0.45, 1.0)  # resizing a wide frame to a square narrows its text
MAX_MARGIN = 0.1  # between a line and the edge, as a fraction of the image size
VERTICAL_PROBABILITY = 0.15  # a camera mounted on its side

_MAX_GAINS = 255 / np.arange(256).clip(1)  # the gain that takes each value to 255


@cache
def _render_glyphs() -> UInt8[np.ndarray, "weights characters height width"]:
    """Render `CHARACTERS` in a regular and a bold weight."""
    glyphs = np.zeros((2, len(CHARACTERS), GLYPH_HEIGHT, GLYPH_WIDTH), np.uint8)
    for weight, index in np.ndindex(glyphs.shape[:2]):
        origin, font = (1, GLYPH_HEIGHT - 4), cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(glyphs[weight, index], CHARACTERS[index], origin, font, 0.75, (255,), weight + 1, cv2.LINE_AA)
    return glyphs


def _sample_masks(rng: np.random.Generator) -> tuple[Mask, Mask]:
    """Sample the mask of a line of text, and that of its background: nothing, an outline or a box."""
    indices = rng.integers(len(CHARACTERS), size=rng.integers(*LINE_LENGTH_RANGE))
    text = np.hstack(_render_glyphs()[rng.integers(2), indices])
    match rng.integers(4):
        case 0:
            return text, np.zeros_like(text)
        case 1:
            return text, cv2.dilate(text, np.ones((5, 5), np.uint8))
        case 2:
            return text, np.full_like(text, 255)
        case _:
            return text, np.full_like(text, rng.integers(64, 255))


def _sample_offset(free_pixels: int, max_margin: int, rng: np.random.Generator) -> int:
    """Sample an offset within `max_margin` of either end of the range from 0 to `free_pixels`."""
    margin = int(rng.integers(min(max_margin, free_pixels) + 1))
    return margin if rng.random() < 0.5 else free_pixels - margin


def _draw_line(image: Image, rng: np.random.Generator) -> None:
    """Draw one line of text along an edge of `image`, in place."""
    size, masks = len(image), _sample_masks(rng)
    height = max(round(size * np.exp(rng.uniform(*np.log(LINE_HEIGHT_RANGE)))), 1)
    width = min(round(height * masks[0].shape[1] / GLYPH_HEIGHT * rng.uniform(*WIDTH_SCALE_RANGE)), size)
    top = _sample_offset(size - height, round(size * MAX_MARGIN), rng)
    left = _sample_offset(size - width, round(size * rng.choice((MAX_MARGIN, 1))), rng)
    canvas = image.swapaxes(0, 1) if rng.random() < VERTICAL_PROBABILITY else image
    region = canvas[top : top + height, left : left + width]
    # Area averaging gives the grey, often illegible text that shrinking a full-size frame does.
    text, background = (cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA) / 255 for mask in masks)
    text_value = 255 if rng.random() < 2 / 3 else 0
    opacity = np.maximum(text, background)
    overlay = text * text_value + (opacity - text) * (255 - text_value)
    region[:] = np.rint(region * (1 - opacity[..., None]) + overlay[..., None])


def add_text_overlay(image: Image, rng: np.random.Generator) -> Image:
    """Draw lines of random text near the edges of an image.

    Args:
        image: A square RGB image. It is not modified.
        rng: The source of each line's characters, style, size and position.

    Returns:
        A copy of `image` with 1 to `MAX_LINE_COUNT` lines on it.
    """
    result = image.copy()
    for _ in range(rng.integers(MAX_LINE_COUNT) + 1):
        _draw_line(result, rng)
    return result


def _sample_bernoulli(probability: float, rng: np.random.Generator) -> bool:
    return probability >= 1 or (probability > 0 and rng.random() < probability)


def _sample_affine_transform(
    source_size: int, size: int, config: Augmentation, rng: np.random.Generator
) -> Float[np.ndarray, "2 3"]:
    """Sample the affine map from output pixels to source pixels."""
    is_sharp = _sample_bernoulli(config.sharp_share, rng)
    if is_sharp:
        quarter_turns = config.rotation // 90
        angle, scale = np.pi / 2 * round(rng.uniform(-quarter_turns, quarter_turns)), source_size / size
    else:
        angle = np.radians(rng.uniform(-config.rotation, config.rotation))
        scale = source_size / size / (1 + rng.uniform(-config.zoom / 3, config.zoom))
    flip = rng.choice((-1, 1)) if config.mirror else 1
    linear = scale * np.array([[flip * np.cos(angle), -np.sin(angle)], [flip * np.sin(angle), np.cos(angle)]])
    shift = source_size * rng.uniform(-config.shift, config.shift, 2)
    centre = (source_size - 1) / 2 + (shift.round() if is_sharp else shift)
    return np.column_stack([linear, centre - linear @ np.full(2, (size - 1) / 2)])


def _adjust_brightness(image: Image, gain: float) -> Image:
    """Cap each pixel's gain where a channel saturates. Clipping that channel alone would shift yellow to green."""
    if gain * image.max() <= 255:
        return cv2.convertScaleAbs(image, alpha=gain)
    red, green, blue = planes = cv2.split(image)
    gains = cv2.LUT(cv2.max(red, cv2.max(green, blue)), np.minimum(gain, _MAX_GAINS, dtype=np.float32))
    return cv2.merge([cv2.multiply(plane, gains, dtype=cv2.CV_8U) for plane in planes])


def augment_image(image: Image, size: int, config: Augmentation, rng: np.random.Generator) -> Image:
    """Create one augmented sample.

    Args:
        image: A square RGB image. It is not modified.
        size: The output size in pixels.
        config: The strength of each transform.
        rng: The source of the transforms' parameters.

    Returns:
        A new image of shape [size, size, 3].
    """
    transform = _sample_affine_transform(len(image), size, config, rng)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    sample = cv2.warpAffine(image, transform, (size, size), flags=flags, borderMode=cv2.BORDER_REFLECT_101)
    sample = _adjust_brightness(sample, 1 + rng.uniform(-config.brightness, config.brightness))
    if config.noise and _sample_bernoulli(config.noise_share, rng):
        noise = rng.standard_normal(sample.shape, np.float32) * rng.uniform(0, 255 * config.noise)
        sample = cv2.add(sample, noise, dtype=cv2.CV_8U)
    # Last, as in a camera: its text does not move with the scene, and has neither its exposure nor its noise.
    return add_text_overlay(sample, rng) if _sample_bernoulli(config.text_probability, rng) else sample
