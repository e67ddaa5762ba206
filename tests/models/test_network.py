"""Initialization, dropout and gradients, and the custom training loop in docs/models.md."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.backbones.backbone import Backbone
from leaf_jax.models.cost import compute_network_cost
from leaf_jax.models.network import Network, NetworkConfig, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.nn.layers import Conv, ConvNorm
from leaf_jax.ops.mode import EXPORT, Mode
from tests.manual import DOCS, extract_blocks


class CustomBody(nn.Module):
    @nn.compact
    def __call__(self, x, mode):
        x = ConvNorm(64, 3, name="stem")(x, mode) * self.param("gamma", nn.initializers.ones, (64,))
        x += self.param("scale", nn.initializers.constant(1e-5), (64,))
        x += self.param("embedding", nn.initializers.normal(2), (32, 64)).mean(0)
        x += Conv(64, kernel_init=nn.initializers.zeros, name="residual")(x, mode)
        return [nn.Dropout(0.5, deterministic=not mode.training)(x)]


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setitem(BACKBONES, "custom-body", Backbone(CustomBody))
    return NetworkConfig("custom-body")


def generate_images(count, size):
    rng = np.random.default_rng(0)
    patches = rng.integers(0, 192, (count, 4, 4, 3)).repeat(size // 4, 1).repeat(size // 4, 2)
    return (patches + rng.integers(0, 64, patches.shape)).astype(np.uint8)


def test_initialize_honours_declared_initializers(config):
    body = initialize(config)["params"]["body"]
    np.testing.assert_array_equal(body["gamma"], np.ones(64))
    np.testing.assert_array_equal(body["scale"], np.full(64, 1e-5, np.float32))
    np.testing.assert_array_equal(body["residual"]["kernel"], np.zeros((1, 1, 64, 64)))
    assert body["embedding"].std() == pytest.approx(2, rel=0.1)
    assert body["stem"]["conv"]["kernel"].std() == pytest.approx((3 * 27) ** -0.5, rel=0.1)


def test_the_seed_determines_declared_random_initializers(config):
    first, repeated, other = (initialize(config, seed)["params"]["body"]["embedding"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_dropout_uses_its_rng_stream_in_training_only(config):
    apply = partial(Network(config).apply, initialize(config), generate_images(2, 32), mutable="batch_stats")

    def get_dropped(mode, **kwargs):
        return np.asarray(apply(mode, **kwargs)[0][1]["map"]) == 0

    first, repeated, other = (get_dropped(Mode(training=True), rngs={"dropout": jax.random.key(i)}) for i in (1, 1, 2))
    assert first.mean() == pytest.approx(0.5, abs=0.02)
    assert (first == repeated).all() and (first != other).any()
    assert not get_dropped(EXPORT).any()


def test_cost_includes_custom_parameters(config):
    assert compute_network_cost(config).parameters == sum(
        leaf.size for leaf in jax.tree.leaves(initialize(config)["params"])
    )


def test_tuned_gradients_of_the_default_network_match_xla():
    config, images = network_named("mobilenetv3-large"), generate_images(8, 64)
    params = initialize(config)["params"]

    def compute_gradients(tuned):
        def compute_loss(params, images):
            mode = Mode(training=True, tuned=tuned)
            (logits, _), _ = Network(config).apply({"params": params}, images, mode, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(len(images))).mean()

        return flatten_dict(jax.device_get(jax.jit(jax.grad(compute_loss))(params, images)), sep="/")

    actual, expected = compute_gradients(True), compute_gradients(False)
    norms = {path: np.linalg.norm(gradient) for path, gradient in expected.items()}
    floor = 1e-2 * np.median(list(norms.values()))  # a bias that a later BatchNorm cancels has a zero gradient
    errors = {path: np.linalg.norm(actual[path] - expected[path]) / max(norms[path], floor) for path in expected}
    assert {path: error for path, error in errors.items() if not error < 1e-2} == {}


def test_the_documented_training_loop_has_stable_evaluation_accuracy(monkeypatch):
    monkeypatch.setitem(BACKBONES, "small", None)  # removes the snippet's entry afterwards
    (snippet,) = [block for block in extract_blocks(DOCS / "models.md", "python") if "optax" in block]
    namespace = {"__name__": __name__}
    exec(snippet, namespace)
    accuracies = np.array(namespace["accuracies"][-10:])
    assert accuracies.min() >= 0.95 and np.ptp(accuracies) <= 0.03, accuracies
    assert namespace["saliency"].shape == (4, 32, 32, 3) and np.abs(namespace["saliency"]).max() > 0

    # Statistics from one single-class batch alone would misclassify the other classes.
    images, labels = namespace["validation_images"], namespace["validation_labels"]
    indices = np.flatnonzero(labels == 0)[:16]
    state = namespace["variables"], namespace["optimizer_state"]
    variables, _ = namespace["train_step"](*state, images[indices], labels[indices], jax.random.key(0))
    assert np.mean(namespace["predict"](variables, images).argmax(1) == labels) >= 0.95
