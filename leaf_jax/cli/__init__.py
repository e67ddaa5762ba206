"""The `leaf-jax` command.

Each command is a module with `add_arguments(parser)` and `run(args)`. Only the selected one is imported,
and it imports heavy dependencies inside `run`, so that `--help` is fast.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from leaf_jax.errors import run_with_error_handling

COMMANDS = {
    "models": "list the networks, with their parameters and multiply-adds",
    "check": "summarize a dataset and report its problems, before training",
    "calibrate": "fit a camera's colour correction from an image of a colour chart",
    "train": "train, evaluate and export a model, and write its report",
    "predict": "classify images with an exported model or a trained run",
    "evaluate": "score an exported model or a trained run on labelled images",
    "compare": "test whether two runs differ in accuracy, on the held-out images of both",
    "explain": "write class activation maps (Grad-CAM, Score-CAM) for images",
    "export": "write a run's TFLite and ONNX files and its barn bundle",
    "watch": "monitor a barn's cameras and report the curing state",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        "leaf-jax", description="Train, evaluate and deploy leaf image classifiers.", suggest_on_error=True
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print only JSON on standard output")
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    return run_with_error_handling(lambda: args.run(args))
