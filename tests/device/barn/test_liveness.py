"""status.json names a state only on evidence that frames are being captured now."""

import time
from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from leaf_jax.device.barn.cure import Cure, Observation
from leaf_jax.device.barn.frames import Frame
from leaf_jax.device.barn.liveness import get_local_offset
from leaf_jax.device.barn.status import ModelSummary, build_status
from leaf_jax.device.model_info import ModelInfo
from tests.toy_barn import START, STATES, STEP, write_frames

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
PAST_CURE = np.repeat([4, 5, 6], 10).tolist()
YELLOWING = STATES[2]


def copy_past_cure(running, age, seconds_per_file=0, is_timed=True, keeps_file_times=False, directory=None):
    """Copy a cure that ended `age` ago. A slow copy is polled after each file. Returns the lines."""
    end, lines = running.now - age, []
    for index, state in enumerate(PAST_CURE, 1 - len(PAST_CURE)):
        timestamp = end + index * STEP
        running.now += timedelta(seconds=seconds_per_file)
        running.write_frame(state, timestamp if is_timed else None, directory, timestamp if keeps_file_times else None)
        if seconds_per_file:
            lines += running.poll()
    return lines + running.poll()


@pytest.mark.parametrize("is_timed", [True, False], ids=["timed", "untimed"])
@pytest.mark.parametrize("seconds_per_file", [0, 3, 45, 300])
def test_a_plain_copy_of_a_past_cure_is_not_live(running_barn, seconds_per_file, is_timed):
    lines = copy_past_cure(running_barn, 200 * DAY, seconds_per_file, is_timed)
    assert set(running_barn.get_states()) == {"unknown"}
    status = running_barn.statuses[-1]
    assert "being captured now" in status["reason"] and status["confidence"] == 0
    assert status["cameras"][str(running_barn.barn.left)]["condition"] == "not live"
    assert len(lines) == len(PAST_CURE) and lines[0].state == STATES[4]


@pytest.mark.parametrize("age", [HOUR, -2 * HOUR, -400 * DAY], ids=["an hour ago", "through now", "future"])
def test_a_copy_whose_timestamps_do_not_end_now_is_not_live(running_barn, age):
    lines = copy_past_cure(running_barn, age)
    assert running_barn.get_states() == ["unknown"]
    assert [line.skipped for line in lines] == [None] * len(PAST_CURE)


def test_a_copy_slower_than_the_camera_is_not_live(running_barn):
    copy_past_cure(running_barn, 200 * DAY, seconds_per_file=900)
    assert set(running_barn.get_states()) == {"unknown"}


@pytest.mark.parametrize("is_timed", [True, False], ids=["timed", "untimed"])
def test_a_copy_that_pauses_for_an_interval_is_not_live(running_barn, is_timed):
    for index, state in enumerate(PAST_CURE):
        running_barn.now += STEP if index % 5 == 0 else timedelta(seconds=2)
        running_barn.write_frame(state, START - 200 * DAY + index * STEP if is_timed else None)
        running_barn.poll()
    assert set(running_barn.get_states()) == {"unknown"}


def test_a_replay_prints_a_state_on_each_line(barn):
    write_frames(barn.left, np.repeat(range(7), 24).tolist())
    lines = barn.watch()
    assert {line["state"] for line in lines} == set(STATES) and {line["reason"] for line in lines} == {None}
    assert (barn.status["state"], barn.status["last_known_state"]) == ("unknown", STATES[6])


@pytest.mark.parametrize("is_timed", [True, False], ids=["timed", "untimed"])
@pytest.mark.parametrize("seconds_per_file", [0, 20])
@pytest.mark.parametrize("was_live", [False, True])
def test_a_46_hour_old_backlog_with_its_file_times_is_not_live(running_barn, was_live, seconds_per_file, is_timed):
    running_barn.capture([4] * 4 * was_live, is_timed=is_timed)
    running_barn.now += 51 * HOUR
    running_barn.poll()
    running_barn.statuses.clear()
    lines = copy_past_cure(running_barn, 46 * HOUR, seconds_per_file, is_timed, keeps_file_times=True)
    assert set(running_barn.get_states()) == {"unknown"}
    assert [line.skipped for line in lines] == [None] * len(PAST_CURE)


