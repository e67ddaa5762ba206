"""The manual's commands parse, its links resolve, and its API examples run."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from experiments import command
from experiments.benchmark import __main__ as benchmark
from leaf_jax import cli
from leaf_jax.device import commands as bundle_cli
from tests.manual import DOCS, PAGES, RELEASED_DOCS, extract_blocks, extract_commands
from tests.tiny import write_images


@pytest.mark.parametrize("line", extract_commands())
def test_a_documented_command_parses(line, monkeypatch):
    for module in (cli, command, benchmark, bundle_cli):
        monkeypatch.setattr(module, "run_with_error_handling", lambda _: "parsed")
    words = shlex.split(line, comments=True)
    if words[0] == "leaf-jax":
        assert cli.main(words[1:]) == "parsed"
    elif words[1] == "barn.pyz":
        assert bundle_cli.main(Path(), words[2:]) == "parsed"
    elif words[2] == "experiments.benchmark":
        assert benchmark.main(words[3:]) == "parsed"
    else:
        experiment = getattr(importlib.import_module(words[2]), words[2].split(".")[1].upper())
        assert command.main(experiment, None, words[3:]) == "parsed"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("directory", [DOCS, RELEASED_DOCS], ids=["current", "released"])
def test_the_api_examples_run(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos")
    shutil.copy(next(write_images(tmp_path / "new_photos", count=2, seed=1).rglob("*.png")), "leaf.jpg")
    exec("\n".join(extract_blocks(directory / "api.md", "python")), {})
    assert (tmp_path / "heat.png").exists() and (tmp_path / "runs" / "narrow" / "report.html").exists()
