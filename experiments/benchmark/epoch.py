"""Whole epochs of the `best` recipe at 224×224 with no frozen layer. The `peer` is leaf-jax's own bare training step.

An epoch includes augmentation, recomputing BatchNorm statistics, and validation. Its 2,240 images are split 7:2:1, as
in the maturity paper; they are random noise, since the content does not affect the time.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from experiments.benchmark.harness import IMAGE_SIZE, NETWORK_NAMES, Baselines, Rates
from experiments.benchmark.step import measure_step_rate
from leaf_jax.data.manifest import SPLITS, Dataset, ImageRecord, Manifest
from leaf_jax.models.network import initialize
from leaf_jax.models.registry import network_named
from leaf_jax.ops.mode import get_training_mode
from leaf_jax.training.epoch import TrainingJob
from leaf_jax.training.loop import fit
from leaf_jax.training.recipes import FROM_SCRATCH
from leaf_jax.training.runtime import tune_process

UNIT = "training images/s"
SPLIT_SIZES = (1568, 448, 224)  # multiples of the batch size


def _make_noise_dataset(class_count: int) -> Dataset:
    labels = tuple(map(str, range(class_count)))
    splits = [split for split, count in zip(SPLITS, SPLIT_SIZES, strict=True) for _ in range(count)]
    records = tuple(ImageRecord(Path(), labels[i % class_count], split=split) for i, split in enumerate(splits))
    images = np.random.default_rng(0).integers(256, size=(len(records), IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    return Dataset(Manifest(Path(), records, labels), images, "")


def measure_rates(baselines: Baselines | None) -> Rates:
    """Time both papers' networks. `baselines` is unused."""
    tune_process()
    recipe, rates = replace(FROM_SCRATCH, epochs=2, early_share=0), {}
    for name in NETWORK_NAMES:
        network = network_named(name)
        job = TrainingJob(_make_noise_dataset(network.classes), network, recipe, 0)
        with tempfile.TemporaryDirectory() as directory:
            _, history = fit(job, initialize(network), Path(directory))
        rate = SPLIT_SIZES[0] / history[-1].seconds  # the first epoch compiles
        rates[name] = {"ours": rate, "peer": measure_step_rate(network, recipe, get_training_mode())}
    return rates
