import csv
import html
import json
import logging
import shutil
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest

from experiments.curing import CURING
from experiments.maturity import MATURITY
from experiments.seedlings import SEEDLINGS
from experiments.studies import results, training
from experiments.studies.catalogue import STUDIES, select_studies
from experiments.studies.records import compute_run_name
from experiments.studies.runner import run_studies
from experiments.studies.study import StudyRequest
from experiments.studies.trials import (
    build_trials,
    get_leaky_test_indices,
    make_folds,
    open_leaky_dataset,
    plan_variant,
    subsample_per_class,
)
from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.manifest import SPLITS
from leaf_jax.errors import LeafError
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.cost import compute_network_cost
from leaf_jax.options import Options
from leaf_jax.reporting.page import SYNTHETIC_DATA_WARNING
from leaf_jax.runs.directory import load_run, read_metrics
from leaf_jax.training.recipes import Recipe

TINY = Recipe("adam", 1e-2, "constant", 2, 8, Augmentation(rotation=0, brightness=0.1))


@pytest.fixture
def options(cures, tmp_path):
    return Options(cures, tmp_path / "out", TINY, "toy", size=32)


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def plan_variants(experiment, name, **options):
    (study,) = select_studies(experiment.name, StudyRequest(name))
    options = Options(data="images", **options)
    return {variant.name: plan_variant(experiment, options, study, variant) for variant in study.variants}


def test_the_variants_have_the_papers_parameter_counts():
    corrected_counts = {"stdc-ssc-dc": 756_610, "se": 254_258}
    for name in ("ablation", "attention"):
        planned = plan_variants(CURING, name)
        for variant in select_studies("curing", StudyRequest(name))[0].variants:
            expected = corrected_counts.get(variant.name, variant.paper.parameters)
            assert compute_network_cost(planned[variant.name].network).parameters == expected, variant.name
    counts = [
        compute_network_cost(plan.network).parameters_with_statistics
        for plan in plan_variants(MATURITY, "ablation").values()
    ]
    assert counts == [3_238_089, 3_357_276 - 256 - 19, 3_357_276 - 19, 3_357_276 - 256, 3_357_276]


def test_another_backbone_replaces_the_ablations_and_weights_apply_only_to_theirs():
    ablation = plan_variants(MATURITY, "ablation", model="mobilenetv2")
    assert [plan.model for plan in ablation.values()][::4] == ["mobilenetv2", "mobilenetv2+fpn-sp-se"]
    assert {plan.weights for plan in ablation.values()} == {BACKBONES["mobilenetv2"].weights}
    baselines = plan_variants(MATURITY, "baselines", weights="mine.safetensors")
    assert [name for name, plan in baselines.items() if plan.weights == "mine.safetensors"] == [
        "proposed",
        "mobilenetv1",
    ]
    assert {plan.weights for plan in plan_variants(CURING, "baselines", recipe="paper").values()} == {None}
    with pytest.raises(LeafError, match="does not support a pyramid"):
        plan_variants(MATURITY, "ablation", model="tfsnet")


@pytest.mark.parametrize(("experiment", "variant_count", "run_count"), [(MATURITY, 29, 22), (CURING, 32, 25)])
def test_equal_variants_use_one_run(experiment, variant_count, run_count, options):
    """`few-photos` keeps all of this small dataset, so the two recipe studies add only one run, for `best`."""
    options = replace(options, recipe="paper", model=None)
    folds = make_folds(experiment, options, StudyRequest(), 32)
    variants = [
        build_trials(variant, plan_variant(experiment, options, study, variant), folds, options, 1, options.out)
        for study in STUDIES[experiment.name]
        for variant in study.variants
    ]
    assert (len(variants), len({item.trials[0].directory for item in variants})) == (variant_count, run_count)


def test_the_recipe_variants_use_one_network():
    paper, best = plan_variants(CURING, "recipes").values()
    assert (paper.recipe, best.recipe.optimizer, paper.network) == (CURING.paper_recipe, "adamw", best.network)


def test_subsampling_keeps_the_test_split(options):
    (dataset,) = make_folds(CURING, options, StudyRequest(), 32)
    before = dataset.manifest
    dataset = subsample_per_class(dataset, (5, 2), seed=0)
    after = dataset.manifest
    assert [np.bincount(after.get_targets()[after.get_indices(split)]).tolist() for split in SPLITS[:2]] == [
        [5] * 3,
        [2] * 3,
    ]
    assert after.get_indices("test").tolist() == before.get_indices("test").tolist()
    assert all(new.split in (None, old.split) for new, old in zip(after.records, before.records, strict=True))


