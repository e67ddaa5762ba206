"""Infer which images must stay in one split: duplicates, Roboflow siblings, bursts, time-lapses and cures."""

import re
from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime
from itertools import pairwise, product

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from leaf_jax.data.manifest import Manifest, format_relative_path

Pairs = Int[np.ndarray, "pairs 2"]
Seconds = Float[np.ndarray, " frames"]  # sorted capture times

NO_PAIRS = np.empty((0, 2), int)
ROBOFLOW_NAME = re.compile(r"(.+?)[._-]rf[._-][0-9A-Za-z]{20,}")  # NAME.rf.HASH; a second upload changes the dots
HOUR = 3600
BURST_SECONDS = 2
MIN_LAPSE_FRAMES = 10
MIN_LAPSE_SECONDS = 30  # a person with a phone can keep a shorter regular interval
MIN_LAPSE_MINUTES = 5
MAX_RELATIVE_JITTER = 0.03  # of a regular gap, from the median gap
MAX_JITTER_SECONDS = 600  # excludes a visit every other day at about the same hour
MIN_REGULAR_FRACTION = 0.7  # of the gaps of a time-lapse
MAX_CAMERAS = 4  # whose frames may be interleaved in one directory


def find_connected_components(count: int, pairs: Pairs | Sequence[tuple[int, int]]) -> Int[np.ndarray, " count"]:
    """Return the connected component of each of `count` nodes, in the graph whose edges are `pairs`."""
    edges = np.array(pairs, int).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges), bool), (edges[:, 0], edges[:, 1])), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def link_equal_keys(keys: Iterable[Hashable]) -> Pairs:
    """Return (index of the first equal key, own index) for each of `keys`. A first occurrence links to itself."""
    first: dict[Hashable, int] = {}
    return np.array([(first.setdefault(key, index), index) for index, key in enumerate(keys)], int).reshape(-1, 2)


def find_groups(manifest: Manifest, duplicates: Pairs = NO_PAIRS) -> list[str]:
    """Give every image a group. Declared groups are kept and never merged.

    Args:
        manifest: The images.
        duplicates: Pairs of record indices that show the same content.

    Returns:
        The group of each record. An inferred group is named for the path of its first image.
    """
    records = manifest.records
    links = [(i, j) for i, j in duplicates.tolist() if not (records[i].group and records[j].group)]
    links += _find_sibling_links(manifest) + _find_time_links(manifest)
    component_ids = find_connected_components(len(records), links).tolist()
    names: dict[int, str] = {}
    for record, component in sorted(zip(records, component_ids, strict=True), key=lambda pair: not pair[0].group):
        if component not in names:  # a declared name is sorted first
            names[component] = record.group or format_relative_path(record.path, manifest.root)
    return [record.group or names[component] for record, component in zip(records, component_ids, strict=True)]


def _find_sibling_links(manifest: Manifest) -> list[tuple[int, int]]:
    """Link Roboflow's augmented samples of one source. The label is in the key, since names repeat across classes."""
    first: dict[tuple[str, str], int] = {}
    return [
        (first.setdefault((match[1], record.label), index), index)
        for index, record in enumerate(manifest.records)
        if not record.group and (match := ROBOFLOW_NAME.match(record.path.stem))
    ]


def _find_time_links(manifest: Manifest) -> list[tuple[int, int]]:
    """Link consecutive images of one burst, time-lapse or cure, among those with no declared group."""
    timed = sorted(
        ((record.time - datetime(2000, 1, 1)).total_seconds(), index)
        for index, record in enumerate(manifest.records)
        if record.time and not record.group
    )
    if len(timed) < 2:
        return []
    seconds, indices = np.array([time for time, _ in timed]), np.array([index for _, index in timed])
    gaps, targets = np.diff(seconds), manifest.get_targets()[indices]
    has_time_of_day = seconds[1:] % (24 * HOUR) > 0  # a date alone cannot identify a burst
    is_linked = (gaps <= BURST_SECONDS) & (np.diff(targets) == 0) & has_time_of_day
    if manifest.ordered:
        is_linked |= _find_gaps_within_cures(seconds, targets)
    elif has_time_of_day.any():
        is_linked |= _find_gaps_within_lapses(seconds)
    return list(zip(indices[:-1][is_linked].tolist(), indices[1:][is_linked].tolist(), strict=True))


def _find_gaps_within_cures(seconds: Seconds, states: Int[np.ndarray, " frames"]) -> np.ndarray:
    """A cure ends at a long gap followed by an earlier state. Any other gap of up to 3 days is a power cut."""
    gaps = np.diff(seconds)
    interval = _estimate_interval(seconds) or float(np.median(gaps))
    is_restart = (np.diff(states) < 0) & (gaps > max(3 * interval, HOUR))
    return ~is_restart & (gaps <= max(6 * interval, 72 * HOUR))


def _find_gaps_within_lapses(seconds: Seconds) -> np.ndarray:
    """A time-lapse is a sequence of images at a regular interval, between long gaps."""
    gaps = np.diff(seconds)
    max_gap = max(6 * (_estimate_interval(seconds) or 0), 6 * HOUR)
    is_linked = np.zeros(len(gaps), bool)
    for start, end in pairwise([0, *(np.flatnonzero(gaps > max_gap) + 1), len(seconds)]):
        is_linked[start : end - 1] = bool(_estimate_interval(seconds[start:end]))
    return is_linked


def _estimate_interval(seconds: Seconds) -> float | None:
    """The regular capture interval, if there is one. With n cameras it separates every nth frame."""
    # If a spreadsheet has truncated the times to the minute, continuous manual capture appears regular.
    min_interval = MIN_LAPSE_SECONDS if (seconds % 60).any() else MIN_LAPSE_MINUTES * 60
    for times, camera_count in product((np.unique(seconds), seconds), range(1, MAX_CAMERAS + 1)):
        if len(times) >= MIN_LAPSE_FRAMES * camera_count:
            gaps = times[camera_count:] - times[:-camera_count]
            interval = float(np.median(gaps))
            is_regular = np.abs(gaps - interval) <= min(MAX_RELATIVE_JITTER * interval, MAX_JITTER_SECONDS)
            if interval >= min_interval and is_regular.mean() >= MIN_REGULAR_FRACTION:
                return interval
    return None
