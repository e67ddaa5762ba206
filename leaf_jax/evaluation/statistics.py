"""Confidence intervals and paired tests for accuracy. Errors within a group are correlated, so groups are the unit."""

from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int, Shaped

Groups = Sequence[Hashable] | np.ndarray | None  # a group id per image; an image with None is its own group
Correct = Shaped[np.ndarray, " images"]

BOOTSTRAP_SAMPLE_COUNT = 20_000
CONFIDENCE_LEVEL = 0.95
SIGNIFICANCE_LEVEL = 0.05
MIN_GROUP_COUNT = 6  # with fewer, no paired test can reach SIGNIFICANCE_LEVEL


def encode_groups(groups: Groups, image_count: int) -> Int[np.ndarray, " images"]:
    """Map the `groups` of `image_count` images to consecutive indices from 0."""
    if groups is None:
        return np.arange(image_count)
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(object() if group is None else group, len(indices)) for group in groups], int)


def compute_accuracy_interval(correct: Correct, groups: Groups = None) -> tuple[float, float]:
    """Compute a 95% confidence interval for accuracy, by a Bayesian bootstrap of the groups with one pseudo-group.

    The pseudo-group is all wrong for the lower bound and all correct for the upper (Gaffke's bound). Unlike a plain
    bootstrap, this has a width at 100% accuracy or with one group. For ungrouped images it equals Clopper-Pearson.

    Args:
        correct: Whether each prediction is correct; over several seeds, the fraction that are.
        groups: The group id of each image.

    Returns:
        The lower and upper bounds.
    """
    group_indices = encode_groups(groups, len(correct))
    sizes, correct_counts = np.bincount(group_indices), np.bincount(group_indices, correct)
    pseudo_size = sizes @ sizes / sizes.sum()  # the expected size of a random image's group
    # Groups with equal counts are sampled together: a sum of exponential weights is a gamma weight.
    unique_counts, multiplicities = np.unique(np.stack([sizes, correct_counts], 1), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    totals = np.zeros((2, BOOTSTRAP_SAMPLE_COUNT))
    for counts, multiplicity in zip(unique_counts, multiplicities, strict=True):
        totals += np.outer(counts, rng.gamma(multiplicity, size=BOOTSTRAP_SAMPLE_COUNT))
    pseudo_weight = pseudo_size * rng.exponential(size=BOOTSTRAP_SAMPLE_COUNT)
    total_weight, correct_weight, tail = totals[0] + pseudo_weight, totals[1], (1 - CONFIDENCE_LEVEL) / 2
    low = np.quantile(correct_weight / total_weight, tail)
    return float(low), float(np.quantile((correct_weight + pseudo_weight) / total_weight, 1 - tail))


def compute_paired_p_value(first: Correct, second: Correct, groups: Groups = None) -> float:
    """Test whether two models differ in accuracy on the same images, by an exact permutation test.

    It enumerates every exchange of the models' predictions within whole groups. For ungrouped images that is McNemar's
    exact test. With G groups, the p-value is at least 2 / 2^G.

    Args:
        first: Whether each prediction of one model is correct; over several seeds, the number that are.
        second: The same for the other model.
        groups: The group id of each image.

    Returns:
        The two-sided p-value.
    """
    differences = np.bincount(encode_groups(groups, len(first)), second.astype(int) - first.astype(int)).astype(int)
    pmf = np.ones(1)  # under the null hypothesis, of the sum of the differences that get a positive sign
    for difference in np.abs(differences[differences != 0]):
        pmf = (np.pad(pmf, (0, difference)) + np.pad(pmf, (difference, 0))) / 2
    totals = 2 * np.arange(len(pmf)) - np.abs(differences).sum()
    return min(1.0, float(pmf[np.abs(totals) >= abs(differences.sum())].sum()))