def test_a_study_writes_its_tables_and_resumes(options, caplog):
    caplog.set_level(logging.INFO)
    request = StudyRequest("leakage", ("by-run", "augment-then-split"), seeds=2)
    (directory,) = run_studies(CURING, options, request)
    assert "min remaining" in caplog.text.partition("epoch")[0] != caplog.text
    runs = json.loads((directory / "study.json").read_text())["runs"]
    test_sets = set()
    for row, (name, run_names) in zip(read_table(directory / "accuracy.csv"), runs.items(), strict=True):
        accuracies = [100 * read_metrics(options.out / "runs" / run)["test"]["accuracy"] for run in run_names]
        assert row["Variant"] == name
        assert float(row["Accuracy %"]) == pytest.approx(np.mean(accuracies), abs=0.01)
        assert float(row["SD of seeds"]) == pytest.approx(np.std(accuracies, ddof=1), abs=0.01)
        for run in (load_run(options.out / "runs" / run_name) for run_name in run_names):
            test_sets.add(tuple(record.digest for record in run.index.records if record.split == "test"))
    assert len(test_sets) == 1
    assert (row["p"], row["Paper's accuracy %†"]) == ("1.0", "98.71")
    assert "in 1 group" in (directory / "accuracy.md").read_text(encoding="utf-8")
    cost = read_table(directory / "cost.csv")[0]
    assert int(cost["Parameters"]) == (3 + 4 * 8) * 9 * 8 + 5 * 2 * 8 + 9 * 3
    assert float(cost["Size MB"]) > 0 < float(cost["FPS"])
    expected = {"report.html", "cost.tex", "scores.md", "classes.csv", "curves.pdf", "confusion.png", "grad-cam.png"}
    assert expected <= {file.name for file in directory.iterdir()}
    assert not list(directory.glob("predictions*"))

    caplog.clear()
    (other,) = run_studies(CURING, options, replace(request, only=("by-run",)))
    assert "epoch" not in caplog.text and "finished earlier" in caplog.text
    assert (other.name, len(read_table(directory / "accuracy.csv"))) == ("leakage-2", 2)


def test_folds_test_every_image_once_under_every_corruption(options):
    (directory,) = run_studies(MATURITY, options, StudyRequest("robustness", folds=2))
    assert "54 test images in 6 groups, pooled from 2 folds" in (directory / "accuracy.md").read_text(encoding="utf-8")
    rows = read_table(directory / "robustness.csv")
    assert len(rows) == len(read_table(directory / "robustness_by_class.csv")) == 1 + 6 * 3
    assert rows[0]["Accuracy %"] == read_table(directory / "accuracy.csv")[0]["Accuracy %"]
    assert len({row["Accuracy %"] for row in rows}) > 1


def test_folds_write_one_out_of_fold_prediction_per_image_and_seed(options, tmp_path):
    root = shutil.copytree(options.data, tmp_path / "cures")
    for run in root.glob("run_*"):
        run.rename(run.with_name(f"={run.name}"))  # the group becomes a spreadsheet formula
    (directory,) = run_studies(CURING, replace(options, data=root, seed=5), StudyRequest(seeds=2, folds=2))
    rows = read_table(directory / "predictions-run.csv")
    expected = [(str(path), seed) for path in root.rglob("*.png") for seed in "56"]
    assert sorted((row["path"], row["seed"]) for row in rows) == sorted(expected)
    assert all(row["group"].startswith("'=run_") for row in rows)

    run_names = json.loads((directory / "study.json").read_text())["runs"]["run"]
    for (seed, fold), name in zip(product("56", "12"), run_names, strict=True):
        own_rows = read_table(options.out / "runs" / name / "predictions.csv")
        expected = [row | {"seed": seed, "fold": fold} for row in own_rows if row.pop("side") == "test"]
        assert [row for row in rows if (row["seed"], row["fold"]) == (seed, fold)] == expected

    (summary,) = read_table(directory / "accuracy.csv")
    correct = {fold: [row["label"] == row["predicted"] for row in rows if row["fold"] == fold] for fold in "12"}
    assert float(summary["Accuracy %"]) == pytest.approx(100 * np.mean(correct["1"] + correct["2"]), abs=0.01)
    fold_std = np.std([100 * np.mean(values) for values in correct.values()], ddof=1)
    assert float(summary["SD of folds"]) == pytest.approx(fold_std, abs=0.01)


