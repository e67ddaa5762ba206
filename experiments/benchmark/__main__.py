"""Time leaf-jax and a baseline, and print their ratio. Run it on an otherwise idle machine."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from experiments.benchmark.harness import Baselines
from leaf_jax.errors import run_with_error_handling

BENCHMARK_NAMES = [
    module.name
    for module in iter_modules([str(Path(__file__).parent)])
    if module.name not in ("__main__", "harness") and not module.ispkg
]


def _run_benchmark(args: argparse.Namespace) -> None:
    benchmark = import_module(f"{__package__}.{args.name}")
    rates = benchmark.measure_rates(Baselines(args.peers.resolve(), args.peer_python) if args.peers else None)
    if args.json:
        print(json.dumps(rates))
        return
    print(benchmark.UNIT)
    for case, values in rates.items():
        ratio = f"  ratio {values['ours'] / values['peer']:.2f}×" if values.get("peer") else ""
        print(f"{case}: " + "  ".join(f"{name} {value:.4g}" for name, value in values.items()) + ratio)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or with those of the process, and return its exit status."""
    parser = argparse.ArgumentParser("python -m experiments.benchmark", description=__doc__)
    parser.add_argument("name", choices=BENCHMARK_NAMES, help="the benchmark to run")
    parser.add_argument("--peers", type=Path, metavar="DIRECTORY", help="contains torch_twins.py and timm_finetune.py")
    parser.add_argument(
        "--peer-python",
        default=os.environ.get("LEAF_JAX_PEER_PYTHON", sys.executable),
        metavar="PYTHON",
        help="an interpreter with torch, torchvision and timm (default: $LEAF_JAX_PEER_PYTHON, or this one)",
    )
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")
    args = parser.parse_args(arguments)
    return run_with_error_handling(lambda: _run_benchmark(args))


if __name__ == "__main__":
    raise SystemExit(main())
