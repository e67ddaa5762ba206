"""A camera's colour correction: a 3×3 matrix in linear light, stored as calibration.json above its images."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

import numpy as np

from leaf_jax.device.schema import DECODE_ERRORS, Key, decode, encode
from leaf_jax.errors import LeafError
from leaf_jax.storage import read_versioned, write_versioned

CALIBRATION_FILE = "calibration.json"
FORMAT_VERSION = 1
LINEAR_STEPS = 65535  # enough for the lookup table to round as the formula does


def srgb_to_linear(encoded: np.ndarray) -> np.ndarray:
    """Linearize the sRGB values `encoded`, in [0, 1] (IEC 61966-2-1)."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def linear_to_srgb(linear: np.ndarray) -> np.ndarray:
    """Clip `linear` to [0, 1] and apply the sRGB transfer function (IEC 61966-2-1)."""
    linear = np.clip(linear, 0, 1)
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


@cache
def build_lookup_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the tables from 8-bit sRGB to linear steps and back, which exported graphs use too."""
    to_linear = srgb_to_linear(np.arange(256) / 255) * LINEAR_STEPS
    to_encoded = np.rint(linear_to_srgb(np.arange(LINEAR_STEPS + 1) / LINEAR_STEPS) * 255)
    return to_linear.astype(np.float32), to_encoded.astype(np.uint8)


@dataclass(frozen=True)
class Calibration:
    """corrected = matrix @ (r, g, b), in linear sRGB. Any 3×3 array-like is accepted, and kept as tuples."""

    # A run's fingerprint includes the repr, and with it these attribute names.
    matrix: Annotated[tuple[tuple[float, ...], ...], Key("matrix")]
    card: Annotated[str | None, Key("card", optional=True)] = None
    # The mean CIEDE2000 of the card's patches.
    delta_e_before: Annotated[float | None, Key("delta_e_before", optional=True)] = None
    delta_e_after: Annotated[float | None, Key("delta_e_after", optional=True)] = None

    def __post_init__(self) -> None:
        matrix = np.asarray(self.matrix, np.float64)
        if matrix.shape != (3, 3) or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
            raise ValueError(f"matrix must be an invertible 3×3 matrix, got {self.matrix!r}")
        object.__setattr__(self, "matrix", tuple(map(tuple, matrix.tolist())))

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Correct the uint8 sRGB `image` of shape [..., 3]."""
        to_linear, to_encoded = build_lookup_tables()
        # Contiguous channel planes are faster than a three-wide matrix product, and start no BLAS threads.
        red, green, blue = (to_linear.take(image[..., channel]) for channel in range(3))
        corrected = np.empty(image.shape, np.uint8)
        for channel, (r, g, b) in enumerate(self.matrix):
            mixed = np.clip(r * red + g * green + b * blue + 0.5, 0, LINEAR_STEPS)
            corrected[..., channel] = to_encoded.take(mixed.astype(np.uint16))
        return corrected


def save_calibration(path: Path, calibration: Calibration) -> None:
    """Write `calibration` to `path` atomically."""
    write_versioned(path, encode(calibration), FORMAT_VERSION)


def load_calibration(path: Path | str) -> Calibration:
    """Read the calibration file at `path`."""
    remedy = "Make it with `leaf-jax calibrate`."
    try:
        return decode(Calibration, read_versioned(Path(path), FORMAT_VERSION))
    except FileNotFoundError as error:
        raise LeafError(f"There is no calibration file at {path}. {remedy}") from error
    except DECODE_ERRORS as error:
        raise LeafError(f"{path} contains no usable colour calibration ({error!r}). {remedy}") from error


def find_calibration(image_path: Path | str) -> Calibration | None:
    """Load the calibration.json in the nearest ancestor of `image_path`, without resolving symbolic links."""
    for directory in Path(os.path.abspath(image_path)).parents:  # noqa: PTH100
        if (directory / CALIBRATION_FILE).exists(follow_symlinks=False):  # a dangling link is an error
            return load_calibration(directory / CALIBRATION_FILE)
    return None


def select_calibration(
    model: Path, needs_calibration: bool, image_path: Path, explicit: Calibration | None
) -> Calibration | None:
    """Select the calibration that gives an image the colours of a model's training data.

    Args:
        model: The model's path, for errors.
        needs_calibration: Whether the model was trained on colour-corrected images.
        image_path: The image.
        explicit: A calibration that takes precedence over the image's calibration.json.

    Returns:
        The calibration, or None for a model that was trained on uncorrected images.
    """
    if not needs_calibration:
        if explicit is not None:
            raise LeafError(f"{model} was trained on uncorrected images. Leave out the calibration.")
        return None
    if calibration := explicit or find_calibration(image_path):
        return calibration
    raise LeafError(
        f"{model} was trained on colour-corrected images, and {image_path.parent} has no calibration.json. "
        "Make one with `leaf-jax calibrate`, or pass --calibration FILE."
    )
