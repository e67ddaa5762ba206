"""A run directory: its config, image manifest, trained weights and metrics, and the lock on it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import msgspec
from filelock import FileLock, Timeout

from leaf_jax.data.cache import decode_images
from leaf_jax.data.duplicates.content_hash import add_content_hashes
from leaf_jax.data.manifest import MANIFEST_FILE, Dataset, ImageRecord, Manifest, load_known_records, load_manifest
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.errors import LeafError
from leaf_jax.models.network import Network, NetworkConfig, Variables
from leaf_jax.runs.checkpoints import load_best_variables
from leaf_jax.runs.schemas import FORMAT_VERSION, ConfigSchema, RunMetrics
from leaf_jax.storage import read_versioned, write_versioned
from leaf_jax.training.recipes import Recipe

CONFIG_FILE, METRICS_FILE = "config.json", "metrics.json"


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines a run's result."""

    model: str
    network: NetworkConfig
    recipe: Recipe
    size: int = 224  # of the input, in pixels
    seed: int = 0
    weights: str | None = None  # the initial weights: a hub name, a file or a run directory
    teacher: str | None = None  # the run directory of the distillation teacher
    licence: str | None = None  # of the pretrained weights that the run derives from
    calibrated: bool = False  # trained on colour-corrected images
    fingerprint: str = ""  # of the images and their splits
    split: SplitFractions | None = None  # the requested fractions; None if the caller made the split, or in format 1


@dataclass(frozen=True)
class Run:
    """A run that has finished training."""

    folder: Path  # the run directory
    config: RunConfig
    index: Manifest  # the manifest: every image with its label, group and split
    variables: Variables  # of the epoch with the best validation accuracy

    @property
    def known_records(self) -> tuple[ImageRecord, ...]:
        """The records of the run's images, then those that it inherited from earlier runs."""
        return load_run_records(self.folder)

    @property
    def model(self) -> Network:
        return Network(self.config.network)

    def dataset(self) -> Dataset:
        """Decode the run's images as for training. Raises `LeafError` if a file has changed since."""
        dataset = decode_images(self.index, self.config.size, correct_colour=self.config.calibrated)
        for old, new in zip(self.index.records, dataset.manifest.records, strict=True):
            if old.digest != new.digest:
                raise LeafError(f"{old.path} has changed since {self.folder} was trained. Restore it, or train again.")
        return replace(dataset, manifest=self.index)


def fingerprint_split(fingerprint: str, manifest: Manifest) -> str:
    """Combine a dataset's `fingerprint` with the splits in `manifest`, as `RunConfig.fingerprint` stores them."""
    splits = "".join(f"{record.split} " for record in manifest.records)
    return hashlib.sha256((fingerprint + splits).encode()).hexdigest()


def save_config(directory: Path, config: RunConfig) -> None:
    """Write `config` to the config.json of the run in `directory`."""
    stored = msgspec.convert(config, ConfigSchema, from_attributes=True)
    write_versioned(directory / CONFIG_FILE, msgspec.to_builtins(stored), FORMAT_VERSION)


def load_config(directory: Path) -> RunConfig:
    """Read the config.json of the run in `directory`."""
    path = directory / CONFIG_FILE
    if not path.is_file():
        raise LeafError(f"{directory} is not a run directory: it has no {CONFIG_FILE}. Pass the --out of a run.")
    try:
        stored = msgspec.convert(read_versioned(path, FORMAT_VERSION), ConfigSchema)
    except msgspec.ValidationError as error:
        raise LeafError(f"{path} is damaged: {error}. Restore it, or train again.") from error
    return msgspec.convert(stored, RunConfig, from_attributes=True)


def load_run(folder: Path | str) -> Run:
    """Load a run that has finished training.

    Args:
        folder: The run directory.

    Raises:
        LeafError: The directory is not a run, or the run is unfinished, damaged or in a newer format.
    """
    directory = Path(folder)
    config, variables = load_config(directory), load_best_variables(directory)
    return Run(directory, config, load_manifest(directory / MANIFEST_FILE), variables)


def load_run_records(directory: Path) -> tuple[ImageRecord, ...]:
    """Load the image records of the run in `directory`, then those that it inherited from earlier runs.

    Records of format 1 get their content hashes here, from the files that still exist.
    """
    load_config(directory)  # raises if it is not a run
    return add_content_hashes(load_known_records(directory))


def read_metrics(directory: Path) -> RunMetrics:
    """Return the sections of metrics.json that the run in `directory` has so far."""
    path = directory / METRICS_FILE
    return cast(RunMetrics, read_versioned(path, FORMAT_VERSION) if path.exists() else {})


def update_metrics(directory: Path, **sections: Any) -> None:
    """Add or replace `sections` in the metrics.json of the run in `directory`."""
    write_versioned(directory / METRICS_FILE, {**read_metrics(directory), **sections}, FORMAT_VERSION)


def is_run_directory(weights: str | None) -> bool:
    """Return whether `weights` names a run directory. A directory of timm weights also has a config.json."""
    return weights is not None and any(Path(weights, name).exists() for name in (MANIFEST_FILE, METRICS_FILE))


def load_parent_records(weights: str | None, teacher: str | None) -> tuple[ImageRecord, ...]:
    """Load the image records of the runs that `weights` and `teacher` name. A new run keeps those images' splits."""
    parents = filter(None, [weights if is_run_directory(weights) else None, teacher])
    return tuple(record for parent in parents for record in load_run_records(Path(parent)))


def check_output_directory(directory: Path, kind: str, marker: str) -> bool:
    """Check that an output directory is absent, empty or a result of the expected kind.

    Args:
        directory: The value of `--out`. Hidden files, such as a killed run's partial writes, are ignored.
        kind: The kind of result, for the error message: "run" or "study".
        marker: The name of the file that identifies such a result.

    Returns:
        Whether `directory` already contains such a result.
    """
    is_in_use = directory.is_dir() and any(not entry.name.startswith(".") for entry in directory.iterdir())
    if directory.is_file() or (is_in_use and not (directory / marker).is_file()):
        raise LeafError(f"{directory} has files that are not a {kind}'s. Choose a new or empty directory for --out.")
    return is_in_use


def check_run_directory(directory: Path) -> None:
    """Raise `LeafError` unless `directory` is absent, empty or a run."""
    if check_output_directory(directory, "run", CONFIG_FILE):
        load_config(directory)


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the reentrant write lock of the run in `directory`. Raises `LeafError` if another process has it."""
    check_run_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / ".lock", timeout=0, is_singleton=True):
            yield
    except Timeout as error:
        if Path(error.lock_file).parent != directory:
            raise
        raise LeafError(f"Another process is writing {directory}. Wait for it, or choose another --out.") from error
