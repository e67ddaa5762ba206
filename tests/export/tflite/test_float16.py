"""Exported graphs in float16: the range of their intermediates, and their results in XNNPACK's float16 kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.cpu_options import CpuOptions
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.options import Options
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.data.synthetic import sample_colour_cast
from leaf_jax.device.calibration import Calibration
from leaf_jax.device.predictor import Predictor
from leaf_jax.export.conversion import convert_function
from leaf_jax.export.tflite.colour import build_correction_graph
from leaf_jax.export.tflite.flatbuffer import serialize_tflite
from leaf_jax.export.tflite.float16 import bound_intermediates, find_overflow, fit_float16_range, generate_probe_images
from leaf_jax.export.tflite.runtime import evaluate_tensors
from leaf_jax.ops.mode import EXPORT
from leaf_jax.ops.normalization import simam

FLOAT16_MAX = 65504
XNNPACK_FORCE_FP16 = 0b111  # TFLITE_XNNPACK_DELEGATE_FLAG_FORCE_FP16, with the two default flags for int8
TFLITE_FILES = ["model.tflite", "model.fp16.tflite", "model.int8.tflite"]


def predict_in_float16(content, images, output_size):
    options = Options(cpu_options=CpuOptions(xnnpack_flags=XNNPACK_FORCE_FP16))
    model = CompiledModel.from_buffer(content, options=options)
    inputs, outputs, predictions = model.create_input_buffers(0), model.create_output_buffers(0), []
    for image in images:
        inputs[0].write(np.ascontiguousarray(image[None]))
        model.run_by_index(0, inputs, outputs)
        predictions.append(outputs[0].read(output_size, np.float32))
    return np.array(predictions)


def measure_largest_tensor(content, images):
    """Read every tensor from LiteRT's interpreter, independently of `find_overflow`."""
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    indices = [tensor["index"] for tensor in interpreter.get_tensor_details() if tensor["dtype"] == np.float32]
    peaks = []
    for image in images:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image[None])
        interpreter.invoke()
        peaks += [np.abs(interpreter.get_tensor(index)).max() for index in indices]
    return np.max(peaks)


def evaluate_output(graph, images):
    return np.concatenate([output for (output,) in evaluate_tensors(graph, graph.outputs, images)])


@pytest.mark.parametrize("name", TFLITE_FILES)
def test_probe_images_stay_in_range_and_are_unsure_in_float16(exported_run, name):
    predictor = Predictor(exported_run.folder / "export" / name)
    content, probes = predictor.file.read_bytes(), list(generate_probe_images(predictor.info.size))
    assert measure_largest_tensor(content, probes) < FLOAT16_MAX
    probabilities = predict_in_float16(content, probes, 3)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=0.01)
    assert probabilities.max() < predictor.info.unsure_below


def test_real_images_keep_their_probabilities_in_float16(exported_run):
    predictor, images = Predictor(exported_run.folder / "export" / "model.fp16.tflite"), exported_run.dataset().images
    probabilities = predict_in_float16(predictor.file.read_bytes(), images, 3)
    errors = np.abs(probabilities - [predictor.compute_probabilities(image) for image in images])
    assert errors.max() > 0, "XNNPACK did not compute in float16"
    assert errors.mean() < 0.01


@pytest.mark.parametrize("gain", [0.001, 1, 20])
def test_simam_keeps_its_results_and_stays_in_range(gain):
    def attend(image):
        return simam(jax.nn.relu(image.astype(jnp.float32) * gain), 1e-4, EXPORT)

    graph, probes = convert_function(attend, 56), np.stack(list(generate_probe_images(56)))
    bounded = bound_intermediates(graph)
    assert (find_overflow(graph, probes) is None) == (gain < 1)
    assert find_overflow(bounded, probes) is None
    # Float32 rounds a large constant channel's mean, which changes its gate by this much in any runtime.
    textured = probes.std((1, 2)).min(1) > 0
    expected = np.asarray(attend(probes))
    np.testing.assert_allclose(evaluate_output(bounded, probes)[textured], expected[textured], rtol=1e-4)
    in_float16 = predict_in_float16(serialize_tflite(bounded), probes, probes[0].size).reshape(probes.shape)
    assert np.isfinite(in_float16).all()
    np.testing.assert_allclose(in_float16[textured], expected[textured], rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("size", [13, 56, 112, 176])
def test_averages_keep_their_results_and_their_sums_stay_in_range(size):
    graph = convert_function(lambda image: (image.astype(jnp.float32) * 1.5).mean((1, 2)), size)
    probes = np.stack(list(generate_probe_images(size)))
    assert "MEAN" in find_overflow(graph, probes)
    bounded = bound_intermediates(graph)
    assert find_overflow(bounded, probes) is None
    np.testing.assert_allclose(evaluate_output(bounded, probes), probes.mean((1, 2)) * 1.5, rtol=1e-5)


def test_layer_that_overflows_on_probe_images_is_clipped_and_real_images_are_unchanged():
    kernels = np.float32(np.random.default_rng(0).normal(0, 1, (2, 3, 3)))

    def network(image):
        hidden = jax.nn.relu((image.astype(jnp.float32) - 128).mean((1, 2)) @ (60 * kernels[0]))
        return jax.nn.softmax(hidden @ (8 * kernels[1]))

    graph, images = convert_function(network, 8), np.random.default_rng(0).integers(127, 130, (8, 8, 8, 3), np.uint8)
    assert measure_largest_tensor(serialize_tflite(graph), generate_probe_images(8)) > FLOAT16_MAX
    clipped, overflow = fit_float16_range(graph, images)
    assert overflow is None
    assert measure_largest_tensor(serialize_tflite(clipped), generate_probe_images(8)) <= FLOAT16_MAX
    np.testing.assert_array_equal(evaluate_output(clipped, images), evaluate_output(graph, images))


def test_average_whose_sum_overflows_is_scaled_without_changing_its_result():
    graph = convert_function(lambda image: jax.nn.softmax((8 * image.astype(jnp.float32)).mean((1, 2)) / 2048), 7)
    images = np.random.default_rng(0).integers(0, 256, (4, 7, 7, 3), np.uint8)
    assert "MEAN" in find_overflow(graph, generate_probe_images(7))
    scaled, overflow = fit_float16_range(graph, images)
    assert overflow is None
    np.testing.assert_allclose(evaluate_output(scaled, images), evaluate_output(graph, images), atol=1e-6)


def test_remaining_overflow_is_reported():
    graph = convert_function(lambda image: jax.nn.softmax(jnp.exp(image.astype(jnp.float32) / 8).max((1, 2)) + 1), 8)
    assert "EXP" in fit_float16_range(graph, np.zeros((1, 8, 8, 3), np.uint8))[1]


@given(st.integers(0, 1000), st.floats(0.5, 8))
def test_colour_correction_stays_in_range(seed, gain):
    graph = build_correction_graph(Calibration(gain * np.linalg.inv(sample_colour_cast(seed).matrix)), 8)
    assert measure_largest_tensor(serialize_tflite(graph), generate_probe_images(8)) <= FLOAT16_MAX
    assert find_overflow(graph, generate_probe_images(8)) is None
