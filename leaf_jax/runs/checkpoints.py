"""Orbax checkpoints: the latest training progress of an unfinished run, and the best weights of a finished one."""

import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from leaf_jax.errors import LeafError
from leaf_jax.models.network import Variables

Tree = dict[str, Any]  # a pytree of arrays

METADATA_BYTES = 2**20  # disk space to allow for a checkpoint beyond its arrays


def _get_best_path(directory: Path) -> Path:
    return directory.absolute() / "checkpoints" / "best"


def _list_progress_paths(directory: Path) -> list[Path]:
    """Oldest first. Orbax renames a checkpoint to its final name only when it is complete."""
    return sorted((directory.absolute() / "checkpoints").glob("epoch_" + "[0-9]" * 6))


def _build_checkpointer() -> ocp.Checkpointer:
    """Only process 0 reads and writes, so Orbax must not synchronize with the other hosts."""
    options = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _compute_checksum(tree: Tree) -> np.ndarray:
    """CRC-32 of the leaves in pytree order. Orbax detects a missing or truncated file, but not a flipped bit."""
    return np.array(reduce(lambda crc, leaf: zlib.crc32(np.asarray(leaf).tobytes(), crc), jax.tree.leaves(tree), 0))


def _save_tree(path: Path, tree: Tree) -> None:
    """Save `tree` at `path`, then delete the progress checkpoints and partial writes that it supersedes."""
    tree, message = jax.device_get(tree), f"Could not write {path}. Free some disk space, then run the command again."
    # Orbax reports a failed or interrupted write in pages of tracebacks from its threads. So check the free space
    # first, and write in a thread, which defers a KeyboardInterrupt until the write completes.
    if shutil.disk_usage(path.parents[1]).free < sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) + METADATA_BYTES:
        raise LeafError(message)
    try:
        with ThreadPoolExecutor(1) as writer:
            tree |= {"checksum": _compute_checksum(tree)}
            writer.submit(_build_checkpointer().save, path, tree, force=True).result()
    except ValueError as error:  # TensorStore's exception for a failed write
        raise LeafError(message) from error
    for superseded in {*path.parent.glob("epoch_*"), *path.parent.glob("best.orbax-*")} - {path}:
        shutil.rmtree(superseded)


def _restore_tree(path: Path, template: Tree | None = None) -> Tree:
    try:
        tree = _build_checkpointer().restore(path, template and jax.tree.map(np.asarray, template | {"checksum": 0}))
        if tree.pop("checksum") != _compute_checksum(tree):
            raise ValueError("checksum mismatch")
    except Exception as error:  # Orbax raises many types, including Exception itself
        raise LeafError(f"The checkpoint {path} is damaged. Restore it, or delete it and train again.") from error
    return tree


def save_progress(directory: Path, epoch_count: int, tree: Tree) -> None:
    """Save `tree` as the progress of the run in `directory` after `epoch_count` epochs."""
    _save_tree(_get_best_path(directory).with_name(f"epoch_{epoch_count:06}"), tree)


def load_progress(directory: Path, template: Tree) -> Tree:
    """Return the latest progress in `directory` with the structure of `template`, or `template` if there is none."""
    paths = _list_progress_paths(directory)
    return _restore_tree(paths[-1], template) if paths else template


def save_best_variables(directory: Path, variables: Variables) -> None:
    """Save the final `variables` of the run in `directory`, which marks its training as finished."""
    _save_tree(_get_best_path(directory), variables)


def load_best_variables(directory: Path) -> Variables:
    """Return the final variables of the run in `directory`."""
    if not is_trained(directory):
        raise LeafError(f"{directory} has not finished training. Run its training command again to resume it.")
    return _restore_tree(_get_best_path(directory))


def has_checkpoint(directory: Path) -> bool:
    """Return whether `directory` has a checkpoint of either kind."""
    return is_trained(directory) or bool(_list_progress_paths(directory))


def is_trained(directory: Path) -> bool:
    """Return whether the run in `directory` has finished training."""
    return _get_best_path(directory).is_dir()
