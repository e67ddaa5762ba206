"""The sections of a run's report. A builder that returns None does not apply to the run's labels."""

import platform
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from itertools import islice, pairwise
from typing import Any

import numpy as np

from leaf_jax.data.manifest import SPLITS, format_relative_path
from leaf_jax.data.transforms import Batch
from leaf_jax.device.labels import MATURITIES, MATURITY_LABELS, POSITIONS
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.quality import find_quality_issue
from leaf_jax.device.tracker import estimate_state_hours
from leaf_jax.evaluation.activation_maps import compute_activation_map, overlay_heat_map
from leaf_jax.evaluation.metrics import Scores, format_count
from leaf_jax.evaluation.predictions import Predictions
from leaf_jax.evaluation.tracking import TRACKING_METHODS, TrackingScores, build_replays, score_tracking
from leaf_jax.reporting import panels
from leaf_jax.reporting.figures import COLOURS, Figure
from leaf_jax.reporting.page import Card, Section
from leaf_jax.reporting.tables import Cell, Table, TableRow, round_fixed, round_percent
from leaf_jax.runs.directory import CONFIG_FILE, Run

MAX_ERROR_CARDS, MAX_HEAT_MAPS, MAX_TIMELINES = 12, 12, 8
PACKAGES = ("leaf-jax", "jax", "flax", "optax", "numpy", "pillow", "tensorflow", "onnxruntime")
MACRO_AVERAGE_COLUMNS = {"Precision %": "precision", "Recall %": "recall", "F1 %": "f1"}


def build_training_section(training: Mapping[str, Any]) -> Section:
    """Plot the learning curves in `training`, a section of `metrics.json`."""
    history, best_epoch = training["history"], training["best_epoch"]

    def build_figure(key: str, title: str, caption: str) -> Figure:
        keys = {"training": key, "validation": f"validation_{key}"}
        lines = {name: [epoch[key] for epoch in history] for name, key in keys.items() if key in history[0]}
        panel = partial(panels.plot_curves, lines=lines, title=title, percent=key == "accuracy", best_epoch=best_epoch)
        return Figure(key, caption, [panel], panel_inches=(3.6, 2.6))

    text = (
        f"{format_count(len(history), 'epoch')} took {training['seconds'] / 60:.1f} minutes. "
        f"The model is the checkpoint of epoch {best_epoch} (the dotted line), selected on the validation split."
    )
    if reduced_count := sum(epoch["size"] < history[-1]["size"] for epoch in history):
        text += f" The first {reduced_count} used a reduced resolution, to save time, and could not be selected."
    figures = [
        build_figure("accuracy", "Accuracy", "Training images are augmented, so their accuracy can be lower."),
        build_figure("loss", "Loss", "A rising validation loss indicates overfitting."),
        build_figure("learning_rate", "Learning rate", "The mean of each epoch."),
    ]
    return Section("Training", [text], figures=figures)


def get_confusion_inches(class_count: int) -> tuple[float, float]:
    """Return the width and height of a confusion matrix panel for `class_count` classes."""
    height = 2.9 + 0.19 * min(class_count, panels.MAX_ANNOTATED_CLASSES)
    return height + 0.3, height


def build_class_section(predictions: Predictions, scores: Scores, labels: Sequence[str]) -> Section:
    """Tabulate and plot the per-class `scores` of `predictions`, under the display names `labels`."""
    targets, probabilities = predictions.targets, predictions.probabilities
    average_precisions = [one["average_precision"] or 0 for one in scores["per_class"].values()]
    present = np.unique(targets)
    weakest = sorted(sorted(present, key=average_precisions.__getitem__)[: len(COLOURS)])
    scope = "each class" if len(weakest) == len(present) else f"the {len(weakest)} weakest classes"
    classes = {labels[index]: (targets == index, probabilities[:, index]) for index in weakest}
    matrix = partial(panels.plot_confusion_matrix, labels=labels, counts=scores["confusion"])
    curves = partial(panels.plot_precision_recall, classes=classes)
    reliability = partial(panels.plot_reliability, confidence=probabilities.max(1), correct=predictions.correct)
    reliability_caption = (
        "Reliability diagram, with the image count of each bin. The dotted line is perfect calibration; the expected "
        f"calibration error is {100 * scores['calibration_error']:.1f} points."
    )
    figures = [
        Figure("confusion", "Confusion matrix, in images.", [matrix], panel_inches=get_confusion_inches(len(labels))),
        Figure("precision_recall", f"Precision-recall curves of {scope}.", [curves], panel_inches=(3.8, 4.3)),
        Figure("reliability", reliability_caption, [reliability], panel_inches=(3.3, 3.3)),
    ]
    return Section("Classes", tables=[_build_class_table(scores, labels)], figures=figures)


