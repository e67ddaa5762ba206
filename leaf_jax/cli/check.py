"""`leaf-jax check`: summarize a dataset and report its problems, before training."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from leaf_jax.data.split_fractions import TASK_FRACTIONS, format_fractions, parse_fractions
from leaf_jax.data.table_options import add_table_arguments, parse_table_options
from leaf_jax.errors import LeafError

if TYPE_CHECKING:
    from leaf_jax.evaluation.dataset_check import CheckReport

MAX_EXAMPLES = 5  # of each finding; --json has them all
IMBALANCE_RATIO = 5


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a directory of labelled images, or a table that lists them")
    add("--task", choices=TASK_FRACTIONS, help="sets the default --split (default: curing if ordered, else maturity)")
    add("--split", type=parse_fractions, metavar="70/20/10", help="train, validation and test percentages")
    add("--seed", type=int, default=0, help="the seed of the split (default: 0)")
    add("--out", type=Path, metavar="FILE.html", help="where to write the contact sheet (default: in the cache)")
    add_table_arguments(parser)


def run(args: Namespace) -> None:
    """Check the dataset in `args`, write its contact sheet and print the findings."""
    from leaf_jax.data.cache import get_cache_directory
    from leaf_jax.data.sources.discovery import build_manifest
    from leaf_jax.evaluation.dataset_check import check_dataset
    from leaf_jax.reporting.contact_sheet import GENERATOR, render_contact_sheet
    from leaf_jax.storage import write_atomically

    manifest = build_manifest(args.data, parse_table_options(args))
    sheet = args.out or get_cache_directory("check") / f"{manifest.root.name}.html"
    if sheet.exists() and (sheet.is_dir() or f'content="{GENERATOR}"'.encode() not in sheet.read_bytes()):
        raise LeafError(f"{sheet} exists and is not a contact sheet. Choose another --out.")
    task = args.task or ("curing" if manifest.ordered else "maturity")
    check = check_dataset(manifest, args.split or TASK_FRACTIONS[task], args.seed)
    sheet.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(sheet, render_contact_sheet(check))
    report = check.build_report()
    if args.json:
        print(json.dumps({**report, "contact_sheet": str(sheet)}))
        return
    if manifest.table:
        print(manifest.table.describe())
    _print_counts(report)
    if report["split"]:
        split_option = f" --split {format_fractions(args.split)}" if args.split else ""
        seed_option = f" --seed {args.seed}" if args.seed else ""
        print(f"This is the split that `leaf-jax train --task {task}{split_option}{seed_option}` makes.")
    print(*_describe_findings(report, manifest.root), f"Contact sheet: {sheet}", sep="\n")
    print("\n".join(f"Training would stop: {problem}" for problem in report["problems"]) or "Ready to train.")


def _print_counts(report: CheckReport) -> None:
    from rich.box import SIMPLE
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = {"all": report, **report["split"]}
    heading = "state, in order" if report["ordered"] else "label"
    table = Table(heading, *(Column(name, justify="right") for name in columns), box=SIMPLE)
    for label in report["classes"]:
        table.add_row(Text(label), *(str(counts["classes"][label]) for counts in columns.values()))
    table.add_section()
    table.add_row("images", *(str(counts["photos"]) for counts in columns.values()))
    table.add_row("groups", *(str(counts["groups"]) for counts in columns.values()))
    Console().print(table)


def _describe_findings(report: CheckReport, root: Path) -> Iterator[str]:
    from leaf_jax.data.manifest import format_relative_path

    if report["drawn"]:
        yield "These images are synthetic, not real leaves."
    if report["calibrated"]:
        yield "The images are colour-corrected by their calibration.json."
    counts = [count for count in report["classes"].values() if count]
    if counts and max(counts) >= IMBALANCE_RATIO * min(counts):
        yield f"The largest class has {max(counts) / min(counts):.0f} times as many images as the smallest."
    listings = {
        "image(s) with conflicting labels. Find them on the contact sheet, and correct the label": report["conflicts"],
        "file(s) with exact duplicates. Duplicates stay in one split": report["duplicates"],
        "image(s) with near duplicates. Duplicates stay in one split": report["near_copies"],
        "image(s) excluded, since they would leak between splits": [[path] for path in report["left_out"]],
    }
    for issue, paths in report["poor"].items():
        listings[f"image(s) flagged as {issue}. Training uses them unless you remove them"] = [[one] for one in paths]
    for description, clusters in listings.items():
        if clusters:
            yield f"{len(clusters)} {description}:"
        for paths in clusters[:MAX_EXAMPLES]:
            yield "  " + " = ".join(format_relative_path(Path(path), root) for path in paths[:MAX_EXAMPLES])
        if len(clusters) > MAX_EXAMPLES:
            yield f"  and {len(clusters) - MAX_EXAMPLES} more"
    for feature, shortcut in report["shortcuts"].items():
        risk = f" A model may learn the {feature}, not the leaf: photograph every class across {feature}s."
        yield (
            f"The {feature} alone predicts {shortcut['accuracy']:.0%} of the labels, against "
            f"{shortcut['guessing']:.0%} for the majority class.{risk * shortcut['predicts']}"
        )
    yield from (f"Unreadable: {failure['path']} {failure['error']}" for failure in report["unreadable"])
