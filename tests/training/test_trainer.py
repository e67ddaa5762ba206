import csv
import shutil
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from filelock import FileLock

from leaf_jax.errors import LeafError
from leaf_jax.ops.mode import Mode, get_fast_inference_mode
from leaf_jax.runs.directory import load_run, read_metrics
from leaf_jax.training import epoch, loop
from leaf_jax.training.inference import compute_logits_and_features
from leaf_jax.training.initialization import load_initial_variables
from tests.tiny import COLOURS, RECIPE, run_tiny_pipeline, train_tiny, write_images


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_learns_and_keeps_the_best_epoch(trained_run):
    training, indices = read_metrics(trained_run.folder)["training"], trained_run.index.get_indices("validation")
    images = trained_run.dataset().images
    logits, _ = compute_logits_and_features(
        trained_run.config.network, trained_run.variables, images, indices, mode=get_fast_inference_mode()
    )
    targets = trained_run.index.get_targets()[indices]
    best = training["history"][training["best_epoch"] - 1]
    assert np.mean(logits.argmax(1) == targets) == best["validation_accuracy"] == 1
    assert -jax.nn.log_softmax(logits)[np.arange(len(indices)), targets].mean() == pytest.approx(
        best["validation_loss"], 1e-4
    )


def test_a_short_run_predicts_the_same_in_inference_mode_as_in_training_mode(image_directory, tmp_path):
    run = train_tiny(image_directory, tmp_path, replace(RECIPE, epochs=1))
    images = run.dataset().images[run.index.get_indices("train")]
    (training_logits, _), _ = run.model.apply(run.variables, images, Mode(training=True), mutable="batch_stats")
    inference_logits, _ = compute_logits_and_features(run.config.network, run.variables, images)
    assert np.mean(training_logits.argmax(1) == inference_logits.argmax(1)) >= 0.95


def test_a_stopped_run_resumes_to_the_same_weights(image_directory, trained_run, tmp_path, monkeypatch):
    epoch_indices, run_epoch = [], loop.run_epoch

    def stop_once(job, state, history, on_step):
        epoch_indices.append(len(history))
        if epoch_indices == [0, 1, 2]:
            raise KeyboardInterrupt
        return run_epoch(job, state, history, on_step)

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "run_epoch", stop_once)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(image_directory, tmp_path)
    with pytest.raises(LeafError, match="has not finished"):
        load_run(tmp_path)
    np.testing.assert_equal(train_tiny(image_directory, tmp_path).variables, trained_run.variables)
    train_tiny(image_directory, tmp_path)
    assert epoch_indices == [0, 1, 2, 2, 3]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["best"]


def test_other_settings_or_images_are_never_resumed_into(image_directory, trained_run, tmp_path):
    before = read_files(trained_run.folder)
    with pytest.raises(LeafError, match="differs in its recipe"):
        train_tiny(image_directory, trained_run.folder, replace(RECIPE, epochs=5))
    with pytest.raises(LeafError, match="differs in its images"):
        train_tiny(
            write_images(shutil.copytree(image_directory, tmp_path / "more"), count=1, seed=1), trained_run.folder
        )
    assert read_files(trained_run.folder) == before


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_directory_with_other_files_is_not_modified(image_directory, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(LeafError, match=r"not a run|not written by leaf-jax"):
        train_tiny(image_directory, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_two_runs_cannot_lock_one_directory(image_directory, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(LeafError, match="Another process"):
        train_tiny(image_directory, tmp_path)


def test_a_loss_that_diverges_stops_the_run(image_directory, tmp_path):
    with pytest.raises(LeafError, match=r"Non-finite loss .* learning_rate=1e\+30"):
        train_tiny(image_directory, tmp_path, replace(RECIPE, learning_rate=1e30))


def test_a_batch_too_large_for_memory_is_refused_before_the_first_step(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(epoch.psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000))
    with pytest.raises(LeafError, match="Lower --batch"):
        train_tiny(image_directory, tmp_path)
    monkeypatch.undo()
    assert (
        train_tiny(image_directory, tmp_path, replace(RECIPE, epochs=1)).config.recipe.epochs == 1
    )  # nothing was lost


def test_the_full_size_is_refused_before_the_reduced_size_epochs(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(epoch.psutil, "virtual_memory", lambda: SimpleNamespace(total=50_000_000))
    monkeypatch.setattr(loop, "run_epoch", None)
    with pytest.raises(LeafError, match="Lower --batch"):
        run_tiny_pipeline(
            image_directory, tmp_path, size=256, recipe=replace(RECIPE, early_share=0.75, early_scale=0.25)
        )


def test_fewer_images_than_a_batch(tmp_path):
    two_classes = {label: COLOURS[label] for label in ("green", "yellow")}
    run = train_tiny(
        write_images(tmp_path / "images", two_classes, count=4), tmp_path / "run", replace(RECIPE, epochs=1)
    )
    assert 2 <= len(run.index.get_indices("train")) < RECIPE.batch


def test_fine_tuning_matches_labels_by_name_and_keeps_the_splits_of_known_images(
    image_directory, trained_run, tmp_path
):
    season = tmp_path / "images"
    shutil.copytree(image_directory / "yellow", season / "YELLOW")
    shutil.copytree(image_directory / "green", season / "Green")
    write_images(season, {"Blue": (40, 60, 200)}, seed=1)
    run = train_tiny(season, tmp_path / "run", weights=trained_run.folder, seed=3)

    assert run.index.labels == ("Blue", "Green", "YELLOW")
    initial, _ = load_initial_variables(run.config, run.index.labels[::-1])
    kernel, before = (variables["params"]["classifier"]["kernel"] for variables in (initial, trained_run.variables))
    np.testing.assert_array_equal(kernel[:, :2], before[:, [2, 1]])
    np.testing.assert_equal(initial["params"]["body"], trained_run.variables["params"]["body"])
    splits = {record.digest: record.split for record in run.known_records}
    assert all(splits[record.digest] == record.split for record in trained_run.index.records)


def test_a_student_learns_the_predictions_of_its_teacher(image_directory, trained_run, tmp_path):
    swapped = tmp_path / "images"
    for label, name in {"green": "yellow", "yellow": "green", "brown": "brown"}.items():
        write_images(swapped, {name: COLOURS[label]}, seed=2)
    history = read_metrics(train_tiny(swapped, tmp_path / "run", teacher=trained_run.folder).folder)["training"][
        "history"
    ]
    assert history[-1]["validation_accuracy"] < 0.5 < history[-1]["accuracy"]


def test_history_csv_has_the_history_of_metrics_json(trained_run):
    with (trained_run.folder / "history.csv").open(encoding="utf-8-sig", newline="") as file:
        entries = [{key: float(value) for key, value in entry.items()} for entry in csv.DictReader(file)]
    assert entries == read_metrics(trained_run.folder)["training"]["history"]
