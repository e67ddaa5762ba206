"""However a camera names its frames and whatever its clock does, the result is the same."""

import time
from datetime import timedelta

import numpy as np
import pytest

from tests.toy_barn import START, STATES, STEP, encode_jpeg, generate_pixels, write_file, write_frames

CURE = np.repeat(range(3), 18).tolist()  # three hours in each state
CLOCKS = {
    "right": lambda index: timedelta(),
    "spring forward": lambda index: timedelta(hours=index >= 25),
    "fall back": lambda index: -timedelta(hours=index >= 25),
    "reset": lambda index: -timedelta(days=3000 * (index >= 25)),
    "reset to 2000": lambda index: (START.replace(year=2000) - START) * (index >= 25),
    "reset and set again": lambda index: -timedelta(days=3000 * (20 <= index < 30)),
}
NAMES = {
    "time": lambda index, timestamp: f"cam_{timestamp:%Y-%m-%d_%H-%M-%S}.jpg",
    "dated directories": lambda index, timestamp: f"{timestamp:%Y-%m-%d/%H%M%S}.jpg",
    "counter": lambda index, timestamp: f"IMG_{index + 1}.JPG",
    "counter that wraps": lambda index, timestamp: f"IMG_{(index + 9980) % 10000:04}.jpg",
    "latest": lambda index, timestamp: "latest.jpg",
}


def write_frame(camera, index, name, clock="right", has_exif=True, has_file_time=True, clock_lag=timedelta()):
    timestamp = START + index * STEP + CLOCKS[clock](index) - clock_lag
    content = encode_jpeg(generate_pixels(CURE[index], [index, len(camera.name)]), timestamp if has_exif else None)
    age_seconds = (len(CURE) - index) * 600
    return write_file(
        camera / NAMES[name](index, timestamp), content, time.time() - age_seconds if has_file_time else None
    )


def assert_whole_cure(barn, frame_count=54, is_live=True):
    assert [line["skipped"] for line in barn.lines] == [None] * frame_count
    assert [line["event"] for line in barn.lines if line["event"]] == ["start", "advance", "advance"]
    hours = barn.status["hours_in_state"]
    assert sum(hours.values()) == pytest.approx(53 / 6, abs=0.05) and hours[STATES[1]] == pytest.approx(3, abs=0.5)
    assert barn.status["last_known_state"] == STATES[2]
    assert barn.status["state"] == (STATES[2] if is_live else "unknown")


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("name", ["time", "counter", "latest"])
def test_frame_by_frame(barn, name, clock):
    for index in range(len(CURE)):
        write_frame(barn.left, index, name, clock)
        if name == "latest" or index in (24, 25, 26, 53):
            barn.watch()
    assert_whole_cure(barn)
    assert any(line["clock_changed"] for line in barn.lines) == (clock not in ("right", "reset to 2000"))


@pytest.mark.parametrize("has_exif", [True, False])
@pytest.mark.parametrize("name", ["dated directories", "counter", "counter that wraps"])
def test_a_backlog(barn, name, has_exif):
    for index in range(len(CURE)):
        write_frame(barn.left, index, name, has_exif=has_exif)
    barn.watch()
    assert_whole_cure(barn)


@pytest.mark.parametrize(("name", "has_exif"), [("time", False), ("counter", False), ("counter that wraps", True)])
def test_a_directory_copied_in_any_order(barn, name, has_exif):
    for index in np.random.default_rng(0).permutation(len(CURE)).tolist():
        write_frame(barn.left, index, name, has_exif=has_exif, has_file_time=False)
    barn.watch()
    assert_whole_cure(barn, is_live=False)


@pytest.mark.parametrize(("name", "clock"), [("counter", "fall back"), ("counter", "reset"), ("time", "reset to 2000")])
def test_a_directory_copied_in_order_with_a_changed_clock(barn, name, clock):
    for index in range(len(CURE)):
        write_frame(barn.left, index, name, clock, has_file_time=False)
    barn.watch()
    assert_whole_cure(barn, is_live=False)


@pytest.mark.parametrize("hours", [8, -8, 50_000])
def test_cameras_whose_clocks_disagree(barn, hours):
    for index in range(len(CURE)):
        write_frame(barn.left, index, "time")
        write_frame(barn.right, index, "time", clock_lag=timedelta(hours=hours))
    barn.watch()
    assert_whole_cure(barn, frame_count=108)


@pytest.mark.parametrize("has_exif", [True, False])
def test_a_duplicate_named_latest_is_not_counted(barn, has_exif):
    for index in range(3):
        frame = write_frame(barn.left, index, "time", has_exif=has_exif)
        write_file(barn.left / "latest.jpg", frame.read_bytes(), frame.stat().st_mtime - 0.5)
        assert [(line["path"] == str(frame), line["skipped"]) for line in barn.watch()] == [
            (True, None),
            (False, "repeated"),
        ]


def test_late_frames_are_used_within_the_lateness_limit(barn):
    write_frames(barn.left, CURE[:5])
    write_frames(barn.left, CURE[8:50], first_index=8)
    write_frames(barn.left, CURE[51:], first_index=51)
    barn.watch()
    write_frames(barn.left, CURE[5:8], first_index=5)
    write_frames(barn.left, CURE[50:51], first_index=50)
    assert [(line["skipped"], line["state"]) for line in barn.watch()] == [("late", STATES[2])] * 3 + [
        (None, STATES[2])
    ]


def test_a_camera_that_catches_up_after_an_outage_keeps_its_times(barn):
    for index in range(len(CURE)):
        frame = write_frame(barn.left, index, "time")
        if 10 <= index < 40:  # sent one a minute, after the network outage
            write_file(frame, frame.read_bytes(), time.time() - 14 * 600 - (40 - index) * 60)
    barn.watch()
    assert_whole_cure(barn)
    assert not any(line["clock_changed"] for line in barn.lines)
