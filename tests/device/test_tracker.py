from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import gamma

from leaf_jax.data.manifest import ImageRecord
from leaf_jax.device import belief
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.tracker import Tracker, estimate_state_hours
from leaf_jax.evaluation.tracking import format_tracking_scores, score_tracking

HOURS = (24.0,) * 7
FRAMES = st.lists(st.tuples(st.integers(0, 6), st.floats(0.2, 1), st.floats(-2, 500)), min_size=1, max_size=40)


def build_probabilities(state, strength=0.9, state_count=7):
    return strength * np.eye(state_count)[state] + (1 - strength) / state_count


def track_frames(frame_states, tracker=None, spacing=1 / 6):
    tracker = tracker or Tracker.create(7, HOURS)
    start = 0 if tracker.current_hour is None else tracker.current_hour + spacing
    steps = [
        (tracker.update(build_probabilities(state), start + n * spacing), tracker.state)
        for n, state in enumerate(frame_states)
    ]
    return [event for event, _ in steps if event], [state for _, state in steps]


def test_state_duration_is_erlang_distributed():
    start = np.zeros((len(belief.PACES), 7, belief.PHASES))
    start[belief.PACES.index(1.4), 0, 0] = 1
    survival = belief.marginalize(belief.advance_time(start, HOURS, 15))[0]
    erlang = gamma.sf(15, belief.PHASES, scale=24 / 1.4 / belief.PHASES)
    assert survival == pytest.approx(erlang * np.exp(-belief.EARLY_EXITS_PER_STATE * 15 * 1.4 / 24), abs=2e-3)


@given(FRAMES)
def test_every_change_is_reported_and_supported_by_its_frame(frames):
    tracker, hour = Tracker.create(7, HOURS), 0
    for frame_state, strength, gap in frames:
        before, hour = tracker.state, hour + gap
        event = tracker.update(build_probabilities(frame_state, strength), hour)
        assert tracker.belief.sum() == pytest.approx(1) and 0 <= tracker.confidence <= 1 + 1e-9
        if before is None:
            assert (event, tracker.state) == ("start", frame_state)
        elif tracker.state > before:
            assert event == "advance" and frame_state >= tracker.state
        elif tracker.state < before:
            assert event in ("correction", "new_load") and frame_state <= tracker.state
        else:
            assert event is None


@pytest.mark.parametrize("spacing", [1 / 6, 24, 5000])
def test_time_alone_never_advances(spacing):
    assert set(track_frames([2] * 2000, spacing=spacing)[1]) == {2}


@pytest.mark.parametrize("pace", [0.1, 0.7, 1, 1.4, 8])
@pytest.mark.parametrize("first_state", [0, 3])
def test_the_lag_is_bounded_at_any_pace_and_from_mid_cure(pace, first_state):
    truth = np.repeat(range(first_state, 7), round(144 / pace))
    events, states = track_frames(truth)
    assert events == ["start"] + ["advance"] * (6 - first_state)
    assert np.all(np.array(states)[9:] >= truth[:-9]) and np.all(states <= truth)  # at most 90 minutes behind


def test_evidence_is_weighted_by_time_not_frame_count():
    assert track_frames([1] * 100 + [2] * 30, spacing=1 / 3600)[1][-1] == 1
    assert track_frames([1, 2], spacing=24)[1] == [1, 2]


def test_outliers_are_ignored():
    truth = np.repeat(range(7), 144)
    rng = np.random.default_rng(0)
    frame_states = np.where(rng.random(len(truth)) < 0.15, rng.integers(0, 7, len(truth)), truth)
    events, states = track_frames([0, *frame_states[1:]])
    assert events == ["start"] + ["advance"] * 6 and np.sum(states != truth) < np.sum(frame_states != truth) / 3


def test_a_correction_is_distinguished_from_a_new_load():
    events, states = track_frames([2] * 100 + [3] * 20 + [2] * 60)
    assert (events, states[-1]) == (["start", "advance", "correction"], 2)
    events, states = track_frames([6] * 200 + [0] * 24)
    assert (events, states[-1]) == (["start", "new_load"], 0)


def test_only_a_new_load_goes_below_the_operator():
    tracker = Tracker.create(7, HOURS)
    tracker.set_state(4)
    assert set(track_frames([3] * 300, tracker)[1]) == {4}
    assert track_frames([0] * 60, tracker)[0] == ["new_load"]


def build_records(run, labels, hours_apart=2):
    start = datetime(2024, 7, 1)
    return [
        ImageRecord(Path(), label, run, time=start + n * timedelta(hours=hours_apart)) for n, label in enumerate(labels)
    ]


def test_state_hours_is_the_median_over_runs():
    records = build_records("1", "aabbbc") + build_records("2", "abbbbc") + build_records("3", "aa" + "b" * 40 + "c")
    assert estimate_state_hours(records[::-1], "abcd") == (3, 8, 1, 3)
    assert estimate_state_hours([ImageRecord(Path(), "a")], "ab") == ()


def test_scores_are_of_the_same_usable_frames():
    records = build_records("1", "aaaabbbbcc", hours_apart=24)
    probabilities = np.array([build_probabilities(state, state_count=3) for state in [0, 1, 0, 0, 0, 1, 1, 1, 2, 0]])
    probabilities[2] = 1 / 3
    info = ModelInfo("m", tuple("abc"), 32, unsure_below=0.5, ordered=True, state_hours=(96, 96, 48))
    scores = score_tracking(records, probabilities, info, usable=np.arange(10) != 9)
    assert (scores["frames"], scores["skipped"]) == (8, 2)
    assert scores["per_frame"] == {
        "accuracy": 0.75,
        "errors": 2,
        "backward_jumps": 1,
        "median_delay_hours": 36,
        "delay_hours": [{1: -72, 2: 0}],
    }
    assert "75.0%" in format_tracking_scores(scores)
    assert score_tracking(records, probabilities, ModelInfo("m", tuple("abc"), 32)) == {}
