"""Converted graphs against JAX, in both runtimes."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from leaf_jax.data.synthetic import render_leaf, sample_colour_cast
from leaf_jax.device.calibration import Calibration
from leaf_jax.errors import LeafError
from leaf_jax.export.conversion import convert_function, convert_network
from leaf_jax.export.ir.passes import tile_head_averages
from leaf_jax.export.onnx.serialization import serialize_onnx
from leaf_jax.export.tflite.colour import build_correction_graph
from leaf_jax.export.tflite.float16 import find_overflow, fit_float16_range
from leaf_jax.export.tflite.runtime import evaluate_tensors
from leaf_jax.models.network import Network
from leaf_jax.models.registry import NETWORKS
from leaf_jax.ops.activations import ACTIVATIONS
from leaf_jax.ops.mode import EXPORT
from leaf_jax.ops.pooling import max_pool, upsample

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(0, 0.5, (8, 8)).astype(np.float32)


def conv(x, size=(3, 3), outputs=8, stride=1, padding="SAME", dilation=1, groups=1):
    kernel = np.random.default_rng(outputs).normal(0, 0.3, (*size, x.shape[3] // groups, outputs)).astype(np.float32)
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, layout, groups)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


LAYERS = {
    **{name: activation for name, activation in ACTIVATIONS.items() if name != "identity"},
    "uneven padding": lambda x: conv(x, stride=2),
    "dilated depthwise": lambda x: conv(x, stride=2, padding=[(2, 2)] * 2, dilation=2, groups=8),
    "depth multiplier": lambda x: conv(x, outputs=16, groups=8),
    "groups": lambda x: conv(x, groups=2),
    "narrow column": lambda x: conv(x, (3, 1), outputs=3, dilation=2),
    "scaled input": lambda x: conv(jax.nn.relu(x) * MATRIX[0], padding=[(2, 1), (0, 3)]),
    "pool of negatives": lambda x: max_pool(x - 9, 3, EXPORT),
    "pool after relu": lambda x: max_pool(jax.nn.relu(x), 3, EXPORT),
    "pool of zero padding": lambda x: max_pool(jnp.pad(x - 9, [(0, 0), (1, 1), (1, 1), (0, 0)]), 2, EXPORT),
    "upsample": lambda x: upsample(x, EXPORT),
    "shuffle": lambda x: x.reshape(1, 10, 10, 2, 4).swapaxes(3, 4).reshape(x.shape)[:, 1:, ::2, 2:7],
    "reductions": lambda x: x.max((1, 2)) + x.sum(1).min(1) + (x * x.mean(2, keepdims=True)).mean((1, 2)),
    "attention": lambda x: jax.nn.softmax(jnp.einsum("bhqc,bhkc->bhqk", layer_norm(x) @ MATRIX, x)),
    "unit clip": lambda x: jnp.clip(x, 0, 1),
}


def run_in_both_runtimes(graph, images):
    session = onnxruntime.InferenceSession(serialize_onnx(graph))
    yield np.concatenate([session.run(None, {"image": image[None]})[0] for image in images])
    yield np.concatenate([output for (output,) in evaluate_tensors(graph, graph.outputs, images)])


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_jax(name):
    def function(image):
        return LAYERS[name](conv((image.astype(jnp.float32) - np.float32((90, 120, 70))) / 64))

    image = RNG.integers(0, 256, (1, 10, 10, 3), np.uint8)
    graph = convert_function(function, 10)
    for actual in run_in_both_runtimes(graph, image):
        np.testing.assert_allclose(actual, jax.jit(function)(image), rtol=1e-4, atol=1e-4)
    assert find_overflow(graph, image) is None


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("tfsnet", 64),
        ("maturity", 64),
        *(pytest.param(name, 32, marks=pytest.mark.slow) for name in NETWORKS),  # the last stage output is one pixel
    ],
)
def test_network_matches_jax_with_no_redundant_nodes(name, size, randomize_variables):
    config, images = NETWORKS[name], np.stack([render_leaf(seed % 3, seed // 3, seed, size) for seed in range(8)])
    variables = randomize_variables(config, images)
    expected = jax.jit(lambda *inputs: jax.nn.softmax(Network(config).apply(*inputs, EXPORT)[0]))(variables, images)
    assert np.ptp(expected, axis=0).max() > 1e-3, "the output must depend on the image"
    graph = convert_network(config, variables, size)
    for actual in run_in_both_runtimes(graph, images):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    bounded, overflow = fit_float16_range(graph, images)
    assert overflow is None
    np.testing.assert_allclose(
        [output[0] for (output,) in evaluate_tensors(bounded, bounded.outputs, images)], expected, atol=1e-4
    )

    if name in ("tfsnet", "maturity") and size > 32:
        nodes = Counter(node.op_type for node in onnx.load_from_string(serialize_onnx(graph)).graph.node)
        assert (nodes["Transpose"], nodes["Pad"], nodes["BatchNormalization"]) == (1, 0, 0)
        assert nodes["InstanceNormalization"] == (4 if name == "tfsnet" else 0)
        assert max(op.version for op in graph.ops) <= 2


def test_deferred_weights_become_constants():
    def function(image, first, second):
        return jax.nn.relu(conv(image.astype(jnp.float32)).mean((1, 2)) @ first + 1) @ second

    image, deferred = RNG.integers(0, 256, (1, 4, 4, 3), np.uint8), [MATRIX, MATRIX.T / 50]
    graph = convert_function(function, 4, deferred)
    assert "TRANSPOSE" not in {op.kind for op in graph.ops}
    for actual in run_in_both_runtimes(graph, image):
        np.testing.assert_allclose(actual, function(image, *deferred), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", [jnp.cos, lambda x: jnp.sort(x, 1)])
def test_unsupported_op_raises_an_error(layer):
    with pytest.raises(LeafError, match="simpler ops"):
        serialize_onnx(convert_function(lambda image: layer(image.astype(jnp.float32)), 4))


@given(st.integers(0, 1000), st.floats(0.5, 4))
def test_correction_graph_is_bit_identical_to_the_calibration(seed, gain):
    calibration = Calibration(gain * np.linalg.inv(sample_colour_cast(seed).matrix))
    image = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)
    graph = build_correction_graph(calibration, 64)
    ((actual,),) = evaluate_tensors(graph, graph.outputs, [image])
    np.testing.assert_array_equal(actual[0], calibration.apply(image))


def test_tiled_head_averages_are_precise():
    def compute_feature_maps(image):
        return jax.nn.relu(image * np.float32(1 / 255) + np.float32(1.3))

    def apply_network_and_head(image):
        feature_maps = compute_feature_maps(image)
        return jnp.concatenate([jax.nn.softmax(feature_maps.max((1, 2))), feature_maps.mean((1, 2))], 1)

    images = RNG.integers(100, 104, (4, 112, 112, 3), np.uint8)
    for actual in run_in_both_runtimes(tile_head_averages(convert_function(apply_network_and_head, 112)), images):
        np.testing.assert_allclose(
            actual[:, 3:], np.asarray(compute_feature_maps(images)).mean((1, 2), np.float64), rtol=1e-6
        )
