import flax.linen as nn
import jax
import numpy as np
import pytest

from leaf_jax.nn.layers import BatchNorm
from leaf_jax.nn.pyramid import PooledNorm
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.normalization import compute_moments

BATCHES = np.random.default_rng(0).normal(3, 2, (3, 4, 5, 5, 6)).astype(np.float32)
TRAINING = Mode(training=True)
pytestmark = pytest.mark.parametrize("layer", [BatchNorm(), PooledNorm()], ids=["BatchNorm", "PooledNorm"])


def get_arguments(layer, x):
    return (compute_moments(x, TRAINING), x, TRAINING) if isinstance(layer, PooledNorm) else (x, TRAINING)


def init_layer(layer):
    return layer.init(jax.random.key(0), *get_arguments(layer, BATCHES[0]))


def test_running_statistics_match_flax(layer):
    reference = nn.BatchNorm(use_running_average=False, momentum=0.9)
    actual, expected = init_layer(layer), reference.init(jax.random.key(0), BATCHES[0])
    for x in BATCHES:
        actual |= layer.apply(actual, *get_arguments(layer, x), mutable="batch_stats")[1]
        expected |= reference.apply(expected, x, mutable="batch_stats")[1]
    for name in ("mean", "var"):
        np.testing.assert_allclose(actual["batch_stats"][name], expected["batch_stats"][name], rtol=1e-5)


def test_without_previous_statistics_the_batch_statistics_are_stored(layer):
    x = BATCHES[1]
    _, updates = layer.apply({"params": init_layer(layer)["params"]}, *get_arguments(layer, x), mutable="batch_stats")
    np.testing.assert_allclose(updates["batch_stats"]["mean"], x.mean((0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(updates["batch_stats"]["var"], x.var((0, 1, 2)), rtol=1e-5)
