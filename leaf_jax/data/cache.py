"""The cache of decoded images. Every start hashes each file again, so an edit never leaves stale pixels."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from leaf_jax.concurrency import map_in_threads
from leaf_jax.data.manifest import Dataset, ImageRecord, Manifest, format_relative_path
from leaf_jax.device.calibration import Calibration, find_calibration
from leaf_jax.device.photo import ImageError, compute_digest, decode_image, read_image_bytes
from leaf_jax.errors import LeafError
from leaf_jax.storage import read_versioned, write_directory_atomically, write_versioned

Calibrations = dict[Path, Calibration | None]  # by image directory

READER_VERSION = 2  # increment when the reader or a calibration would give other pixels for the same file
ENTRY_VERSION = 1
MAX_CACHE_BYTES = 20 * 10**9  # beyond this, the least recently used entries are evicted
KEYS_FILE = "rows.json"


def decode_images(
    manifest: Manifest, size: int, *, calibration: Calibration | None = None, correct_colour: bool = True
) -> Dataset:
    """Decode the images of a manifest, or load them from the cache.

    Args:
        manifest: The images to decode.
        size: The output width and height in pixels.
        calibration: Applied to every image. By default, each gets the nearest calibration.json above it.
        correct_colour: False disables calibration.

    Returns:
        The dataset, whose records have their digests.

    Raises:
        LeafError: Some images are unreadable. The message lists them all.
    """
    dataset, errors = decode_readable_images(manifest, size, calibration=calibration, correct_colour=correct_colour)
    if errors:
        details = "".join(f"\n  {error}" for error in errors)
        raise LeafError(f"{len(errors)} of {len(manifest.records)} images cannot be read:{details}")
    return dataset


def decode_readable_images(
    manifest: Manifest, size: int, *, calibration: Calibration | None = None, correct_colour: bool = True
) -> tuple[Dataset, list[ImageError]]:
    """Like `decode_images`, with the same arguments, but omit unreadable images and return their errors."""
    calibrations = find_calibrations(manifest, calibration, correct_colour)
    is_calibrated = any(calibrations.values())
    decoder_keys = {
        directory: f"{READER_VERSION} {PIL.__version__} {_serialize_calibration(found)}"
        for directory, found in calibrations.items()
    }
    records: list[ImageRecord] = []
    errors: list[ImageError] = []

    def decode_record(record: ImageRecord) -> tuple[ImageRecord, str, np.ndarray | None] | ImageError:
        try:
            data = read_image_bytes(record.path)
            record = replace(record, digest=compute_digest(data))
            key = compute_digest(f"{record.digest} {decoder_keys[record.path.parent]}".encode())
            if key in cached_keys:
                return record, key, None
            pixels = decode_image(data, size, record.path)
        except ImageError as error:
            return ImageError(error.name, error.cause)  # without the traceback, which references the file's bytes
        correction = calibrations[record.path.parent]
        return record, key, correction.apply(pixels) if correction else pixels

    def generate_rows() -> Iterator[tuple[str, np.ndarray | None]]:
        for result in map_with_progress(decode_record, manifest.records):
            if isinstance(result, ImageError):
                errors.append(result)
            else:
                records.append(result[0])
                yield result[1:]

    row_type = np.dtype((np.uint8, (size, size, 3)))
    with open_cache_entry(f"{manifest.root} {is_calibrated}", row_type, len(manifest.records)) as entry:
        cached_keys = set(entry.keys)
        images = entry.update(generate_rows())
    manifest = replace(manifest, records=tuple(records))
    return Dataset(manifest, images, compute_fingerprint(manifest, calibrations), is_calibrated), errors


def fingerprint_images(manifest: Manifest, *, correct_colour: bool = True) -> str:
    """Return the fingerprint that `decode_images` gives for the same arguments, at any size, without decoding."""
    calibrations = find_calibrations(manifest, correct_colour=correct_colour)
    records = map_with_progress(lambda r: replace(r, digest=compute_digest(read_image_bytes(r.path))), manifest.records)
    return compute_fingerprint(replace(manifest, records=tuple(records)), calibrations)


def find_calibrations(
    manifest: Manifest, fixed: Calibration | None = None, correct_colour: bool = True
) -> Calibrations:
    """Find the calibration of each image directory.

    Args:
        manifest: The images.
        fixed: Used for every directory, instead of the nearest calibration.json.
        correct_colour: False gives None for every directory.

    Raises:
        LeafError: Some directories have a calibration and others have none.
    """
    examples = {record.path.parent: record.path for record in manifest.records}
    if fixed or not correct_colour:
        return dict.fromkeys(examples, fixed if correct_colour else None)
    found = {directory: find_calibration(path) for directory, path in examples.items()}
    uncalibrated = [directory for directory, calibration in found.items() if calibration is None]
    if 0 < len(uncalibrated) < len(found):
        calibrated = next(directory for directory, calibration in found.items() if calibration)
        raise LeafError(
            f"Only some images have a calibration.json: those in {calibrated} do, and those in {uncalibrated[0]} do "
            "not. Run `leaf-jax calibrate` for every camera, or remove the calibrations."
        )
    return found


def compute_fingerprint(manifest: Manifest, calibrations: Calibrations) -> str:
    """Hash everything that a model or a split depends on. Runs store the result, so its value must never change.

    Args:
        manifest: The records, with their digests. Moving the root does not change the fingerprint.
        calibrations: From `find_calibrations`.
    """
    texts = {directory: _serialize_calibration(calibration) for directory, calibration in calibrations.items()}
    lines = (
        (format_relative_path(r.path, manifest.root), r.digest, r.label, r.group, r.time, r.split, texts[r.path.parent])
        for r in manifest.records
    )
    return compute_digest(repr((manifest.labels, [compute_digest(repr(line).encode()) for line in lines])).encode())


def _serialize_calibration(calibration: Calibration | None) -> str:
    """The text that stored fingerprints contain. It is independent of the names of the class and its fields."""
    if calibration is None:
        return "None"
    values = calibration.matrix, calibration.card, calibration.delta_e_before, calibration.delta_e_after
    return "Calibration(matrix={!r}, card={!r}, delta_e_before={!r}, delta_e_after={!r})".format(*values)


def map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str = "Reading images"
) -> Iterable[Result]:
    """Apply `function` to `items` on all cores, in order, with a progress bar titled `description` on a terminal."""
    console, results = Console(stderr=True), map_in_threads(function, items)
    if not console.is_terminal:
        return results
    return track(results, description, len(items), console=console, transient=True)


class CacheEntry:
    """A directory with one file of raw array rows, and the key of each row. A kill cannot corrupt it.

    The file is named for its keys and never modified, so a process that has mapped it is unaffected by an update.
    """

    def __init__(self, directory: Path, row_type: np.dtype) -> None:
        self.directory, self.row_type, self.row_bytes = directory, row_type, row_type.itemsize
        self.keys = self._read_keys()

    def update(self, rows: Iterable[tuple[str, np.ndarray | None]]) -> np.ndarray:
        """Store `rows` of (key, array) and memory-map the result. The array is None if the key is already stored."""
        partial = self.directory / "partial"
        keys, reused = [], []
        try:
            # Written, not mapped: a full disk is then an error rather than a SIGBUS, and memory stays flat.
            with partial.open("wb") as file:
                for index, (key, array) in enumerate(rows):
                    keys.append(key)
                    if array is None:
                        reused.append(index)
                    else:
                        file.seek(index * self.row_bytes)
                        file.write(array.tobytes())
                changed = keys != self.keys
                if changed and reused:
                    old_indices = {key: index for index, key in enumerate(self.keys)}
                    with self._get_data_path(self.keys).open("rb") as old_file:
                        for index in reused:
                            old_file.seek(old_indices[keys[index]] * self.row_bytes)
                            file.seek(index * self.row_bytes)
                            file.write(old_file.read(self.row_bytes))
                file.flush()
                os.fsync(file.fileno())
            if changed:
                if not self._is_complete(keys):  # Windows cannot replace a file that another process has mapped
                    partial.replace(self._get_data_path(keys))
                write_versioned(self.directory / KEYS_FILE, {"keys": keys}, ENTRY_VERSION)
                self.keys = keys
        finally:
            self._remove_stale_files()
        return np.memmap(self._get_data_path(keys), self.row_type, "r") if keys else np.empty(0, self.row_type)

    def _get_data_path(self, keys: list[str]) -> Path:
        return self.directory / f"{compute_digest(' '.join(keys).encode())}.rgb"

    def _is_complete(self, keys: list[str]) -> bool:
        return (path := self._get_data_path(keys)).exists() and path.stat().st_size == len(keys) * self.row_bytes

    def _read_keys(self) -> list[str]:
        with suppress(OSError, LeafError, KeyError, TypeError):  # a missing or damaged entry is rebuilt
            keys: list[str] = read_versioned(self.directory / KEYS_FILE, ENTRY_VERSION)["keys"]
            if self._is_complete(keys):
                return keys
        return []

    def _remove_stale_files(self) -> None:
        for path in set(self.directory.iterdir()) - {self.directory / KEYS_FILE, self._get_data_path(self.keys)}:
            with suppress(OSError):
                path.unlink()


@contextmanager
def open_cache_entry(name: str, row_type: np.dtype, row_count: int) -> Iterator[CacheEntry]:
    """Lock and open a cache entry. A second process waits for the lock, and then reuses the result.

    Args:
        name: Identifies the entry, together with `row_type`.
        row_type: The dtype of one row.
        row_count: The expected number of rows, for which space is freed.
    """
    cache_directory = get_cache_directory("photos")
    directory = cache_directory / compute_digest(f"{ENTRY_VERSION} {row_type} {name}".encode())
    byte_count = row_count * row_type.itemsize
    try:
        with _get_lock(directory):
            directory.mkdir(exist_ok=True)
            os.utime(directory)
            _evict_entries(cache_directory, MAX_CACHE_BYTES - byte_count, exempt=directory)
            yield CacheEntry(directory, row_type)
    except OSError as error:
        raise LeafError(
            f"Cannot write {byte_count / 1e6:,.0f} MB of decoded images to {cache_directory} ({error.strerror}). "
            "Free some space, or set LEAF_JAX_CACHE to another directory."
        ) from error


def _get_lock(directory: Path) -> FileLock:
    """Entries share 256 locks, so that lock files need never be removed and do not accumulate."""
    return FileLock(directory.with_name(f"{directory.name[:2]}.lock"))


def _evict_entries(cache_directory: Path, byte_budget: int, exempt: Path) -> None:
    entries = []
    for path in cache_directory.iterdir():
        if path != exempt and path.is_dir():
            with suppress(FileNotFoundError):  # another process is updating it
                entries.append((path.stat().st_mtime, sum(file.stat().st_size for file in path.iterdir()), path))
    for _, size, directory in sorted(entries, reverse=True):
        byte_budget -= size
        if byte_budget < 0:
            with suppress(Timeout), _get_lock(directory).acquire(blocking=False):
                shutil.rmtree(directory, ignore_errors=True)


def get_cache_directory(kind: str) -> Path:
    """Create and return the subdirectory `kind` of LEAF_JAX_CACHE, or else of the user's cache directory."""
    directory = Path(os.environ.get("LEAF_JAX_CACHE") or user_cache_path("leaf-jax")) / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def ensure_cached_directory(kind: str, name: str, write_files: Callable[[Path], None]) -> Path:
    """Return the cached directory `kind`/`name`, which `write_files` fills on first use. Concurrent calls are safe."""
    directory = get_cache_directory(kind) / name
    with FileLock(directory.with_suffix(".lock")):
        if not directory.is_dir():
            with write_directory_atomically(directory) as staging:
                write_files(staging)
    return directory
