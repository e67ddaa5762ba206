"""The `predict` and `watch` commands of both `leaf-jax` and barn.pyz. NumPy is imported only when one runs."""

import argparse
import codecs
import csv
import json
import logging
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from leaf_jax.errors import LeafError, run_with_error_handling
from leaf_jax.storage import write_csv

if TYPE_CHECKING:
    from leaf_jax.device.predictor import Failure, Prediction, Predictor

logger = logging.getLogger(__name__)

MODEL_HELP = "an .onnx file, a .tflite file or a run directory"
CSV_COLUMNS = ["path", "predicted", "confidence", "unsure", "error"]  # followed by p(LABEL) for each label
MAX_HEADER_BYTES = 1 << 20
DEFAULT_OUTPUT_DIRECTORY = Path("barn-status")


def add_predict_arguments(parser: argparse.ArgumentParser, model_nargs: str | None = None) -> None:
    """Add the arguments of `predict` to `parser`. With `model_nargs="?"`, MODEL is optional."""
    add = parser.add_argument
    add("model", type=Path, nargs=model_nargs, metavar="MODEL", help=MODEL_HELP)
    add("sources", type=Path, nargs="+", metavar="IMAGE_OR_DIRECTORY", help="directories are searched recursively")
    add("--calibration", type=Path, metavar="FILE", help="colour calibration (default: each image's calibration.json)")
    add("--csv", type=Path, metavar="FILE", help="also write the predictions to this CSV file")


def run_predict(args: argparse.Namespace, open_model: Callable[..., Predictor] | None = None) -> None:
    """Print a prediction for each image.

    Args:
        args: The parsed command line.
        open_model: Replaces the constructor of `Predictor`, and takes the same arguments.
    """
    from leaf_jax.device.predictor import SYNTHETIC_MODEL_WARNING, Failure, Predictor
    from leaf_jax.device.schema import encode

    if args.csv:
        _check_csv_path(args.csv)
    predictor = (open_model or Predictor)(args.model, args.calibration, threads=1)
    if predictor.info.synthetic:
        logger.warning(SYNTHETIC_MODEL_WARNING)
    image_count, failure_count, results = 0, 0, []
    for result in predictor.predict_all(iterate_image_paths(args.sources)):
        image_count += 1
        failure_count += isinstance(result, Failure)
        if args.csv:
            results.append(result)
        if args.json:
            print(json.dumps(encode(result)))
        elif isinstance(result, Failure):
            print(f"{result.path}\terror: {result.error}")
        else:
            suffix = "\tunsure" if result.unsure else ""
            print(f"{result.path}\t{result.label}\t{result.probabilities[result.label]:.1%}{suffix}")
    if args.csv:
        _write_results(args.csv.resolve(), predictor.info.labels, results)
    if failure_count:
        raise LeafError(f"{failure_count} of {image_count} images could not be classified. See their output lines.")


def iterate_image_paths(sources: Sequence[Path]) -> Iterator[Path]:
    """Iterate over the files among `sources`, and the images beneath the directories among them."""
    from leaf_jax.device.photo import find_images

    listings = [find_images(source) if source.is_dir() else [source] for source in sources]
    for source, paths in zip(sources, listings, strict=True):
        if not paths:
            raise LeafError(f"{source} contains no images. Pass image files, or a directory that has some.")
    return (path for paths in listings for path in paths)


def _check_csv_path(path: Path) -> None:
    """Refuse to overwrite anything but an empty file or an earlier result, to which no column has been added."""
    if not path.parent.is_dir():
        raise LeafError(f"--csv {path}: the directory {path.parent} does not exist.")
    if path.exists() and not (path.is_file() and _is_empty_or_result(path)):
        raise LeafError(f"--csv {path} exists and is not a result of `predict`. Pass another file name.")


