import os
from pathlib import Path

import pytest
from hypothesis import settings

import leaf_jax  # noqa: F401  (disables telemetry before a test module imports onnxruntime)

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEAF_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Real images and the PyTorch baselines, which live beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the real images and baselines in ../shared")
    return directory


@pytest.fixture(scope="session")
def peer_python():
    if "LEAF_JAX_PEER_PYTHON" not in os.environ:
        pytest.skip("set LEAF_JAX_PEER_PYTHON to a Python that has torch, torchvision and timm")
    return os.environ["LEAF_JAX_PEER_PYTHON"]
