"""The augmentation config. This module imports nothing heavy, so that `--help` can use it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Augmentation:
    """The strength of each random transform. Colour is the label, so there is no hue or saturation jitter."""

    rotation: float = 180.0  # maximum angle in degrees, in either direction
    mirror: bool = True
    brightness: float = 0.0  # the gain is sampled from 1 ± brightness
    noise: float = 0.0  # maximum σ of Gaussian noise, on a scale of 0 to 1
    zoom: float = 0.0  # the magnification is sampled from 1 - zoom / 3 to 1 + zoom
    shift: float = 0.0  # maximum translation, as a fraction of the image size
    noise_share: float = 1.0  # probability that a sample gets noise
    # Probability that a sample is transformed only by quarter turns and whole pixels. Interpolation blurs the others,
    # and images at inference are not blurred.
    sharp_share: float = 0.0
    text_probability: float = 0.0  # probability that a sample gets a text overlay, like an IP camera's timestamp
