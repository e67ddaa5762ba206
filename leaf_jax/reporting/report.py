"""A run's `report.html`, which works offline, and its figures as PDF and PNG."""

from pathlib import Path

from leaf_jax.data.manifest import Dataset
from leaf_jax.evaluation.metrics import format_count
from leaf_jax.evaluation.predictions import get_reported_split, is_scored, load_predictions, score_run
from leaf_jax.reporting import sections
from leaf_jax.reporting.localization import get_display_labels
from leaf_jax.reporting.page import Page, write_page
from leaf_jax.reporting.summary import build_findings, describe_split_problems, list_warnings
from leaf_jax.runs.directory import Run, read_metrics

FIGURE_DIRECTORY = "figures"


def write_report(run: Run, dataset: Dataset | None = None) -> Path:
    """Write `report.html` and `figures/` in a run's directory, scoring the run first if necessary.

    Args:
        run: A trained run.
        dataset: The run's dataset, if it is already decoded.

    Returns:
        The path of the report.
    """
    dataset = dataset or run.dataset()
    if not is_scored(run.folder):
        score_run(run, dataset)
    return write_page(_build_page(run, dataset), run.folder, run.folder / FIGURE_DIRECTORY)


def _build_page(run: Run, dataset: Dataset) -> Page:
    manifest, config, images, metrics = run.index, run.config, dataset.images, read_metrics(run.folder)
    split, labels, export = get_reported_split(manifest), get_display_labels(manifest), metrics.get("export")
    predictions, scores = load_predictions(run.folder, manifest, split), metrics[split]
    candidates = [
        sections.build_training_section(metrics["training"]),
        sections.build_class_section(predictions, scores, labels),
        sections.build_maturity_section(predictions),
        sections.build_ordinal_section(predictions, scores, labels),
        sections.build_timeline_section(predictions, images, labels, export.get("unsure_below", 0) if export else 0),
        sections.build_error_section(predictions, images, labels),
        sections.build_heat_map_section(run, predictions, images, labels),
        sections.build_export_section(export),
        sections.build_settings_section(run, metrics),
    ]
    count = format_count(len(manifest.records), "synthetic image" if manifest.synthetic else "image")
    return Page(
        f"{run.folder.resolve().name}: {config.model}",
        f"{count} in {len(labels)} classes, at {config.size} pixels, from {config.weights or 'random weights'}.",
        list_warnings(manifest, split, scores, labels) + describe_split_problems(manifest, metrics),
        build_findings(split, scores, labels, export),
        [section for section in candidates if section],
    )
