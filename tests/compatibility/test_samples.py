"""What earlier releases wrote must still open. Never rewrite a sample: add a directory for each new format version.

Each directory has a tiny run on synthetic images with its exported models, a calibration, and a barn runner's journal.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import leaf_jax
from leaf_jax.device.barn.cure import Cure
from leaf_jax.device.barn.journal import Journal
from leaf_jax.device.calibration import load_calibration
from leaf_jax.device.photo import read_photo
from leaf_jax.runs.directory import read_metrics
from leaf_jax.training.inference import compute_logits_and_features

pytestmark = pytest.mark.parametrize(
    "sample", sorted((Path(__file__).parents[1] / "stored").iterdir()), ids=lambda p: p.name
)


def read_expected(sample):
    return json.loads((sample / "expected.json").read_text(encoding="utf-8"))


def test_a_run_reproduces_its_recorded_logits(sample):
    run = leaf_jax.load_run(sample / "run")
    logits, _ = compute_logits_and_features(
        run.config.network, run.variables, read_photo(sample / "photo.png", 32)[None]
    )
    np.testing.assert_allclose(logits[0], read_expected(sample)["logits"], atol=1e-4)
    assert [len(run.index.get_indices(split)) for split in ("train", "validation", "test")] == read_expected(sample)[
        "sides"
    ]
    assert len(read_metrics(run.folder)["training"]["history"]) == run.config.recipe.epochs


@pytest.mark.parametrize("file", ["model.onnx", "model.tflite"])
def test_a_model_reproduces_its_recorded_probabilities(sample, file):
    prediction = leaf_jax.Predictor(sample / "run" / "export" / file).predict(sample / "photo.png")
    assert prediction.probabilities == pytest.approx(read_expected(sample)["probabilities"], abs=1e-4)


def test_a_calibration_reproduces_its_recorded_correction(sample):
    corrected = load_calibration(sample / "calibration.json").apply(np.array([[[90, 140, 60]]], np.uint8))
    assert corrected[0, 0].tolist() == read_expected(sample)["corrected"]


def test_a_journal_restores_its_curing_state(sample, tmp_path):
    journal = Journal(shutil.copytree(sample / "barn", tmp_path / "barn"))
    cure = Cure.from_json(journal.resume())
    journal.close()
    assert cure.labels[cure.tracker.state] == read_expected(sample)["state"]
