"""A controller's Python: only what requirements.txt lists, on an emulated CPU with no AVX.

Import the fixture by name: `from tests.bare import bare_python  # noqa: F401`. Tests that use it are `slow`.
"""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from leaf_jax.export.bundle import list_requirements


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """A function that runs that Python with some arguments, checks that it succeeds, and returns what it printed."""
    qemu = shutil.which("qemu-x86_64")
    if qemu is None or platform.machine() != "x86_64":
        pytest.skip("needs qemu-x86_64 (Debian's qemu-user) on an x86-64 machine")
    directory = tmp_path_factory.mktemp("bare")
    python = directory / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *list_requirements()], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}

    def run_python(*arguments):
        command = [qemu, "-cpu", "Snowridge", python, "-I", *arguments]  # the core of Intel's N5095
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_python
