"""`leaf-jax compare`: a paired test of two runs, on the images that both held out."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from leaf_jax.evaluation.comparison import Comparison


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("runs", type=Path, nargs=2, metavar="RUN", help="the directories of the baseline run and of the other run")
    add("--only", choices=("validation", "test"), help="use only images in this split of both runs (default: either)")


def run(args: Namespace) -> None:
    """Compare the runs in `args`, and print the result."""
    from leaf_jax.evaluation.comparison import compare_runs
    from leaf_jax.evaluation.predictions import HELD_OUT_SPLITS

    comparison = compare_runs(args.runs[0], args.runs[1], [args.only] if args.only else HELD_OUT_SPLITS)
    print(json.dumps(comparison) if args.json else "\n".join(_describe_comparison(comparison)))


def _describe_comparison(comparison: Comparison) -> Iterator[str]:
    from leaf_jax.evaluation.metrics import format_count
    from leaf_jax.evaluation.statistics import MIN_GROUP_COUNT, SIGNIFICANCE_LEVEL
    from leaf_jax.reporting.page import SYNTHETIC_DATA_WARNING

    images, groups = format_count(comparison["count"], "image"), format_count(comparison["groups"], "group")
    yield f"Both runs held out {images} in {groups}."
    yield f"{'accuracy':>8}{'95% interval':>18}{'only correct':>14}  run"
    for result in comparison["runs"]:
        interval = "{:.1%} to {:.1%}".format(*result["interval"])
        yield f"{result['accuracy']:>8.1%}{interval:>18}{result['only_correct']:>14}  {result['path']}"
    difference, p_value = comparison["difference"], comparison["p_value"]
    conclusion = "The difference is not significant"
    if p_value < SIGNIFICANCE_LEVEL:
        conclusion = f"{comparison['runs'][difference > 0]['path']} is more accurate"
    yield f"Second minus first: {100 * difference:+z.1f} points, p = {p_value:.2g}. {conclusion}."
    if comparison["groups"] < MIN_GROUP_COUNT:
        yield f"With fewer than {MIN_GROUP_COUNT} groups, no difference can reach p < {SIGNIFICANCE_LEVEL}."
    if count := comparison["validation_count"]:
        yield f"Used to select an epoch (validation): {format_count(count, 'image')}. --only test excludes them."
    if count := comparison["excluded_trained"]:
        yield f"Excluded: {format_count(count, 'image')} that a run or one of its ancestors trained on."
    if count := comparison["excluded_label_mismatch"]:
        yield f"Excluded: {format_count(count, 'image')} with a different true label in each run."
    if comparison["synthetic"]:
        yield SYNTHETIC_DATA_WARNING