def test_a_variant_that_fails_is_omitted_from_the_tables(options, monkeypatch):
    def fail_if_uncorrected(trial, run_trial=training._run_trial):
        if not trial.dataset.calibrated:
            raise LeafError("It diverged.")
        run_trial(trial)

    def fail_to_convert(run):
        raise LeafError("It has an operation that ONNX lacks.")

    monkeypatch.setattr(training, "_run_trial", fail_if_uncorrected)
    monkeypatch.setattr(results, "_measure_onnx", fail_to_convert)
    with pytest.raises(LeafError, match="1 of the runs failed"):
        run_studies(CURING, options, StudyRequest("colour"))
    assert [row["Variant"] for row in read_table(options.out / "colour" / "accuracy.csv")] == ["corrected"]
    assert {"Parameters", "Size MB", "FPS"} & read_table(options.out / "colour" / "cost.csv")[0].keys() == {
        "Parameters"
    }
    assert "uncorrected failed" in (options.out / "colour" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("changes", "study_request", "message"),
    [
        ({}, StudyRequest("leakage", ("by-leaf",)), "Choose from by-run"),
        ({}, StudyRequest("attention"), "Omit --model"),
        ({"split": (0.8, 0.2, 0)}, StudyRequest("leakage"), "needs a test split"),
        ({"split": (0.8, 0.1, 0.1)}, StudyRequest(folds=3), "Omit --split"),
        (
            {"model": "mobilenetv2", "weights": "absent.safetensors"},
            StudyRequest("baselines", ("shufflenetv2", "proposed")),
            "(?s)Nothing was trained, since proposed .*--only shufflenetv2",
        ),
    ],
)
def test_an_invalid_request_is_rejected_before_anything_is_written(options, changes, study_request, message):
    with pytest.raises(LeafError, match=message):
        run_studies(CURING, replace(options, **changes), study_request)
    assert not options.out.exists()


def test_a_directory_of_other_files_is_rejected(options, cures):
    with pytest.raises(LeafError, match="not a study's"):
        run_studies(CURING, replace(options, out=cures), StudyRequest(seeds=2))


def test_the_leaky_split_leaks_everything_but_the_test_runs(options):
    (dataset,) = make_folds(CURING, options, StudyRequest(), 32)
    grouped, grouped_images, test_indices = dataset.manifest, dataset.images, dataset.manifest.get_indices("test")
    with open_leaky_dataset(dataset, 3, TINY.augmentation) as dataset:
        records, images = dataset.manifest.records, dataset.images
        trained = {record.digest for record in records if record.split == "train"}
        assert len(records) == 3 * (len(grouped_images) - len(test_indices)) + len(test_indices)
        assert np.mean([records[i].digest in trained for i in get_leaky_test_indices(dataset)]) > 0.7
        assert not trained & {grouped.records[i].digest for i in test_indices}
        np.testing.assert_array_equal(images[dataset.manifest.get_indices("test")], grouped_images[test_indices])
        source = [record.digest for record in grouped.records].index(records[0].digest)
        np.testing.assert_array_equal(images[0], grouped_images[source])
        assert (images[0] != images[1]).any()


def test_a_run_name_depends_on_values_and_not_on_classes_or_new_defaults(options):
    @dataclass(frozen=True)
    class ExtendedRecipe(Recipe):
        added_field: float = 0.0

    plan, (dataset,) = plan_variants(CURING, "leakage")["by-run"], make_folds(CURING, options, StudyRequest(), 32)

    def compute_name(recipe=plan.recipe, network=plan.network, dataset=dataset, seed=0, multiplicity=0, teacher=None):
        return compute_run_name(replace(plan, recipe=recipe, network=network), dataset, seed, multiplicity, teacher)

    assert compute_name(ExtendedRecipe(**vars(plan.recipe))) == compute_name()
    names = [
        compute_name(),
        compute_name(ExtendedRecipe(**vars(plan.recipe), added_field=1.0)),
        compute_name(replace(plan.recipe, augmentation=replace(plan.recipe.augmentation, mirror=False))),
        compute_name(network=replace(plan.network, backbone=replace(plan.network.backbone, attention=None))),
        compute_name(dataset=subsample_per_class(dataset, (5, 2), seed=0)),
        compute_name(dataset=replace(dataset, fingerprint="other")),
        compute_name(seed=1),
        compute_name(multiplicity=1),
        compute_name(teacher="runs/teacher"),
    ]
    assert len(set(names)) == len(names)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [MATURITY, CURING, SEEDLINGS], ids=lambda experiment: experiment.name)
def test_every_study_runs_on_synthetic_data(experiment, tmp_path_factory):
    # The seedlings' other studies are the maturity ones.
    request = StudyRequest("published" if experiment is SEEDLINGS else "all")
    options = Options(out=tmp_path_factory.mktemp("studies"), size=32, epochs=1, batch=8)
    directories = run_studies(experiment, options, request)
    for study, directory in zip(select_studies(experiment.name, request), directories, strict=True):
        assert [row["Variant"] for row in read_table(directory / "cost.csv")] == [
            variant.name for variant in study.variants
        ]
        assert all(row["FPS"] for row in read_table(directory / "cost.csv"))
        assert SYNTHETIC_DATA_WARNING in html.unescape((directory / "report.html").read_text(encoding="utf-8"))
