"""`leaf-jax explain`: write class activation maps for images."""

import json
import logging
from argparse import ArgumentParser, Namespace
from io import BytesIO
from itertools import count
from pathlib import Path

from leaf_jax.errors import LeafError
from leaf_jax.storage import write_atomically

logger = logging.getLogger(__name__)
METHODS = ("grad-cam", "score-cam", "activation")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("run_directory", type=Path, metavar="RUN", help="a trained run's directory")
    add("images", type=Path, nargs="+", metavar="IMAGE_OR_DIRECTORY", help="the images to explain")
    add("--method", choices=METHODS, default="grad-cam", help="how to compute the map (default: grad-cam)")
    add("--label", help="the class to explain (default: the predicted class)")
    add("--out", type=Path, metavar="DIRECTORY", help="where to write the PNG files (default: RUN/explanations)")
    add("--calibration", type=Path, metavar="FILE", help="use this in place of each image's calibration.json")


def run(args: Namespace) -> None:
    """Write an overlay and print a line for each image in `args`. An unreadable image does not stop the others."""
    from PIL import Image

    from leaf_jax.device.calibration import load_calibration
    from leaf_jax.device.commands import iterate_image_paths
    from leaf_jax.device.predictor import SYNTHETIC_MODEL_WARNING
    from leaf_jax.evaluation.activation_maps import explain, find_label_index
    from leaf_jax.runs.directory import load_run
    from leaf_jax.training.runtime import tune_process

    tune_process()
    trained_run, paths, failure_count = load_run(args.run_directory), list(iterate_image_paths(args.images)), 0
    calibration = load_calibration(args.calibration) if args.calibration else None
    output_directory = args.out or args.run_directory / "explanations"
    if args.label is not None:
        find_label_index(trained_run, args.label)  # fail once, not for each image
    if trained_run.index.synthetic:
        logger.warning(SYNTHETIC_MODEL_WARNING)
    for path in paths:
        try:
            result = explain(trained_run, path, args.method, args.label, calibration)
        except (LeafError, OSError) as error:
            failure_count += 1
            print(json.dumps({"path": str(path), "error": str(error)}) if args.json else f"{path}\terror: {error}")
            continue
        Image.fromarray(result.picture).save(png := BytesIO(), "PNG")
        output_path = _write_unique_file(output_directory, f"{path.stem}.{args.method}", png.getvalue())
        if args.json:
            fields = {"label": result.label, "explained": result.explained, "probabilities": result.probabilities}
            print(json.dumps({"path": str(path), **fields, "picture": str(output_path)}))
        else:
            print(f"{path}\t{result.label}\t{result.probabilities[result.label]:.1%}\t{output_path}")
    if failure_count:
        raise LeafError(f"{failure_count} of {len(paths)} images failed. Their output lines give the errors.")


def _write_unique_file(directory: Path, stem: str, png: bytes) -> Path:
    """Images in different directories can have one name, so add a suffix rather than overwrite a different file."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = (directory / (f"{stem}.{suffix}.png" if suffix > 1 else f"{stem}.png") for suffix in count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == png)
    write_atomically(path, png)
    return path
