"""Binary SIFT features, and the search for pairs of images that share them.

A descriptor is split into the part that mirroring preserves and the part that it negates, and each is hashed to 64 bits
by random hyperplanes. The code of a mirrored keypoint is then the same first word and the inverted second word, so one
search finds mirrored and plain copies.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

KEYPOINT_COUNT = 64
DETECTION_SIZE = 128  # pixels, as the square root of the area; OpenCV doubles it before detection
FEATURES = np.dtype(
    [
        ("count", np.uint8),
        ("points", np.float16, (KEYPOINT_COUNT, 2)),  # (x, y) as fractions of the width and height
        ("angles", np.uint8, KEYPOINT_COUNT),  # in 256ths of a turn
        ("codes", np.uint64, (KEYPOINT_COUNT, 2)),
    ]
)

SORT_COUNT = 16  # sort orders of the codes, each starting from another bit
SORT_WINDOW = 4  # neighbours compared in each order
MAX_VOTE_DISTANCE, MAX_MATCH_DISTANCE = 26, 30  # Hamming distances, of 128 bits
ANGLE_BIN = 32
EXCLUDED = -1  # the cluster of an image that is not searched
MIN_VOTES = 2
CANDIDATE_COUNT = 4  # per image, which keeps the cost linear in the number of images
MIN_INLIERS = 5
MAX_ZOOM = 3.0
MAX_ANISOTROPY = 3.5  # rotating a 16:9 image within its frame gives up to 3
INLIER_RADIUS = 0.025  # as a fraction of the image's size

_HYPERPLANES = np.random.default_rng(0).standard_normal((2, 128, 64)).astype(np.float32)

Transform = Float[np.ndarray, "2 3"]


def extract_features(image: UInt8[np.ndarray, "height width 3"]) -> np.ndarray:
    """Detect the strongest keypoints of an image.

    Args:
        image: RGB pixels, in the aspect ratio of the file.

    Returns:
        One `FEATURES` record.
    """
    gray: np.ndarray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    scale = min(1.0, DETECTION_SIZE / gray.size**0.5)
    width, height = (max(1, round(length * scale)) for length in gray.shape[::-1])
    gray = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)
    # Without contrast normalization, the strongest keypoints all lie on outlines and on the fill of rotated corners.
    sigma = gray.size**0.5 / 20
    detail = gray - cv2.GaussianBlur(gray, (0, 0), sigma)
    normalized = detail / np.sqrt(cv2.GaussianBlur(detail * detail, (0, 0), sigma) + 9)
    detector = cv2.SIFT.create(KEYPOINT_COUNT, contrastThreshold=0.025, sigma=1.5, enable_precise_upscale=True)
    keypoints, descriptors = detector.detectAndCompute(np.clip(128 + 48 * normalized, 0, 255).astype(np.uint8), None)
    features = np.zeros((), FEATURES)
    if count := min(len(keypoints), KEYPOINT_COUNT):
        features["count"] = count
        features["points"][:count] = (np.array([point.pt for point in keypoints[:count]]) + 0.5) / (width, height)
        features["angles"][:count] = [round(point.angle * 256 / 360) % 256 for point in keypoints[:count]]
        features["codes"][:count] = _hash_descriptors(descriptors[:count])
    return features


def _hash_descriptors(descriptors: Float[np.ndarray, "keypoints 128"]) -> np.ndarray:
    histograms = np.sqrt(descriptors).reshape(-1, 4, 4, 8)  # RootSIFT, by row, column and gradient direction
    histograms -= histograms.mean((1, 2), keepdims=True)
    histograms -= histograms.mean(3, keepdims=True)
    mirrored = np.roll(histograms[:, ::-1, :, ::-1], 1, axis=3)
    parts = np.stack([histograms + mirrored, histograms - mirrored]).reshape(2, -1, 128)
    return np.packbits(parts @ _HYPERPLANES > 0, axis=2).view(np.uint64)[..., 0].T


def _compute_distances(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hamming distances between codes: as they are, and with one of them mirrored."""
    preserved, negated = (np.bitwise_count(first[..., word] ^ second[..., word]) for word in range(2))
    return preserved + negated, preserved + (64 - negated)


