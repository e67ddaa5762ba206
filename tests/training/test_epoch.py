"""An epoch's input sizes, frozen layers and weight averaging, and the choice of the best epoch."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.data.manifest import Dataset
from leaf_jax.options import INPUT_SIZES, Experiment, Options
from leaf_jax.pipeline import load_split_dataset
from leaf_jax.runs.directory import read_metrics
from leaf_jax.runs.schemas import EpochSummary
from leaf_jax.training import epoch
from leaf_jax.training.epoch import TrainingJob
from leaf_jax.training.inference import compute_logits_and_features
from leaf_jax.training.loop import select_best_epoch
from leaf_jax.training.recipes import FROM_SCRATCH, SYNTHETIC_DEMO
from leaf_jax.training.step import train_step
from leaf_jax.training.trainer import train_run
from tests.tiny import NETWORK, RECIPE, train_tiny


def get_stages(recipe, size):
    return TrainingJob(Dataset(None, np.empty((0, size, size, 3), np.uint8), ""), NETWORK, recipe, 0).list_stages()


@given(
    st.sampled_from([SYNTHETIC_DEMO, FROM_SCRATCH]),
    st.sampled_from(INPUT_SIZES),
    st.lists(st.floats(0, 1), min_size=1, max_size=100),
)
def test_the_most_accurate_epoch_is_kept_and_has_the_full_size(recipe, size, accuracies):
    stages = get_stages(replace(recipe, epochs=len(accuracies)), size)
    history = [
        EpochSummary(index + 1, stage.size, 0, 0, 0, 0, accuracies[index], 0) for index, stage in enumerate(stages)
    ]
    assert (select_best_epoch(history).validation_accuracy, select_best_epoch(history).size) == (max(accuracies), size)


def test_training_from_scratch_takes_under_60_percent_of_the_pixels_of_full_size_training():
    assert np.mean([stage.mean_pixel_count for stage in get_stages(FROM_SCRATCH, 224)]) < 0.6 * 224**2


@pytest.mark.parametrize(
    ("interval", "expected"), [(0, [128] * 6), (1, [224] * 6), (4, [128, 224, 128, 128, 128, 224])]
)
def test_full_size_interval_sets_the_step_sizes_of_the_early_epochs(interval, expected):
    first, *_, last = get_stages(replace(FROM_SCRATCH, full_size_interval=interval), 224)
    assert first.get_step_sizes(6).tolist() == expected
    assert last.get_step_sizes(6).tolist() == [224] * 6


def test_an_early_epoch_can_be_kept_and_scores_at_the_full_size_as_recorded(image_directory, tmp_path, monkeypatch):
    sizes = []

    def record_step(network, recipe, mode, state, images, targets, rate, key):
        sizes.append(images.shape[1])
        is_last_epoch = len(sizes) > 18  # it learns wrong labels, so that an early epoch is the best
        targets, rate = (np.roll(targets, 1, 1), np.float32(0.2)) if is_last_epoch else (targets, rate)
        return train_step(network, recipe, mode, state, images, targets, rate, key)

    record_step.lower = train_step.lower
    monkeypatch.setattr(epoch, "train_step", record_step)
    dataset = load_split_dataset(Experiment(), Options(image_directory), 96)
    run = train_run(dataset, tmp_path, "tiny", replace(RECIPE, early_share=0.75, full_size_interval=3), network=NETWORK)

    training, indices = read_metrics(run.folder)["training"], run.index.get_indices("validation")
    accuracies = [entry["validation_accuracy"] for entry in training["history"]]
    logits, _ = compute_logits_and_features(run.config.network, run.variables, dataset.images, indices)
    assert sizes == [64, 64, 96] * 6 + [96] * 6
    assert np.mean(logits.argmax(1) == run.index.get_targets()[indices]) == max(accuracies) > accuracies[-1]


def test_an_early_epoch_at_a_smaller_size_is_never_the_best():
    history = [
        EpochSummary(1, 128, 0, 0, 0, 0.1, 0.99, 1),
        EpochSummary(2, 224, 0, 0, 0, 0.3, 0.9, 1),
        EpochSummary(3, 224, 0, 0, 0, 0.2, 0.9, 1),
    ]
    assert select_best_epoch(history).epoch == 3


@pytest.fixture
def step_params(monkeypatch):
    """Record the parameters after each step."""
    recorded_params = []

    def record_step(*arguments):
        state, metrics = train_step(*arguments)
        recorded_params.append(flatten_dict(jax.tree.map(np.array, state.params)))
        return state, metrics

    record_step.lower = train_step.lower
    monkeypatch.setattr(epoch, "train_step", record_step)
    return recorded_params


def test_the_early_epoch_trains_every_layer_and_the_next_does_not(image_directory, tmp_path, step_params):
    train_tiny(image_directory, tmp_path, replace(RECIPE, epochs=2, early_share=0.5, frozen_stride=2))
    stem = [weights["body", "stem", "conv", "kernel"] for weights in step_params]
    assert [bool(change.any()) for change in np.diff(stem, axis=0)] == [True] * 5 + [False] * 6


@pytest.mark.parametrize(("snapshots", "step_indices"), [(1, [5]), (3, [1, 3, 5]), (8, range(6))])
def test_the_kept_weights_are_the_mean_of_the_snapshots(
    image_directory, tmp_path, step_params, snapshots, step_indices
):
    run = train_tiny(image_directory, tmp_path, replace(RECIPE, epochs=1, snapshots=snapshots))
    assert len(step_params) == 6
    for path, stored in flatten_dict(run.variables["params"]).items():
        np.testing.assert_allclose(stored, np.mean([step_params[step][path] for step in step_indices], 0), atol=1e-7)
