"""Journals that were lost, and journals of earlier formats."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from leaf_jax.device.barn.override import request_state
from tests.compatibility.test_device import barn_directory  # noqa: F401
from tests.toy_barn import STATES, STEP, write_frames


def damage_journal(journal, damage):
    if damage == "deleted":
        journal.unlink()
    else:
        os.truncate(journal, journal.stat().st_size // 2 if damage == "half" else damage)


@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
@pytest.mark.parametrize("request_hours", [100, 1])
@pytest.mark.parametrize("damage", ["deleted", 0, 10, 4096, "half"])
def test_a_lost_journal_repeats_no_override_and_no_line(running_barn, damage, request_hours, is_running):
    barn = running_barn.barn
    running_barn.capture([1] * 3)
    request_state(barn.output_directory, STATES[1])
    running_barn.poll()
    running_barn.now += timedelta(hours=request_hours)
    running_barn.capture([4] * 12)
    earlier_lines = barn.lines
    running_barn.stop()
    if is_running:
        running_barn.poll()
    min(barn.left.iterdir()).unlink()  # the line of a deleted frame must survive
    damage_journal(barn.output_directory / "journal.sqlite", damage)
    assert running_barn.capture([4] * 2) == [STATES[4]] * 2
    assert barn.status["last_change"]["event"] != "set"
    assert barn.lines[:-2] == earlier_lines


def test_a_journal_that_was_rolled_back_repeats_no_override_and_no_line(running_barn, tmp_path):
    barn = running_barn.barn
    running_barn.capture([3] * 3)
    running_barn.stop()
    shutil.copy(barn.output_directory / "journal.sqlite", tmp_path / "backup")
    request_state(barn.output_directory, STATES[1])
    running_barn.capture([3] * 3)
    running_barn.stop()
    earlier_lines = barn.lines
    shutil.copy(tmp_path / "backup", barn.output_directory / "journal.sqlite")
    assert running_barn.capture([3]) == [STATES[3]] and barn.lines[:-1] == earlier_lines


def test_an_old_request_alone_in_the_output_directory_is_ignored(running_barn):
    running_barn.barn.output_directory.mkdir()
    request_state(running_barn.barn.output_directory, STATES[1])
    running_barn.now += timedelta(hours=100)
    assert running_barn.capture([4]) == [STATES[4]]


def test_a_new_request_is_applied_after_the_journal_is_lost(barn):
    write_frames(barn.left, [3] * 3)
    barn.watch()
    (barn.output_directory / "journal.sqlite").unlink()
    barn.watch("--set-state", STATES[2])
    assert barn.status["state"] == STATES[2] and len(barn.lines) == 3


def test_a_torn_line_is_written_again_after_the_journal_is_lost(barn):
    write_frames(barn.left, [3] * 3)
    lines = barn.watch()
    (barn.output_directory / "journal.sqlite").unlink()
    os.truncate(barn.output_directory / "frames.jsonl", (barn.output_directory / "frames.jsonl").stat().st_size - 20)
    barn.watch()
    assert barn.lines == lines


def test_a_rebuild_that_is_interrupted_repeats_no_line(running_barn):
    barn = running_barn.barn
    running_barn.capture([3] * 6)
    running_barn.stop()
    earlier_lines = barn.lines
    (barn.output_directory / "journal.sqlite").unlink()
    for _ in range(3):
        with closing(barn.open_watcher()) as watcher:
            next(watcher.poll())
    assert len(running_barn.poll()) == 3 and barn.lines == earlier_lines


def test_a_journal_of_format_1_resumes_whole(running_barn, barn_directory):  # noqa: F811
    barn = running_barn.barn
    stored_status, stored_lines = barn.status, barn.lines
    running_barn.now = datetime(2024, 7, 1, 8, 50, tzinfo=UTC)
    assert running_barn.poll() == []
    assert barn.status == stored_status | {"barn": "out", "model": barn.status["model"]}
    running_barn.stop()

    states = running_barn.capture([3] * 36, clock_error=-timedelta(hours=3))
    assert set(states[:18]) == {STATES[2]} and states[-1] == STATES[3], "the override has 3 hours left"
    assert barn.lines[:36] == stored_lines and [line["event"] for line in barn.lines[36:] if line["event"]] == [
        "advance"
    ]
    assert not any(line["clock_changed"] for line in barn.lines[36:])
    assert barn.status["frames"] == {"used": 35 + 36, "dark": 1}
    assert sum(barn.status["hours_in_state"].values()) == pytest.approx(53 * STEP / timedelta(hours=1), abs=0.02)
    running_barn.stop()
    with closing(sqlite3.connect(barn.output_directory / "journal.sqlite")) as database:
        assert json.loads(database.execute("SELECT state FROM cure").fetchone()[0])["format_version"] == 2


def test_a_state_with_a_missing_key_is_an_error(barn):
    write_frames(barn.left, [3])
    barn.watch()
    with closing(sqlite3.connect(barn.output_directory / "journal.sqlite")) as database, database:
        database.execute("UPDATE cure SET state = json_remove(state, '$.tracker.operator_state')")
    status, _, messages = barn.try_watch()
    assert status == 1 and "invalid state" in messages and "operator_state" in messages
