"""Each tuned op against its `lax` reference, in value and in gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

from leaf_jax.ops.activations import ACTIVATIONS
from leaf_jax.ops.convolution import convolve
from leaf_jax.ops.kernels import launch
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.normalization import apply_affine, apply_channel_gate, batch_norm, compute_moments, simam
from leaf_jax.ops.pooling import average_pool, max_pool, upsample

TUNED = Mode(tuned=True)
parametrize_modes = pytest.mark.parametrize("mode", [TUNED, Mode()], ids=["tuned", "native"])
sizes, channel_counts = st.integers(1, 13), st.sampled_from([1, 5, 16, 24, 35])


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def compute_value_and_gradients(function, *inputs):
    @jax.jit
    def evaluate_vjp(*inputs):
        outputs, vjp = jax.vjp(function, *inputs)
        return outputs, vjp(jax.tree.map(lambda y: sample_normal(*y.shape, seed=1).astype(y.dtype), outputs))

    return jax.tree.leaves(evaluate_vjp(*inputs))


def assert_matches_reference(function, reference, *inputs, tolerance=2e-5):
    float32_inputs = [np.float32(x) for x in inputs]
    for actual, expected in zip(
        compute_value_and_gradients(function, *inputs),
        compute_value_and_gradients(reference, *float32_inputs),
        strict=True,
    ):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(
            np.float32(actual), expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1)
        )


def convolve_reference(x, kernel, stride=1, dilation=1):
    padding = [(size // 2 * dilation,) * 2 for size in kernel.shape[:2]]
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[3] // kernel.shape[2]
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, layout, groups)


def max_pool_reference(x, size):
    return nn.max_pool(x, (size, size), (2, 2), [((size - 1) // 2,) * 2] * 2)


@given(sizes, sizes, channel_counts, st.sampled_from([1, 3, 5, 7]), st.integers(1, 3), st.integers(1, 3))
@example(7, 9, 24, 3, 2, 2)
@example(1, 1, 16, 3, 1, 3)
def test_depthwise(height, width, channels, size, stride, dilation):
    inputs = sample_normal(2, height, width, channels), sample_normal(size, size, 1, channels)
    assert_matches_reference(
        lambda x, k: convolve(x, k, stride, dilation, TUNED),
        lambda x, k: convolve_reference(x, k, stride, dilation),
        *inputs,
    )


@settings(max_examples=15)
@given(
    sizes,
    sizes,
    st.integers(1, 5),
    channel_counts,
    st.sampled_from([(1, 1), (3, 1), (1, 3), (3, 3), (7, 7)]),
    st.integers(1, 2),
)
def test_dense_convolution(height, width, channels, features, size, stride):
    inputs = sample_normal(2, height, width, channels), sample_normal(*size, channels, features)
    assert_matches_reference(
        lambda x, k: convolve(x, k, stride, 1, TUNED), lambda x, k: convolve_reference(x, k, stride), *inputs
    )


@settings(max_examples=15)
@given(st.integers(2, 13), st.integers(2, 13), channel_counts, st.sampled_from([2, 3]))
def test_max_pool_routes_a_tied_gradient_to_one_input(height, width, channels, size):
    tied = sample_normal(2, height, width, channels).round() - 3
    assert_matches_reference(lambda x: max_pool(x, size, TUNED), lambda x: max_pool_reference(x, size), tied)


@parametrize_modes
@pytest.mark.parametrize("size", [1, 6, 7])
def test_average_pool_counts_its_padding(mode, size):
    reference = lambda x: nn.avg_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)  # noqa: E731
    assert_matches_reference(lambda x: average_pool(x, mode), reference, sample_normal(2, size, size + 1, 20))


@parametrize_modes
def test_upsample(mode):
    assert_matches_reference(
        lambda x: upsample(x, mode), lambda x: x.repeat(2, 1).repeat(2, 2), sample_normal(2, 3, 5, 20)
    )


def batch_norm_reference(x, scale, bias, activation):
    variables = {"params": {"scale": scale, "bias": bias}}
    y, updates = nn.BatchNorm(False, momentum=0, use_fast_variance=False).apply(variables, x, mutable="batch_stats")
    return ACTIVATIONS[activation](y), updates["batch_stats"]["mean"], updates["batch_stats"]["var"]


@parametrize_modes
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_batch_norm(mode, activation):
    inputs = 2 * sample_normal(3, 5, 7, 21) + 1, 4 * sample_normal(21), sample_normal(21, seed=2)
    assert_matches_reference(
        lambda *a: batch_norm(*a, 1e-5, activation, mode), lambda *a: batch_norm_reference(*a, activation), *inputs
    )


def test_affine_and_gate():
    x, gate = sample_normal(3, 5, 7, 21), sample_normal(3, 21)
    assert_matches_reference(
        lambda *a: apply_affine(*a, "relu", TUNED), lambda x, g, o: nn.relu(x * g + o), x, *gate[:2]
    )
    assert_matches_reference(lambda x, g: apply_channel_gate(x, g, TUNED), lambda x, g: x * g[:, None, None], x, gate)


def test_variance_is_accurate_with_a_large_mean():
    x = 1000 + sample_normal(2, 37, 11, 19)
    np.testing.assert_allclose(compute_moments(x, TUNED).variance, np.float64(x).var((1, 2)), rtol=1e-4)
    assert_matches_reference(lambda x: compute_moments(x, TUNED), lambda x: (x.mean((1, 2)), x.var((1, 2))), x - 999)


@parametrize_modes
def test_simam(mode):
    def simam_reference(x):
        energy = (x - x.mean((1, 2), keepdims=True)) ** 2 / (4 * (x.var((1, 2), ddof=1, keepdims=True) + 1e-4))
        return x * nn.sigmoid(energy + 0.5)

    assert_matches_reference(lambda x: simam(x, 1e-4, mode), simam_reference, sample_normal(2, 9, 5, 21) ** 3)


def test_bfloat16_matches_within_its_precision():
    x, kernel, scale_and_bias = (
        jnp.bfloat16(sample_normal(2, 9, 7, 24)),
        sample_normal(3, 3, 1, 24),
        sample_normal(2, 24),
    )
    options = {"tolerance": 2**-7}
    assert_matches_reference(
        lambda x, k: convolve(x, k, 2, 1, TUNED), lambda x, k: convolve_reference(x, k, 2), x, kernel, **options
    )
    assert_matches_reference(lambda x: max_pool(x, 3, TUNED), lambda x: max_pool_reference(x, 3), x, **options)
    assert_matches_reference(
        lambda *a: batch_norm(*a, 1e-5, "relu6", TUNED),
        lambda *a: batch_norm_reference(*a, "relu6"),
        x,
        *scale_and_bias,
        **options,
    )


def test_activations_propagate_nan():
    x = np.full((1, 1, 1, 4), np.nan, np.float32)
    for activation in ACTIVATIONS:
        assert np.isnan(apply_affine(x, np.ones(4), np.zeros(4), activation, TUNED)).all()


def test_the_result_does_not_depend_on_the_number_of_threads(monkeypatch):
    def apply_block(x, kernel):
        return batch_norm(convolve(x, kernel, 1, 1, TUNED), kernel[0, 0, 0], kernel[1, 1, 0], 1e-5, "relu", TUNED)

    monkeypatch.setattr(launch, "VALUES_PER_THREAD", 1)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(launch, "THREAD_COUNT", thread_count)
        results.append(
            jax.device_get(
                compute_value_and_gradients(apply_block, sample_normal(5, 6, 6, 20), sample_normal(3, 3, 1, 20))
            )
        )
    np.testing.assert_equal(*results)


def test_vmap_gives_per_example_gradients():
    def compute_gradients(mode):
        def compute_loss(kernel, x):
            return simam(max_pool(convolve(x[None], kernel, 1, 1, mode), 3, mode), 1e-4, mode).sum()

        per_example = jax.jit(jax.vmap(jax.grad(compute_loss), in_axes=(None, 0)))
        return per_example(sample_normal(3, 3, 1, 20), sample_normal(3, 6, 6, 20))

    np.testing.assert_allclose(compute_gradients(TUNED), compute_gradients(Mode()), atol=2e-4)