def find_candidate_pairs(features: np.ndarray, clusters: Int[np.ndarray, " images"]) -> Int[np.ndarray, "pairs 2"]:
    """Propose a few likely duplicates of each image.

    Args:
        features: A `FEATURES` record for each image.
        clusters: Images with equal values are not paired, and those with `EXCLUDED` are skipped.

    Returns:
        Pairs of image indices, those with the most matching keypoints first.
    """
    image_count = len(features)
    counts = features["count"] * (clusters != EXCLUDED)
    valid = np.arange(KEYPOINT_COUNT) < counts[:, None]
    codes, angles = features["codes"][valid], features["angles"][valid]
    image_indices = np.arange(image_count, dtype=np.int32).repeat(counts)
    matches = np.sort(np.concatenate(list(_find_similar_codes(codes, image_indices, clusters))))
    matches = matches[np.diff(matches, prepend=-1) > 0]  # np.unique would hash, which is many times slower here
    first, second = np.divmod(matches, max(1, len(codes)))
    plain, mirrored = _compute_distances(codes[first], codes[second])
    is_mirrored = mirrored < plain
    # The matches of a true pair agree on the rotation. Two sets of bins keep a cluster from being cut at an edge.
    rotations = np.where(is_mirrored, angles[first] + angles[second], angles[first] - angles[second])
    pair_keys = image_indices[first].astype(np.int64) * image_count + image_indices[second]
    vote_keys = [
        pair_keys * 1024 + is_mirrored * 512 + 256 * (offset > 0) + (rotations + np.uint8(offset)) // ANGLE_BIN
        for offset in (0, ANGLE_BIN // 2)
    ]
    bins, votes = np.unique(np.concatenate(vote_keys), return_counts=True)
    ranked = bins[votes >= MIN_VOTES][np.argsort(-votes[votes >= MIN_VOTES], kind="stable")] // 1024
    ranked = ranked[np.sort(np.unique(ranked, return_index=True)[1])]
    pairs = np.stack(np.divmod(ranked, max(1, image_count)), 1)
    return pairs[_rank_occurrences(pairs.ravel()).reshape(-1, 2).min(1, initial=CANDIDATE_COUNT) < CANDIDATE_COUNT]


def _find_similar_codes(codes: np.ndarray, image_indices: np.ndarray, clusters: np.ndarray) -> Iterator[np.ndarray]:
    """Similar codes share a long prefix in some order of their bits, and so are adjacent once sorted by it."""
    for shift in range(0, 64, 64 // SORT_COUNT):
        order = np.argsort((codes[:, 0] << shift) | (codes[:, 0] >> (64 - shift)), kind="stable")
        ordered = codes[order]
        for step in range(1, SORT_WINDOW + 1):
            close = np.flatnonzero(
                np.minimum(*_compute_distances(ordered[:-step], ordered[step:])) <= MAX_VOTE_DISTANCE
            )
            first, second = np.sort([order[close], order[close + step]], axis=0)
            yield (first * len(codes) + second)[clusters[image_indices[first]] != clusters[image_indices[second]]]


def _rank_occurrences(values: np.ndarray) -> np.ndarray:
    """For each element, the number of equal elements before it."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty(len(values), int)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks


def estimate_transforms(first: np.ndarray, second: np.ndarray) -> list[Transform]:
    """Fit affine transforms to the keypoints that two images share, with RANSAC.

    Args:
        first: The `FEATURES` record of one image.
        second: That of the other.

    Returns:
        Up to two maps from `first` to `second`, mirrored or not, in fractions of each image's width and height.
    """
    if min(first["count"], second["count"]) < MIN_INLIERS:
        return []
    fits = []
    for distances in _compute_distances(first["codes"][: first["count"], None], second["codes"][: second["count"]]):
        nearest, indices = distances.argmin(1), np.arange(len(distances))
        matched = (distances.argmin(0)[nearest] == indices) & (distances.min(1) <= MAX_MATCH_DISTANCE)
        points = np.hstack([first["points"][indices[matched]], second["points"][nearest[matched]]])
        # SIFT may give one location several orientations, which are not independent evidence.
        points = np.unique(points.view(np.uint64)).view(np.float16).reshape(-1, 4).astype(np.float32)
        if len(points) >= MIN_INLIERS:
            source, target = points[:, :2].copy(), points[:, 2:].copy()
            transform, inliers = cv2.estimateAffine2D(source, target, None, cv2.RANSAC, INLIER_RADIUS, 200)
            if transform is not None and inliers.sum() >= MIN_INLIERS and _is_plausible(transform):
                fits.append((int(inliers.sum()), transform))
    return [transform for _, transform in sorted(fits, key=lambda fit: -fit[0])]


def _is_plausible(transform: Transform) -> bool:
    if not np.isfinite(transform).all():
        return False
    largest, smallest = np.linalg.svdvals(transform[:, :2])
    return bool(largest < MAX_ANISOTROPY * smallest and MAX_ZOOM**-2 < largest * smallest < MAX_ZOOM**2)
