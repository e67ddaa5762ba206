"""The manual's commands and snippets, run as a reader would, on small synthetic images with the names that it uses.

The API page's snippets are run in test_docs.py, and the phone page's in tests/export. Benchmarks are only parsed.
"""

import os
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from experiments.studies.catalogue import select_studies
from experiments.studies.study import StudyRequest
from leaf_jax.data.synthetic import CHART_IMAGE_NAME, get_synthetic_directory
from tests.manual import DOCS, RELEASED_DOCS, extract_blocks, extract_commands
from tests.tiny import write_images

pytestmark = pytest.mark.slow


def shorten_command(arguments):
    """A later option overrides an earlier one."""
    if "watch" in arguments:
        return [*arguments, "--once"]
    if arguments[1] == "barn.pyz" or (arguments[0] == "leaf-jax" and arguments[1] != "train"):
        return arguments
    options = dict(pairwise(arguments))
    size = "64" if "--out" in options else "32"  # one epoch at 32 can magnify rounding past what an export allows
    arguments = [*arguments, "--size", size, "--epochs", "1"]
    for option in {"--seeds", "--folds"} & options.keys():
        arguments += [option, "2"]
    if "--study" in options:
        study = select_studies(
            options.get("--task", arguments[2].removeprefix("experiments.")), StudyRequest(options["--study"])
        )[0]
        arguments += ["--only", study.variants[0].name, "--weights", "none"]
    return arguments if "--out" in options else [*arguments, "--no-export"]


def run_command(directory, *arguments):
    environment = os.environ | {"TFDS_DATA_DIR": str(directory / "tfds")}
    program = shutil.which(arguments[0], path=Path(sys.executable).parent)
    result = subprocess.run([program, *arguments[1:]], cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory, curing_runs = tmp_path_factory.mktemp("workspace"), get_synthetic_directory("curing")
    for name in ("photos", "seedlings", "all_photos"):
        write_images(directory / name)
    for name in ("all_photos", "new_photos", "more_photos"):
        write_images(directory / name, count=2, seed=1)
    for name in ("cures", "ripening", "barn", "tfds/downloads/manual/tobacco_curing"):
        shutil.copytree(curing_runs, directory / name)
    for camera in ("left", "right"):
        shutil.copytree(curing_runs / "run_01", directory / "cameras" / camera)
    shutil.copy(curing_runs / "run_01" / CHART_IMAGE_NAME, directory / "card.jpg")
    shutil.copy(next((directory / "new_photos").rglob("*.png")), directory / "leaf.jpg")
    run_command(
        directory, *shorten_command(shlex.split("python -m experiments.maturity --data photos --out runs/mine"))
    )
    run_command(directory, *shorten_command(shlex.split("leaf-jax train photos --model tfsnet --out runs/baseline")))
    run_command(directory, *shorten_command(shlex.split("python -m experiments.curing --data cures --out runs/barn")))
    shutil.copy(directory / "runs/barn/export/barn.pyz", directory)
    return directory


@pytest.mark.parametrize("line", [line for line in extract_commands() if "experiments.benchmark" not in line])
def test_a_documented_command_runs(workspace, line):
    result = run_command(workspace, *shorten_command(shlex.split(line, comments=True)))
    assert result.stdout or "The report is" in result.stderr
    shutil.rmtree(workspace / "barn3", ignore_errors=True)  # or the next watcher would find nothing new


@pytest.mark.parametrize("page", ["models.md", "report.md", "studies.md", "tfds.md"])
@pytest.mark.parametrize("directory", [DOCS, RELEASED_DOCS], ids=["current", "released"])
def test_a_pages_snippets_run(workspace, directory, page):
    snippets = extract_blocks(directory / page, "python")
    assert snippets
    run_command(workspace, "python", "-c", "\n".join(snippets))


def test_the_example_backbone_trains_and_exports(workspace):
    register = "import leaf_jax.models.backbones as b; b.BACKBONES |= TINY"
    train = "import leaf_jax; leaf_jax.train('photos', 'runs/tiny', model='tiny+fpn', size=32, epochs=1)"
    run_command(
        workspace, "python", "-c", "\n".join([*extract_blocks(RELEASED_DOCS / "models.md", "python"), register, train])
    )
    assert (workspace / "runs/tiny/export/model.onnx").exists()
