"""`leaf-jax calibrate`: fit a camera's colour correction matrix from an image of a colour chart."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from leaf_jax.errors import LeafError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add = parser.add_argument
    add("image", type=Path, help="an image of the chart, from the camera in its usual light")
    add("--card", required=True, choices=("spyder24", "classic24"), help="the chart: SpyderCheckr or ColorChecker")
    add("--out", required=True, type=Path, metavar="FILE", help="the output, usually DIRECTORY/calibration.json")
    add(
        "--corners",
        nargs=4,
        type=_parse_point,
        metavar="X,Y",
        help="if the chart is not detected: the centres of its four corner patches in pixels, in any order",
    )


def run(args: Namespace) -> None:
    """Fit the calibration that `args` describes, and write it with an SVG preview."""
    import numpy as np

    from leaf_jax.colour.charts import CHARTS
    from leaf_jax.colour.detection import measure_chart
    from leaf_jax.colour.fitting import SVG_CREATOR, fit_calibration, render_preview
    from leaf_jax.device.calibration import CALIBRATION_FILE, save_calibration
    from leaf_jax.device.photo import open_image
    from leaf_jax.storage import write_atomically

    path = args.out / CALIBRATION_FILE if args.out.is_dir() else args.out
    preview_path = path.with_name(f"{path.name.removesuffix('.json')}.svg")  # a PNG would be indexed as an image
    _check_replaceable(path, signature='"delta_e_after"')
    _check_replaceable(preview_path, signature=SVG_CREATOR)

    image = np.asarray(open_image(args.image))
    try:
        measurement = measure_chart(image, CHARTS[args.card], None if args.corners is None else np.array(args.corners))
        fit = fit_calibration(measurement)
    except LeafError as error:
        raise LeafError(f"{args.image}: {error}") from error
    calibration, clipped_count = fit.calibration, int(measurement.clipped.sum())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(preview_path, render_preview(image, measurement, calibration))
    save_calibration(path, calibration)

    if args.json:
        result = {
            "matrix": calibration.matrix,
            "card": args.card,
            "delta_e_before": calibration.delta_e_before,
            "delta_e_after": calibration.delta_e_after,
            "delta_e_held_out": fit.delta_e_held_out,
            "delta_e_exposure_only": fit.delta_e_exposure_only,
            "clipped_patches": clipped_count,
            "corners": measurement.corners.round(1).tolist(),
            "picture": str(preview_path),
        }
        print(json.dumps(result))
        return
    usage = "applies to the images under its directory" if path.name == CALIBRATION_FILE else "is for --calibration"
    print(
        f"{measurement.chart.title}, with {clipped_count} of its 24 patches clipped and excluded. Mean CIEDE2000:\n"
        f"  {calibration.delta_e_before:4.1f}  uncorrected\n"
        f"  {fit.delta_e_exposure_only:4.1f}  with only the exposure corrected\n"
        f"  {calibration.delta_e_after:4.1f}  corrected\n"
        f"  {fit.delta_e_held_out:4.1f}  corrected, on held-out patches\n"
        f"Wrote {path}, which {usage}. {preview_path} shows the chart before and after."
    )


def _parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = (round(float(coordinate)) for coordinate in text.split(","))
    except ValueError, OverflowError:
        raise ArgumentTypeError(f"{text!r} is not a point such as 120,85") from None
    return x, y


def _check_replaceable(path: Path, signature: str) -> None:
    if path.exists() and signature.encode() not in path.read_bytes():
        raise LeafError(f"{path} exists and was not written by this command. Choose another --out, or move that file.")
