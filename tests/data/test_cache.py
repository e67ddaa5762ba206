import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from leaf_jax.data import cache
from leaf_jax.data.cache import decode_images, fingerprint_images
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.device.calibration import Calibration, save_calibration
from leaf_jax.device.photo import read_photo
from leaf_jax.errors import LeafError

WARM_CAST = Calibration(np.diag([1.2, 1, 0.7]))
DECODE_SCRIPT = """
import sys, zlib
from leaf_jax.data import cache
from leaf_jax.data.cache import decode_images
from leaf_jax.data.sources.discovery import build_manifest
{before}
print(zlib.crc32(decode_images(build_manifest(sys.argv[1]), 64).images))
"""


@pytest.fixture
def directory(write_images, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAF_JAX_CACHE", str(tmp_path / "cache"))
    write_images(*(f"images/{label}/{index}.bmp" for label in "ab" for index in range(12)))
    return tmp_path / "images"


def decode_and_verify(directory, size=16):
    """Return the dataset, after comparing each image with the reader's."""
    dataset = decode_images(build_manifest(directory), size)
    assert np.array_equal(dataset.images, [read_photo(record.path, size) for record in dataset.manifest.records])
    assert dataset.fingerprint == fingerprint_images(build_manifest(directory))
    return dataset


def start_process(directory, before=""):
    command = [sys.executable, "-c", DECODE_SCRIPT.format(before=before), directory]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def list_cached_suffixes(directory):
    return sorted(path.suffix for path in (directory.parent / "cache/photos").glob("*/*"))


def test_only_new_images_are_decoded(directory, write_images, monkeypatch):
    decode_and_verify(directory)
    names, decode = [], cache.decode_image
    monkeypatch.setattr(cache, "decode_image", lambda *call: names.append(call[2]) or decode(*call))
    assert isinstance(decode_and_verify(directory).images, np.memmap)
    added = write_images("images/a/00.bmp")
    decode_and_verify(directory)
    assert names == [added]


def test_no_change_leaves_stale_data(directory, write_images):
    first = decode_and_verify(directory)
    before, path = np.array(first.images), directory / "a/3.bmp"
    stat = path.stat()
    path.write_bytes(write_images("other.bmp").read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    fingerprints = [first.fingerprint, decode_and_verify(directory).fingerprint]
    path.rename(directory / "b/moved.bmp")
    fingerprints.append(decode_and_verify(directory).fingerprint)
    (directory / "b/moved.bmp").unlink()
    fingerprints.append(decode_and_verify(directory).fingerprint)
    manifest = build_manifest(directory)
    fingerprints.append(
        fingerprint_images(replace(manifest, records=tuple(replace(p, group="g") for p in manifest.records)))
    )
    assert len(set(fingerprints)) == 5
    assert list_cached_suffixes(directory) == [".json", ".rgb"]
    assert np.array_equal(first.images, before)  # a run in progress keeps its pixels
    assert decode_and_verify(directory.rename(directory.with_name("moved"))).fingerprint == fingerprints[3]


def test_all_unreadable_images_are_listed_at_once(directory):
    (directory / "a/1.bmp").write_bytes(b"")
    (directory / "b/2.bmp").write_bytes((directory / "b/2.bmp").read_bytes()[:999])
    with pytest.raises(LeafError, match=r"(?s)2 of 24.*1\.bmp is empty.*2\.bmp is truncated"):
        decode_and_verify(directory)


def test_calibrations(directory):
    raw, manifest = decode_and_verify(directory), build_manifest(directory)
    save_calibration(directory / "a/calibration.json", WARM_CAST)
    with pytest.raises(LeafError, match="Only some images"):
        decode_images(manifest, 16)
    assert np.array_equal(decode_images(manifest, 16, calibration=WARM_CAST).images, WARM_CAST.apply(raw.images))
    assert np.array_equal(decode_images(manifest, 16, correct_colour=False).images, raw.images)
    save_calibration(directory / "calibration.json", Calibration(np.eye(3)))
    mixed = decode_images(manifest, 16)
    assert np.array_equal(mixed.images, [*WARM_CAST.apply(raw.images[:12]), *raw.images[12:]])
    assert mixed.calibrated and not raw.calibrated and mixed.fingerprint != raw.fingerprint


@pytest.mark.parametrize("pattern", ["*.rgb", "*.json"])
def test_a_damaged_cache_is_rebuilt(directory, pattern):
    fingerprint = decode_and_verify(directory).fingerprint
    os.truncate(next((directory.parent / "cache").rglob(pattern)), 50)
    assert decode_and_verify(directory).fingerprint == fingerprint


def test_the_least_recently_used_entry_is_evicted(directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 24 * 3 * (32**2 + 34**2) + 2000)
    for size in (32, 33, 32, 34):
        decode_and_verify(directory, size)
    assert sorted(path.stat().st_size for path in directory.parent.rglob("*.rgb")) == [72 * 32**2, 72 * 34**2]


def test_two_processes_use_one_cache(directory):
    outputs = [process.communicate()[0] for process in [start_process(directory), start_process(directory)]]
    assert outputs[0] == outputs[1] != ""
    decode_and_verify(directory, 64)
    assert list_cached_suffixes(directory) == [".json", ".rgb"]


@pytest.mark.parametrize("fatal_function", ["os.fsync", "cache.write_versioned"])
def test_a_killed_process_does_not_corrupt_the_cache(directory, write_images, fatal_function):
    decode_and_verify(directory, 64)
    write_images("images/a/00.bmp")
    assert start_process(directory, f"import os; {fatal_function} = lambda *_: os._exit(9)").wait() == 9
    decode_and_verify(directory, 64)
    assert list_cached_suffixes(directory) == [".json", ".rgb"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_raises_a_clear_error_and_leaves_no_file(directory):
    error = start_process(
        directory, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))"
    ).communicate()[1]
    assert "LeafError: Cannot write" in error and "LEAF_JAX_CACHE" in error
    assert list_cached_suffixes(directory) == []


def test_fingerprint_equals_that_of_the_first_release(tmp_path):
    samples = Path(__file__).parents[1] / "stored/1"
    shutil.copytree(samples / "calibrated", tmp_path, dirs_exist_ok=True)
    shutil.copytree(samples / "resume/photos", tmp_path / "photos")
    assert fingerprint_images(build_manifest(tmp_path / "labels.csv")) == "9cb606dac64a02cd8702ff87a4ebfc9d"
