"""`leaf-jax export`: write a run's TFLite and ONNX files and its barn bundle."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options of the command to `parser`."""
    parser.add_argument("run_directory", type=Path, metavar="RUN", help="the run directory that training wrote")
    parser.add_argument(
        "--calibration", type=Path, metavar="FILE", help="the phone camera's colour calibration, for the TFLite files"
    )
    parser.add_argument("--float-only", action="store_true", help="skip the float16 and int8 files")


def run(args: Namespace) -> None:
    """Export the run that `args` names, and update its report."""
    from leaf_jax.device.calibration import load_calibration
    from leaf_jax.export import export_run
    from leaf_jax.reporting.report import write_report
    from leaf_jax.runs.directory import load_run, lock_run_directory, read_metrics
    from leaf_jax.training.runtime import tune_process

    tune_process()
    calibration = load_calibration(args.calibration) if args.calibration else None
    trained_run = load_run(args.run_directory)
    with lock_run_directory(trained_run.folder):
        result = export_run(trained_run, calibration, args.float_only)
        if "validation" in read_metrics(trained_run.folder):
            write_report(trained_run)  # the report lists the exported files
    print(json.dumps(result) if args.json else f"The files are in {trained_run.folder / 'export'}.")
