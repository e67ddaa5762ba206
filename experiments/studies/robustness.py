"""A trained variant's accuracy with each corruption applied to 30, 70 and 100% of its test images."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from experiments.studies.records import CORRUPTIONS_FILE, FORMAT_VERSION, CorruptedPredictions, read_record
from experiments.studies.results import VariantResult
from experiments.studies.tables import describe_test_set, round_p_value
from experiments.studies.trials import Trial
from leaf_jax.evaluation.robustness import CORRUPTED_FRACTIONS, CORRUPTIONS, predict_corrupted, sample_stratified_mask
from leaf_jax.evaluation.statistics import compute_accuracy_interval, compute_paired_p_value
from leaf_jax.reporting.figures import Figure
from leaf_jax.reporting.page import Card, Section
from leaf_jax.reporting.panels import plot_bars
from leaf_jax.reporting.tables import Table, TableRow, round_percent
from leaf_jax.runs.directory import load_run
from leaf_jax.storage import write_versioned

Condition = tuple[str, float]  # a corruption's name, and the fraction of the images that it is applied to

CLEAN: Condition = ("none", 0.0)
CONDITION_COLUMNS = ("Disturbance", "Photos disturbed %")
FIGURE_NAMES = ("noise", "brightness", "occlusion")  # each has the corruptions whose names start with it
UNITS_NOTE = (
    "Noise is Gaussian, on each pixel and channel of the network's input, with σ on a scale of 0 to 1. Brightness "
    "multiplies the sRGB values. Occlusion is one black rectangle that covers that fraction of the area. The paper "
    "gives no units, so its figures are not comparable with these."
)


def build_robustness_section(result: VariantResult, labels: Sequence[str]) -> Section:
    """Evaluate `result` under every corruption, and build the report's section. `labels` are the classes' names."""
    correct_counts, predictions, seed_count = _count_correct(result), result.pooled[0], len(result.by_seed)
    targets, groups, clean = predictions.targets, predictions.groups, correct_counts[CLEAN]
    classes = np.unique(targets)
    names = [labels[target] for target in classes]
    by_class = {
        condition: [counts[targets == target].mean() / seed_count for target in classes]
        for condition, counts in correct_counts.items()
    }

    def build_row(condition: Condition, counts: np.ndarray) -> TableRow:
        low, high = compute_accuracy_interval(counts / seed_count, groups)
        return {
            CONDITION_COLUMNS[0]: condition[0],
            CONDITION_COLUMNS[1]: round_percent(condition[1], 0),
            "Accuracy %": round_percent(counts.mean() / seed_count, 2),
            "From %": round_percent(low),
            "To %": round_percent(high),
            "Gain": None if condition == CLEAN else round_percent((counts - clean).mean() / seed_count, 2),
            "p": None if condition == CLEAN else round_p_value(compute_paired_p_value(clean, counts, groups)),
        }

    def build_figure(kind: str) -> Figure:
        panels = []
        for name in (corruption.name for corruption in CORRUPTIONS if corruption.name.startswith(kind)):
            series = {"none": by_class[CLEAN]} | {
                f"{fraction:.0%}": by_class[name, fraction] for fraction in CORRUPTED_FRACTIONS
            }
            panels.append(partial(plot_bars, title=name, labels=names, series=series))
        return Figure(kind, "Accuracy by class, and by the fraction of images corrupted.", panels, 2, (5.2, 3.4))

    caption = f"On {describe_test_set(result)}, with the 95% interval. Gain and p are against the uncorrupted images."
    rows = [
        [name, round_percent(fraction, 0), *map(round_percent, values)] for (name, fraction), values in by_class.items()
    ]
    tables = [
        Table.from_records("robustness", caption, [build_row(*item) for item in correct_counts.items()]),
        Table("robustness_by_class", "Accuracy % by class.", [*CONDITION_COLUMNS, *names], rows),
    ]
    image_index = int(predictions.indices[0])
    image = result.first_trial.dataset.images[image_index]
    cards = [Card([corruption.apply(image, image_index)], corruption.name, []) for corruption in CORRUPTIONS]
    return Section("Robustness", [UNITS_NOTE], tables, list(map(build_figure, FIGURE_NAMES)), cards)


def _count_correct(result: VariantResult) -> dict[Condition, np.ndarray]:
    """For each condition and image, count the seeds that classify it correctly."""
    targets = result.pooled[0].targets
    predicted = np.array([np.concatenate([_predict_corrupted(t) for t in folds], axis=1) for folds in result.by_seed])
    return {CLEAN: result.correct_counts} | {
        (corruption.name, fraction): np.where(sample_stratified_mask(targets, fraction), counts, result.correct_counts)
        for corruption, counts in zip(CORRUPTIONS, (predicted == targets).sum(0), strict=True)
        for fraction in CORRUPTED_FRACTIONS
    }


def _predict_corrupted(trial: Trial) -> np.ndarray:
    """Return the predicted classes as [corruptions, images], cached in the run directory."""
    path = trial.directory / CORRUPTIONS_FILE
    if not path.exists():
        run, images, indices = load_run(trial.directory), trial.dataset.images, trial.predictions.indices
        predicted = {c.name: predict_corrupted(run, images, indices, c).tolist() for c in CORRUPTIONS}
        write_versioned(path, predicted, FORMAT_VERSION)
    stored = read_record(path, CorruptedPredictions)
    return np.array([stored[corruption.name] for corruption in CORRUPTIONS])
