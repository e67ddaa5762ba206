import csv
from pathlib import Path

import numpy as np

from leaf_jax.data.manifest import ImageRecord, Manifest
from leaf_jax.evaluation.predictions import Predictions, write_predictions


def test_the_csv_has_the_scored_prediction_when_rounded_probabilities_tie(tmp_path):
    manifest = Manifest(Path(), (ImageRecord(Path("leaf.png"), "b"),), ("a", "b"))
    predictions = Predictions(manifest, np.array([0]), np.array([[0.4999999, 0.5000001]]))
    write_predictions(path := tmp_path / "predictions.csv", manifest.labels, ["side"], {("test",): predictions})
    (row,) = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    assert (row["side"], row["predicted"], row["p(a)"], row["p(b)"]) == ("test", "b", "0.5", "0.5")
