"""A study's tables, with each published figure beside the measured one. Their names and columns are stored keys."""

from collections.abc import Sequence
from decimal import Context, Decimal

from experiments.studies.results import VariantResult, measure_deployment
from experiments.studies.study import Study
from leaf_jax.evaluation.metrics import format_count
from leaf_jax.evaluation.predictions import get_reported_split
from leaf_jax.models.cost import compute_network_cost
from leaf_jax.reporting.sections import MACRO_AVERAGE_COLUMNS
from leaf_jax.reporting.tables import Cell, Table, TableRow, round_fixed, round_percent


def build_accuracy_table(study: Study, results: Sequence[VariantResult]) -> Table:
    """Tabulate the accuracy of the `results` of `study`, each tested against the first."""
    baseline, has_leaky_variant = results[0], any(result.variant.leaky_multiplicity for result in results)

    def build_row(result: VariantResult) -> TableRow:
        accuracy, (low, high) = result.average_score("accuracy"), result.interval
        is_baseline, own_split_accuracy = result is baseline, result.average_metric("study", "own_split_accuracy")
        if has_leaky_variant and own_split_accuracy is None:
            own_split_accuracy = accuracy
        return {
            "Variant": result.name,
            "Accuracy %": round_percent(accuracy, 2),
            "From %": round_percent(low),
            "To %": round_percent(high),
            "SD of seeds": round_percent(result.seed_std, 2),
            "SD of folds": round_percent(result.fold_std, 2),
            "Gain": None if is_baseline else round_percent(accuracy - baseline.average_score("accuracy"), 2),
            "p": None if is_baseline else round_p_value(result.compute_p_value(baseline)),
            "By its own split %": round_percent(own_split_accuracy, 2),
            "Paper's accuracy %†": _to_decimal(result.variant.paper.accuracy),
        }

    paired = f" Gain, in points, and the paired test's p are against {baseline.name}." if len(results) > 1 else ""
    caption = f"Accuracy on {describe_test_set(baseline)}, with its 95% interval.{paired}"
    return _build_table("accuracy", caption, study, [build_row(result) for result in results])


def build_scores_table(study: Study, results: Sequence[VariantResult]) -> Table:
    """Tabulate the macro-averaged scores of the `results` of `study`."""

    def build_row(result: VariantResult) -> TableRow:
        paper, validation = result.variant.paper, result.average_metric("validation", "accuracy")
        row: TableRow = {"Variant": result.name}
        for title, key in MACRO_AVERAGE_COLUMNS.items():
            row |= _pair_columns(title, round_percent(result.average_score(key), 2), getattr(paper, key))
        row["mAP %"] = round_percent(result.average_score("mean_average_precision"), 2)
        return row | _pair_columns("Validation accuracy %", round_percent(validation, 2), paper.validation)

    caption = "Precision, recall, F1 and average precision (mAP) are macro averages over the classes."
    return _build_table("scores", caption, study, [build_row(result) for result in results])


def build_cost_table(study: Study, results: Sequence[VariantResult]) -> Table:
    """Tabulate the parameters, multiply-adds, file size and latency of the `results` of `study`."""

    def build_row(result: VariantResult) -> TableRow:
        plan, paper = result.first_trial.plan, result.variant.paper
        cost, deployment = compute_network_cost(plan.network, plan.size), measure_deployment(result.first_trial)
        size, latency = deployment.get("bytes"), deployment.get("latency_ms")
        return {
            "Variant": result.name,
            "Parameters": cost.parameters,
            "With statistics": cost.parameters_with_statistics,
            "Paper's parameters†": paper.parameters,
            **_pair_columns("Multiply-adds M", round_fixed(cost.macs / 1e6), paper.macs),
            **_pair_columns("Size MB", round_fixed(size and size / 1e6, 2), paper.size),
            **_pair_columns("Latency ms", round_fixed(latency, 2), paper.latency),
            **_pair_columns("FPS", round_fixed(1000 / latency if latency else None, 0), paper.fps),
        }

    plan = results[0].first_trial.plan
    caption = (
        f"For {plan.network.classes} classes at {plan.size} pixels. Size, latency and FPS are for the float32 ONNX "
        "file, at batch size 1 on one thread."
    )
    return _build_table("cost", caption, study, list(map(build_row, results)), "at 224 pixels on other hardware")


def build_class_table(study: Study, results: Sequence[VariantResult], display_names: Sequence[str]) -> Table:
    """Tabulate the per-class scores of the `results` of `study`, with one of `display_names` for each label."""

    def build_row(result: VariantResult, label: str, name: str) -> TableRow:
        support = result.seed_scores[0]["per_class"][label]["count"]
        row: TableRow = {"Class": name, "Variant": result.name, "Photos": support}
        published = result.variant.paper.per_class.get(label, (None, None, None))
        for (title, key), value in zip(MACRO_AVERAGE_COLUMNS.items(), published, strict=True):
            row |= _pair_columns(title, round_percent(result.average_class_score(label, key)), value)
        return row

    labels = zip(results[0].first_trial.dataset.manifest.labels, display_names, strict=True)
    return _build_table("classes", "By class.", study, [build_row(r, *label) for label in labels for r in results])


def build_settings_table(results: Sequence[VariantResult]) -> Table:
    """Tabulate the training settings of `results`."""

    def build_row(result: VariantResult) -> TableRow:
        plan = result.first_trial.plan
        return {
            "Variant": result.name,
            "Network": plan.model,
            "Start": plan.weights or "random",
            "Optimizer": f"{plan.recipe.optimizer} {plan.recipe.learning_rate:g}",
            "Epochs": plan.recipe.epochs,
            "Batch": plan.recipe.batch,
            "First run": result.first_trial.directory.name,
        }

    caption = "Each run has a directory under runs, with its exact settings and its own report."
    return Table.from_records("settings", caption, [build_row(result) for result in results])


def describe_test_set(result: VariantResult) -> str:
    """Describe what `result` was tested on: `217 test images in 200 groups, the mean of 3 seeds`."""
    dataset, scores = result.first_trial.dataset, result.seed_scores[0]
    seed_count, fold_count = len(result.by_seed), len(result.by_seed[0])
    noun = f"{'synthetic ' * dataset.manifest.synthetic}{get_reported_split(dataset.manifest)} image"
    folds = f", pooled from {fold_count} folds" * (fold_count > 1)
    seeds = f", the mean of {seed_count} seeds" * (seed_count > 1)
    return f"{format_count(scores['count'], noun)} in {format_count(scores['groups'], 'group')}{folds}{seeds}"


def round_p_value(p: float) -> Decimal:
    """Round `p` to two significant digits."""
    return Context(prec=2).create_decimal(f"{p:.1e}")


def _pair_columns(title: str, measured: Cell, published: float | None) -> TableRow:
    name = title if title.startswith(("F1", "FPS")) else title[0].lower() + title[1:]
    return {title: measured, f"Paper's {name}†": _to_decimal(published)}


def _to_decimal(value: float | None) -> Decimal | None:
    return None if value is None else Decimal(str(value))


def _build_table(name: str, caption: str, study: Study, rows: list[TableRow], caveat: str = "on other images") -> Table:
    has_published = any(key.endswith("†") and cell is not None for row in rows for key, cell in row.items())
    return Table.from_records(
        name, f"{caption} † Measured {caveat}: {study.source}." if has_published else caption, rows
    )
