"""Which images an earlier run or an exported model has already used, whatever they are now called or saved as."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from leaf_jax.data.duplicates.content_hash import HASH_BYTES, add_content_hashes, match_hashes, parse_hashes
from leaf_jax.data.manifest import SPLITS, ImageRecord, Split
from leaf_jax.device.model_info import ModelInfo, pack_digests


def find_earlier_splits(records: Sequence[ImageRecord], known: Sequence[ImageRecord]) -> list[Split | None]:
    """Look up images among those of earlier runs.

    Args:
        records: The images to look up, with digests and content hashes.
        known: The records of the earlier runs.

    Returns:
        The split that each image had, or `None`. One that was in several gets the first of train, validation and test.
    """
    known = [record for split in SPLITS for record in known if record.split == split]
    by_digest = {record.digest: record.split for record in reversed(known)}
    matches = match_hashes(*(parse_hashes([r.content_hash for r in subset]) for subset in (records, known)))
    # A run of format 1 has no content hashes. Where its files have since been moved and edited, only names remain.
    digests = {record.digest for record in records}
    name_counts = Counter(record.path.parts[-2:] for record in known)
    by_name = {
        record.path.parts[-2:]: record.split
        for record in known
        if not record.content_hash and record.digest not in digests and name_counts[record.path.parts[-2:]] == 1
    }
    return [
        by_digest.get(record.digest) or (known[match].split if match >= 0 else by_name.get(record.path.parts[-2:]))
        for record, match in zip(records, matches, strict=True)
    ]


def record_seen_images(info: ModelInfo, records: Sequence[ImageRecord]) -> ModelInfo:
    """Return `info` with `records` as the images that the model was trained or validated on."""
    records = add_content_hashes(records)
    hashes = bytes.fromhex("".join(sorted({record.content_hash for record in records})))
    digests = pack_digests(record.digest for record in records if not record.content_hash)
    return replace(info, seen=digests, seen_content=base64.b64encode(hashes).decode())


def find_seen_images(info: ModelInfo, records: Sequence[ImageRecord]) -> Bool[np.ndarray, " images"]:
    """Return whether the model of `info` was trained or validated on each of `records`, which need their digests."""
    is_seen = np.array([info.has_seen(record.digest) for record in records], bool)
    if not info.seen_content:
        return is_seen
    known = np.frombuffer(base64.b64decode(info.seen_content), np.int8).reshape(-1, HASH_BYTES)
    return is_seen | (match_hashes(parse_hashes([r.content_hash for r in add_content_hashes(records)]), known) >= 0)