def _build_class_table(scores: Scores, labels: Sequence[str]) -> Table:
    def build_row(name: str, values: Mapping[str, Any], average_precision_key: str) -> TableRow:
        columns = MACRO_AVERAGE_COLUMNS | {"Average precision %": average_precision_key}
        percentages = {title: round_percent(values[key]) for title, key in columns.items()}
        return {"Class": name, "Images": values["count"], **percentages}

    rows = [build_row(*one, "average_precision") for one in zip(labels, scores["per_class"].values(), strict=True)]
    rows.append(build_row("Macro average", scores, "mean_average_precision"))
    caption = "Precision is the fraction correct among a class's predictions, and recall among its images."
    return Table.from_records("classes", caption, rows)


def build_maturity_section(predictions: Predictions) -> Section | None:
    """Score the maturity and the stalk position of `predictions` separately: a picker already knows the position."""
    if not set(predictions.manifest.labels) <= set(MATURITY_LABELS):
        return None
    parts = np.array([label.split("_", 1) for label in predictions.manifest.labels])
    truth = parts[predictions.targets]
    correct = truth == parts[predictions.predicted]

    def build_row(name: str, mask: np.ndarray) -> TableRow:
        position_accuracy, maturity_accuracy = correct[mask].mean(0)
        return {
            "Leaves": name.replace("_", "-"),
            "Images": int(mask.sum()),
            "Maturity correct %": round_percent(maturity_accuracy),
            "Position correct %": round_percent(position_accuracy),
            "Both correct %": round_percent(correct[mask].all(1).mean()),
        }

    masks = {"all": np.ones(len(truth), bool)} | {name: (truth == name).any(1) for name in (*POSITIONS, *MATURITIES)}
    rows = [build_row(name, mask) for name, mask in masks.items() if mask.any()]
    text = f"Ignoring position, the maturity is correct for {correct[:, 1].mean():.1%} of the images."
    table = Table.from_records("position", "By true position on the plant, and by true maturity.", rows)
    return Section("Position and maturity", [text], [table])


def build_ordinal_section(predictions: Predictions, scores: Scores, labels: Sequence[str]) -> Section | None:
    """Count the errors of `predictions` between adjacent ordered `labels`, from the confusion matrix in `scores`."""
    if not predictions.manifest.ordered:
        return None
    distance, matrix = np.abs(predictions.predicted - predictions.targets), scores["confusion"]
    rows: list[list[Cell]] = [
        [*pair, matrix[index][index + 1], matrix[index + 1][index]] for index, pair in enumerate(pairwise(labels))
    ]
    text = (
        f"Of {format_count(int(np.sum(distance > 0)), 'error')}, {np.sum(distance == 1)} predicted an adjacent state "
        f"and {np.sum(distance > 1)} a more distant one. {np.mean(distance <= 1):.1%} of images are within one state."
    )
    caption = "Ahead: images of the earlier state predicted as the later one. Behind: the reverse."
    table = Table("adjacent", caption, ["Earlier state", "Later state", "Ahead", "Behind"], rows)
    return Section("Adjacent states", [text], [table])


def build_timeline_section(
    predictions: Predictions, images: Batch, labels: Sequence[str], unsure_below: float
) -> Section | None:
    """Replay the held-out curing runs through the tracker.

    Args:
        predictions: The predictions on one split.
        images: The run's decoded images, for the quality check.
        labels: The display names of the states.
        unsure_below: The model's confidence threshold.

    Returns:
        The section, or None unless the labels are ordered and the images have timestamps.
    """
    manifest, records = predictions.manifest, predictions.records
    if not manifest.ordered or not any(record.time for record in records):
        return None
    hours = estimate_state_hours((manifest.records[index] for index in manifest.get_indices("train")), manifest.labels)
    info = ModelInfo("", manifest.labels, images.shape[1], unsure_below, ordered=True, state_hours=hours)
    usable = np.array([find_quality_issue(images[index]) is None for index in predictions.indices])
    scores = score_tracking(records, predictions.probabilities, info, usable)
    if not scores:
        return None
    groups = np.array(predictions.groups)
    timelines = (
        partial(panels.plot_timeline, title=str(group), labels=labels, run=run)
        for group in dict.fromkeys(groups)
        for run in build_replays(records, predictions.probabilities, info, usable & (groups == group))
    )
    inches = (5.2, 1.3 + 0.22 * min(len(labels), 20))
    figures = [  # numbered, since a group id need not be a valid file name
        Figure(f"timeline_{index + 1}", "The states of one run.", [panel], panel_inches=inches)
        for index, panel in enumerate(islice(timelines, MAX_TIMELINES))
    ]
    text = (
        f"{format_count(scores['frames'], 'frame')} of {format_count(scores['runs'], 'run')}, replayed in time order; "
        f"{scores['skipped']} more were unusable or had no timestamp. The barn runner reports the tracked state."
    )
    note = [f"The first {MAX_TIMELINES} runs are plotted."] if scores["runs"] > MAX_TIMELINES else []
    return Section("Timelines", [text, *note], [_build_tracking_table(scores)], figures)


