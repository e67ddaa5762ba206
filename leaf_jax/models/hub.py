"""Files from the Hugging Face Hub: cached first, at a pinned revision, and failing quickly without a connection."""

import logging
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)

PROBE_FILE = "config.json"  # small, so a caching mirror responds quickly
PROBE_TIMEOUT_SECONDS = 10
DEFAULT_REVISION = "main"
# The commits that the hub reported for the weights that have been downloaded. Other names follow DEFAULT_REVISION.
PINNED_REVISIONS = {
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}


def fetch_hub_file(repository: str, filename: str) -> Path:
    """Return a file of a hub repository, downloading it unless it is cached.

    Where the pinned revision is unavailable, as on a mirror that serves only `main`, `main` is used with a warning.

    Args:
        repository: The hub name, such as `timm/resnet18.a1_in1k`.
        filename: The file's path in the repository.

    Returns:
        The file's path in Hugging Face's cache.

    Raises:
        LeafError: The file is not cached and cannot be downloaded.
    """
    pinned_revision = PINNED_REVISIONS.get(repository, DEFAULT_REVISION)
    failure: Exception | None = None
    for revision in dict.fromkeys([pinned_revision, DEFAULT_REVISION]):
        path = try_to_load_from_cache(repository, filename, revision=revision)
        if not isinstance(path, str) and (failure is None or isinstance(failure, HfHubHTTPError)):
            try:
                path = _download_file(repository, filename, revision)
            except Exception as error:  # the hub's errors and its HTTP client's share no base class
                failure = error
        if isinstance(path, str):
            if revision != pinned_revision:
                logger.warning("%s@%s is unavailable: using %s of main.", repository, pinned_revision, filename)
            return Path(path)
    cause = f"HTTP {failure.response.status_code}" if isinstance(failure, HfHubHTTPError) else type(failure).__name__
    raise LeafError(
        f"its {filename} could not be downloaded from {constants.ENDPOINT} ({cause}). "
        "Check the name and the connection, or set HF_ENDPOINT to a mirror's URL."
    ) from failure


def _download_file(repository: str, filename: str, revision: str) -> str:
    _probe_hub(hf_hub_url(repository, PROBE_FILE, revision=revision))
    return hf_hub_download(repository, filename, revision=revision)


def _probe_hub(url: str) -> None:
    """Send one request, since `hf_hub_download` retries an unreachable hub for minutes.

    The thread bounds the total time: the client's timeout applies to each operation, and not to DNS look-ups.
    """
    outcome: Future[object] = Future()

    def send_request() -> None:
        try:
            outcome.set_result(get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_SECONDS))
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=send_request, daemon=True).start()
    outcome.result(PROBE_TIMEOUT_SECONDS)
