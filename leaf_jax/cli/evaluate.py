"""`leaf-jax evaluate`: score an exported model or a trained run on labelled images."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from leaf_jax.data.table_options import TableSummary, add_table_arguments, parse_table_options


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx or .tflite file, or a run directory")
    add("data", type=Path, metavar="DATA", help="a directory of labelled images, or a table that lists them")
    add("--calibration", type=Path, metavar="FILE", help="use this in place of each image's calibration.json")
    add("--include-seen", action="store_true", help="also score the model's training and validation images")
    add_table_arguments(parser)


def run(args: Namespace) -> None:
    """Evaluate the model in `args`, and print its metrics."""
    from leaf_jax.evaluation.evaluate import evaluate
    from leaf_jax.evaluation.metrics import format_accuracy, format_count
    from leaf_jax.evaluation.tracking import format_tracking_scores

    scores = evaluate(args.model, args.data, args.calibration, args.include_seen, **asdict(parse_table_options(args)))
    if args.json:
        print(json.dumps(scores))
        return
    if columns := scores.get("columns"):
        print(TableSummary(columns["used"], tuple(columns["ignored"]), scores["encoding"]).describe())
    print(f"Accuracy: {format_accuracy(scores)}. Unsure predictions: {scores['unsure']}.")
    if scores["seen"]:
        action = "Included" if args.include_seen else "Excluded"
        print(f"{action}: {format_count(scores['seen'], 'image')} that the model was trained or validated on.")
    print(f"{'images':>7}{'precision':>11}{'recall':>8}  label")
    for label, row in scores["per_class"].items():
        if row["count"]:
            print(f"{row['count']:>7}{row['precision']:>11.1%}{row['recall']:>8.1%}  {label}")
    if scores["tracking"]:
        print(format_tracking_scores(scores["tracking"]))
    if scores["drawn"]:
        print("The model's training images or these images are synthetic, so this accuracy is no result.")
