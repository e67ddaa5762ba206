"""Time to 96.5% validation accuracy on the seedlings, against fine-tuning timm's MobileNetV3-Large for 12 epochs.

The images are in `data/seedlings` beside the --peers directory. Each implementation validates on its own 18% of them.
leaf-jax starts with empty caches, and only epochs at 224×224 count. A run that never reaches the target has a rate of
0. Splits differ in difficulty, so leaf-jax runs with three seeds; the baseline script has one fixed seed.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from experiments.benchmark.harness import SCRIPT_DIRECTORY, Baselines, Rates
from leaf_jax.errors import LeafError
from leaf_jax.ops.mode import get_training_mode

UNIT = "runs to 96.5% per hour"
TARGET_ACCURACY = 96.5
SEEDS = (0, 1, 2)
EPOCH_PATTERN = re.compile(r"224 px .* validation +([\d.]+)%")
BASELINE_EPOCH_PATTERN = re.compile(r'"validation": ([\d.]+)')


def time_to_target(command: Sequence[str], environment: Mapping[str, str], pattern: re.Pattern[str]) -> float:
    """Run `command` in `environment` until `pattern` captures the target accuracy. Infinite if it never does."""
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            seconds = time.perf_counter() - start
            print(f"{seconds:5.0f} s  {line}", end="", file=sys.stderr)
            if (epoch := pattern.search(line)) and float(epoch[1]) >= TARGET_ACCURACY:
                process.kill()
                return seconds
    if process.returncode:
        raise LeafError(f"{command[0]} failed, for the reason above.")
    return float("inf")


def _time_leaf_jax(data: Path, seed: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        options = ["--data", str(data), "--split", "82/18/0", "--out", f"{directory}/run", "--no-export"]
        command = [sys.executable, "-m", "experiments.seedlings", "--seed", str(seed), *options]
        return time_to_target(command, os.environ | {"LEAF_JAX_CACHE": f"{directory}/cache"}, EPOCH_PATTERN)


def _time_baseline(baselines: Baselines, data: Path) -> float:
    is_float32 = get_training_mode().dtype == np.float32
    script = SCRIPT_DIRECTORY / "timm_float32.py" if is_float32 else baselines.directory / "timm_finetune.py"
    command = [baselines.python, str(script), "mobilenetv3_large_100", "12", str(data)]
    return time_to_target(command, baselines.build_environment(), BASELINE_EPOCH_PATTERN)


def measure_rates(baselines: Baselines | None) -> Rates:
    """Time leaf-jax with each seed, and the `baselines`, which are required."""
    if baselines is None:
        raise LeafError("This benchmark reads data/seedlings beside the PyTorch scripts. Pass --peers DIRECTORY.")
    data = baselines.directory.parent / "data" / "seedlings"
    baseline_rate = 3600 / _time_baseline(baselines, data)
    return {f"seed {seed}": {"ours": 3600 / _time_leaf_jax(data, seed), "peer": baseline_rate} for seed in SEEDS}