def _build_tracking_table(scores: TrackingScores) -> Table:
    rows: list[TableRow] = [
        {
            "Method": title,
            "Accuracy %": round_percent(scores[method]["accuracy"]),
            "Backward jumps": scores[method]["backward_jumps"],
            "Median delay, hours": round_fixed(scores[method]["median_delay_hours"]),
        }
        for method, title in TRACKING_METHODS.items()
    ]
    caption = (
        "The clock baseline uses no image: it gives each state its duration in the training runs. "
        "The delay is the absolute timing error of a state transition."
    )
    return Table.from_records("tracking", caption, rows)


def build_error_section(predictions: Predictions, images: Batch, labels: Sequence[str]) -> Section:
    """Show the `images` of the most confident errors among `predictions`, under the display names `labels`."""
    errors, confidence = np.flatnonzero(~predictions.correct), predictions.probabilities.max(1)
    targets, predicted, records = predictions.targets, predictions.predicted, predictions.records

    def build_card(index: int) -> Card:
        outcome = f"predicted: {labels[predicted[index]]} ({confidence[index]:.0%})"
        name = format_relative_path(records[index].path, predictions.manifest.root)
        return Card([images[predictions.indices[index]]], labels[targets[index]], [outcome, name])

    cards = [build_card(index) for index in errors[np.argsort(-confidence[errors])][:MAX_ERROR_CARDS]]
    text = (
        f"{format_count(len(errors), 'error')}, the most confident first; predictions.csv has them all. "
        "A confident error is often a wrong label, so inspect the image."
    )
    return Section("Most confident errors", [text if cards else "There were no errors."], cards=cards)


def select_examples(predictions: Predictions, limit: int) -> list[int]:
    """Return one index into `predictions` for each of up to `limit` classes: the middle one, whatever its result."""
    targets = predictions.targets
    present = np.unique(targets)
    selected = present[np.linspace(0, len(present) - 1, min(limit, len(present))).round().astype(int)]
    return [int(members[len(members) // 2]) for members in (np.flatnonzero(targets == one) for one in selected)]


def build_heat_map_section(run: Run, predictions: Predictions, images: Batch, labels: Sequence[str]) -> Section:
    """Show Grad-CAM of `run` for one of `predictions` per class, on its `images`, under the display names `labels`."""

    def build_card(index: int) -> Card:
        image, predicted = np.asarray(images[predictions.indices[index]]), int(predictions.predicted[index])
        heat, _ = compute_activation_map(run.config.network, run.variables, image, "grad-cam", predicted)
        outcome = f"predicted: {labels[predicted]} ({predictions.probabilities[index].max():.0%})"
        return Card([image, overlay_heat_map(image, heat)], labels[predictions.targets[index]], [outcome])

    text = (
        "Grad-CAM for the predicted class, on one image of each class. Red contributed most. If it lies on soil, a tag "
        "or the barn's wall, the model has learnt the background and not the leaf."
    )
    cards = [build_card(index) for index in select_examples(predictions, MAX_HEAT_MAPS)]
    return Section("Class activation maps", [text], cards=cards)


def build_export_section(export: Mapping[str, Any] | None) -> Section:
    """Tabulate the files in `export`, a section of `metrics.json`."""
    if not export:
        return Section("Exported files", ["This run has not been exported."])
    rows: list[TableRow] = [
        {
            "File": name,
            "Size MB": round_fixed(file["bytes"] / 1e6, 2) if file.get("bytes") else None,
            "Accuracy %": round_percent(file.get("accuracy")),
            "Agreement %": round_percent(file.get("agreement")),
            "Largest difference": round_fixed(file.get("largest_difference"), 5),
            "Latency ms": round_fixed(file.get("latency_ms")),
            "Outcome": f"withheld: {file['withheld']}" if file["withheld"] else "written",
        }
        for name, file in export["files"].items()
    ]
    caption = (
        "Each file in its own runtime, against the trained network, on validation images. Agreement is the fraction "
        "with the same predicted label. Latency is for one thread of the machine that exported it."
    )
    return Section("Exported files", tables=[Table.from_records("export", caption, rows)])


def build_settings_section(run: Run, metrics: Mapping[str, Any]) -> Section:
    """Show the configuration and the splits of `run`, with their accuracies from `metrics`."""
    rows: list[TableRow] = [
        {
            "Split": split,
            "Images": len(indices),
            "Groups": len({run.index.records[index].group for index in indices}),
            "Accuracy %": round_percent(metrics.get(split, {}).get("accuracy")),
        }
        for split in SPLITS
        if len(indices := run.index.get_indices(split))
    ]
    caption = "A group is a curing run, a plant or a burst of images. An image that belongs to none is its own group."
    code = (run.folder / CONFIG_FILE).read_text(encoding="utf-8")
    licence = [f"The licence of the initial weights: {run.config.licence}."] if run.config.licence else []
    return Section(
        "Settings", [describe_versions(), *licence], [Table.from_records("splits", caption, rows)], code=code
    )


def describe_versions() -> str:
    """Describe the versions of Python and the main libraries, in one sentence."""
    listed = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"This page was made with {listed} and Python {platform.python_version()}, on {platform.system()}."
