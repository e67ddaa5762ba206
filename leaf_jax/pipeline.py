"""The pipeline: resolve the options, train, evaluate, export, report. A stage that has completed is skipped."""

import logging
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

from leaf_jax.data.cache import decode_images
from leaf_jax.data.manifest import SPLITS, Dataset, Manifest
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.data.splitting import assign_splits
from leaf_jax.data.synthetic import get_synthetic_directory
from leaf_jax.data.table_options import DEFAULT_TABLE_OPTIONS, NO_GROUP_COLUMN, AmbiguousGroupColumnError, TableOptions
from leaf_jax.device.calibration import find_calibration
from leaf_jax.evaluation.metrics import format_accuracy
from leaf_jax.evaluation.predictions import score_run
from leaf_jax.models.network import NetworkConfig, backbone_of
from leaf_jax.models.registry import network_named
from leaf_jax.options import Experiment, Options, get_run_directory
from leaf_jax.reporting.page import SYNTHETIC_DATA_WARNING
from leaf_jax.reporting.report import write_report
from leaf_jax.reporting.summary import describe_split_problems
from leaf_jax.runs.checkpoints import has_checkpoint
from leaf_jax.runs.directory import (
    Run,
    check_run_directory,
    is_run_directory,
    load_config,
    load_parent_records,
    lock_run_directory,
    read_metrics,
)
from leaf_jax.runs.resume import restore_recipe, restore_split
from leaf_jax.training.recipes import FINE_TUNE, FROM_SCRATCH, SYNTHETIC_DEMO, Recipe
from leaf_jax.training.trainer import train_run

logger = logging.getLogger(__name__)
DEFAULT_INPUT_SIZE = 224
TFDS_NAME = re.compile(r"(tobacco_maturity|tobacco_curing|plant_seedlings_v2)(/\w+)?")


@dataclass(frozen=True)
class Plan:
    """The options of a run with every default resolved."""

    model: str
    network: NetworkConfig
    recipe: Recipe
    weights: str | None
    size: int


def _resolve_recipe(experiment: Experiment, options: Options, weights: str | None) -> Recipe:
    if isinstance(options.recipe, Recipe):
        recipe = options.recipe
    elif options.recipe == "paper":
        recipe = experiment.paper_recipe
    else:
        recipe = SYNTHETIC_DEMO if options.data is None else FROM_SCRATCH if weights is None else FINE_TUNE
        if is_run_directory(weights):  # its first layers may have been trained on a single season's images
            recipe = replace(recipe, frozen_stride=0)
        recipe = replace(recipe, augmentation=experiment.augmentation)
    return replace(
        recipe,
        learning_rate=options.learning_rate or recipe.learning_rate,
        epochs=options.epochs or recipe.epochs,
        batch=options.batch or recipe.batch,
    )


def plan_run(experiment: Experiment, options: Options) -> Plan:
    """Resolve `options`, with the defaults of `experiment` or of the run that `options.weights` names."""
    parent = load_config(Path(str(options.weights))) if is_run_directory(options.weights) else None
    if options.network:
        model, network = options.model or "custom", options.network
    elif parent and options.model in (None, parent.model):
        model, network = parent.model, parent.network
    else:
        uses_paper_model = options.recipe == "paper" or options.data is None
        model = options.model or (experiment.paper_model if uses_paper_model else experiment.best_model)
        network = network_named(model)
    # A run on synthetic images is a demonstration, and must download nothing.
    default_weights = backbone_of(network).weights if options.data is not None else None
    weights = None if options.weights == "none" else options.weights or default_weights
    size = options.size or (parent.size if parent else DEFAULT_INPUT_SIZE)
    return Plan(model, network, _resolve_recipe(experiment, options, weights), weights, size)


def _read_source(data: Path | str, table: TableOptions, require_groups: bool) -> tuple[Manifest, bool]:
    """Return the manifest of a directory, table or TFDS name, and whether to apply its colour calibration."""
    if TFDS_NAME.fullmatch(str(data)) and not Path(data).exists():
        from leaf_jax.datasets import applies_calibrations, prepare_manifest

        return prepare_manifest(str(data)), applies_calibrations(str(data))
    try:
        return build_manifest(Path(data), table), True
    except AmbiguousGroupColumnError:
        if require_groups:
            raise
        return build_manifest(Path(data), replace(table, group_column=NO_GROUP_COLUMN)), True


