import json

import numpy as np
import pytest

from leaf_jax.errors import LeafError
from leaf_jax.evaluation.metrics import compute_scores


def test_metrics_match_a_worked_example_with_unequal_classes():
    targets = np.array([0, 0, 0, 0, 1, 1, 2])
    first = np.array([0.9, 0.8, 0.6, 0.3, 0.7, 0.2, 0.1])  # the probability of class a; c is never predicted
    scores = compute_scores("abc", targets, np.stack([first, 1 - first, 0 * first], 1))
    assert scores["confusion"] == [[3, 1, 0], [1, 1, 0], [0, 1, 0]]
    assert scores["accuracy"] == pytest.approx(4 / 7)
    expected = {
        "precision": [3 / 4, 1 / 3, 0],
        "recall": [3 / 4, 1 / 2, 0],
        "f1": [3 / 4, 2 / 5, 0],
        "average_precision": [(1 + 1 + 3 / 4 + 4 / 5) / 4, (1 / 2 + 2 / 5) / 2, 1 / 7],
    }
    for key, values in expected.items():
        assert [one[key] for one in scores["per_class"].values()] == pytest.approx(values)
        assert scores[key.replace("average", "mean_average")] == pytest.approx(np.mean(values))  # macro, unweighted


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("targets", [np.arange(30), np.zeros(3, int)], ids=["one image per class", "one class"])
def test_sparse_classes_raise_no_warning(targets):
    assert compute_scores([str(index) for index in range(30)], targets, np.eye(30)[targets])["f1"] == 1


def test_a_class_without_images_is_not_scored():
    scores = compute_scores("abc", np.array([0, 0, 1]), np.eye(3)[[0, 2, 1]], ["x", "x", None])
    assert scores["per_class"]["c"]["recall"] is None
    assert (scores["recall"], scores["groups"]) == (0.75, 2)
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


@pytest.mark.parametrize("probabilities", [np.zeros((0, 2)), np.full((1, 2), np.nan)])
def test_empty_or_non_finite_probabilities_are_rejected(probabilities):
    with pytest.raises(LeafError):
        compute_scores("ab", np.zeros(len(probabilities), int), probabilities)
