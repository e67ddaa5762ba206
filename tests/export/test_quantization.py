"""Cross-layer equalization, int8 lowering, and the mixed-precision search."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.synthetic import render_leaf
from leaf_jax.export.conversion import convert_function
from leaf_jax.export.ir.graph import Op, QuantizationParams, Tensor, make_constant
from leaf_jax.export.onnx.serialization import serialize_onnx
from leaf_jax.export.quantization.calibration import ActivationRange, equalize_channels, measure_activation_ranges
from leaf_jax.export.quantization.int8 import LITERT, ONNX_RUNTIME, list_convolutions, quantize_graph
from leaf_jax.export.quantization.search import PrecisionSearch
from leaf_jax.export.quantization.weights import quantize_weights
from leaf_jax.export.samples import SampleSequence, select_balanced_indices
from leaf_jax.export.tflite.flatbuffer import serialize_tflite
from leaf_jax.export.tflite.runtime import evaluate_tensors
from leaf_jax.ops.mode import EXPORT
from leaf_jax.ops.pooling import max_pool, upsample

SIZE = 32
IMAGES = np.stack([render_leaf(seed % 3, seed // 3 % 3, seed, SIZE) for seed in range(64)])
SAMPLES = SampleSequence(IMAGES, np.arange(len(IMAGES)), Augmentation())


def build_graph(body):
    """Convert `body(conv, x)` between a stem and a classifier."""

    def function(image):
        rng = np.random.default_rng(0)

        def conv(x, size=1, stride=1, groups=1, gains=1, biased=True):
            shape = size, size, x.shape[3] // groups, 16
            kernel = np.float32(rng.normal(0, np.prod(shape[:3]) ** -0.5, shape) * gains)
            padding, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            y = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout, groups)
            return y + np.float32(rng.uniform(0, 0.3, 16) * gains * biased)

        x = body(conv, jax.nn.relu6(conv((image.astype(jnp.float32) - 110) / 40, 3)))
        return jax.nn.softmax(x.mean((1, 2)) @ np.float32(rng.normal(0, 1, (16, 5))))

    return convert_function(function, SIZE)


def apply_all_op_kinds(conv, stem_output):
    x = max_pool(jax.nn.relu(conv(stem_output)), 3, EXPORT)
    x = jax.nn.hard_swish(conv(x, 3, stride=2, groups=16))
    x = x * jax.nn.hard_sigmoid(conv(x.mean((1, 2), keepdims=True)))
    x = upsample(jnp.concatenate([jax.nn.silu(conv(x)), jax.nn.relu(conv(x))], 3), EXPORT)
    return conv(stem_output) + upsample(conv(x), EXPORT)


def make_imbalanced_body(activation):
    """Make a body in which one layer's channel ranges differ by 300×, and the next layer undoes that."""
    gains = np.geomspace(1, 1 / 300, 16)

    def body(conv, x):
        x = jax.nn.relu(conv(jax.nn.relu(conv(x)), 3))
        x = conv(activation(conv(x, gains=gains)), 3, groups=16, gains=1 / gains, biased=False)
        return conv(jax.nn.relu(conv(jax.nn.relu(x), stride=2)))

    return body


def compute_logits(graph):
    return np.concatenate([output for (output,) in evaluate_tensors(graph, graph.network.outputs, IMAGES)])


def compute_error(actual, expected):
    return np.std(actual - expected) / np.std(expected)


@pytest.mark.parametrize("runtime", [LITERT, ONNX_RUNTIME])
def test_both_runtimes_compute_the_same_int8_graph(runtime):
    graph = build_graph(apply_all_op_kinds)
    int8 = quantize_graph(graph, measure_activation_ranges(graph, IMAGES), list_convolutions(graph), runtime)
    kinds = {op.kind for op in int8.ops if op.output.quantization}
    assert kinds >= {"ADD", "CONCATENATION", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "PAD"}
    assert 0 < compute_error(compute_logits(int8), compute_logits(graph)) < 0.03
    options = onnxruntime.SessionOptions()
    if runtime is LITERT:  # its 8-bit weights saturate ONNX Runtime's usual kernels on a CPU without VNNI
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(serialize_onnx(int8.network), options)
    onnx_logits = np.concatenate([session.run(None, {"image": image[None]})[0] for image in IMAGES])
    assert compute_error(onnx_logits, compute_logits(int8)) < 0.02


