"""Random geometric and photometric transforms, and text overlays."""

import colorsys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments.curing import CURING
from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.transforms import add_text_overlay, augment_image
from leaf_jax.training.recipes import FINE_TUNE

GREY = np.full((96, 96, 3), 128, np.uint8)
NOISE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
SEEDS = st.integers(0, 2**32)


def test_the_identity_config_leaves_an_image_unchanged():
    sample = augment_image(NOISE, 32, Augmentation(rotation=0, mirror=False), np.random.default_rng(0))
    np.testing.assert_array_equal(sample, NOISE)


@given(st.integers(0, 1000), st.sampled_from([(120, 150, 40), (240, 200, 60), (200, 250, 90)]))
def test_hue_and_saturation_never_change(seed, colour):
    sample = augment_image(
        np.full((64, 64, 3), colour, np.uint8), 32, FINE_TUNE.augmentation, np.random.default_rng(seed)
    )
    hue, saturation, _ = colorsys.rgb_to_hsv(*sample.mean((0, 1)))
    np.testing.assert_allclose((hue, saturation), colorsys.rgb_to_hsv(*colour)[:2], atol=0.01)


@given(st.integers(0, 1000), st.sampled_from([15, 180]))
def test_a_sharp_sample_has_the_source_pixels_within_the_rotation_limit(seed, rotation):
    config = Augmentation(rotation, mirror=False, zoom=0.3, shift=0.1, sharp_share=1)
    centre = augment_image(NOISE, 32, config, np.random.default_rng(seed))[4:-4, 4:-4]
    rotated = [np.rot90(NOISE, turns) for turns in range(4 if rotation == 180 else 1)]
    windows = np.lib.stride_tricks.sliding_window_view(np.stack(rotated), centre.shape, (1, 2, 3))
    assert (windows == centre).all((-3, -2, -1)).any()


def test_noise_is_added_with_the_configured_probability():
    config = Augmentation(rotation=0, mirror=False, noise=0.2, noise_share=0.25)
    is_noisy = [(augment_image(NOISE, 32, config, np.random.default_rng(seed)) != NOISE).any() for seed in range(400)]
    assert 0.2 < np.mean(is_noisy) < 0.3


def get_changed_pixels(seed, config):
    return (augment_image(GREY, len(GREY), config, np.random.default_rng(seed)) != GREY).any(2)


@given(SEEDS, st.sampled_from([32, 96, 224, 1024]))
def test_text_changes_neither_the_input_nor_the_centre(seed, size):
    image = np.full((size, size, 3), 128, np.uint8)
    result = add_text_overlay(image, np.random.default_rng(seed))
    assert (image == 128).all() and (result != 128).any()
    assert (result[size // 4 : -size // 4, size // 4 : -size // 4] == 128).all()


@given(SEEDS, st.sampled_from([(120, 150, 40), (240, 200, 60), (130, 80, 40)]))
def test_text_adds_no_hue(seed, colour):
    """A blend with grey scales the differences between channels by one factor from 0 to 1."""
    result = add_text_overlay(np.full((64, 64, 3), colour, np.uint8), np.random.default_rng(seed))
    differences, original = np.diff(result.reshape(-1, 3).astype(float)), np.diff(colour)
    factors = differences @ original / (original @ original)
    assert factors.min() >= 0 and factors.max() <= 1.01
    np.testing.assert_allclose(differences, np.outer(factors, original), atol=3)


def test_white_and_black_text_reaches_every_corner_and_edge():
    results = np.stack([add_text_overlay(GREY, np.random.default_rng(seed))[..., 0] for seed in range(300)])
    regions = results.reshape(-1, 3, 32, 3, 32)
    expected = [[True, True, True], [True, False, True], [True, True, True]]
    assert (regions.max((0, 2, 4)) > 220).tolist() == (regions.min((0, 2, 4)) < 35).tolist() == expected


def test_text_is_rendered_after_the_geometric_transform():
    config = Augmentation(rotation=180, zoom=1, shift=0.5, text_probability=1)
    changed = np.stack([get_changed_pixels(seed, config) for seed in range(100)])
    assert changed.any((1, 2)).all() and not changed[:, 24:-24, 24:-24].any()


@pytest.mark.parametrize("probability", [0, 0.25, CURING.augmentation.text_probability])
def test_the_fraction_of_samples_with_text_is_text_probability(probability):
    config = Augmentation(text_probability=probability)
    fraction = np.mean([get_changed_pixels(seed, config).any() for seed in range(400)])
    assert fraction == pytest.approx(probability, abs=0.06)


def test_without_text_no_random_value_is_consumed_for_it():
    """A stored recipe has no `text_probability`, and must resume with the same samples."""
    rng, reference = np.random.default_rng(0), np.random.default_rng(0)
    augment_image(GREY, 96, replace(CURING.augmentation, mirror=False, text_probability=0), rng)
    reference.random(5)  # angle, zoom, two shifts and brightness
    assert rng.random() == reference.random()