def test_a_backlog_becomes_live_when_it_reaches_the_present(running_barn):
    running_barn.poll()
    for hours_ago in range(46, -1, -1):
        timestamp = running_barn.now - hours_ago * HOUR - STEP
        running_barn.write_frame(2, timestamp, file_time=timestamp)
        running_barn.poll()
    assert running_barn.get_states() == ["unknown"] * 47 + [YELLOWING]
    assert datetime.fromisoformat(running_barn.statuses[-1]["expires"]).timestamp() == time.time() + 1200


@pytest.mark.parametrize("age", [5 * DAY, 300 * DAY, 400 * DAY], ids=lambda age: f"{age.days} days")
@pytest.mark.parametrize("copy", ["plain", "with file times", "slow", "slow, on schedule"])
@pytest.mark.parametrize("clock_error", [0 * HOUR, -8 * HOUR], ids=["right clock", "wrong clock"])
def test_an_old_cure_in_a_subdirectory_leaves_the_live_state_alone(running_barn, clock_error, copy, age):
    running_barn.capture([2] * 4, clock_error)
    start, running_barn.statuses = running_barn.now, []
    running_barn.now += timedelta(minutes=8 if copy == "slow, on schedule" else 2)
    options = {"seconds_per_file": 2 * copy.startswith("slow"), "keeps_file_times": copy == "with file times"}
    lines = copy_past_cure(running_barn, age, directory=running_barn.barn.left / "last season", **options)
    running_barn.now = start
    running_barn.capture([2] * 3, clock_error)
    assert set(running_barn.get_states()) == {YELLOWING}
    assert {line.skipped for line in lines[1:]} == {"late"}
    assert running_barn.statuses[-1]["hours_in_state"] == dict.fromkeys(STATES, 0) | {YELLOWING: 1}


@given(
    clock_error=st.sampled_from([0, -8 * 3600, None]),
    is_copy_timed=st.booleans(),
    keeps_file_times=st.booleans(),
    copy_camera=st.sampled_from(["left", "right"]),
    seconds_per_file=st.integers(1, 300),
    copy_delay=st.integers(0, 600),
    age_days=st.integers(2, 800),
)
@example(0, False, False, "left", 200, 500, 300)
@example(None, False, True, "left", 45, 500, 2)
def test_a_copy_interleaved_with_live_frames_never_sets_the_state(
    clock_error, is_copy_timed, keeps_file_times, copy_camera, seconds_per_file, copy_delay, age_days
):
    start, files = START.timestamp(), []
    for index in range(90):
        arrival_time = start + 600 * index
        timestamp = None if clock_error is None else arrival_time - get_local_offset(arrival_time) + clock_error
        files.append((arrival_time, "left", Frame(f"{index}.jpg", 1, arrival_time, timestamp), 2))
    for index in range(60):
        arrival_time, timestamp = (
            start + 3600.5 + copy_delay + seconds_per_file * index,
            start - age_days * 86400 + 600 * index,
        )
        frame = Frame(
            f"old/{index}a.jpg",
            1,
            timestamp if keeps_file_times else arrival_time,
            timestamp if is_copy_timed else None,
        )
        files.append((arrival_time, copy_camera, frame, 6))
    cure, states = Cure.from_model_info(ModelInfo("toy", STATES, 32, ordered=True)), []
    for arrival_time, camera, frame, state in sorted(files):
        is_late = cure.assess_timing(camera, frame, arrival_time, 600).is_late
        observation = Observation("late") if is_late else Observation(None, 0.93 * np.eye(7)[state] + 0.01)
        cure.process_frame(camera, frame, arrival_time, observation, 600)
        states.append(build_status("", ModelSummary("toy", "", False), cure, {}, arrival_time, 600).state)
    assert set(states) <= {"unknown", YELLOWING} and states[-1] == YELLOWING


