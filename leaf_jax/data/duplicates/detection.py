"""Duplicate detection: equal files, and copies that were re-saved, rotated, cropped or mirrored.

Keypoints and content hashes propose a few candidates for each image, and registration verifies each one. All of it
reads the files at one fixed size and without calibration, so the result depends on the files alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import PIL
from scipy.cluster.hierarchy import DisjointSet

from leaf_jax.concurrency import map_in_threads
from leaf_jax.data.cache import READER_VERSION, map_with_progress, open_cache_entry
from leaf_jax.data.duplicates.content_hash import (
    HASH_BYTES,
    compute_content_hash,
    find_similar_hashes,
    format_hash,
    read_analysis_image,
)
from leaf_jax.data.duplicates.keypoints import (
    EXCLUDED,
    FEATURES,
    Transform,
    estimate_transforms,
    extract_features,
    find_candidate_pairs,
)
from leaf_jax.data.duplicates.registration import measure_similarity
from leaf_jax.data.grouping import NO_PAIRS, Pairs, find_groups, link_equal_keys
from leaf_jax.data.manifest import ImageRecord, Manifest
from leaf_jax.device.photo import compute_digest

DETECTOR_VERSION = 1  # increment when the same files would give other signatures or other duplicates
SIGNATURE = np.dtype([("content_hash", np.int8, HASH_BYTES), ("features", FEATURES)])
MIN_SIMILARITY = 0.8
# A match between declared groups removes an image from training, where any other only joins two groups. So it must
# show one exposure: one subject that was photographed twice in the same pose reaches nearly 0.9.
MIN_SIMILARITY_ACROSS_GROUPS = 0.92

_CACHE_KEY = f"{DETECTOR_VERSION} {READER_VERSION} {PIL.__version__} {cv2.__version__}"


@dataclass(frozen=True)
class Duplicates:
    """Pairs of record indices. They connect each set of duplicates, and need not list all its pairs."""

    exact: Pairs  # equal bytes
    near: Pairs  # the first of several equal files represents them all
    content_hashes: Sequence[str]

    @property
    def pairs(self) -> Pairs:
        """The exact and the near pairs."""
        return np.vstack([self.exact, self.near])


def find_exact_duplicates(records: Sequence[ImageRecord]) -> Pairs:
    """Pair each later file in `records` with the first one that has its digest."""
    pairs = link_equal_keys(record.digest for record in records)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def find_duplicates(manifest: Manifest) -> Duplicates:
    """Find the duplicates that matter to a split. Signatures and results are cached.

    Args:
        manifest: Readable images, with their digests.

    Returns:
        All exact duplicates, and the near duplicates that differ in group, predefined split or unordered class.
    """
    if not manifest.records:
        return Duplicates(NO_PAIRS, NO_PAIRS, [])
    records, exact = manifest.records, find_exact_duplicates(manifest.records)
    signatures = _load_signatures(manifest)
    keys = [
        (group, record.split, manifest.ordered or record.label)
        for group, record in zip(find_groups(manifest), records, strict=True)
    ]
    clusters = np.unique_inverse(link_equal_keys(keys)[:, 0]).inverse_indices  # one id per distinct key
    clusters[exact[:, 1]] = EXCLUDED
    inputs = [(record.digest, bool(record.group)) for record in records]
    cache_key = compute_digest(f"{_CACHE_KEY} {inputs} {clusters.tolist()}".encode())
    with open_cache_entry(f"duplicates {manifest.root}", np.dtype((np.int64, len(records))), 1) as entry:
        roots = None if entry.keys == [cache_key] else _find_components(records, signatures, clusters)
        roots = np.array(entry.update([(cache_key, roots)])[0])
    members = np.flatnonzero(roots != np.arange(len(records)))
    hashes = [format_hash(content_hash) for content_hash in np.array(signatures["content_hash"])]
    return Duplicates(exact, np.stack([roots[members], members], 1), hashes)


def _load_signatures(manifest: Manifest) -> np.ndarray:
    """A memory-mapped `SIGNATURE` for each image. Only those that the cache lacks are computed."""

    def compute_signature(record: ImageRecord) -> tuple[str, np.ndarray | None]:
        key = compute_digest(f"{_CACHE_KEY} {record.digest}".encode())
        if key in cached_keys:
            return key, None
        image = read_analysis_image(record.path)
        return key, np.array((compute_content_hash(image), extract_features(image)), SIGNATURE)

    with open_cache_entry(f"signatures {manifest.root}", SIGNATURE, len(manifest.records)) as entry:
        cached_keys = set(entry.keys)
        return entry.update(map_with_progress(compute_signature, manifest.records, "Detecting duplicates"))


def _find_components(records: Sequence[ImageRecord], signatures: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For each image, the lowest index among those that verified matches connect it to."""
    features, components = np.asarray(signatures["features"]), DisjointSet(range(len(records)))
    hashes = signatures["content_hash"] * (clusters != EXCLUDED)[:, None]
    read_image = lru_cache(maxsize=64)(lambda index: read_analysis_image(records[index].path))

    def list_candidates() -> Iterator[tuple[int, int, Transform | None]]:
        for first, second in find_candidate_pairs(features, clusters).tolist():
            yield first, second, None
        for (first, second), orientation in zip(*find_similar_hashes(hashes), strict=True):
            if clusters[first] != clusters[second]:
                yield int(first), int(second), orientation

    def verify_candidate(candidate: tuple[int, int, Transform | None]) -> tuple[int, int] | None:
        first, second, orientation = candidate
        transforms = estimate_transforms(features[first], features[second]) if orientation is None else [orientation]
        threshold = MIN_SIMILARITY_ACROSS_GROUPS if records[first].group and records[second].group else MIN_SIMILARITY
        similarities = (measure_similarity(read_image(first), read_image(second), warp) for warp in transforms)
        return (first, second) if any(similarity >= threshold for similarity in similarities) else None

    # Skipping connected pairs saves time and cannot change the components, whatever the order of the threads.
    pending = (candidate for candidate in list_candidates() if not components.connected(*candidate[:2]))
    for pair in filter(None, map_in_threads(verify_candidate, pending)):
        components.merge(*pair)
    return link_equal_keys(components[index] for index in range(len(records)))[:, 0]
