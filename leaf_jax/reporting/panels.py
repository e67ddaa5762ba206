"""The plots of reports and studies. Each function plots on the Matplotlib `axes` that it is given."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.metrics import precision_recall_curve

from leaf_jax.evaluation.confidence import compute_reliability_curve
from leaf_jax.evaluation.tracking import Replay, predict_states
from leaf_jax.reporting.figures import COLOURS

Series = Sequence[float | None]

MAX_NAMED_CLASSES, MAX_ANNOTATED_CLASSES = 40, 20  # a larger confusion matrix omits its names, or its counts
MAX_NAME_LENGTH = 26


def plot_curves(
    axes: Axes, lines: Mapping[str, Series], title: str, percent: bool = False, best_epoch: int | None = None
) -> None:
    """Plot learning curves.

    Args:
        axes: The axes to plot on.
        lines: The value at each epoch, by legend entry.
        title: The panel's title.
        percent: Whether to format the values as percentages.
        best_epoch: The epoch to mark with a dotted line.
    """
    artists = [axes.plot(range(1, len(line) + 1), np.array(line, float), ".-", ms=4)[0] for line in lines.values()]
    if best_epoch is not None:
        axes.axvline(best_epoch, color="#999999", linestyle=":", linewidth=1)
    axes.set(title=title, xlabel="Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", color="#eeeeee")
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(lines) > 3:
        _add_legend_below(axes, artists, list(lines))
    elif len(lines) > 1:
        axes.legend(artists, list(lines))


def plot_confusion_matrix(axes: Axes, labels: Sequence[str], counts: Sequence[Sequence[int]], title: str = "") -> None:
    """Plot the confusion matrix `counts` of `labels` under `title`. Shading is normalized by row."""
    matrix = np.array(counts)
    fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Greens", vmin=0, vmax=1, interpolation="none")
    axes.set(title=title, xlabel="Predicted", ylabel="True")
    axes.spines[:].set_visible(True)
    axes.tick_params(length=0, labelsize=8 if len(labels) <= MAX_ANNOTATED_CLASSES else 6)
    if len(labels) <= MAX_NAMED_CLASSES:
        names = [_truncate_name(label) for label in labels]
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    if len(labels) <= MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(matrix):
            colour = "white" if fractions[row, column] > 0.55 else "#222222" if row == column else "#b3261e"
            count = str(matrix[row, column])
            axes.text(column, row, count, ha="center", va="center", color=colour, size=8, in_layout=False)


def plot_precision_recall(axes: Axes, classes: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Plot a precision-recall curve for each of `classes`, from its membership mask and predicted probabilities."""
    artists = []
    for is_member, probability in classes.values():
        precision, recall, _ = precision_recall_curve(is_member, probability, drop_intermediate=True)
        artists += axes.plot(recall, precision, drawstyle="steps-post", linewidth=1.2)
    _set_unit_axes(axes, "Recall", "Precision")
    _add_legend_below(axes, artists, list(classes))


def plot_reliability(axes: Axes, confidence: np.ndarray, correct: np.ndarray) -> None:
    """Plot the reliability diagram of each prediction's `confidence` and whether it is `correct`."""
    mean_confidence, accuracy, counts = compute_reliability_curve(confidence, correct)
    axes.plot([0, 1], [0, 1], ":", color="#999999", linewidth=1)
    axes.plot(mean_confidence, accuracy, "o-", markersize=4, clip_on=False)
    for x, y, count in zip(mean_confidence, accuracy, counts, strict=True):
        axes.annotate(str(count), (x, y), (0, 5), textcoords="offset points", ha="center", size=7, color="#555555")
    _set_unit_axes(axes, "Confidence", "Accuracy")


def plot_timeline(axes: Axes, title: str, labels: Sequence[str], run: Replay) -> None:
    """Plot the true, per-frame and tracked states of `run` under `title`. `labels` name the states."""
    states = predict_states(run)
    axes.step(run.hours, run.truth, where="post", color="#d5d5d5", linewidth=7, label="true")
    axes.step(run.hours, states["tracked"], where="post", color=COLOURS[0], label="tracked")
    axes.plot(run.hours, states["per_frame"], ".", color=COLOURS[2], markersize=4, label="per frame")
    axes.set(title=_truncate_name(title), xlabel="Hours", ylim=(-0.5, len(labels) - 0.5))
    axes.set_yticks(range(len(labels)), [_truncate_name(label) for label in labels], size=8)
    axes.legend(loc="lower right")


def plot_intervals(axes: Axes, accuracies: Mapping[str, tuple[float, float, float]]) -> None:
    """Plot `accuracies`: for each name, its accuracy and the lower and upper bounds of its interval."""
    accuracy, low, high = np.array(list(accuracies.values())).T
    axes.hlines(range(len(accuracy)), low, high, color=COLOURS[0], alpha=0.4, linewidth=5)
    axes.plot(accuracy, range(len(accuracy)), "o")
    axes.set_yticks(range(len(accuracy)), list(accuracies))
    axes.set(xlabel="Accuracy", ylim=(len(accuracy) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="#eeeeee")


def plot_bars(axes: Axes, title: str, labels: Sequence[str], series: Mapping[str, Series]) -> None:
    """Plot a grouped bar chart under `title`: the accuracy of each of `series` on each of `labels`."""
    width, names = 0.8 / len(series), map(_truncate_name, labels)
    artists = [
        axes.bar(np.arange(len(labels)) - 0.4 + (index + 0.5) * width, np.array(values, float), width)
        for index, values in enumerate(series.values())
    ]
    axes.set_xticks(range(len(labels)), names, rotation=40, ha="right", rotation_mode="anchor", size=8)
    axes.set(ylim=(0, 1), ylabel="Accuracy")
    axes.set_title(title, pad=20)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(artists, list(series), loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=4, columnspacing=1)


def plot_image(axes: Axes, image: np.ndarray, title: str = "", row_title: str = "") -> None:
    """Plot `image`, with `title` above it and `row_title` to its left."""
    axes.imshow(image, interpolation="none")
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, size=8)
    axes.set_ylabel(row_title, size=8)
    axes.spines[:].set_visible(False)


def _truncate_name(name: str) -> str:
    """Elide the middle, since long names tend to differ at their ends."""
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half]}…{name[1 - half :]}"


def _set_unit_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1.02), ylim=(0, 1.05))
    axes.grid(color="#eeeeee")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _add_legend_below(axes: Axes, artists: Sequence[Artist], names: Sequence[str]) -> None:
    names = [_truncate_name(name) for name in names]
    axes.legend(artists, names, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4, ncols=2, handlelength=1.2)
