import base64
import io
import os
import re
import shutil
import sys
import time
from contextlib import closing
from datetime import datetime

import numpy as np
import pytest
from PIL import ExifTags, Image

from leaf_jax.device.barn.watcher import Watcher
from leaf_jax.device.calibration import Calibration, save_calibration
from leaf_jax.device.predictor import Predictor
from tests.toy_barn import (
    START,
    STATES,
    STEP,
    encode_jpeg,
    generate_pixels,
    run_cli,
    write_file,
    write_frames,
    write_model,
)

CURE = np.repeat(range(7), 24).tolist()


def get_column(lines, name):
    return [line[name] for line in lines]


def test_two_cameras_give_one_cure(barn):
    noisy = [(state + 3) % 7 if index % 10 == 5 else state for index, state in enumerate(CURE)]
    write_frames(barn.left, CURE)
    write_frames(barn.right, noisy)
    barn.set_clock_to_frame(len(CURE) - 1)
    lines = barn.watch()
    assert lines == barn.lines and get_column(lines, "time") == sorted(get_column(lines, "time"))
    assert get_column(lines[1::2], "frame_label") == [STATES[state] for state in noisy]
    assert [event for event in get_column(lines, "event") if event] == ["start"] + ["advance"] * 6
    assert get_column(lines[24::48], "state") == list(STATES)
    status = barn.status
    assert (status["barn"], status["model"]["name"], status["state"]) == ("out", "toy", STATES[-1])
    assert status["last_usable_frame"]["path"] == lines[-1]["path"]
    assert datetime.fromisoformat(status["expires"]).timestamp() == pytest.approx(time.time() + 1800, abs=60)
    assert list(status["hours_in_state"].values()) == pytest.approx([4] * 7, abs=0.7)
    assert barn.watch() == []


def test_incremental_reading_with_deleted_frames_gives_the_same_lines(barn, capsys):
    write_frames(barn.left, CURE[:60])
    _, expected, _ = run_cli(capsys, "watch", barn.model, barn.left, "--once")
    for first_index in range(0, 60, 12):
        shutil.rmtree(barn.left)
        write_frames(barn.left, CURE[first_index : first_index + 12], first_index)
        barn.watch()
    assert barn.lines == expected


@pytest.mark.parametrize(
    ("issue", "reason"), [("dark",) * 2, ("glare",) * 2, ("blurred",) * 2, ("empty", "unfamiliar")]
)
def test_bad_frames_are_skipped_and_end_in_unknown(barn, issue, reason):
    write_frames(barn.left, [2, 2, issue, issue, issue])
    barn.set_clock_to_frame(4)
    lines = barn.watch()
    assert get_column(lines, "skipped") == [None, None, reason, reason, reason]
    assert get_column(lines, "state") == [STATES[2]] * 4 + ["unknown"]
    assert barn.status["state"] == "unknown" and reason in barn.status["reason"]
    write_frames(barn.left, [2], first_index=5)
    barn.set_clock_to_frame(5)
    assert barn.watch()[0]["state"] == barn.status["state"] == STATES[2]


def test_a_frame_between_two_states_is_not_skipped(barn):
    write_frames(barn.left, [2.5] * 5)
    assert get_column(barn.watch(), "skipped") == [None] * 5


def test_one_camera_suffices_when_the_other_is_dark_or_missing(barn):
    write_frames(barn.left, CURE[:48])
    write_frames(barn.right, ["dark"] * 48)
    assert "unknown" not in get_column(barn.watch(), "state")
    shutil.rmtree(barn.right)
    write_frames(barn.left, CURE[48:72], first_index=48)
    barn.set_clock_to_frame(71)
    assert barn.watch()[-1]["state"] == barn.status["state"] == STATES[2]
    assert barn.status["cameras"][str(barn.right)]["condition"] == "folder missing"


@pytest.mark.parametrize("seconds", [1801, -3600], ids=["later", "clock set back"])
def test_a_silent_barn_is_unknown(barn, monkeypatch, seconds):
    write_frames(barn.left, [1, 1])
    barn.set_clock_to_frame(1)
    barn.watch()
    assert barn.status["state"] == STATES[1]
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + seconds)  # noqa: B008
    barn.watch()
    assert (barn.status["state"], barn.status["last_known_state"]) == ("unknown", STATES[1])


@pytest.mark.parametrize("change", ["nothing", "tags", "overlay"])
def test_a_frozen_camera_is_unknown(barn, change):
    for index in range(5):
        pixels, timestamp = generate_pixels(1, 0, size=128), START + index * STEP
        pixels[:8, :60] = 40 * index * (change == "overlay")
        write_file(
            barn.left / f"{timestamp:%Y%m%d_%H%M}.jpg", encode_jpeg(pixels, None if change == "nothing" else timestamp)
        )
    barn.set_clock_to_frame(2)  # the first frame alone would still be live
    lines = barn.watch()
    assert get_column(lines, "skipped") == [None] + ["repeated" if change == "nothing" else "frozen"] * 4
    assert lines[-1]["state"] == barn.status["state"] == "unknown"


