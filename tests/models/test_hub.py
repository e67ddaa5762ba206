import socket
import threading
import time
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from leaf_jax.errors import LeafError
from leaf_jax.models import hub
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.hub import PINNED_REVISIONS, fetch_hub_file

REPOSITORY = "timm/resnet18.a1_in1k"
PINNED_REVISION, NEWER_REVISION = PINNED_REVISIONS[REPOSITORY], "f" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves /OWNER/NAME/resolve/REVISION/FILE. A file's content is its commit hash."""

    def do_HEAD(self):
        self.server.request_paths.append(self.path)
        commit = self.server.commits.get(self.path.split("/")[-2], "")
        self.send_response(200 if commit else self.server.error_status)
        if commit:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", sha256(f"{commit}{self.path}".encode()).hexdigest())
        self.send_header("Content-Length", str(len(commit)))
        self.end_headers()
        return commit

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def set_endpoint(monkeypatch, tmp_path):
    """Point the client at a loopback port, as HF_ENDPOINT does on import."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def set_port(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    return set_port


@pytest.fixture
def server(set_endpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commits, server.error_status, server.request_paths = {"main": NEWER_REVISION}, 404, []
        set_endpoint(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch_commit():
    return fetch_hub_file(REPOSITORY, "model.safetensors").read_text()


def assert_fails_quickly(cause):
    start = time.monotonic()
    with pytest.raises(LeafError, match=rf"127\.0\.0\.1.*{cause}.*HF_ENDPOINT"):
        fetch_commit()
    assert time.monotonic() - start < 5


def test_the_pinned_revision_is_downloaded_once(server):
    server.commits[PINNED_REVISION] = PINNED_REVISION
    assert fetch_commit() == PINNED_REVISION
    assert all(f"/resolve/{PINNED_REVISION}/" in path for path in server.request_paths)
    server.request_paths.clear()
    assert fetch_commit() == PINNED_REVISION
    assert not server.request_paths


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_with_only_main_is_used_and_its_files_work_offline(status, server, set_endpoint, caplog):
    server.error_status = status
    assert fetch_commit() == NEWER_REVISION
    assert f"{PINNED_REVISION} is unavailable" in caplog.text
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        set_endpoint(closed_port.getsockname()[1])
        assert fetch_commit() == NEWER_REVISION


@pytest.mark.parametrize("status", [404, 429, 503])
def test_an_http_error_is_not_retried(status, server):
    server.commits, server.error_status = {}, status
    assert_fails_quickly(f"HTTP {status}")


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "silent"])
def test_an_unreachable_hub_fails_quickly(is_listening, set_endpoint, monkeypatch):
    monkeypatch.setattr(hub, "PROBE_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if is_listening:
            port.listen()
        set_endpoint(port.getsockname()[1])
        assert_fails_quickly("(Timeout|Connect)")


def test_each_pin_names_a_backbones_weights():
    assert PINNED_REVISIONS.keys() <= {backbone.weights for backbone in BACKBONES.values()}
