import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leaf_jax.ops import mode


@pytest.mark.parametrize("features", [{"AVX2": True, "AVX512F": True}, {"AVX2": False}, {"ASIMD": True}])
def test_other_processors_use_default_compiler_options(monkeypatch, features):
    monkeypatch.setattr(mode, "cpu_features", features)
    assert mode.get_training_compiler_options() == {}


def test_avx2_weight_gradient_avoids_ynnpack_and_is_accurate_and_deterministic(monkeypatch):
    monkeypatch.setattr(mode, "cpu_features", {"AVX2": True, "AVX512F": False})
    inputs, gradients = np.random.default_rng(0).standard_normal((2, 50_000, 64), np.float32)
    product = jax.jit(lambda a, b: jnp.einsum("pi,po->io", a, b), compiler_options=mode.get_training_compiler_options())
    compiled = product.lower(inputs, gradients).compile()
    assert "ynn_fusion" not in compiled.as_text()
    np.testing.assert_allclose(compiled(inputs, gradients), inputs.T.astype(np.float64) @ gradients, atol=2e-3)
    assert len({np.asarray(compiled(inputs, gradients)).tobytes() for _ in range(20)}) == 1


def test_numpy_cpu_features_match_the_operating_system():
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        pytest.skip("needs /proc/cpuinfo")
    flags = cpuinfo.read_text().split()
    for feature, flag in {"AVX2": "avx2", "AVX512F": "avx512f", "AVX512BF16": "avx512_bf16"}.items():
        assert mode.cpu_features.get(feature, False) == (flag in flags), feature


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"numpy\._core", "ops/mode.py"),
        (r"xla_cpu_experimental", "ops/mode.py"),
        (r"llvmlite|numba\.core|_nrt\b", "ops/kernels/simd.py"),
        (r"jax\.experimental\.buffer_callback", "ops/kernels/launch.py"),
    ],
)
def test_each_private_api_is_confined_to_one_module(pattern, expected):
    root = Path(mode.__file__).parents[1]
    users = [path for path in root.rglob("*.py") if re.search(pattern, path.read_text(encoding="utf-8"))]
    assert users == [root / expected]