def infer_task(data: Path | str, table: TableOptions) -> str:
    """Return the default task for `data`, read with `table`: curing if its labels are ordered, or else maturity."""
    manifest, _ = _read_source(data, table, require_groups=False)
    return "curing" if manifest.ordered else "maturity"


def load_dataset(
    experiment: Experiment,
    data: Path | str | None,
    size: int,
    table: TableOptions = DEFAULT_TABLE_OPTIONS,
    require_groups: bool = True,
) -> Dataset:
    """Read and decode a dataset, without splitting it.

    Args:
        experiment: Selects the synthetic dataset if `data` is None.
        data: A directory, a table or a TFDS name.
        size: The input size in pixels.
        table: How to read a table.
        require_groups: If False, a table whose group column is ambiguous is read without groups, not rejected.
    """
    source = get_synthetic_directory(experiment.synthetic_task) if data is None else data
    manifest, correct_colour = _read_source(source, table, require_groups)
    if manifest.table:
        logger.info("%s", manifest.table.describe())
    return decode_images(manifest, size, correct_colour=correct_colour)


def load_split_dataset(experiment: Experiment, options: Options, size: int) -> Dataset:
    """Decode `options.data` at `size` pixels, and split it by `options.split` or else by that of `experiment`."""
    dataset = load_dataset(experiment, options.data, size, options.table)
    parent_records = load_parent_records(options.weights, options.teacher)
    return assign_splits(dataset, options.split or experiment.split, options.seed, parent_records)


def _log_results(run: Run) -> None:
    metrics = read_metrics(run.folder)
    for name, scores in ("Validation", metrics.get("validation")), ("Test", metrics.get("test")):
        if scores:
            logger.info("%s accuracy: %s.", name, format_accuracy(scores))
    for problem in describe_split_problems(run.index, metrics):
        logger.info("%s", problem)
    if run.index.synthetic:
        logger.info("%s Pass --data DIRECTORY to train on your own images.", SYNTHETIC_DATA_WARNING)
    logger.info("The report is %s.", run.folder / "report.html")


def run_experiment(experiment: Experiment, options: Options, export: bool = True) -> Run:
    """Train, evaluate, export and report, or resume a run that has begun.

    Args:
        experiment: The task's presets.
        options: The run's options.
        export: Whether to write the TFLite and ONNX files.
    """
    plan, directory = plan_run(experiment, options), get_run_directory(experiment, options)
    fractions = cast(SplitFractions, tuple(options.split or experiment.split))
    check_run_directory(directory)
    if has_checkpoint(directory):
        stored = load_config(directory)
        dataset = load_dataset(experiment, options.data, plan.size, options.table, require_groups=False)
        dataset = restore_split(dataset, directory, stored, fractions)
        plan = replace(plan, recipe=restore_recipe(plan.recipe, stored))
    else:
        dataset = load_split_dataset(experiment, options, plan.size)
    manifest = dataset.manifest
    counts = ", ".join(f"{len(manifest.get_indices(split))} {split}" for split in SPLITS)
    logger.info("%d images in %d classes: %s.", len(manifest.records), len(manifest.labels), counts)
    logger.info("Training %s from %s into %s.", plan.model, plan.weights or "random weights", directory)
    run = train_run(
        dataset,
        directory,
        plan.model,
        plan.recipe,
        network=plan.network,
        weights=plan.weights,
        teacher=options.teacher,
        seed=options.seed,
        split=fractions,
    )
    with lock_run_directory(directory):
        metrics = read_metrics(directory)
        if "validation" not in metrics:
            score_run(run, dataset)
        if export and not ("export" in metrics and (directory / "export").is_dir()):
            from leaf_jax.export import export_run

            # A calibrated model's TFLite files are specific to one camera. For synthetic images, any camera will do.
            export_run(run, find_calibration(run.index.records[0].path) if options.data is None else None)
        write_report(run, dataset)
    _log_results(run)
    return run


def train(data: Path | str | None, out: Path | str, *, export: bool = True, **options: Any) -> Run:
    """Train, evaluate, export and report. Calling it again with the same arguments resumes the run.

    Args:
        data: A directory of labelled images, a table that lists them, or a TFDS name. None selects synthetic images.
        out: The run directory.
        export: Whether to write the TFLite and ONNX files.
        **options: Fields of `Options`, such as `model`, `epochs` and `learning_rate`, and of `TableOptions`.

    Returns:
        The finished run.
    """
    table = TableOptions(**{field.name: options.pop(field.name, None) for field in fields(TableOptions)})
    return run_experiment(Experiment(), Options(data, Path(out), table=table, **options), export)
