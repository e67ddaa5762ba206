"""The papers' optimizers against Keras and PyTorch's documented formula."""

from dataclasses import replace

import numpy as np
import pytest

from experiments.studies.maturity import OPTIMIZERS
from leaf_jax.training.optimizers import build_optimizer, compute_learning_rates
from leaf_jax.training.recipes import CURING_PAPER, FINE_TUNE, MATURITY_PAPER, Recipe

GRADIENTS = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
SMALL_GRADIENTS = 1e-4 * GRADIENTS  # their squares are below epsilon, so its position matters


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


def apply_gradients(recipe, gradients=GRADIENTS):
    optimizer, weights = build_optimizer(recipe), np.ones(5, np.float32)
    state = optimizer.init(weights)
    for gradient in gradients:
        update, state = optimizer.update(gradient, state, weights)
        weights = weights - recipe.learning_rate * update
    return weights


@pytest.mark.parametrize("seed", range(3))
def test_plateau_gives_the_rates_of_the_keras_callback(keras, seed):
    rng = np.random.default_rng(seed)
    losses = (1 / (1 + np.minimum(np.arange(30), 6)) + rng.choice([0, -5e-5, -3e-4, 0.1], 30)).tolist()
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(5e-4), "mse")
    callback = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=5)
    callback.set_model(model)
    callback.on_train_begin()
    expected = []
    for epoch, loss in enumerate(losses):
        expected.append(float(model.optimizer.learning_rate.numpy()))
        callback.on_epoch_end(epoch, {"val_loss": loss})
    actual = [compute_learning_rates(MATURITY_PAPER, 1, losses[:epoch])[0] for epoch in range(30)]
    assert len(set(expected)) > 2
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(("name", "keras_name"), [("adam", "Adam"), ("sgd", "SGD")])
def test_the_maturity_optimizers_step_as_keras_does(keras, name, keras_name):
    weights, optimizer = keras.Variable(np.ones(5, np.float32)), getattr(keras.optimizers, keras_name)(5e-4)
    for gradient in GRADIENTS:
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [weights])
    np.testing.assert_allclose(apply_gradients(replace(MATURITY_PAPER, optimizer=name)), weights.numpy(), atol=1e-6)


def test_rmsprop_adds_epsilon_outside_the_square_root_as_keras_2_6_does():
    expected, mean_square = np.ones(5), np.zeros(5)
    for gradient in SMALL_GRADIENTS:
        mean_square = 0.9 * mean_square + 0.1 * gradient**2
        expected = expected - 5e-4 * gradient / (np.sqrt(mean_square) + 1e-7)
    variant = next(variant for variant in OPTIMIZERS.variants if variant.name == "rmsprop-5e-4")
    for recipe in replace(MATURITY_PAPER, optimizer="rmsprop"), replace(FINE_TUNE, **variant.recipe):
        np.testing.assert_allclose(apply_gradients(recipe, SMALL_GRADIENTS), expected, atol=1e-6)


def test_a_stored_recipe_without_epsilon_in_sqrt_steps_as_keras_3_does(keras):
    weights, optimizer = keras.Variable(np.ones(5, np.float32)), keras.optimizers.RMSprop(5e-4)
    for gradient in SMALL_GRADIENTS:
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [weights])
    recipe = Recipe("rmsprop", 5e-4, "plateau", 30, 32, MATURITY_PAPER.augmentation)
    np.testing.assert_allclose(apply_gradients(recipe, SMALL_GRADIENTS), weights.numpy(), atol=1e-6)


def test_the_curing_optimizer_follows_the_pytorch_formula():
    weights, buffer = np.ones(5), np.zeros(5)
    for gradient in GRADIENTS:
        buffer = 0.937 * buffer + gradient + 5e-4 * weights
        weights = weights - 1e-3 * buffer
    np.testing.assert_allclose(apply_gradients(CURING_PAPER), weights, atol=1e-6)


def test_cosine_rises_to_its_peak_and_ends_near_zero():
    rates = np.concatenate([compute_learning_rates(FINE_TUNE, 50, [0] * epoch) for epoch in range(FINE_TUNE.epochs)])
    peak = rates.argmax()
    assert rates[peak] == pytest.approx(FINE_TUNE.learning_rate, rel=1e-3)
    assert (np.diff(rates[:peak]) > 0).all() and (np.diff(rates[peak:]) <= 0).all()
    assert 0 < rates[-1] < 1e-4 * rates[peak]


def test_cosine_follows_the_formula_at_the_midpoint_of_each_step():
    rates = [compute_learning_rates(replace(FINE_TUNE, epochs=5), 20, [0] * epoch) for epoch in range(5)]
    steps = np.arange(100) + 0.5
    expected = 1e-3 * np.where(steps < 8, steps / 8, np.cos(np.pi / 2 * (steps - 8) / 92) ** 2)
    np.testing.assert_allclose(np.concatenate(rates), expected, rtol=2e-7)
