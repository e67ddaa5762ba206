"""The runner as a process: killed, left running, and shipped as barn.pyz."""

import errno
import json
import os
import random
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from experiments.benchmark import barn as benchmark
from leaf_jax.export.bundle import write_bundle
from tests.bare import bare_python  # noqa: F401
from tests.toy_barn import STATES, run_cli, write_frames, write_model


@pytest.fixture
def bundle(barn):
    return write_bundle(barn.model, barn.model.parent)


@contextmanager
def start_process(*arguments):
    with subprocess.Popen([sys.executable, "-I", *arguments, "--json"], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("kill_count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_random_kills_leave_the_same_lines(barn, bundle, capsys, kill_count):
    rng = random.Random(0)
    cure = np.repeat(range(7), 144 if kill_count == 20 else 15).tolist()
    for camera in (barn.left, barn.right):
        write_frames(
            camera, [rng.choice([state] * 7 + [max(state - 1, 0), min(state + 1, 6), "dark"]) for state in cure]
        )
    _, expected, _ = run_cli(capsys, "watch", barn.model, barn.left, barn.right, "--once")
    for _ in range(kill_count):
        with start_process(bundle, "watch", barn.left, barn.right, "--out", barn.output_directory) as process:
            for _ in range(rng.randint(1, len(cure) // kill_count // 2)):
                assert process.stdout.readline()
            time.sleep(rng.random() / 200)
    assert barn.watch(), "the kills should have left frames unread"
    assert barn.lines == expected


@pytest.mark.parametrize("name", ["journal.sqlite", "journal.sqlite-wal"])
def test_a_journal_truncated_after_a_kill_gives_the_same_lines(barn, bundle, capsys, name):
    write_frames(barn.left, np.repeat(range(7), 15).tolist())
    _, expected, _ = run_cli(capsys, "watch", barn.model, barn.left, "--once")
    with start_process(bundle, "watch", barn.left, "--out", barn.output_directory) as process:
        for _ in range(30):
            assert process.stdout.readline()
    os.truncate(barn.output_directory / name, 0)
    barn.watch()
    assert barn.lines == expected


@pytest.mark.parametrize("lost_byte_count", [1, 40, None], ids=["newline", "half", "whole"])
def test_a_torn_line_is_completed(barn, lost_byte_count):
    write_frames(barn.left, [1, 1])
    lines, file = barn.watch(), barn.output_directory / "frames.jsonl"
    content = file.read_bytes()
    file.write_bytes(content[:-lost_byte_count] if lost_byte_count else content.splitlines(keepends=True)[0])
    assert barn.watch() == [] and barn.lines == lines


def test_the_lines_can_be_rotated_away(barn):
    write_frames(barn.left, [1, 1])
    barn.watch()
    (barn.output_directory / "frames.jsonl").unlink()
    write_frames(barn.left, [1], first_index=2)
    assert barn.watch() == barn.lines


def test_a_disk_error_is_not_taken_for_lines_rotated_away(barn, monkeypatch):
    def failing_stat(path, stat=os.stat, **options):
        if str(path).endswith("frames.jsonl"):
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        return stat(path, **options)

    write_frames(barn.left, [1, 1])
    earlier = barn.watch()
    write_frames(barn.left, [1], first_index=2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", failing_stat)
        assert barn.try_watch()[0] != 0
    assert earlier + barn.watch() == barn.lines and len(barn.lines) == 3


def test_a_running_watcher_reads_new_frames_and_reloads_the_model(barn, bundle):
    write_frames(barn.left, [1])
    with start_process(
        bundle, "watch", barn.model, barn.left, "--out", barn.output_directory, "--interval", "0.02"
    ) as process:
        assert json.loads(process.stdout.readline())["state"] == STATES[1]
        barn.model.write_bytes(b"half a model")
        write_frames(barn.left, [1], first_index=1)
        assert json.loads(process.stdout.readline())["state"] == STATES[1]
        write_model(barn.model, name="better")
        wait_until(
            lambda: (barn.output_directory / "status.json").exists() and barn.status["model"]["name"] == "better"
        )


def test_the_bundle_is_reproducible_and_contains_only_the_device_code(barn, bundle):
    expected = bundle.read_bytes()
    assert write_bundle(barn.model, bundle.parent).read_bytes() == expected
    with zipfile.ZipFile(bundle) as archive:
        others = {name for name in archive.namelist() if not name.startswith("leaf_jax/device/")}
    standard_library_only = {"leaf_jax/concurrency.py", "leaf_jax/errors.py", "leaf_jax/storage.py"}
    assert others - standard_library_only == {"__main__.py", "model.onnx", "leaf-barn@.service", "leaf_jax/__init__.py"}
    requirements = (bundle.parent / "requirements.txt").read_text(encoding="utf-8").split()
    assert [line.partition("<")[0].partition(">")[0] for line in requirements] == ["numpy", "onnxruntime", "pillow"]


def test_the_bundle_reports_missing_requirements(barn, bundle):
    process = subprocess.run([sys.executable, "-I", "-S", bundle, "watch", barn.left], capture_output=True, text=True)
    assert process.returncode == 1 and "requirements.txt" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.slow
def test_the_bundle_runs_bare_without_avx(barn, bundle, bare_python, capsys):  # noqa: F811
    write_frames(barn.left, np.repeat(range(7), 12).tolist())
    _, native, _ = run_cli(capsys, "watch", barn.model, barn.left, "--once")
    output = bare_python(bundle, "watch", barn.left, "--once", "--json", "--out", barn.output_directory)
    emulated = [json.loads(line) for line in output.splitlines()]
    assert emulated == [line | {"confidence": pytest.approx(line["confidence"], abs=1e-3)} for line in native]
    assert json.loads(bare_python(bundle, "predict", native[0]["path"], "--json"))["label"] == STATES[0]
    probe = "import importlib.util as u, numpy._core._multiarray_umath as n; "
    assert bare_python("-c", probe + "print(u.find_spec('jax'), n.__cpu_features__['AVX'])") == "None False\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_full_size_cures_fit_in_the_memory_of_one(tmp_path):
    cures = benchmark.replay_cures(write_model(tmp_path / "model.onnx", size=224), tmp_path)
    assert [cure.frames for cure in cures] == [1008] * 10
    assert cures[0].peak_megabytes < 150 and cures[-1].peak_megabytes < 1.03 * cures[0].peak_megabytes
