"""The command line of the three experiments: `leaf-jax train` with a fixed task, and synthetic data by default."""

import argparse
from collections.abc import Sequence

from experiments.studies.catalogue import list_study_names
from leaf_jax.cli.train import DATA_HELP, add_training_arguments, run
from leaf_jax.errors import run_with_error_handling
from leaf_jax.options import Experiment


def main(experiment: Experiment, description: str | None = None, arguments: Sequence[str] | None = None) -> int:
    """Run `experiment` with the command-line `arguments`, and return the exit status. `description` heads `--help`."""
    parser = argparse.ArgumentParser(
        f"python -m experiments.{experiment.name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        suggest_on_error=True,
    )
    parser.add_argument("--data", help=f"{DATA_HELP} (default: synthetic images)")
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")
    add_training_arguments(parser, list_study_names(experiment.name))
    args = parser.parse_args(arguments)
    return run_with_error_handling(lambda: run(args, experiment))
