"""The units of the robustness study, as docs/studies.md defines them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.evaluation.robustness import add_noise, add_occlusion, sample_stratified_mask, scale_brightness


@given(st.integers(0, 1000))
def test_corruptions_have_the_documented_units(seed):
    image, rng = np.full((96, 96, 3), 120, np.uint8), np.random.default_rng(seed)
    assert add_noise(image, 0.1, rng).std() == pytest.approx(25.5, rel=0.03)
    assert [scale_brightness(image, gain, rng).max() for gain in (0.8, 1.2, 3)] == [96, 144, 255]
    for area in (0.3, 0.5):
        assert np.mean(add_occlusion(image, area, rng) == 0) == pytest.approx(area, abs=0.01)
    assert (image == 120).all()


def test_larger_fractions_contain_the_smaller_ones_in_every_class():
    targets = np.arange(60) % 3
    small, medium, full = (sample_stratified_mask(targets, fraction) for fraction in (0.3, 0.7, 1.0))
    assert [np.bincount(targets[mask]).tolist() for mask in (small, medium, full)] == [[6] * 3, [14] * 3, [20] * 3]
    assert medium[small].all()
