"""The training step: frozen layers and dropout."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from leaf_jax.models.network import NetworkConfig, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.models.stdc import StdcConfig
from leaf_jax.ops.mode import Mode
from leaf_jax.options import Experiment, Options
from leaf_jax.pipeline import load_split_dataset, plan_run
from leaf_jax.runs.checkpoints import save_progress
from leaf_jax.training import inference, loop, step
from leaf_jax.training.epoch import TrainingJob
from leaf_jax.training.step import build_frozen_mask, create_train_state, train_step
from tests.tiny import RECIPE, train_tiny


def list_frozen_paths(network, stride):
    return {path for path, frozen in flatten_dict(build_frozen_mask(network, stride)).items() if frozen}


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("maturity", "stem separable0_0 separable1_0 separable1_1 separable2_0 separable2_1"),
        ("tfsnet", "stem module1 module2 module3"),
    ],
)
def test_only_the_backbones_low_stride_layers_are_frozen(name, blocks):
    assert {path[:2] for path in list_frozen_paths(network_named(name), 8)} == {
        ("body", block) for block in blocks.split()
    }


def test_only_imagenet_weights_are_frozen(image_directory, tmp_path):
    parent_run = train_tiny(image_directory, tmp_path, replace(RECIPE, epochs=1)).folder
    plans = [
        plan_run(Experiment(), Options(image_directory, weights=weights)) for weights in (None, "none", str(parent_run))
    ]
    assert [plan.recipe.frozen_stride for plan in plans] == [8, 0, 0]


def test_a_step_skips_frozen_layers_and_updates_the_others_as_usual():
    network, rng = NetworkConfig(StdcConfig(widths=(32,)), classes=3), np.random.default_rng(0)
    variables, batch = initialize(network), (rng.integers(256, size=(4, 32, 32, 3)), np.eye(3)[[0, 1, 2, 0]], 0.1)

    def take_step(stride):
        recipe = replace(RECIPE, optimizer="sgd", frozen_stride=stride)
        state, _ = train_step(network, recipe, Mode(True, True), create_train_state(recipe, variables), *batch)
        return flatten_dict(state.params)

    before, unfrozen, partly_frozen, frozen = (
        flatten_dict(variables["params"]),
        take_step(0),
        take_step(2),
        list_frozen_paths(network, 2),
    )
    assert 0 < len(frozen) < len(before)
    for path in before:
        np.testing.assert_allclose(partly_frozen[path], (before if path in frozen else unfrozen)[path], atol=1e-6)


@pytest.fixture
def dropout_masks(monkeypatch):
    """Add dropout to the features of a one-layer network, and record its mask in every training-mode call."""
    masks = []

    class DropoutNetwork(nn.Module):
        config: NetworkConfig

        @nn.compact
        def __call__(self, images, mode):
            mask = nn.Dropout(0.5, deterministic=not mode.training)(jnp.ones(48))
            if mode.training:
                jax.debug.callback(lambda value: masks.append(np.asarray(value).tobytes()), mask)
            features = images[:, :4, :4].reshape(-1, 48) / 255 * mask
            return nn.Dense(self.config.classes)(features), {"features": features}

    for module in (step, inference):
        monkeypatch.setattr(module, "Network", DropoutNetwork)
    return masks


def test_dropout_masks_depend_on_the_seed_and_step_and_survive_a_resume(
    dropout_masks, image_directory, tmp_path, monkeypatch
):
    job = TrainingJob(
        load_split_dataset(Experiment(), Options(image_directory), 32), NetworkConfig("dropout", classes=3), RECIPE, 0
    )
    dense = {"kernel": np.zeros((48, 3), np.float32), "bias": np.zeros(3, np.float32)}
    initial = {"params": {"Dense_0": dense}, "batch_stats": {}}

    def fit_job(name, seed=0):
        (tmp_path / name).mkdir(exist_ok=True)
        variables, _ = loop.fit(replace(job, seed=seed), initial, tmp_path / name)
        jax.effects_barrier()
        masks = dropout_masks.copy()
        dropout_masks.clear()
        return variables, masks

    expected_variables, expected_masks = fit_job("reference")
    assert len(set(expected_masks)) == RECIPE.epochs * 6  # one for each step
    assert not set(fit_job("other seed", seed=1)[1]) & set(expected_masks)

    def save_and_interrupt(*arguments):
        save_progress(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(loop, "save_progress", save_and_interrupt)
        fit_job("resumed")
    np.testing.assert_equal(fit_job("resumed"), (expected_variables, expected_masks))
