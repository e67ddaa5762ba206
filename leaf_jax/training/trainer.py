"""Trains into a run directory: starts a run, resumes it or finds it finished, and never overwrites other files."""

import zlib
from dataclasses import fields, replace
from pathlib import Path

import msgspec
import numpy as np

from leaf_jax.data.manifest import INHERITED_FILE, MANIFEST_FILE, Dataset, save_manifest
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.errors import LeafError
from leaf_jax.models.network import NetworkConfig
from leaf_jax.models.registry import network_named
from leaf_jax.runs.checkpoints import has_checkpoint, is_trained, save_best_variables
from leaf_jax.runs.directory import (
    Run,
    RunConfig,
    fingerprint_split,
    load_config,
    load_parent_records,
    load_run,
    lock_run_directory,
    read_metrics,
    save_config,
    update_metrics,
)
from leaf_jax.runs.schemas import HISTORY_COLUMNS, TrainingMetrics
from leaf_jax.storage import write_csv
from leaf_jax.training.epoch import TrainingJob
from leaf_jax.training.initialization import build_teacher, load_initial_variables
from leaf_jax.training.loop import fit, select_best_epoch
from leaf_jax.training.recipes import Recipe
from leaf_jax.training.sharding import broadcast_from_first_host, is_first_host

HISTORY_FILE = "history.csv"


def _check_config_matches(directory: Path, requested: RunConfig) -> None:
    stored = load_config(directory)
    # The licence follows from the weights, and format 1 did not record the split fractions.
    requested = replace(requested, licence=stored.licence, split=stored.split and requested.split)
    changed = [field.name for field in fields(stored) if getattr(requested, field.name) != getattr(stored, field.name)]
    if changed:
        differences = ", ".join(changed).replace("fingerprint", "images or their split")
        raise LeafError(f"{directory} has a run that differs in its {differences}. Choose another --out.")


def _build_job(dataset: Dataset, config: RunConfig) -> TrainingJob:
    teacher = build_teacher(load_run(config.teacher), dataset.manifest.labels) if config.teacher else None
    return TrainingJob(dataset, config.network, config.recipe, config.seed, teacher)


def _save_inputs(directory: Path, dataset: Dataset, config: RunConfig) -> None:
    """Write the config, the manifest, and the records of the parent runs' images that `dataset` lacks."""
    save_config(directory, config)
    save_manifest(directory / MANIFEST_FILE, dataset.manifest)
    digests = {record.digest for record in dataset.manifest.records}
    (directory / INHERITED_FILE).unlink(missing_ok=True)
    inherited = tuple(
        record for record in load_parent_records(config.weights, config.teacher) if record.digest not in digests
    )
    if inherited:
        labels = tuple(dict.fromkeys(record.label for record in inherited))
        save_manifest(directory / INHERITED_FILE, replace(dataset.manifest, records=inherited, labels=labels))


def _train_on_first_host(dataset: Dataset, directory: Path, config: RunConfig) -> Run:
    with lock_run_directory(directory):
        if has_checkpoint(directory):  # a run without one has nothing to resume, so it may be overwritten
            _check_config_matches(directory, config)
            save_manifest(directory / MANIFEST_FILE, dataset.manifest)  # the images may have moved
        if not broadcast_from_first_host(np.array(is_trained(directory))):
            job = _build_job(dataset, config)
            variables, licence = load_initial_variables(config, dataset.manifest.labels)
            if not has_checkpoint(directory):
                _save_inputs(directory, dataset, replace(config, licence=licence))
            variables, history = fit(job, variables, directory)
            training: TrainingMetrics = {
                "history": msgspec.to_builtins(history),
                "best_epoch": select_best_epoch(history).epoch,
                "seconds": sum(summary.seconds for summary in history),
            }
            update_metrics(directory, training=training)
            (directory / HISTORY_FILE).unlink(missing_ok=True)
            save_best_variables(directory, variables)
        if not (directory / HISTORY_FILE).exists() and "training" in (metrics := read_metrics(directory)):
            values = [[entry[column] for column in HISTORY_COLUMNS] for entry in metrics["training"]["history"]]
            write_csv(directory / HISTORY_FILE, HISTORY_COLUMNS, values)
        return load_run(directory)


def train_run(
    dataset: Dataset,
    directory: Path,
    model: str,
    recipe: Recipe,
    *,
    network: NetworkConfig | None = None,
    weights: str | None = None,
    teacher: str | None = None,
    seed: int = 0,
    split: SplitFractions | None = None,
) -> Run:
    """Train or resume a run, without evaluating or exporting it. Hosts other than the first exit when it ends.

    Args:
        dataset: The images, with their splits assigned.
        directory: The run directory.
        model: The name of a registered network, or any name if `network` is given.
        recipe: The hyperparameters.
        network: A custom network.
        weights: The initial weights: a hub name, a file or a run directory. Default: random.
        teacher: The run directory of a distillation teacher.
        seed: Seeds the initial weights, the batches and dropout.
        split: The fractions that `dataset` was split by, to be recorded in the config.
    """
    network = replace(network or network_named(model), classes=len(dataset.manifest.labels))
    size, fingerprint = dataset.images.shape[1], fingerprint_split(dataset.fingerprint, dataset.manifest)
    calibrated = dataset.calibrated
    config = RunConfig(model, network, recipe, size, seed, weights, teacher, None, calibrated, fingerprint, split)
    checksum = np.uint32(zlib.crc32(f"{fingerprint} {recipe}".encode()))
    if broadcast_from_first_host(checksum) != checksum:
        raise LeafError(
            f"This host's images, splits or recipe differ from host 0's. Copy those, and {directory}, here."
        )
    if is_first_host():
        return _train_on_first_host(dataset, directory, config)
    if not broadcast_from_first_host(np.array(False)):  # receives whether the run is already trained
        fit(_build_job(dataset, config), load_initial_variables(config, dataset.manifest.labels)[0], directory)
    raise SystemExit  # the first host evaluates and exports