@pytest.mark.parametrize("kept_fraction", [0, 0.3, 0.95])
def test_a_half_written_file_is_waited_for(barn, kept_fraction):
    path = write_frames(barn.left, [1, 1, 1])[1]
    expected = path.read_bytes()
    path.write_bytes(expected[: int(kept_fraction * len(expected))])
    assert len(barn.watch()) == 2 and "still being written" in barn.messages
    path.write_bytes(expected)
    assert [(line["path"], line["skipped"]) for line in barn.watch()] == [(str(path), None)]


def test_a_corrupt_file_is_reported_once(barn):
    write_file(barn.left / "corrupt.jpg", b"\xff\xd8\xff", file_time=time.time() - 600)
    assert get_column(barn.watch(), "skipped") == ["unreadable"] and barn.watch() == []


def test_a_new_load_resets_the_hours(barn):
    write_frames(barn.left, [6] * 12 + ["empty"] * 12 + [0] * 7)
    lines = barn.watch()
    assert (lines[24]["event"], lines[24]["state"]) == ("new_load", STATES[0])
    assert barn.status["hours_in_state"] == dict.fromkeys(STATES, 0) | {STATES[0]: 1}


def test_frames_stay_queued_until_their_camera_has_a_calibration(barn):
    write_model(barn.model, needs_calibration=True)
    write_frames(barn.left, [3] * 3)
    write_frames(barn.right, [2] * 3)
    save_calibration(barn.left / "calibration.json", Calibration(np.eye(3)))
    status, _, messages = barn.try_watch()
    assert status == 1 and f"{barn.right} has no calibration.json" in messages
    save_calibration(barn.right / "calibration.json", Calibration(np.diag([1.6, 1, 1])))
    barn.watch()
    assert get_column(barn.lines, "frame_label") == [STATES[3]] * 6


def test_an_override_is_applied_once_by_a_running_watcher(barn):
    write_frames(barn.left, [3] * 6)
    with closing(Watcher(Predictor(barn.model), [barn.left], barn.output_directory)) as running:
        list(running.poll())
        assert "Another watch" in barn.try_watch()[2]
        assert "has no state" in barn.try_watch("--set-state", "burnt")[2]
        barn.watch("--set-state", "变黄")
        list(running.poll())
    assert barn.status["state"] == "yellowing"
    write_frames(barn.left, [3] * 60, first_index=6)
    barn.set_clock_to_frame(65)
    lines = barn.watch()
    assert lines[0]["event"] == "set" and set(get_column(lines[:22], "state")) == {"yellowing"}
    assert barn.status["state"] == STATES[3]


@pytest.mark.parametrize("labels", [STATES, STATES[:5]])
def test_a_model_is_replaced_in_mid_cure(barn, labels):
    write_frames(barn.left, CURE[:60])
    barn.watch()
    write_model(barn.model, name="better", labels=labels, size=48, state_hours=(5.0,) * len(labels))
    write_frames(barn.left, [1, 2, 2], first_index=60)
    assert get_column(barn.watch(), "state") == [STATES[2]] * 3
    assert barn.status["model"]["name"] == "better" and barn.status["hours_in_state"][STATES[0]] > 3


def test_invalid_arguments_are_rejected(barn, capsys):
    def get_error_message(*arguments):
        status, lines, messages = run_cli(capsys, "watch", *arguments, "--once")
        assert (status, lines) == (1, [])
        return messages

    assert "no order" in get_error_message(write_model(barn.left / "m.onnx", ordered=False), barn.left)
    assert "not a directory" in get_error_message(barn.model, barn.left / "absent")
    assert "--interval" in get_error_message(barn.model, barn.left, "--interval", "0")
    foreign_file = write_file(barn.right / "status.json", b"mine")
    assert (
        "another --out" in get_error_message(barn.model, barn.left, "--out", barn.right)
        and foreign_file.read_bytes() == b"mine"
    )
    write_frames(barn.left, [0])
    barn.watch()
    assert "another barn" in get_error_message(barn.model, barn.output_directory, "--out", barn.output_directory)
    write_file(barn.output_directory / "journal.sqlite", b"damaged" * 1000)
    assert "cannot be used" in get_error_message(barn.model, barn.left, "--out", barn.output_directory)


def test_the_page_is_self_contained_escaped_and_free_of_gps_tags(barn):
    write_model(barn.model, labels=("<b>green", *STATES[1:]), synthetic=True)
    tags = Image.Exif()
    tags.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    Image.fromarray(generate_pixels(0, 0)).save(barn.left / "1.jpg", exif=tags)
    barn.watch("--barn", "<b>3 $state")
    page = (barn.output_directory / "timeline.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "&lt;b&gt;3 $state" in page and "synthetic images" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert not Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', page)[1]))).getexif()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_a_name_that_is_not_utf8_is_read(barn):
    write_file(barn.left / os.fsdecode("左_1.jpg".encode("gbk")), encode_jpeg(generate_pixels(1, 0)))
    assert get_column(barn.watch(), "state") == [STATES[1]] and barn.watch() == []
