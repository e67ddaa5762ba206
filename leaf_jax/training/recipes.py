"""Training hyperparameters: the papers' recipes and the defaults."""

from dataclasses import dataclass, replace
from typing import Literal

from leaf_jax.data.augmentation import Augmentation


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run. Derive a variant from a preset with `dataclasses.replace`."""

    optimizer: Literal["adam", "adamw", "rmsprop", "sgd"]
    learning_rate: float  # the peak or initial rate
    schedule: Literal["constant", "plateau", "cosine"]
    epochs: int
    batch: int  # the global batch size
    augmentation: Augmentation
    momentum: float = 0.0  # of SGD
    weight_decay: float = 0.0  # decoupled in AdamW, and added to the gradient otherwise
    passes: int = 1  # augmented passes over the training split in one epoch
    minimum_steps: int = 0  # per epoch; a small dataset gets more passes to reach it
    label_smoothing: float = 0.0
    rarest_share: float = 0.0  # each class is oversampled to at least this fraction of the largest class
    early_scale: float = 1.0  # the input size of the early epochs, as a fraction of the full size
    early_share: float = 0.0  # the fraction of the epochs that are early
    frozen_stride: int = 0  # after the early epochs, the backbone's layers up to this output stride are frozen
    snapshots: int = 1  # an epoch's weights are the average of this many evenly spaced snapshots
    epsilon_in_sqrt: bool = True  # RMSprop divides by sqrt(v + ε) as Keras 3 does, or by sqrt(v) + ε as Keras 2.6 does
    # If above 0, one step in this many of the early epochs has the full size. Those epochs are then validated at the
    # full size too, so that any epoch can be kept.
    full_size_interval: int = 0


MATURITY_PAPER = Recipe(
    "adam",
    5e-4,
    "plateau",
    epochs=30,
    batch=32,
    passes=6,
    epsilon_in_sqrt=False,  # the paper used TensorFlow 2.6
    augmentation=Augmentation(brightness=0.2, noise=0.02),
)
CURING_PAPER = Recipe(
    "sgd",
    1e-3,
    "constant",
    epochs=100,
    batch=128,
    passes=3,
    momentum=0.937,
    weight_decay=5e-4,
    augmentation=Augmentation(rotation=15, brightness=0.2),
)
FINE_TUNE = Recipe(
    "adamw",
    1e-3,
    "cosine",
    epochs=24,
    batch=32,
    weight_decay=0.05,
    minimum_steps=48,  # 16 costs 6 points of accuracy with 20 images per class
    label_smoothing=0.1,
    rarest_share=1 / 3,
    early_scale=4 / 7,
    early_share=1 / 6,
    frozen_stride=8,
    snapshots=8,
    augmentation=Augmentation(brightness=0.2, zoom=0.3, shift=0.08, noise=0.03, noise_share=0.25, sharp_share=0.5),
)
FROM_SCRATCH = replace(
    FINE_TUNE,
    learning_rate=5e-3,
    epochs=80,
    minimum_steps=16,
    early_share=0.85,
    full_size_interval=4,
    frozen_stride=0,
    snapshots=1,
)
SYNTHETIC_DEMO = replace(FROM_SCRATCH, learning_rate=2e-3, epochs=16, early_scale=3 / 7, early_share=0.625)
