"""`leaf-jax predict`: the command of barn.pyz, extended to runs that have no export."""

import argparse

from leaf_jax.device.commands import add_predict_arguments as add_arguments
from leaf_jax.device.commands import run_predict

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    """Classify the images that the parsed command line `args` names."""
    from leaf_jax.evaluation.predictors import open_predictor

    run_predict(args, open_predictor)
