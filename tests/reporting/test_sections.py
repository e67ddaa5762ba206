import re

import numpy as np

from leaf_jax.data.manifest import ImageRecord, Manifest
from leaf_jax.device.labels import MATURITY_LABELS
from leaf_jax.evaluation.predictions import Predictions
from leaf_jax.reporting.sections import build_maturity_section, build_ordinal_section
from leaf_jax.reporting.summary import build_findings


def build_predictions(labels, targets, predicted, **options):
    manifest = Manifest(None, tuple(ImageRecord(None, labels[target]) for target in targets), labels, **options)
    return Predictions(manifest, np.arange(len(targets)), np.eye(len(labels))[predicted])


def test_maturity_is_scored_apart_from_position():
    # lower under-mature is predicted as middle under-mature, and lower mature as lower over-mature
    section = build_maturity_section(build_predictions(MATURITY_LABELS, [0, 1, 8, 8], [3, 2, 8, 8]))
    rows = {name: cells for name, *cells in section.tables[0].texts}
    assert rows["all"] == ["4", "75.0", "75.0", "50.0"]
    assert rows["lower"] == ["2", "50.0", "50.0", "0.0"]
    assert rows["under-mature"] == ["1", "100.0", "0.0", "0.0"]
    assert "middle" not in rows


def test_errors_between_adjacent_states_are_counted():
    predictions = build_predictions(tuple("abc"), [0, 0, 0, 1, 2, 2], [1, 1, 2, 1, 1, 2], ordered=True)
    section = build_ordinal_section(predictions, predictions.compute_scores(), "abc")
    assert section.tables[0].rows == [["a", "b", 2, 0], ["b", "c", 0, 1]]
    assert re.search("4 errors, 3 .* 1 a more distant", section.text[0])
    weakest = build_findings("test", predictions.compute_scores(), "abc", None)[1]
    assert (weakest.value, weakest.detail) == ("a", "0 of 3 correct (0%). Most confused with b.")
