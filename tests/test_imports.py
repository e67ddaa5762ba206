"""What each entry point loads. import-linter checks the layers."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from leaf_jax.cli import COMMANDS

PACKAGE = Path(__file__).parents[1] / "leaf_jax"


def list_external_imports(paths):
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"leaf_jax"}


def list_loaded_modules(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(result.stderr.split())


def test_base_modules_need_only_the_standard_library():
    assert not list_external_imports(PACKAGE / f"{name}.py" for name in ("errors", "storage", "concurrency"))


def test_device_code_needs_only_the_controllers_packages():
    packages = list_external_imports((PACKAGE / "device").rglob("*.py"))
    assert packages <= {"numpy", "PIL", "onnxruntime", "pillow_heif", "ai_edge_litert"}


def test_the_pipeline_imports_no_tensorflow():
    assert not {"tensorflow", "tensorflow_datasets"} & list_loaded_modules("import leaf_jax.pipeline")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    loaded = list_loaded_modules(f"from leaf_jax.cli import main; main(['{command}', '--help'])")
    assert not {"jax", "tensorflow", "sklearn", "cv2", "matplotlib"} & loaded


def test_an_experiments_help_imports_nothing_heavy():
    loaded = list_loaded_modules("from experiments.curing import *; main(CURING, None, ['--help'])")
    assert not {"jax", "numpy"} & loaded
