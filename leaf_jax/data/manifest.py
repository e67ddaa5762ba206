"""Image records, the manifest and dataset that hold them, and their stored form in photos.json and inherited.json."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from jaxtyping import Int, UInt8

from leaf_jax.data.table_options import TableSummary
from leaf_jax.errors import LeafError
from leaf_jax.storage import read_versioned, write_versioned

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

FORMAT_VERSION = 2  # format 1 has no content hashes
MANIFEST_FILE = "photos.json"
INHERITED_FILE = "inherited.json"
SYNTHETIC_MARKER = ".drawn"  # an empty file above synthetic images


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """One labelled image file."""

    path: Path
    label: str
    group: str | None = None  # images that must stay in one split: a cure, a plant, a burst
    camera: str | None = None
    time: datetime | None = None
    split: Split | None = None
    digest: str = ""  # of the file's bytes; set by decoding
    content_hash: str = ""  # of the pixels, in hex; set by splitting


@dataclass(frozen=True)
class Manifest:
    """The labelled images of one data source, without their pixels."""

    root: Path
    records: tuple[ImageRecord, ...]
    labels: tuple[str, ...]  # in the order of a model's outputs
    ordered: bool = False  # the labels are the states of a process, first to last
    synthetic: bool = False  # the program generated the images, so accuracy on them is no result
    table: TableSummary | None = field(default=None, compare=False)  # set if a table gave the labels

    def get_indices(self, split: Split) -> Int[np.ndarray, " indices"]:
        """Return the indices of the records in `split`."""
        return np.flatnonzero([record.split == split for record in self.records])

    def get_targets(self) -> Int[np.ndarray, " images"]:
        """Return each record's class index in `labels`."""
        class_indices = {label: index for index, label in enumerate(self.labels)}
        return np.array([class_indices[record.label] for record in self.records], np.int32)


@dataclass(frozen=True)
class Dataset:
    """A manifest with its decoded images."""

    manifest: Manifest
    images: UInt8[np.ndarray, "images size size 3"]  # memory-mapped, in the order of the records
    fingerprint: str  # changes with any image's content, label, group or calibration
    calibrated: bool = False  # the images are colour-corrected


class _StoredRecord(msgspec.Struct):
    """The schema of one image. Its keys and their order are those of the file, so they must not change."""

    path: str  # relative to the root
    label: str
    group: str | None = None
    camera: str | None = None
    time: datetime | None = None
    split: Split | None = msgspec.field(default=None, name="side")
    digest: str = ""
    content_hash: str = ""


class _StoredManifest(msgspec.Struct):
    """The schema of the file."""

    root: str
    records: list[_StoredRecord] = msgspec.field(name="photos")
    labels: tuple[str, ...]
    ordered: bool = False
    synthetic: bool = msgspec.field(default=False, name="drawn")


def format_relative_path(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, with forward slashes. A path outside `root` stays absolute."""
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def save_manifest(path: Path, manifest: Manifest) -> None:
    """Write `manifest` to `path` atomically, without its table summary."""
    root = manifest.root
    records = [
        _StoredRecord(
            format_relative_path(r.path, root), r.label, r.group, r.camera, r.time, r.split, r.digest, r.content_hash
        )
        for r in manifest.records
    ]
    stored = _StoredManifest(root.as_posix(), records, manifest.labels, manifest.ordered, manifest.synthetic)
    write_versioned(path, msgspec.to_builtins(stored), FORMAT_VERSION)


def load_manifest(path: Path) -> Manifest:
    """Read the manifest at `path`, in any format up to `FORMAT_VERSION`."""
    try:
        stored = msgspec.convert(read_versioned(path, FORMAT_VERSION), _StoredManifest)
    except msgspec.ValidationError as error:
        raise LeafError(f"{path} is damaged ({error}). Restore it or train again.") from error
    root = Path(stored.root)
    records = tuple(
        ImageRecord(root / r.path, r.label, r.group, r.camera, r.time, r.split, r.digest, r.content_hash)
        for r in stored.records
    )
    return Manifest(root, records, stored.labels, stored.ordered, stored.synthetic)


def load_known_records(run_directory: Path) -> tuple[ImageRecord, ...]:
    """Load the records of the run in `run_directory`, followed by those inherited from the runs it descends from."""
    paths = [run_directory / MANIFEST_FILE, *run_directory.glob(INHERITED_FILE)]
    return tuple(record for path in paths for record in load_manifest(path).records)
