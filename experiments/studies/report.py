"""Write a study's directory: report.html, each table as CSV, Markdown and LaTeX, and each figure as PDF and PNG."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from experiments.studies.results import VariantResult, write_out_of_fold_predictions
from experiments.studies.robustness import build_robustness_section
from experiments.studies.study import Study
from experiments.studies.tables import (
    build_accuracy_table,
    build_class_table,
    build_cost_table,
    build_scores_table,
    build_settings_table,
    describe_test_set,
)
from experiments.studies.trials import Trial
from leaf_jax.evaluation.activation_maps import METHOD_TITLES, Method, compute_activation_map, overlay_heat_map
from leaf_jax.evaluation.predictions import get_reported_split
from leaf_jax.evaluation.statistics import SIGNIFICANCE_LEVEL
from leaf_jax.reporting.figures import Figure, Panel, save_figure
from leaf_jax.reporting.localization import get_display_labels
from leaf_jax.reporting.page import Card, Finding, Page, Section, write_page
from leaf_jax.reporting.panels import plot_confusion_matrix, plot_curves, plot_image, plot_intervals
from leaf_jax.reporting.sections import describe_versions, get_confusion_inches, select_examples
from leaf_jax.reporting.summary import list_warnings
from leaf_jax.reporting.tables import Table, save_table
from leaf_jax.runs.directory import load_run, read_metrics

CAM_IMAGE_COUNT = 4
SCORE_CAM_CHANNELS = 31  # each costs a forward pass; with the baseline input they fill two batches
CURVE_TITLES = {
    "validation_accuracy": "Validation accuracy",
    "validation_loss": "Validation loss",
    "loss": "Training loss",
}


def write_study(study: Study, results: Sequence[VariantResult], failures: Sequence[str], directory: Path) -> Table:
    """Write a study's report, tables and figures, and its out-of-fold predictions if it has folds.

    Args:
        study: The study.
        results: Its variants that trained. The first is the baseline.
        failures: A warning for each variant that failed.
        directory: The output directory, which must exist.

    Returns:
        The study's main table.
    """
    baseline, manifest = results[0], results[0].first_trial.dataset.manifest
    labels = get_display_labels(manifest)
    main_tables = [build_accuracy_table(study, results), build_scores_table(study, results)]
    sections = [
        *([build_robustness_section(baseline, labels)] if study.tests_robustness else []),
        Section("Accuracy", [study.note] if study.note else [], main_tables, [_build_accuracy_figure(results)]),
        Section("Cost", tables=[build_cost_table(study, results)]),
        Section("Learning curves", figures=[_build_curves_figure(results)]),
        Section("Confusion matrices", figures=[_build_confusion_figure(results, labels)]),
    ]
    for method in study.cam_methods:
        cards, figure = _build_cam_comparison(results, method, labels)
        save_figure(figure, directory)
        sections.append(
            Section(METHOD_TITLES[method], ["The same images for each variant. Red is highest."], cards=cards)
        )
    sections.append(Section("Classes", tables=[build_class_table(study, results, labels)]))
    sections.append(Section("Settings", [describe_versions()], [build_settings_table(results)]))
    for section in sections:
        for table in section.tables:
            save_table(table, directory)
        for figure in section.figures:
            save_figure(figure, directory)
    if len(baseline.by_seed[0]) > 1:
        for result in results:
            write_out_of_fold_predictions(result, directory)
    warnings = [*list_warnings(manifest, get_reported_split(manifest), baseline.seed_scores[0], labels), *failures]
    # One figure per panel, so that a narrow page can stack them.
    sections = [replace(s, figures=[replace(f, panels=[p]) for f in s.figures for p in f.panels]) for s in sections]
    write_page(Page(f"Study: {study.name}", study.question, warnings, _build_findings(results), sections), directory)
    return sections[0].tables[0]


def _build_findings(results: Sequence[VariantResult]) -> list[Finding]:
    accuracies = {result.name: result.average_score("accuracy") for result in results}
    baseline, best = results[0], max(results, key=lambda result: accuracies[result.name])
    low, high = best.interval
    detail = f"95% interval {low:.1%} to {high:.1%}, on {describe_test_set(best)}."
    if len(results) == 1:
        return [Finding("Accuracy", f"{accuracies[best.name]:.1%}", detail)]
    threshold = SIGNIFICANCE_LEVEL / (len(results) - 1)
    differences = [
        f"{result.name} is {'better' if accuracies[result.name] > accuracies[baseline.name] else 'worse'}"
        for result in results[1:]
        if result.compute_p_value(baseline) < threshold
    ]
    summary = "; ".join(differences) or "No variant differs significantly on these images"
    caveat = " With one seed, the variance of training is not included." * (len(baseline.by_seed) == 1)
    selection_bias = "The best of several test scores is biased upwards, so select by validation accuracy."
    return [
        Finding("Most accurate", f"{best.name}: {accuracies[best.name]:.1%}", f"{detail} {selection_bias}"),
        Finding(
            f"Differ from {baseline.name}",
            f"{len(differences)} of {len(results) - 1}",
            f"{summary} (p below {threshold:.2g}, after Bonferroni correction).{caveat}",
        ),
    ]


def _build_accuracy_figure(results: Sequence[VariantResult]) -> Figure:
    accuracies = {result.name: (result.average_score("accuracy"), *result.interval) for result in results}
    caption = "Accuracy, with its 95% interval. Overlap does not rule out a gain: the paired test decides that."
    panel = partial(plot_intervals, accuracies=accuracies)
    return Figure("accuracy", caption, [panel], panel_inches=(5.5, 0.8 + 0.27 * len(results)))


def _build_curves_figure(results: Sequence[VariantResult]) -> Figure:
    histories = {result.name: read_metrics(result.first_trial.directory)["training"]["history"] for result in results}

    def build_panel(key: str, title: str) -> Panel:
        lines = {name: [epoch[key] for epoch in history] for name, history in histories.items()}
        return partial(plot_curves, lines=lines, title=title, percent="accuracy" in key)

    panels = [build_panel(key, title) for key, title in CURVE_TITLES.items()]
    return Figure("curves", "For the first seed and fold.", panels, 3, (3.6, 2.8 + 0.1 * len(results)))


def _build_confusion_figure(results: Sequence[VariantResult], labels: Sequence[str]) -> Figure:
    panels = [
        partial(plot_confusion_matrix, labels=labels, counts=r.seed_scores[0]["confusion"], title=r.name)
        for r in results
    ]
    return Figure("confusion", "Image counts, for the first seed.", panels, 3, get_confusion_inches(len(labels)))


def _build_cam_comparison(
    results: Sequence[VariantResult], method: Method, labels: Sequence[str]
) -> tuple[list[Card], Figure]:
    """Overlay each variant's class activation map for the true class on the same few images."""
    predictions = results[0].first_trial.predictions
    selected = select_examples(predictions, CAM_IMAGE_COUNT)
    indices, targets = predictions.indices[selected], predictions.targets[selected].tolist()

    def compute_overlays(trial: Trial) -> list[np.ndarray]:
        run, images = load_run(trial.directory), np.asarray(trial.dataset.images[indices])
        compute = partial(
            compute_activation_map, run.config.network, run.variables, method=method, channels=SCORE_CAM_CHANNELS
        )
        return [
            overlay_heat_map(image, compute(image, target=target)[0])
            for image, target in zip(images, targets, strict=True)
        ]

    names = [labels[target] for target in targets]
    cards = [Card(list(results[0].first_trial.dataset.images[indices]), "image", [" · ".join(names)])]
    cards += [Card(compute_overlays(result.first_trial), result.name, []) for result in results]
    panels = [
        partial(plot_image, image=card.images[row], title=card.title * (not row), row_title=name * (not column))
        for row, name in enumerate(names)
        for column, card in enumerate(cards)
    ]
    return cards, Figure(method, METHOD_TITLES[method], panels, len(cards), (1.35, 1.35))
