"""Inference and evaluation with a run that has no export."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import leaf_jax
from leaf_jax.evaluation.predictions import load_predictions
from leaf_jax.evaluation.predictors import open_predictor
from leaf_jax.runs.directory import read_metrics

STORED = Path(__file__).parents[1] / "stored/1"


def test_a_checkpoint_reproduces_the_stored_probabilities(curing_run):
    expected = load_predictions(curing_run.folder, curing_run.index, "test")
    results = open_predictor(curing_run.folder).predict_all(record.path for record in expected.records)
    assert read_metrics(curing_run.folder)["temperature"] != pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(
        [[*result.probabilities.values()] for result in results], expected.probabilities, atol=1e-4
    )


def test_a_checkpoint_requires_its_colour_calibration(curing_run, tmp_path):
    with pytest.raises(leaf_jax.LeafError, match=r"calibration\.json"):
        open_predictor(curing_run.folder).predict(shutil.copy(curing_run.index.records[0].path, tmp_path))


def test_evaluating_a_checkpoint_excludes_its_training_and_validation_images(curing_run, cures):
    scores, expected = leaf_jax.evaluate(curing_run.folder, cures), read_metrics(curing_run.folder)["test"]
    assert (scores["confusion"], scores["seen"]) == (expected["confusion"], 54 - expected["count"])


def test_an_unfinished_run_is_rejected():
    with pytest.raises(leaf_jax.LeafError, match="has not finished"):
        open_predictor(STORED / "resume/unfinished")


def test_an_exported_run_is_opened_without_jax():
    code = (
        "import sys; from leaf_jax.evaluation.predictors import open_predictor; "
        "print(open_predictor(sys.argv[1]).file.name, *{'jax', 'cv2', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, STORED / "run"], text=True).split() == ["model.onnx"]
