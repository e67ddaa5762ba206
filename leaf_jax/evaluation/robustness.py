"""Image corruptions: noise, brightness and occlusion. The maturity paper's severities have no units; these are ours."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from leaf_jax.data.transforms import Batch
from leaf_jax.evaluation.activation_maps import Image
from leaf_jax.evaluation.metrics import Targets
from leaf_jax.runs.directory import Run
from leaf_jax.training.inference import INFERENCE_BATCH_SIZE, compute_logits_and_features

CORRUPTED_FRACTIONS = (0.3, 0.7, 1.0)  # of the images that are corrupted
CHUNK_SIZE = 8 * INFERENCE_BATCH_SIZE  # corrupted images in memory at a time


def add_noise(image: Image, sigma: float, rng: np.random.Generator) -> Image:
    """Add Gaussian noise from `rng` to each pixel and channel of `image`. `sigma` is on a scale of 0 to 1."""
    return _round_to_uint8(image + 255 * sigma * rng.standard_normal(image.shape, np.float32))


def scale_brightness(image: Image, gain: float, rng: np.random.Generator) -> Image:
    """Multiply the sRGB values of `image` by `gain`. `rng` is unused."""
    return _round_to_uint8(image * np.float32(gain))


def add_occlusion(image: Image, area: float, rng: np.random.Generator) -> Image:
    """Cover the fraction `area` of the square `image` with one black rectangle, shaped and positioned by `rng`."""
    size = len(image)
    height = min(size, round(size * np.sqrt(area * 2 ** rng.uniform(-1, 1))))
    width = min(size, round(area * size**2 / height))
    top, left = rng.integers(size - height + 1), rng.integers(size - width + 1)
    occluded = np.array(image)
    occluded[top : top + height, left : left + width] = 0
    return occluded


@dataclass(frozen=True)
class Corruption:
    """One kind of corruption at one severity."""

    name: str  # a stored key of a study's results
    transform: Callable[[Image, float, np.random.Generator], Image]
    severity: float

    def apply(self, image: Image, seed: int) -> Image:
        """Corrupt `image`, deterministically for `seed`."""
        return self.transform(image, self.severity, np.random.default_rng(seed))


CORRUPTIONS = (
    *(Corruption(f"noise σ {sigma}", add_noise, sigma) for sigma in (0.1, 0.5)),
    *(Corruption(f"brightness × {gain}", scale_brightness, gain) for gain in (0.8, 1.2)),
    *(Corruption(f"occlusion {area}", add_occlusion, area) for area in (0.3, 0.5)),
)


def predict_corrupted(run: Run, images: Batch, indices: Int[np.ndarray, " images"], corruption: Corruption) -> Targets:
    """Classify corrupted images.

    Args:
        run: The trained run.
        images: The run's decoded images.
        indices: The images to classify. Each index seeds its image's corruption, so all models get the same pixels.
        corruption: The corruption to apply.

    Returns:
        The predicted class index of each image.
    """

    def predict_chunk(start: int) -> Targets:
        chunk = [corruption.apply(images[index], index) for index in indices[start : start + CHUNK_SIZE]]
        return compute_logits_and_features(run.config.network, run.variables, np.stack(chunk))[0].argmax(1)

    return np.concatenate([predict_chunk(start) for start in range(0, len(indices), CHUNK_SIZE)])


def sample_stratified_mask(targets: Targets, fraction: float) -> Bool[np.ndarray, " images"]:
    """Return a mask of a random `fraction` of each class in `targets`. A larger fraction contains a smaller one."""
    mask, rng = np.zeros(len(targets), bool), np.random.default_rng(0)
    for target in np.unique(targets):
        members = rng.permutation(np.flatnonzero(targets == target))
        mask[members[: int(fraction * len(members) + rng.random())]] = True  # stochastic rounding is unbiased
    return mask


def _round_to_uint8(values: np.ndarray) -> Image:
    return np.rint(values).clip(0, 255).astype(np.uint8)
