"""Every backbone has gradients, and its exported models match JAX."""

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.predictor import Predictor
from leaf_jax.export.conversion import convert_network
from leaf_jax.export.onnx.serialization import serialize_onnx
from leaf_jax.export.tflite.metadata import serialize_tflite_with_metadata
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.network import Network, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.ops.mode import Mode, get_training_mode

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", BACKBONES)]

SIZE = 96  # the last stage's size is odd, as at 224


@pytest.fixture(scope="module")
def images():
    """Noisy colour blocks, so that the images still differ after global pooling."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 192, (6, 3, 3, 3)).repeat(SIZE // 3, 1).repeat(SIZE // 3, 2)
    return (blocks + rng.integers(0, 64, blocks.shape)).astype(np.uint8)


def randomize_variables(config):
    rng = np.random.default_rng(0)

    def perturb_vector(leaf):
        return leaf + rng.uniform(-0.3, 0.3, leaf.shape).astype(np.float32) if leaf.ndim == 1 else leaf

    return jax.tree.map(perturb_vector, initialize(config))


def test_every_parameter_has_a_gradient(name, images):
    config = network_named(name)
    variables = initialize(config)

    def compute_loss(params, images):
        inputs = variables | {"params": params}
        (logits, _), _ = Network(config).apply(inputs, images, get_training_mode(), mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(len(images))).mean()

    gradients = flatten_dict(jax.jit(jax.grad(compute_loss))(variables["params"], images), sep=".")
    assert [path for path, gradient in gradients.items() if not 0 < np.abs(gradient).max() < np.inf] == []


def test_exported_files_match_jax(name, images, tmp_path):
    config = network_named(name)

    @jax.jit
    def predict_with_batch_statistics(variables, images):
        params = {"params": variables["params"]}
        _, statistics = Network(config).apply(params, images, Mode(training=True), mutable=["batch_stats"])
        return statistics, jax.nn.softmax(Network(config).apply(variables | statistics, images, Mode())[0])

    variables = randomize_variables(config)
    statistics, expected = jax.device_get(predict_with_batch_statistics(variables, images))
    assert np.ptp(expected, axis=0).max() > 1e-3, "the output must depend on the image"
    graph = convert_network(config, variables | statistics, SIZE)
    info = ModelInfo(name, tuple(map(str, range(config.classes))), SIZE)
    for file, write in {
        tmp_path / "model.onnx": serialize_onnx,
        tmp_path / "model.tflite": serialize_tflite_with_metadata,
    }.items():
        file.write_bytes(write(graph, info))
        predictor = Predictor(file)
        difference = np.abs([predictor.compute_probabilities(image) for image in images] - expected).max()
        assert difference < 1e-4, file.name