@pytest.mark.parametrize("keeps_file_times", [False, True])
def test_untimed_old_frames_leave_an_untimed_live_state_alone(running_barn, keeps_file_times):
    running_barn.capture([2] * 4, is_timed=False)
    running_barn.statuses.clear()
    directory = running_barn.barn.left / "last season"
    copy_past_cure(running_barn, 400 * DAY, is_timed=False, keeps_file_times=keeps_file_times, directory=directory)
    running_barn.capture([2] * 2, is_timed=False)
    assert set(running_barn.get_states()) == {YELLOWING}


@pytest.mark.parametrize("age", [300 * DAY, 400 * DAY], ids=lambda age: f"{age.days} days")
@pytest.mark.parametrize("old_file_times", [False, True])
@pytest.mark.parametrize("live_file_times", [False, True])
def test_an_old_cure_that_is_there_from_the_start_is_left_behind(running_barn, live_file_times, old_file_times, age):
    for index, state in enumerate(PAST_CURE):
        timestamp = START - age + index * STEP
        running_barn.write_frame(
            state, timestamp, running_barn.barn.left / "old", timestamp if old_file_times else None
        )
    for timestamp in (START - index * STEP for index in range(7)):
        running_barn.write_frame(2, timestamp, file_time=timestamp if live_file_times else None)
    running_barn.poll()
    assert running_barn.get_states() == [YELLOWING]
    assert running_barn.statuses[-1]["hours_in_state"] == dict.fromkeys(STATES, 0) | {YELLOWING: 1}


@pytest.mark.parametrize("state", [2, 5])
@pytest.mark.parametrize("clock_error", [0 * HOUR, -3000 * DAY], ids=["right clock", "wrong clock"])
def test_live_frames_do_not_inherit_the_state_of_a_copied_cure(running_barn, clock_error, state):
    copy_past_cure(running_barn, 20 * DAY)
    assert running_barn.capture([state] * 3, clock_error)[-1] == STATES[state]
    assert set(running_barn.get_states()) == {"unknown", STATES[state]}


@pytest.mark.parametrize("is_timed", [True, False], ids=["timed", "untimed"])
def test_a_live_camera_that_catches_up_after_an_outage_loses_no_frame(running_barn, is_timed):
    running_barn.capture([2] * 3, is_timed=is_timed)
    running_barn.now += 20 * STEP
    for age in range(19, -1, -1):
        running_barn.write_frame(2, running_barn.now - age * STEP if is_timed else None)
    assert [line.skipped for line in running_barn.poll()] == [None] * 20
    assert running_barn.capture([2] * 2, is_timed=is_timed)[-1] == YELLOWING


def test_a_right_clock_is_live_from_the_first_frame(running_barn):
    assert running_barn.capture([2]) == [YELLOWING]


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "once"])
@pytest.mark.parametrize("file_time_error", [0 * HOUR, -8 * HOUR, 8 * HOUR], ids=["exact", "behind", "ahead"])
@pytest.mark.parametrize("clock_error", [-46 * HOUR, 8 * HOUR, None], ids=["behind", "ahead", "untimed"])
def test_a_wrong_clock_is_live_once_frames_arrive_at_its_pace(running_barn, clock_error, file_time_error, restarts):
    jitter = np.random.default_rng(0).uniform(0, 60, 8)
    for index, delay in enumerate(jitter, 1):
        captured = START + index * STEP
        running_barn.now = captured + timedelta(seconds=delay)
        if not restarts:
            running_barn.poll()
            running_barn.statuses.pop()
        running_barn.write_frame(2, clock_error and captured + clock_error, file_time=captured + file_time_error)
        running_barn.poll()
        if restarts:
            running_barn.stop()
    first_live = 3 if restarts and file_time_error < 0 * HOUR else 2  # an old file arrived after the previous run
    assert running_barn.get_states() == ["unknown"] * first_live + [YELLOWING] * (8 - first_live)


