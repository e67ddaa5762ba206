"""`leaf-jax models`: list the networks, each with the class count of the paper that uses it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import Literal, TypedDict

# The other backbones are in the maturity paper's table, whose class count is a network's default.
CURING_BASELINES = ("resnet18", "efficientnetv2-s", "mobilenetv4", "shufflenetv2", "mobilevit", "fastvit")
COLUMNS: dict[Literal["classes", "parameters", "parameters_with_statistics", "macs"], str] = {
    "classes": "Classes",
    "parameters": "Parameters",
    "parameters_with_statistics": "With statistics",
    "macs": "Multiply-adds",
}


class NetworkSummary(TypedDict):
    """One entry of `leaf-jax models --json`."""

    name: str
    classes: int
    parameters: int
    parameters_with_statistics: int
    macs: int


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("names", nargs="*", metavar="NAME", help="list only these, such as mobilenetv2+fpn-sp-se")


def run(args: Namespace) -> None:
    """Print the size and cost of the networks in `args`."""
    from leaf_jax.models.registry import PYRAMIDS, list_network_names

    rows = [_summarize_network(name) for name in args.names or list_network_names()]
    if args.json:
        print(json.dumps(rows, indent=2))
        return

    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        Column("Name", no_wrap=True), *(Column(title, justify="right") for title in COLUMNS.values()), box=None
    )
    for row in rows:
        table.add_row(row["name"], *(f"{row[key]:,}" for key in COLUMNS))
    Console().print(table)
    print("\nMultiply-adds are for one 224x224 image.")
    print(f"For a pyramid head, end a backbone's name in {', '.join('+' + head for head in PYRAMIDS)}.")


def _summarize_network(name: str) -> NetworkSummary:
    from leaf_jax.models.cost import compute_network_cost
    from leaf_jax.models.registry import TFSNET, network_named

    config = network_named(name)
    if name in CURING_BASELINES:
        config = replace(config, classes=TFSNET.classes)
    cost = compute_network_cost(config)
    return {
        "name": name,
        "classes": config.classes,
        "parameters": cost.parameters,
        "parameters_with_statistics": cost.parameters_with_statistics,
        "macs": cost.macs,
    }
