"""`leaf-jax train`: train, evaluate, export and report. The experiment commands are presets over it."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path

from leaf_jax.data.split_fractions import parse_fractions
from leaf_jax.data.table_options import add_table_arguments, parse_table_options
from leaf_jax.options import EXPERIMENTS, Experiment, Options

DATA_HELP = "a directory of labelled images, a table that lists them, or a TFDS name"


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def add_training_arguments(parser: ArgumentParser, study_names: Sequence[str] | None = None) -> None:
    """Add every option but the data and the task to `parser`. `study_names` restricts `--study`, if given."""
    add = parser.add_argument
    add("--out", type=Path, metavar="RUN", help="the run directory (default: under runs/); the same command resumes")
    add("--recipe", choices=("best", "paper"), default="best", help="the default network and recipe, or the paper's")
    add("--model", metavar="NAME", help="a network from `leaf-jax models`")
    add("--weights", metavar="NAME|FILE|DIRECTORY|RUN|none", help="initial weights (default: ImageNet, if available)")
    add("--teacher", metavar="RUN", help="a trained run to use as the teacher for knowledge distillation")
    add("--epochs", type=int, metavar="N", help="the number of epochs (default: the recipe's)")
    add("--learning-rate", type=float, metavar="X", help="the peak learning rate (default: the recipe's)")
    add("--size", type=int, metavar="PIXELS", help="the input size, a multiple of 32 (default: 224)")
    add("--batch", type=int, metavar="N", help="the batch size (default: the recipe's)")
    add("--seed", type=int, default=0, metavar="N", help="seeds the split, the initial weights and the batches")
    add("--split", type=parse_fractions, metavar="TRAIN/VALIDATION/TEST", help="percentages (default: the task's)")
    add("--no-export", action="store_true", help="skip the export; `leaf-jax export RUN` can follow")
    add = parser.add_argument_group("studies").add_argument
    add("--study", choices=study_names, help="train and compare the variants of one of the task's studies, or `all`")
    add("--only", type=_parse_names, default=(), metavar="NAME,NAME", help="train only these variants of the study")
    add("--seeds", type=int, default=1, metavar="N", help="train with N seeds on one split, for a mean and spread")
    add("--folds", type=int, metavar="K", help="K-fold cross-validation: every group of images is tested once")
    add_table_arguments(parser)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `leaf-jax train` to `parser`."""
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--task",
        choices=EXPERIMENTS,
        help="selects the default network, split and augmentation (default: curing for ordered states, else maturity)",
    )
    add_training_arguments(parser)


def run(args: Namespace, experiment: Experiment | None = None) -> None:
    """Train the run or the studies that `args` describe. `experiment`, if given, replaces `args.task`."""
    values = {field.name: getattr(args, field.name) for field in fields(Options) if field.name in args}
    options = Options(**values, table=parse_table_options(args))

    from leaf_jax.training.runtime import tune_process
    from leaf_jax.training.sharding import join_cluster

    tune_process()
    join_cluster()  # before any import can initialize a JAX backend

    from leaf_jax.pipeline import infer_task, run_experiment
    from leaf_jax.runs.directory import read_metrics

    experiment = experiment or EXPERIMENTS[args.task or infer_task(args.data, options.table)]
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        if args.study or args.only or args.seeds != 1 or args.folds is not None:
            from experiments.studies.runner import run_studies
            from experiments.studies.study import StudyRequest

            directories = run_studies(experiment, options, StudyRequest(args.study, args.only, args.seeds, args.folds))
            result: dict[str, object] = {"studies": list(map(str, directories))}
        else:
            directory = run_experiment(experiment, options, export=not args.no_export).folder
            result = {"run": str(directory), "metrics": read_metrics(directory)}
    if args.json:
        print(json.dumps({"task": experiment.name, **result}))
