"""The training loader: class balancing, shuffled batch indices and augmentation in threads."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from leaf_jax.concurrency import map_in_threads
from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.transforms import Batch, augment_image

Indices = Int[np.ndarray, " indices"]


def oversample_rare_classes(indices: Indices, targets: Indices, min_ratio: float, rng: np.random.Generator) -> Indices:
    """Oversample rare classes.

    Args:
        indices: The images to sample from.
        targets: The class index of every image in the dataset.
        min_ratio: The minimum size of a class, relative to the largest.
        rng: Decides which images get an extra repeat.

    Returns:
        `indices`, grouped by class, with those of rare classes repeated.
    """
    by_class = [indices[targets[indices] == target] for target in np.unique(targets[indices])]
    min_count = round(min_ratio * max(map(len, by_class)))
    return np.concatenate([np.resize(rng.permutation(members), max(len(members), min_count)) for members in by_class])


def sample_batch_indices(
    indices: Indices, batch_size: int, pass_count: int, minimum_steps: int, rng: np.random.Generator
) -> Int[np.ndarray, "steps batch"]:
    """Shuffle images into one epoch's batches.

    Args:
        indices: The images to sample from.
        batch_size: Images per batch. A further shuffled pass fills the last batch.
        pass_count: Passes over `indices`.
        minimum_steps: Passes are added until there are this many batches.
        rng: The source of the permutations.

    Returns:
        The image indices of each batch.
    """
    step_count = max(-(-pass_count * len(indices) // batch_size), minimum_steps)
    shuffled = [rng.permutation(indices) for _ in range(-(-step_count * batch_size // len(indices)))]
    return np.concatenate(shuffled)[: step_count * batch_size].reshape(step_count, batch_size)


def generate_batches(
    images: Batch, batches: np.ndarray, seeds: np.ndarray, size: int | np.ndarray, config: Augmentation
) -> Iterator[Batch]:
    """Augment batches of images in threads.

    Args:
        images: All images; may be a memory map.
        batches: Indices into `images`, of shape [steps, batch].
        seeds: One for each index, so that a sample does not depend on which thread or host makes it.
        size: The output size in pixels: one for all batches, or one for each.
        config: The strength of each transform.

    Yields:
        One batch for each row of `batches`.
    """

    def create_sample(task: tuple[int, int, int]) -> np.ndarray:
        index, seed, sample_size = task
        return augment_image(images[index], int(sample_size), config, np.random.default_rng(seed))

    sizes = np.broadcast_to(np.reshape(size, (-1, 1)), batches.shape)
    samples = map_in_threads(create_sample, zip(batches.flat, seeds.flat, sizes.flat, strict=True))
    for indices in batches:
        yield np.stack([next(samples) for _ in indices])
