"""The images on which an export is calibrated and validated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.transforms import Batch, Image, augment_image


@dataclass(frozen=True)
class SampleSequence:
    """`images[indices]`, followed by deterministic augmented samples of them. Samples are computed on access."""

    images: Batch  # may be a memory map
    indices: Int[np.ndarray, " images"]
    augmentation: Augmentation
    min_length: int = 0  # augmented samples extend the sequence to this length
    transform: Callable[[Image], Image] = np.asarray  # applied after the augmentation

    def __len__(self) -> int:
        return max(len(self.indices), self.min_length)

    def __getitem__(self, index: int) -> Image:
        image = np.asarray(self.images[self.indices[index % len(self.indices)]])
        if index >= len(self.indices):
            image = augment_image(image, len(image), self.augmentation, np.random.default_rng(index))
        return self.transform(image)

    def __iter__(self) -> Iterator[Image]:
        return (self[index] for index in range(len(self)))

    def map_images(self, transform: Callable[[Image], Image]) -> SampleSequence:
        """Return the sequence with `transform` applied to each sample."""
        return replace(self, transform=lambda image: transform(self.transform(image)))


def select_balanced_indices(indices: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """Select images round-robin by class, so that every prefix of the result includes the rare classes.

    Args:
        indices: The candidates, as indices into `targets`.
        targets: The class index of every image.
        count: The maximum number of indices to return.
    """
    shuffled = np.random.default_rng(0).permutation(indices)
    ranks = np.zeros(len(shuffled), int)
    for target in np.unique(targets[shuffled]):
        members = targets[shuffled] == target
        ranks[members] = np.arange(members.sum())
    return shuffled[np.argsort(ranks, kind="stable")[:count]]
