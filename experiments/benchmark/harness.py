"""Timing, and running the PyTorch baselines in their own interpreter."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime

from leaf_jax.errors import LeafError

# By case, then by implementation. The keys `ours` and `peer` are those of the --json output.
Rates = dict[str, dict[str, float]]

NETWORK_NAMES = ("tfsnet", "maturity")  # the two papers' networks
IMAGE_SIZE = 224
FRAME_SHAPE = (3264, 2448)  # of a barn camera
SCRIPT_DIRECTORY = Path(__file__).parent / "baselines"
# The glibc settings that leaf-jax's commands use. They double PyTorch's throughput too.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class Baselines:
    """The values of --peers and --peer-python."""

    directory: Path  # contains torch_twins.py and timm_finetune.py
    python: str  # an interpreter with torch, torchvision and timm

    def build_environment(self) -> dict[str, str]:
        """Build an environment with the tuned allocator, and `directory` on the import path."""
        return os.environ | TUNED_ALLOCATOR | {"PYTHONPATH": str(self.directory), "PYTHONDONTWRITEBYTECODE": "1"}

    def run_script(self, script: Path, *arguments: object) -> str:
        """Run `script` with `arguments`, and return its standard output."""
        command = [self.python, str(script), *map(str, arguments)]
        result = subprocess.run(command, env=self.build_environment(), capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise LeafError(f"{script.name} failed ({cause}). Set --peer-python to an interpreter with PyTorch.")
        return result.stdout

    def run_json_script(self, script: Path, *arguments: object) -> Any:
        """Run `script` with `arguments`, and parse the last line of its output as JSON."""
        return json.loads(self.run_script(script, *arguments).splitlines()[-1])

    def export_onnx(self, directory: Path) -> None:
        """Write the reference implementations to `directory`, as tfsnet.onnx and maturity.onnx."""
        self.run_script(self.directory / "torch_twins.py", "onnx", directory)


def measure_seconds(function: Callable[[], object], repeats: int = 5, warm_up: int = 2) -> float:
    """Return the median duration of `repeats` calls of `function`, after `warm_up` calls."""
    seconds = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return median(seconds[warm_up:])


def measure_interleaved[Key](
    functions: Mapping[Key, Callable[[], object]], rounds: int, repeats: int
) -> dict[Key, float]:
    """Return calls per second for `functions`, interleaved in `rounds` of `repeats` to even out background load."""
    timings = [{key: measure_seconds(function, repeats) for key, function in functions.items()} for _ in range(rounds)]
    return {key: 1 / median(timing[key] for timing in timings) for key in functions}


def create_session(path: Path) -> onnxruntime.InferenceSession:
    """Load the ONNX file at `path` for one CPU thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
