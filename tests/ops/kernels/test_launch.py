import threading
import time

import jax
import numpy as np
import pytest

from leaf_jax.errors import run_with_error_handling
from leaf_jax.ops.kernels import launch


def run_on_two_images(kernel):
    images = np.repeat(np.float32([[0], [1]]), launch.VALUES_PER_THREAD, 1)
    jax.block_until_ready(jax.jit(lambda x: launch.launch_kernel(kernel, [(x.shape[1:], x.dtype)], [x]))(images))


def test_keyboard_interrupt_waits_for_kernel_threads_and_exits_cleanly(monkeypatch, capsys):
    monkeypatch.setattr(launch, "THREAD_COUNT", 2)
    written = threading.Event()

    def kernel(y, x):
        if x[0, 0] == 0:
            raise KeyboardInterrupt
        time.sleep(0.3)
        written.set()

    assert run_with_error_handling(lambda: run_on_two_images(kernel)) == 130
    assert written.is_set()
    assert capsys.readouterr().err == "Stopped.\n"


def test_other_kernel_exceptions_propagate():
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="ZeroDivisionError"):
        run_with_error_handling(lambda: run_on_two_images(lambda y, x: 1 / 0))
