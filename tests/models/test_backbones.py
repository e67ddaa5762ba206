from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.backbones.backbone import resize_separable
from leaf_jax.models.backbones.inverted import TensorFlowConvNorm
from leaf_jax.models.backbones.mobilevit import _build_bilinear_matrix, _fold_patches, _unfold_patches
from leaf_jax.models.backbones.vgg import _build_adaptive_average_matrix
from leaf_jax.models.network import Network, get_variable_shapes, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.ops.mode import EXPORT, Mode, get_inference_mode

lengths = st.integers(1, 12)


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", BACKBONES)
def test_stage_outputs_and_pyramid_levels_have_the_expected_shapes_and_dtype(name):
    init = partial(Network(network_named(f"{name}+fpn-sp-se")).init_with_output, mode=Mode(dtype=jnp.bfloat16))
    (logits, activations), _ = jax.eval_shape(init, jax.random.key(0), np.zeros((2, 96, 64, 3), np.uint8))
    assert (logits.shape, logits.dtype) == ((2, 9), np.float32)
    for index in range(1, 6):
        output, size = activations[f"c{index}"], (96 >> index, 64 >> index)
        assert (output.shape[1:3], output.dtype) == (size, jnp.bfloat16)
        assert activations[f"p{index}"].shape == (2, *size, 64)


@pytest.mark.parametrize("name", [*BACKBONES, "maturity", "tfsnet"])
def test_export_mode_uses_highest_matmul_precision(name):
    config = network_named(name)
    forward = jax.jit(partial(Network(config).apply, mode=EXPORT))
    program = forward.lower(get_variable_shapes(config, 64), np.zeros((1, 64, 64, 3), np.uint8)).as_text()
    products = [line for line in program.splitlines() if "stablehlo.convolution" in line or "dot_general" in line]
    assert products and all(line.count("HIGHEST") == 2 for line in products)


def test_vgg_activations_neither_vanish_nor_explode_at_initialization():
    config = network_named("vgg19+fpn")
    image = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3))
    stage_outputs = jax.jit(partial(Network(config).apply, mode=EXPORT, method="compute_stages"))(
        initialize(config), image
    )
    assert 0.1 < stage_outputs[-1].std() < 10


@pytest.mark.parametrize("mode", [EXPORT, get_inference_mode()], ids=["export", "inference"])
def test_tensorflow_padding_is_same_padding(mode):
    layer, x = TensorFlowConvNorm(4, 3, 2, groups=4, activation="identity", epsilon=0), sample_normal(2, 8, 6, 4)
    y, variables = jax.jit(partial(layer.init_with_output, mode=mode))(jax.random.key(0), x)
    kernel, layout = variables["params"]["conv"]["kernel"], ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=layout, feature_group_count=4)
    np.testing.assert_allclose(y, expected, atol=1e-5)


@settings(max_examples=6)
@given(lengths, lengths, lengths, lengths)
def test_bilinear_resizing_matches_jax(height, width, new_height, new_width):
    x = sample_normal(2, height, width, 3)
    expected = jax.image.resize(x, (2, new_height, new_width, 3), "bilinear", antialias=False)
    np.testing.assert_allclose(resize_separable(x, new_height, new_width, _build_bilinear_matrix), expected, atol=1e-5)


@given(lengths, lengths)
def test_adaptive_average_follows_pytorchs_formula(old_size, new_size):
    x = sample_normal(old_size)
    expected = [
        x[index * old_size // new_size : -(-(index + 1) * old_size // new_size)].mean() for index in range(new_size)
    ]
    np.testing.assert_allclose(_build_adaptive_average_matrix(old_size, new_size) @ x, expected, atol=1e-6)


@given(lengths, lengths)
def test_each_sequence_holds_one_position_of_every_patch(rows, columns):
    x = sample_normal(2, 2 * rows, 2 * columns, 3)
    corners = [image[row::2, column::2].reshape(-1, 3) for image in x for row in (0, 1) for column in (0, 1)]
    np.testing.assert_array_equal(_unfold_patches(x), corners)
    np.testing.assert_array_equal(_fold_patches(_unfold_patches(x), x.shape), x)
