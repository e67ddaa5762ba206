"""Recognize an image by its pixels: after a change of metadata, recompression, resizing, mirroring or a quarter turn.

A binary perceptual hash cannot separate objects on one backdrop. This one keeps 15 DCT coefficients at nearly full
precision instead: re-saving barely moves them, and shifting an outline by a pixel does. It is stored in runs and in
exported models, so any change to it needs a new format version.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy.spatial import KDTree

from leaf_jax.data.cache import map_with_progress
from leaf_jax.data.manifest import ImageRecord
from leaf_jax.device.photo import ImageError, open_image

Hashes = Int[np.ndarray, "images 16"]  # int8: the direction of the coefficients, then their log magnitude
Vectors = Float[np.ndarray, "images 15"]

HASH_BYTES = 16
ANALYSIS_SIZE = 224  # the longest edge in pixels at which content is compared, whatever the training size
THUMBNAIL_SIZE = 56
FREQUENCIES = np.array([2, 3, 5, 8])  # half-cycles across the image
MAGNITUDE_STEPS = 16  # per factor of e
MIN_MAGNITUDE = 0.02  # gray levels; a blank image has no hash
NOISE_MAGNITUDE = 2.0  # compression error grows with the magnitude plus this
# The radius of a match, relative to that sum. It is a fraction of the distance to the nearest other known image, so
# that it is small among images that are similar.
MIN_RADIUS, MAX_RADIUS, NEIGHBOUR_FRACTION = 0.024, 0.15, 0.3
MAX_RADIUS_OF_MAGNITUDE = 0.3  # without it, all featureless images would match
REORIENTED_RADIUS_SCALE = 0.7  # seven more chances of a coincidence need a smaller radius
MAX_CANDIDATE_DISTANCE, CANDIDATE_NEIGHBOUR_RANK = 0.2, 9

# The eight symmetries of a square, as maps from an image to its copy in fractions of the width and height.
ORIENTATIONS = np.array(
    [
        np.array([[1 - 2 * flip_x, 0, flip_x], [0, 1 - 2 * flip_y, flip_y]])[:: 1 - 2 * transpose]
        for transpose in (0, 1)
        for flip_y in (0, 1)
        for flip_x in (0, 1)
    ],
    float,
)
_BASIS = (
    np.cos(np.pi * np.outer(FREQUENCIES, np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE) * 2**0.5 / THUMBNAIL_SIZE
)


def read_analysis_image(path: Path) -> UInt8[np.ndarray, "height width 3"]:
    """Read the uncalibrated pixels of `path`, in their own aspect ratio, at the size of all content comparisons."""
    return np.array(open_image(path, ANALYSIS_SIZE))


def compute_content_hash(image: UInt8[np.ndarray, "height width 3"]) -> Int[np.ndarray, " 16"]:
    """Hash `image`, from `read_analysis_image`. A blank one gives zeros, which match nothing."""
    shape = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    luma = cv2.resize(cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY), shape, interpolation=cv2.INTER_AREA)
    # The square root reduces the weight of a bright backdrop. Transposition maps the first 15 onto themselves.
    coefficients = (_BASIS @ (22 * np.sqrt(luma + 16)) @ _BASIS.T).ravel()[: HASH_BYTES - 1]
    if np.linalg.norm(coefficients) < MIN_MAGNITUDE:
        return np.zeros(HASH_BYTES, np.int8)
    exponent = np.ceil(MAGNITUDE_STEPS * np.log(np.abs(coefficients).max()))
    return np.append(127 * coefficients / np.exp(exponent / MAGNITUDE_STEPS), exponent).round().astype(np.int8)


def format_hash(content_hash: np.ndarray) -> str:
    """Convert `content_hash` to the hex of `ImageRecord.content_hash`, which is empty for a blank image."""
    return content_hash.tobytes().hex() if content_hash.any() else ""


def parse_hashes(texts: Sequence[str]) -> Hashes:
    """Convert `texts`, which are values of `ImageRecord.content_hash`, to an array, with zeros for the empty ones."""
    data = bytes.fromhex("".join(text or "00" * HASH_BYTES for text in texts))
    return np.frombuffer(data, np.int8).reshape(-1, HASH_BYTES)


def add_content_hashes(records: Sequence[ImageRecord]) -> tuple[ImageRecord, ...]:
    """Hash the file of each record in `records` that has no content hash. A missing file gets none."""

    def add_hash(record: ImageRecord) -> ImageRecord:
        if record.content_hash:
            return record
        try:
            return replace(record, content_hash=format_hash(compute_content_hash(read_analysis_image(record.path))))
        except ImageError:
            return record

    return tuple(map_with_progress(add_hash, records))


def _decode_hashes(hashes: Hashes) -> Vectors:
    return hashes[:, :-1] / 127 * np.exp(hashes[:, -1:] / MAGNITUDE_STEPS)


def _reorient_vectors(vectors: Vectors, orientation: np.ndarray) -> Vectors:
    """The coefficients of the images that `orientation` makes. Mirroring negates the odd frequencies."""
    matrices = np.pad(vectors, ((0, 0), (0, 1))).reshape(-1, len(FREQUENCIES), len(FREQUENCIES))
    x_sign, y_sign = orientation[:, :2].sum(0)
    matrices = matrices * np.outer(y_sign**FREQUENCIES, x_sign**FREQUENCIES)
    return (matrices if orientation[0, 0] else matrices.mT).reshape(len(vectors), HASH_BYTES)[:, :-1]


def match_hashes(hashes: Hashes, known: Hashes) -> Int[np.ndarray, " images"]:
    """Find re-saved duplicates of known images.

    Args:
        hashes: Of the images to look up.
        known: Of the known images.

    Returns:
        For each of `hashes`, the index of its match in `known`, or -1. Of equal known hashes, the first is given.
    """
    matches = np.full(len(hashes), -1)
    indices = np.unique(known, axis=0, return_index=True)[1]
    indices = indices[known[indices].any(1)]
    if not len(indices):
        return matches
    vectors, queries = _decode_hashes(known[indices]), _decode_hashes(hashes)
    tree, magnitudes = KDTree(vectors), np.linalg.norm(vectors, axis=1)
    scales = magnitudes + NOISE_MAGNITUDE
    spacings = tree.query(vectors, [2], eps=1)[0][:, 0]
    radii = np.clip(NEIGHBOUR_FRACTION * spacings, MIN_RADIUS * scales, MAX_RADIUS * scales)
    radii = np.minimum(radii, MAX_RADIUS_OF_MAGNITUDE * magnitudes)
    for index, orientation in enumerate(ORIENTATIONS):
        pending = np.flatnonzero(matches < 0)
        distances, nearest = tree.query(_reorient_vectors(queries[pending], orientation), eps=1)
        is_match = distances <= radii[nearest] * (REORIENTED_RADIUS_SCALE if index else 1)
        matches[pending[is_match]] = indices[nearest[is_match]]
    return matches


def find_similar_hashes(hashes: Hashes) -> tuple[Int[np.ndarray, "pairs 2"], Float[np.ndarray, "pairs 2 3"]]:
    """Propose whole-frame duplicates, which may have too little texture for keypoints.

    Args:
        hashes: One for each image.

    Returns:
        At most one pair of indices for each image, and the member of `ORIENTATIONS` that maps the first to the second.
    """
    indices = np.flatnonzero(hashes.any(1))
    vectors = _decode_hashes(hashes[indices])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)  # brightness no longer matters
    tree, own_indices = KDTree(vectors), np.arange(len(indices))
    best_distances = np.full(len(indices), np.inf)
    partners, orientations = own_indices.copy(), np.zeros_like(own_indices)
    for index, orientation in enumerate(ORIENTATIONS):
        distances, nearest = tree.query(
            _reorient_vectors(vectors, orientation), 2, eps=3, distance_upper_bound=MAX_CANDIDATE_DISTANCE
        )
        column = (nearest[:, 0] == own_indices).astype(int)
        distances, nearest = distances[own_indices, column], nearest[own_indices, column]
        closer = distances < best_distances
        best_distances[closer], partners[closer], orientations[closer] = distances[closer], nearest[closer], index
    # Among images that are all similar, a neighbour is only worth verifying if it is much closer than the others.
    spacings = tree.query(vectors, [CANDIDATE_NEIGHBOUR_RANK], eps=3)[0][:, 0]
    found = best_distances < np.maximum(NEIGHBOUR_FRACTION * spacings, MIN_RADIUS)
    return indices[np.stack([own_indices, partners], 1)[found]], ORIENTATIONS[orientations[found]]
