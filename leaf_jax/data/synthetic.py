"""Seeded synthetic leaves, cures and colour charts, and the datasets made of them. Accuracy on them is no result."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from leaf_jax.data.cache import ensure_cached_directory
from leaf_jax.data.manifest import SYNTHETIC_MARKER
from leaf_jax.device.calibration import CALIBRATION_FILE, Calibration, linear_to_srgb, save_calibration
from leaf_jax.device.labels import CURING_STATES, MATURITY_LABELS

RgbImage = UInt8[np.ndarray, "height width 3"]
Plane = Float[np.ndarray, "height width"]

# Blade and vein colours, at the middle of each class.
MATURITY_COLOURS = np.array(
    [[(58, 118, 52), (104, 152, 88)], [(132, 164, 62), (206, 216, 168)], [(196, 186, 84), (232, 228, 196)]]
)
CURING_COLOURS = np.array([
    [(76, 138, 56), (112, 164, 92)],
    [(146, 170, 58), (92, 146, 70)],
    [(208, 198, 72), (138, 170, 90)],
    [(228, 178, 54), (226, 216, 150)],
    [(208, 140, 44), (234, 206, 160)],
    [(170, 108, 48), (188, 150, 110)],
    [(132, 82, 46), (70, 42, 34)],
])  # fmt: skip
MAX_SIZE = 512  # larger frames are upscaled from this size, since they have no finer detail

RENDERER_VERSION = 1  # increment when the images change
LEAVES_PER_CLASS = 60
RUN_COUNT = 10
FRAME_SPACING = timedelta(hours=3)
FRAMES_PER_STATE = (6, 9, 9, 8, 8, 8, 8)  # on average: a week in all
CHART_IMAGE_NAME = ".card.jpg"  # hidden, so that it is not listed as a frame


def _blend(background: np.ndarray, foreground: np.ndarray | tuple[int, ...], alpha: Plane) -> np.ndarray:
    return background + (np.asarray(foreground, np.float32) - background) * alpha.clip(0, 1)[..., None]


def _sample_noise(rng: np.random.Generator, shape: tuple[int, ...], cells: int) -> Plane:
    """Smooth noise of about unit variance, upsampled from a `cells` × `cells` array."""
    return cv2.resize(rng.standard_normal((cells, cells), np.float32), shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _interpolate_colours(table: np.ndarray, stage: float) -> np.ndarray:
    """Interpolate linearly in `table`, whose row n is at stage n."""
    low = int(np.clip(stage, 0, len(table) - 2))
    return (table[low] + (table[low + 1] - table[low]) * (stage - low)).astype(np.float32)


def _render_blade(scene: np.ndarray, along: Plane, across: Plane, colours: np.ndarray, shading: Plane) -> np.ndarray:
    """Render a leaf that runs from -1 (stalk) to 1 (tip) `along`, and at its widest from -1 to 1 `across`."""
    distance = np.abs(across)
    outline = (1 - along**2) * (1 - 0.25 * along) - distance
    lateral_veins = np.cos(16 * along - 7 * distance) * 5 - 4.2
    blade = _blend(colours[0], colours[1], np.maximum(2 - distance * 16, lateral_veins))
    blade *= (1 + 0.06 * np.sign(across) + shading)[..., None]
    shadow = 1 - 0.4 * (outline * 5 + 1).clip(0, 1)
    return _blend(scene * shadow[..., None], blade, outline * 25)


def _simulate_camera(scene: np.ndarray, rng: np.random.Generator, exposure_range: float) -> RgbImage:
    """Add uneven illumination and sensor noise."""
    gain = rng.uniform(1 - exposure_range, 1 + exposure_range) + 0.05 * _sample_noise(rng, scene.shape, 2)
    noise = 3 * rng.standard_normal(scene.shape[:2], np.float32)
    return (scene * gain[..., None] + noise[..., None]).clip(0, 255).astype(np.uint8)


def render_leaf(position: int, maturity: int, seed: int, size: int = 128) -> RgbImage:
    """Render a leaf in a field.

    Args:
        position: Stalk position, from 0 (lower) to 2 (upper). Upper leaves are narrower.
        maturity: From 0 (under-mature) to 2 (over-mature). Mature leaves are yellower and have more spots.
        seed: Seed of the pose, background and noise.
        size: The width and height in pixels.
    """
    rng = np.random.default_rng([position, maturity, seed])
    stalk_height, stage = position + rng.normal(0, 0.22), maturity + rng.normal(0, 0.24)  # classes overlap
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j].astype(np.float32)
    soil = np.array((104, 84, 66), np.float32) * rng.uniform(0.6, 1.3) + rng.normal(0, 5, 3)
    scene = _blend(soil.astype(np.float32), (44, 74, 44), _sample_noise(rng, x.shape, 6) + rng.uniform(-1, 0.3))
    scene *= 1 + 0.1 * _sample_noise(rng, x.shape, 40)[..., None]

    angle, length = rng.uniform(0, 2 * np.pi), rng.uniform(0.85, 1.05)
    cos, sin = float(np.cos(angle)) / length, float(np.sin(angle)) / length
    x, y = x - rng.uniform(-0.12, 0.12), y - rng.uniform(-0.12, 0.12)
    along = x * cos + y * sin
    across = (y * cos - x * sin + rng.uniform(-0.15, 0.15) * along**2) / (0.68 * 0.64**stalk_height)
    wrinkles = (0.03 + 0.03 * stalk_height) * _sample_noise(rng, x.shape, 28)
    colours = _interpolate_colours(MATURITY_COLOURS, stage)
    leaf = _render_blade(scene, along, across + 0.03 * np.sin(14 * along), colours, wrinkles)
    spots = (_sample_noise(rng, x.shape, 22) + along - 3.4 + 0.9 * stage) * 3
    return _simulate_camera(_blend(leaf, (128, 84, 44), spots * (np.abs(across) < 0.8 * (1 - along**2))), rng, 0.18)


def render_cure_frame(progress: float, run_seed: int, size: int | tuple[int, int] = 128) -> RgbImage:
    """Render a fixed camera's frame of hanging leaves, with no colour cast.

    Args:
        progress: From 0 to 1. The frame's curing state is `int(7 * progress)`.
        run_seed: Seed of the arrangement of the leaves.
        size: The size of a square in pixels, or a width and a height.
    """
    width, height = (size, size) if isinstance(size, int) else size
    rng, frame_rng = np.random.default_rng(run_seed), np.random.default_rng([run_seed, round(progress * 1e9)])
    y, x = np.mgrid[0 : 1 : min(height, MAX_SIZE) * 1j, 0 : 1 : min(width, MAX_SIZE) * 1j].astype(np.float32)
    stage = len(CURING_COLOURS) * progress - 0.5 + rng.normal(0, 0.1) + frame_rng.normal(0, 0.08)
    scene = rng.uniform(50, 90) * (1 + 0.15 * _sample_noise(rng, x.shape, 12))[..., None] * np.ones(3, np.float32)
    for top in (0.3, -0.15, 0.45, -0.2):  # rows of leaves, from the back
        count, length = rng.uniform(2.5, 4), rng.uniform(0.38, 0.48)
        offset = (x + rng.uniform(-0.15, 0.15) * y + 0.012 * _sample_noise(rng, x.shape, 5)) * count + rng.uniform(1, 2)
        sag = rng.uniform(-0.1, 0.1, 8).astype(np.float32)[offset.astype(int)]
        along = (y - top - sag) / length - 1
        across = (offset % 1 - 0.5 + frame_rng.normal(0, 0.01)) / (0.46 - 0.22 * progress)  # drying leaves curl
        creases = (0.04 + 0.1 * progress) * _sample_noise(rng, x.shape, 30) + rng.uniform(-0.12, 0.04)
        colours = _interpolate_colours(CURING_COLOURS, stage + rng.normal(0, 0.15))
        scene = _render_blade(scene, along, across, colours, creases)
    return cv2.resize(_simulate_camera(scene, frame_rng, 0.08), (width, height), interpolation=cv2.INTER_CUBIC)


def sample_colour_cast(seed: int) -> Calibration:
    """Sample the colour cast of a camera and its lamp from `seed`: unequal gains and some channel crosstalk."""
    rng = np.random.default_rng(seed)
    mixing = np.eye(3) + rng.uniform(0, 0.1, (3, 3))
    return Calibration((rng.uniform(0.6, 1, (3, 1)) * mixing / mixing.sum(axis=1, keepdims=True)).tolist())


def render_chart(patches: Float[np.ndarray, "24 3"], seed: int, size: int = 480) -> RgbImage:
    """Render a colour chart at a random angle and in perspective.

    Args:
        patches: The linear RGB colour of each patch.
        seed: Seed of the pose, background and noise.
        size: The width and height in pixels.
    """
    rng = np.random.default_rng(seed)
    cells = 255 * linear_to_srgb(patches).reshape(4, 1, 6, 1, 3)
    cells = np.pad(cells.repeat(40, 1).repeat(40, 3), [(0, 0), (5, 5), (0, 0), (5, 5), (0, 0)], constant_values=22)
    chart = np.pad(cells.reshape(200, 300, 3), [(10, 10), (10, 10), (0, 0)], constant_values=22).astype(np.float32)
    corners = np.array([(0, 0), (320, 0), (320, 220), (0, 220)], np.float32)
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), size / 520)[:, :2]
    projected_corners = (corners - (160, 110) + rng.uniform(-22, 22, (4, 2))) @ rotation + size / 2
    background = (110 + 14 * _sample_noise(rng, (size, size), 9))[..., None] * np.array((1, 0.9, 0.75), np.float32)
    homography = cv2.getPerspectiveTransform(corners, projected_corners.astype(np.float32))
    scene = cv2.warpPerspective(chart, homography, (size, size), background, borderMode=cv2.BORDER_TRANSPARENT)
    return np.rint(scene + rng.normal(0, 1.5, scene.shape)).clip(0, 255).astype(np.uint8)


def get_synthetic_directory(kind: Literal["maturity", "curing"]) -> Path:
    """Return the directory of the synthetic dataset `kind`, rendering it on first use. Concurrent calls are safe."""

    def write_files(directory: Path) -> None:
        write_images = {"maturity": _write_maturity_images, "curing": _write_curing_images}[kind]
        write_images(directory)
        (directory / SYNTHETIC_MARKER).touch()

    return ensure_cached_directory("drawn", f"{kind}-{RENDERER_VERSION}", write_files)


def _save_image(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, quality=92)


def _write_maturity_images(directory: Path) -> None:
    for class_index, label in enumerate(MATURITY_LABELS):
        position, maturity = divmod(class_index, 3)
        for seed in range(LEAVES_PER_CLASS):
            _save_image(directory / label / f"leaf_{seed:02}.jpg", render_leaf(position, maturity, seed))


def _write_curing_images(directory: Path) -> None:
    from leaf_jax.colour.charts import CHARTS  # colour-science takes a second to import

    for seed in range(RUN_COUNT):
        run_directory = directory / f"run_{seed + 1:02}"
        cast, rng = sample_colour_cast(seed), np.random.default_rng(seed)
        matrix = np.array(cast.matrix)
        _save_image(run_directory / CHART_IMAGE_NAME, render_chart(CHARTS["spyder24"].linear @ matrix.T, seed))
        calibration = Calibration(np.linalg.inv(matrix).round(6).tolist(), card="spyder24")
        save_calibration(run_directory / CALIBRATION_FILE, calibration)
        # Runs overlap in the calendar, as neighbouring barns do, so that the date does not predict the state.
        time = datetime(2024, 7, 1) + timedelta(hours=int(rng.integers(24 * 21)))
        for class_index, (state, mean_count) in enumerate(zip(CURING_STATES, FRAMES_PER_STATE, strict=True)):
            frame_count = mean_count + int(rng.integers(-2, 3))
            for frame in range(frame_count):
                stage = class_index + (frame + 0.5) / frame_count
                image = cast.apply(render_cure_frame(stage / len(CURING_STATES), seed))
                _save_image(run_directory / state / f"{time:%Y%m%d_%H%M%S}.jpg", image)
                time += FRAME_SPACING