def _is_empty_or_result(path: Path) -> bool:
    with path.open("rb") as file:
        lines = file.read(MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8).decode(errors="replace").splitlines()
    try:
        header = next(csv.reader(lines), CSV_COLUMNS)
    except csv.Error:
        return False
    return [column for column in header if not column.startswith("p(")] == CSV_COLUMNS


def _write_results(path: Path, labels: Sequence[str], results: Sequence[Prediction | Failure]) -> None:
    from leaf_jax.device.predictor import Failure

    def format_row(result: Prediction | Failure) -> list[object]:
        if isinstance(result, Failure):
            return [result.path, "", "", "", result.error, *[""] * len(labels)]
        probabilities = [round(result.probabilities[label], 6) for label in labels]
        return [result.path, result.label, max(probabilities), result.unsure, "", *probabilities]

    write_csv(path, [*CSV_COLUMNS, *(f"p({label})" for label in labels)], map(format_row, results))


def add_watch_arguments(parser: argparse.ArgumentParser, model_nargs: str | None = None) -> None:
    """Add the arguments of `watch` to `parser`. With `model_nargs="?"`, MODEL is optional."""
    add = parser.add_argument
    add("model", type=Path, nargs=model_nargs, metavar="MODEL", help=f"{MODEL_HELP} with an export")
    add("sources", type=Path, nargs="+", metavar="CAMERA_DIRECTORY", help="one for each camera of the barn")
    add("--out", type=Path, metavar="DIR", help=f"output directory (default: {DEFAULT_OUTPUT_DIRECTORY})")
    add("--once", action="store_true", help="process the existing frames and exit; without --out, store nothing")
    add("--barn", default="", metavar="NAME", help="the barn's name in the status (default: that of --out)")
    add("--interval", type=float, default=10, metavar="MINUTES", help="between one camera's frames (default: 10)")
    add("--calibration", type=Path, metavar="FILE", help="colour calibration (default: each camera's calibration.json)")
    add("--set-state", metavar="STATE", help="override the state, also in a runner that is already using --out")


def run_watch(args: argparse.Namespace) -> None:
    """Track a barn, given the parsed command line `args`."""
    from leaf_jax.device.barn.runner import watch_barn

    if not 0 < args.interval < math.inf:
        raise LeafError(f"--interval must be a positive number of minutes, got {args.interval:g}.")
    if args.once and args.out is None and not args.set_state:
        with tempfile.TemporaryDirectory(suffix="-barn") as directory:
            watch_barn(args, Path(directory))
    else:
        watch_barn(args, args.out or DEFAULT_OUTPUT_DIRECTORY)


def main(bundle: Path, arguments: Sequence[str]) -> int:
    """Run the command line `arguments` of barn.pyz, and return the exit status. MODEL defaults to `bundle`."""
    parser = argparse.ArgumentParser(prog=f"python {bundle.name}", description="Track a cure, or classify images.")
    subparsers = parser.add_subparsers(required=True)
    for name, summary, add_arguments, run in (
        ("watch", "track the state of a cure from a barn's cameras", add_watch_arguments, run_watch),
        ("predict", "classify images", add_predict_arguments, run_predict),
    ):
        command = subparsers.add_parser(name, help=summary, epilog="Without MODEL, the bundled model is used.")
        add_arguments(command, model_nargs="?")
        command.add_argument("--json", action="store_true", help="print only JSON on standard output")
        command.set_defaults(run=run)
    args = parser.parse_args(arguments)
    return run_with_error_handling(lambda: _run_bundled(args, bundle))


def _run_bundled(args: argparse.Namespace, bundle: Path) -> None:
    try:
        from leaf_jax.device.predictor import is_model_path

        if args.model is not None and not is_model_path(args.model):  # the first of several sources
            args.sources.insert(0, args.model)
            args.model = None
        args.model = args.model or bundle
        args.run(args)
    except ModuleNotFoundError as error:
        raise LeafError(f"{error.name} is missing. Run: {sys.executable} -m pip install -r requirements.txt") from error
