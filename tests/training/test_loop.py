"""Training in subprocesses: killed, out of disk space, and sharded over devices and hosts."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from leaf_jax.runs.directory import load_run, read_metrics
from tests import tiny


def start_training(image_directory, output_directory, epochs, **options):
    environment = os.environ | options.pop("env", {})
    command = [sys.executable, tiny.__file__, image_directory, output_directory, str(epochs)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def wait_for_exit(process, expected_status=0):
    stderr = process.communicate(timeout=600)[1]
    assert process.returncode == expected_status, stderr
    return stderr


def wait_for_an_epoch(process):
    next((line for line in process.stderr if line.startswith("epoch")), None)


def read_losses(run):
    return [(epoch["loss"], epoch["validation_loss"]) for epoch in read_metrics(run)["training"]["history"]]


def test_two_devices_give_the_losses_of_one(image_directory, trained_run, tmp_path):
    wait_for_exit(start_training(image_directory, tmp_path, tiny.RECIPE.epochs, env={"JAX_NUM_CPU_DEVICES": "2"}))
    np.testing.assert_allclose(read_losses(tmp_path), read_losses(trained_run.folder), rtol=0.02)


@pytest.mark.slow
def test_two_hosts_give_the_losses_of_one(image_directory, trained_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    hosts = [
        start_training(image_directory, tmp_path / rank, tiny.RECIPE.epochs, env=cluster | {"JAX_PROCESS_ID": rank})
        for rank in "01"
    ]
    for host in hosts:
        wait_for_exit(host)
    np.testing.assert_allclose(read_losses(tmp_path / "0"), read_losses(trained_run.folder), rtol=0.02)
    assert not (tmp_path / "1").exists()


@pytest.mark.slow
def test_killed_at_random_it_ends_with_the_weights_of_an_uninterrupted_run(image_directory, tmp_path):
    wait_for_exit(start_training(image_directory, tmp_path / "reference", 30))
    rng = random.Random(0)
    for _ in range(5):
        with start_training(image_directory, tmp_path / "interrupted", 30) as process:
            wait_for_an_epoch(process)  # a save follows at once, and takes about as long as the next epoch
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
    wait_for_exit(start_training(image_directory, tmp_path / "interrupted", 30))
    np.testing.assert_equal(load_run(tmp_path / "interrupted").variables, load_run(tmp_path / "reference").variables)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_cleanly(image_directory, tmp_path):
    process = start_training(
        image_directory, tmp_path, 1000, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_for_an_epoch(process)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    stderr = wait_for_exit(process, 130)
    assert "Traceback" not in stderr and "Stopped." in stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="mounts a small file system")
def test_a_full_disk_is_reported_and_the_run_resumes_once_there_is_space(image_directory, trained_run, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32k", "tmpfs", tmp_path], check=True)
    try:
        stderr = wait_for_exit(start_training(image_directory, tmp_path / "run", tiny.RECIPE.epochs), 1)
        assert "Traceback" not in stderr and "space" in stderr.splitlines()[-1]
        subprocess.run(["mount", "-o", "remount,size=8m", tmp_path], check=True)
        wait_for_exit(start_training(image_directory, tmp_path / "run", tiny.RECIPE.epochs))
        np.testing.assert_equal(load_run(tmp_path / "run").variables, trained_run.variables)
    finally:
        subprocess.run(["umount", tmp_path], check=True)
