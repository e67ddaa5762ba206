import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from leaf_jax.ops.kernels import simd

SCRIPT = """
from simd import kernel

@kernel
def double_value(value):
    return 2 * value

print(double_value(21), double_value.stats.cache_path is not None)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="HOME does not locate the user's cache")
@pytest.mark.parametrize("is_writable", [False, True])
def test_kernels_compile_with_or_without_a_cache_directory(is_writable, tmp_path):
    shutil.copy(Path(simd.__file__), tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    if not is_writable:
        (tmp_path / "__pycache__").touch()  # unlike permissions, a file at this path also blocks root
    home = str(tmp_path / "__pycache__")
    environment = os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["42", str(is_writable)]
