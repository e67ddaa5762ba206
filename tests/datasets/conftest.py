import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from leaf_jax.datasets.plant_seedlings_v2.plant_seedlings_v2_dataset_builder import Builder as Seedlings


@pytest.fixture(autouse=True)
def block_network(monkeypatch, tmp_path):
    """Fail before any request to TFDS's bucket or to the seedlings' real URL."""

    def fail_request(*args, **kwargs):
        pytest.fail(f"attempted a network request: {args}")

    for function_name in ("gcs_dataset_info_files", "is_dataset_on_gcs", "gcs_listdir"):
        monkeypatch.setattr(gcs_utils, function_name, fail_request)
    monkeypatch.setattr(Seedlings, "URL", property(fail_request))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))  # TFDS reads the variable on import


@pytest.fixture
def served_archive(tmp_path, monkeypatch):
    """The file that a loopback server sends in place of the seedlings' archive."""
    (tmp_path / "site").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(Seedlings, "URL", f"http://127.0.0.1:{site.server_port}/NonsegmentedV2.zip")
        yield tmp_path / "site/NonsegmentedV2.zip"
        site.shutdown()
