import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.loader import generate_batches, oversample_rare_classes, sample_batch_indices

NOISE = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)


@given(st.integers(1, 200), st.integers(2, 64), st.integers(1, 6))
def test_an_epoch_has_every_image_once_per_pass(image_count, batch_size, pass_count):
    indices = sample_batch_indices(np.arange(image_count) + 7, batch_size, pass_count, 0, np.random.default_rng(0))
    counts = np.bincount(indices.ravel() - 7, minlength=image_count)
    assert indices.shape[1] == batch_size and indices.size < pass_count * image_count + batch_size
    assert counts.min() >= pass_count and counts.max() - counts.min() <= 1


def test_only_rare_classes_are_repeated():
    targets = np.repeat([0, 1, 2, 3], [90, 40, 4, 10])
    indices = oversample_rare_classes(np.arange(134), targets, 1 / 3, np.random.default_rng(0))
    assert np.bincount(targets[indices]).tolist() == [90, 40, 30]
    assert set(indices) == set(range(134))


def test_a_sample_depends_only_on_its_image_and_seed():
    indices, seeds = np.array([[0, 0], [1, 0]]), np.array([[5, 6], [7, 5]])
    first, second = generate_batches(NOISE, indices, seeds, 32, Augmentation(brightness=0.2, noise=0.02))
    np.testing.assert_array_equal(first[0], second[1])
    assert (first[0] != first[1]).any()
