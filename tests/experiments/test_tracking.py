import json
from unittest import mock

import numpy as np
import pytest

from experiments import tracking
from leaf_jax.evaluation.predictions import PROBABILITIES_FILE
from leaf_jax.evaluation.tracking import score_replays
from tests.toy_barn import write_frames

STATES = np.repeat(range(7), tracking.SAMPLES_PER_STATE)
PERFECT_CURE = tracking.SyntheticCure(0, np.stack([np.eye(7)[STATES]] * 2), (24.0,) * 7)


def test_a_synthetic_cure_is_replayed_every_ten_minutes_at_its_pace():
    normal, fast = PERFECT_CURE.build_replay(1, False), PERFECT_CURE.build_replay(1.4, False)
    assert np.diff(fast.hours) == pytest.approx(1 / 6)
    assert len(normal.hours) / len(fast.hours) == pytest.approx(1.4, 0.01)
    scores = score_replays([tracking.drop_first_half(fast)])
    assert scores["per_frame"]["errors"] == 0 and scores["clock"]["accuracy"] < 0.1
    assert f"| half | {scores['frames']} | 0 (0) |" in tracking.format_scores({"half": scores})


def test_images_that_are_not_timed_runs_are_rejected(tmp_path, capsys):
    for label in "ab":
        for index, path in enumerate(write_frames(tmp_path / label, [0, 1, 2])):
            path.rename(path.with_stem(str(index)))
    assert tracking.main(["--data", str(tmp_path)]) == 1 and "timed runs" in capsys.readouterr().err


def test_a_run_that_was_interrupted_while_scoring_is_scored_again(tmp_path, monkeypatch):
    (tmp_path / PROBABILITIES_FILE).touch()  # score_run writes this before the temperature in metrics.json
    monkeypatch.setattr(tracking, "train_run", mock.Mock())
    monkeypatch.setattr(tracking, "score_run", score_run := mock.Mock())
    tracking._train_and_score(mock.sentinel.dataset, tmp_path, epochs=1)
    score_run.assert_called_once()


@pytest.mark.slow
def test_on_real_runs_the_tracker_is_no_worse_than_single_frames(shared, tmp_path, capsys):
    assert tracking.main(["--data", str(shared / "data" / "ripening"), "--out", str(tmp_path), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["cases"]["whole runs"]
    assert scores["runs"] == 8 and scores["tracked"]["errors"] <= scores["per_frame"]["errors"]
