"""Extract a zip archive of images into the cache."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile

from leaf_jax.data.cache import ensure_cached_directory
from leaf_jax.device.photo import compute_digest
from leaf_jax.errors import LeafError

MAX_GIGABYTES = 20


@contextmanager
def open_zip(path: Path) -> Iterator[ZipFile]:
    """Open the archive at `path`, and raise LeafError if it is corrupt or unsupported."""
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: encrypted or unsupported
        raise LeafError(f"{path} cannot be extracted ({error}). Download it again, or extract it manually.") from error


def extract_archive(path: Path) -> Path:
    """Extract the archive at `path` atomically, once per content, and return the directory."""
    with open_zip(path) as archive:
        members = archive.infolist()
        for member in members:
            name = PureWindowsPath(member.filename)  # parses both separators, and drive letters
            if name.anchor or ".." in name.parts:
                raise LeafError(f"{path} contains {member.filename!r}, a path outside the archive. Get another copy.")
        if sum(member.file_size for member in members) > MAX_GIGABYTES * 10**9:
            raise LeafError(f"{path} extracts to more than the limit of {MAX_GIGABYTES} GB. Extract it manually.")
        listing = repr([(member.filename, member.file_size, member.CRC) for member in members])
        return ensure_cached_directory("archives", compute_digest(listing.encode()), archive.extractall)
