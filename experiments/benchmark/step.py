"""A training step at batch 32 and 224×224. `peer` is the PyTorch reference in the fastest of its four modes."""

from dataclasses import replace

import jax
import numpy as np

from experiments.benchmark.harness import IMAGE_SIZE, NETWORK_NAMES, SCRIPT_DIRECTORY, Baselines, Rates, measure_seconds
from leaf_jax.models.network import NetworkConfig, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.ops.mode import Mode, get_training_mode
from leaf_jax.training.recipes import MATURITY_PAPER, Recipe
from leaf_jax.training.runtime import tune_process
from leaf_jax.training.step import create_train_state, train_step

UNIT = "images/s"
GPU_STEPS = 30  # per timing, since dispatch overlaps execution on a GPU


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def measure_step_rate(network: NetworkConfig, recipe: Recipe, mode: Mode) -> float:
    """Measure the images per second of the training step of `network`, with `recipe` in `mode`."""
    rng, state = np.random.default_rng(0), create_train_state(recipe, initialize(network))
    images = rng.integers(256, size=(recipe.batch, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    targets = np.eye(network.classes, dtype=np.float32)[rng.integers(network.classes, size=recipe.batch)]
    inputs, steps = jax.device_put((images, targets, np.float32(1e-3))), 1 if _is_on_cpu() else GPU_STEPS

    def run_steps() -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = train_step(network, recipe, mode, state, *inputs)
        jax.block_until_ready(state)

    return steps * recipe.batch / measure_seconds(run_steps)


def _measure_baseline_rates(baselines: Baselines, batch: int) -> Rates:
    if _is_on_cpu():
        return baselines.run_json_script(baselines.directory / "torch_twins.py", "train", batch)
    return baselines.run_json_script(SCRIPT_DIRECTORY / "step_on_gpu.py", batch, GPU_STEPS)


def measure_rates(baselines: Baselines | None) -> Rates:
    """Time both papers' networks, and the `baselines` if given."""
    tune_process()
    modes = {"ours": get_training_mode(), "ours in float32": replace(get_training_mode(), dtype=np.float32)}
    rates = {
        name: {title: measure_step_rate(network_named(name), MATURITY_PAPER, mode) for title, mode in modes.items()}
        for name in NETWORK_NAMES
    }
    if baselines:
        for name, by_mode in _measure_baseline_rates(baselines, MATURITY_PAPER.batch).items():
            rates[name] |= {"peer": max(by_mode.values())} | {f"peer {mode}": rate for mode, rate in by_mode.items()}
    return rates
