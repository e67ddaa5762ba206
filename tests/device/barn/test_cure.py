"""Neither the status nor a line reports a state that the evidence contradicts."""

import pytest

from leaf_jax.device.barn.override import request_state
from leaf_jax.device.predictor import Predictor
from leaf_jax.device.tracker import MIN_CONFIDENCE
from tests.toy_barn import STATES, STEP, write_model


def assert_reported_states_are_confident(running):
    for record in (*running.statuses, *running.barn.lines):
        assert (record["state"] == "unknown") == (record["reason"] is not None)
        assert record["state"] == "unknown" or record["confidence"] >= MIN_CONFIDENCE


def override_state(running, state):
    request_state(running.barn.output_directory, STATES[state])
    running.poll()


def capture_with_both_cameras(running, left_state, right_state, count):
    for _ in range(count):
        running.write_frame(right_state, running.now + STEP, running.barn.right, running.now + STEP)
        running.capture([left_state])
    return running.get_states()[-count:]


@pytest.mark.parametrize("frame_state", [0, 1])
def test_an_override_that_the_frames_refute_ends_in_unknown(running_barn, frame_state):
    running_barn.capture([2] * 3)
    override_state(running_barn, 2)
    states = running_barn.capture([frame_state] * 60)
    assert set(states[:23]) == {STATES[2]}, "the override is held for 4 hours"
    assert set(states[42:]) == {"unknown"} and "operator" in running_barn.statuses[-1]["reason"]
    assert_reported_states_are_confident(running_barn)


def test_a_reload_after_an_override_is_a_new_load(running_barn):
    running_barn.capture([2] * 3)
    override_state(running_barn, 2)
    running_barn.capture(["empty"] * 9)
    states = running_barn.capture([0] * 12)
    assert STATES[2] not in states and states[-1] == STATES[0]
    assert running_barn.statuses[-1]["last_change"]["event"] == "new_load"
    assert_reported_states_are_confident(running_barn)


@pytest.mark.parametrize(("before", "after", "outlier_count"), [(6, 0, 0), (6, 1, 0), (5, 0, 1), (4, 2, 1), (1, 5, 1)])
def test_frames_of_a_distant_state_give_unknown_until_the_tracker_follows(running_barn, before, after, outlier_count):
    running_barn.capture([before] * 12)
    states = running_barn.capture([after] * 30)
    assert set(states[outlier_count:]) == {"unknown", STATES[after]} and states[-1] == STATES[after]
    assert f"contradict {STATES[before]}" in running_barn.statuses[12 + outlier_count]["reason"]
    assert_reported_states_are_confident(running_barn)


def test_one_outlier_does_not_interrupt_the_state(running_barn):
    assert set(running_barn.capture([2, 2, 6, 2, 2, 0, 2])) == {STATES[2]}


@pytest.mark.parametrize(("left_state", "right_state"), [(1, 4), (6, 3), (0, 6)])
def test_cameras_that_disagree_give_unknown(running_barn, left_state, right_state):
    assert set(capture_with_both_cameras(running_barn, left_state, right_state, 30)) == {"unknown"}
    reason = running_barn.statuses[-1]["reason"]
    assert "disagree" in reason and f"{running_barn.barn.right}: {STATES[right_state]}" in reason
    assert running_barn.capture([left_state] * 20)[-1] == STATES[left_state], "the right camera has been unplugged"
    assert_reported_states_are_confident(running_barn)


def test_cameras_one_state_apart_give_a_state(running_barn):
    assert set(capture_with_both_cameras(running_barn, 2, 3, 30)) <= {STATES[2], STATES[3]}


def test_a_model_with_other_states_inherits_the_belief(running_barn):
    running_barn.capture([2.5] * 2)
    confidence = running_barn.statuses[-1]["confidence"]
    running_barn.watcher.replace_model(Predictor(write_model(running_barn.barn.model, labels=STATES[:5])))
    running_barn.poll()
    assert confidence < 0.8 and running_barn.statuses[-1]["confidence"] == pytest.approx(confidence, abs=0.02)
    assert running_barn.capture([0] * 3)[-1] == "unknown"