def test_int8_mobilenet_block_is_fully_delegated_to_xnnpack():
    def block(conv, x):
        x = jax.nn.hard_swish(conv(jax.nn.hard_swish(conv(x)), 3, stride=2, groups=16))
        return conv(x * jax.nn.hard_sigmoid(conv(x.mean((1, 2), keepdims=True))))

    graph = build_graph(block)
    int8 = quantize_graph(graph, measure_activation_ranges(graph, IMAGES), list_convolutions(graph), LITERT)
    interpreter = Interpreter(model_content=serialize_tflite(int8))
    interpreter.allocate_tensors()
    assert [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE") == 1


def test_onnx_weights_cannot_saturate_a_16_bit_sum():
    graph = build_graph(apply_all_op_kinds)
    int8 = quantize_graph(graph, measure_activation_ranges(graph, IMAGES), list_convolutions(graph), ONNX_RUNTIME)
    kernels = [op.inputs[1].data for op in int8.ops if op.kind == "CONV_2D" and op.output.quantization]
    largest = max(int(np.abs(kernel).max()) for kernel in kernels)
    assert 2**14 < 2 * 255 * largest < 2**15


def test_equalization_preserves_logits_and_reduces_quantization_error():
    graph = build_graph(make_imbalanced_body(jax.nn.relu6))
    ranges = measure_activation_ranges(graph, IMAGES)
    equalized, equalized_ranges = equalize_channels(graph, ranges)
    expected = compute_logits(graph)
    assert compute_error(compute_logits(equalized), expected) < 1e-5
    before = compute_logits(quantize_graph(graph, ranges, list_convolutions(graph), LITERT))
    after = compute_logits(quantize_graph(equalized, equalized_ranges, list_convolutions(equalized), LITERT))
    assert compute_error(after, expected) < compute_error(before, expected) / 2


def test_search_keeps_only_the_sensitive_layers_in_float():
    graph = build_graph(make_imbalanced_body(jax.nn.hard_swish))  # which blocks equalization
    float_logits = compute_logits(graph)
    all_int8_logits = compute_logits(
        quantize_graph(graph, measure_activation_ranges(graph, IMAGES), list_convolutions(graph), LITERT)
    )
    margins = np.linspace(0, 30 * np.std(all_int8_logits - float_logits), 500)
    search = PrecisionSearch(graph, SAMPLES, margins)
    actual = next(search.generate_candidates(LITERT))
    assert 1 <= sum(op.output.quantization is None for op in list_convolutions(actual)) <= 3
    assert compute_error(compute_logits(actual), float_logits) < compute_error(all_int8_logits, float_logits) / 2


def test_search_yields_an_int8_graph_when_all_margins_are_zero():
    graph = build_graph(apply_all_op_kinds)
    search = PrecisionSearch(graph, SAMPLES, np.zeros(500))
    (candidate,) = search.generate_candidates(LITERT)
    assert np.mean([op.output.dtype == np.int8 for op in list_convolutions(candidate)]) >= 2 / 3


def test_search_yields_nothing_when_the_runtime_keeps_most_layers_in_float():
    search = PrecisionSearch(build_graph(apply_all_op_kinds), SAMPLES, np.ones(500))
    assert list(search.generate_candidates(replace(LITERT, channel_multiple=32))) == []


@given(st.integers(0, 1000), st.sampled_from([0, 1e-9, 1e-3, 1, 1e3]), st.sampled_from([63, 127]))
def test_bias_correction_preserves_the_mean_output(seed, magnitude, limit):
    rng = np.random.default_rng(seed)
    kernel, bias, means = rng.normal(0, 1, (4, 3, 3, 8)) * magnitude, rng.normal(0, 5, 4), rng.uniform(0, 3, 8)
    op = Op("CONV_2D", (Tensor((1, 9, 9, 8)), make_constant(kernel), make_constant(bias)), (Tensor((1, 7, 7, 4)),))
    input_range = ActivationRange(means[None], means[None], means)
    weights, offsets = quantize_weights(op, input_range, limit, QuantizationParams(np.float32(0.02)))
    assert np.abs(weights.data).max() <= limit
    products = (weights.data * means).sum((1, 2, 3)) * weights.quantization.scale
    actual = products + offsets.data * offsets.quantization.scale
    np.testing.assert_allclose(actual, (kernel * means).sum((1, 2, 3)) + bias, atol=1e-3 * max(magnitude, 0.01))


def test_balanced_selection_includes_the_rare_classes():
    targets = np.array([0] * 500 + [1] * 3 + [2] * 40)
    indices = select_balanced_indices(np.arange(len(targets)), targets, 30)
    assert len(set(indices)) == 30
    assert np.bincount(targets[indices[:9]]).tolist() == [3, 3, 3]
