"""What a study stores: the schemas of its records, and the names of its run directories."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from itertools import count
from pathlib import Path
from typing import TypedDict

import msgspec

from leaf_jax.data.manifest import Dataset
from leaf_jax.errors import LeafError
from leaf_jax.pipeline import Plan
from leaf_jax.storage import read_versioned, write_versioned

FORMAT_VERSION = 1
MARKER_FILE = "studies.json"  # in --out; it contains only the format version
STUDY_FILE = "study.json"  # in a study's directory
CORRUPTIONS_FILE = "disturbed.json"  # in a run directory

CorruptedPredictions = dict[str, list[int]]  # CORRUPTIONS_FILE: each test image's predicted class, by corruption name


class StudyRecord(TypedDict):
    """STUDY_FILE: the runs behind a study's tables."""

    runs: dict[str, list[str]]  # run directory names by variant, in order of seed and then fold


class StudyMetrics(TypedDict, total=False):
    """The `study` section of a run's metrics. It is written last, so it marks the run as finished."""

    own_split_accuracy: float  # on a leaky split's own test samples


class DeploymentMetrics(TypedDict, total=False):
    """The `deployment` section of a run's metrics, for its float32 ONNX file."""

    bytes: int
    latency_ms: float


def read_record[Record](path: Path, schema: type[Record]) -> Record:
    """Read the versioned JSON file at `path`, and validate it against `schema`."""
    try:
        return msgspec.convert(read_versioned(path, FORMAT_VERSION), schema)
    except msgspec.ValidationError as error:
        raise LeafError(f"{path} is damaged: {error}. Delete it and repeat the command.") from error


def create_study_directory(output_directory: Path, name: str, record: StudyRecord) -> Path:
    """Create `name`, or `name-2` and so on if that contains the tables of other runs, so that none is overwritten.

    Args:
        output_directory: The parent directory.
        name: The study's name.
        record: The runs that the tables will describe. A directory with an equal record is reused.
    """

    def is_available(directory: Path) -> bool:
        path = directory / STUDY_FILE
        return not directory.exists() or (path.is_file() and read_record(path, StudyRecord) == record)

    candidates = (output_directory / (f"{name}-{suffix}" if suffix > 1 else name) for suffix in count(1))
    directory = next(filter(is_available, candidates))
    directory.mkdir(exist_ok=True)
    write_versioned(directory / STUDY_FILE, dict(record), FORMAT_VERSION)
    return directory


def compute_run_name(plan: Plan, dataset: Dataset, seed: int, leaky_multiplicity: int, teacher: str | None) -> str:
    """Name a run directory by a hash of everything that determines the run, so that equal variants train once.

    Args:
        plan: The network, recipe, initial weights and input size.
        dataset: The images and their splits.
        seed: The training seed.
        leaky_multiplicity: See `Variant`.
        teacher: The run to distil, if any.
    """
    description = {
        "model": plan.model,
        "network": _describe_config(plan.network),
        "recipe": _describe_config(plan.recipe),
        "weights": plan.weights,
        "size": plan.size,
        "fingerprint": dataset.fingerprint,
        "splits": [record.split for record in dataset.manifest.records],
        "seed": seed,
        "leaky_multiplicity": leaky_multiplicity,
        "teacher": teacher,
    }
    return f"{plan.model}-{hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]}"


def _describe_config(config: object) -> object:
    """Map a config to its keys in config.json. Defaults are omitted, so that a new field changes no name."""
    if not is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in fields(config))
    return {field.name: _describe_config(value) for field, value in values if value != field.default}
