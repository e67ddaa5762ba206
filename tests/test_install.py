"""Installed as a new user would: into a new environment, away from the checkout, beside Hugging Face's `datasets`."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COEXISTENCE_SCRIPT = """
import datasets, leaf_jax.datasets, leaf_jax.export, tensorflow_datasets as tfds
assert datasets.Dataset.from_dict({"leaf": [1, 2]}).num_rows == 2
assert all(map(tfds.builder_cls, ("tobacco_maturity", "tobacco_curing", "plant_seedlings_v2")))
print(len(tfds.load("tobacco_maturity/demo", split="all")), leaf_jax.__file__)
"""


def run_command(*arguments, cwd=None):
    result = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The new environment's directory of programs."""
    directory = tmp_path_factory.mktemp("environment")
    run_command(sys.executable, "-m", "venv", directory)
    yield Path(sysconfig.get_path("scripts", "venv", {"base": str(directory)}))
    shutil.rmtree(directory)  # gigabytes


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_committed_package_does_the_main_job(source, scripts, tmp_path, monkeypatch):
    pip, requirement = (scripts / "python", "-m", "pip", "--quiet"), f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement)
        (requirement,) = tmp_path.glob("*.whl")
    run_command(*pip, "uninstall", "--yes", "leaf-jax")
    run_command(*pip, "install", "--no-compile", requirement, "datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))

    run_command(
        scripts / "python", "-m", "experiments.maturity", "--size", "32", "--epochs", "2", "--out", "run", cwd=tmp_path
    )
    image = "run/export/test_picture.png"
    prediction = json.loads(run_command(scripts / "leaf-jax", "predict", "run", image, "--json", cwd=tmp_path))
    bundled = run_command(scripts / "python", "run/export/barn.pyz", "predict", image, "--json", cwd=tmp_path)
    assert json.loads(bundled) == prediction
    count, location = (
        run_command(scripts / "python", "-c", COEXISTENCE_SCRIPT, cwd=tmp_path)
        .strip()
        .splitlines()[-1]
        .split(maxsplit=1)
    )
    assert int(count) == 540 and Path(location).is_relative_to(scripts.parent)