def test_a_wrong_clock_that_uploads_in_batches_is_live(running_barn):
    for _ in range(5):
        running_barn.now += 2 * STEP
        for age in (STEP, 0 * STEP):
            running_barn.write_frame(2, running_barn.now - 8 * HOUR - age)
        running_barn.poll()
    assert running_barn.get_states() == ["unknown"] * 2 + [YELLOWING] * 3


@pytest.mark.parametrize("jump", [-HOUR, HOUR, -3000 * DAY], ids=str)
def test_a_clock_change_does_not_interrupt_the_state(running_barn, jump):
    running_barn.capture([2] * 3, -8 * HOUR)
    assert running_barn.capture([2] * 5, jump - 8 * HOUR) == [YELLOWING] * 5


def test_a_known_wrong_clock_is_live_again_with_the_first_frame_after_an_outage(running_barn):
    running_barn.capture([2] * 3, -8 * HOUR)
    running_barn.now += HOUR
    running_barn.poll()
    assert running_barn.get_states()[-1] == "unknown" and running_barn.capture([2], -8 * HOUR) == [YELLOWING]


def test_the_timestamp_is_compared_with_local_time(running_barn, monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "CST-8")
            time.tzset()
            assert running_barn.capture([2], -8 * HOUR) == ["unknown"]
            running_barn.write_frame(2, running_barn.now, running_barn.barn.right)
            running_barn.poll()
            assert running_barn.get_states()[-1] == YELLOWING
    finally:
        time.tzset()


@pytest.mark.parametrize("is_backlog", [False, True])
def test_a_constant_exif_time_gives_way_to_the_times_in_the_names(running_barn, is_backlog):
    timestamps = [START + index * STEP for index in range(5)]
    for running_barn.now in timestamps:
        running_barn.write_frame(2, running_barn.now, exif_time=datetime(2015, 1, 1))
        if not is_backlog:
            running_barn.poll()
            running_barn.stop()
    running_barn.poll()
    assert [line["time"] for line in running_barn.barn.lines] == [timestamp.isoformat() for timestamp in timestamps]
    assert set(running_barn.get_states()) == {YELLOWING}


def test_a_constant_exif_time_with_counter_names_becomes_live(running_barn):
    assert running_barn.capture([2] * 6, is_timed=False, exif_time=datetime(2015, 1, 1))[3:] == [YELLOWING] * 3


@pytest.mark.parametrize("digit_count", [4, 6])
def test_a_date_and_a_counter_is_not_taken_for_a_stopped_clock(running_barn, digit_count):
    for index in range(1, 7):
        running_barn.now += STEP
        running_barn.write_frame(2, None).rename(running_barn.barn.left / f"IMG_20240701_{index:0{digit_count}}.jpg")
        running_barn.poll()
    assert running_barn.get_states()[3:] == [YELLOWING] * 3
    assert running_barn.statuses[-1]["hours_in_state"][YELLOWING] == pytest.approx(5 / 6, abs=0.01)


def test_a_running_exif_time_wins_over_the_time_in_the_name(running_barn):
    timestamps = [START - 200 * DAY + index * STEP for index in range(3)]
    for index, timestamp in enumerate(timestamps):  # renamed by the server that received the copy
        running_barn.write_frame(2, START + timedelta(seconds=index), exif_time=timestamp)
    assert [line.time for line in running_barn.poll()] == [timestamp.isoformat() for timestamp in timestamps]
    assert running_barn.get_states() == ["unknown"]


def test_a_status_is_written_before_the_first_backlog_is_read(barn):
    write_frames(barn.left, [2] * 5)
    barn.set_clock_to_frame(4)
    with closing(barn.open_watcher()) as watcher:
        statuses = [barn.status for _ in watcher.poll()]
    assert len(statuses) == 5
    assert all(status["state"] == "unknown" and "not finished reading" in status["reason"] for status in statuses)
    assert barn.status["state"] == YELLOWING and statuses[0].keys() == barn.status.keys()
