"""Data-parallel training: the weights are replicated on every device, and each batch is sharded across them."""

import math
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from leaf_jax.errors import LeafError


def join_cluster() -> None:
    """Initialize multi-host training if `JAX_COORDINATOR_ADDRESS` is set."""
    if "JAX_COORDINATOR_ADDRESS" in os.environ and not jax.distributed.is_initialized():
        values = map(os.environ.get, ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
        process_count, process_id = (None if value is None else int(value) for value in values)
        jax.distributed.initialize(num_processes=process_count, process_id=process_id)


def is_first_host() -> bool:
    """Return whether this is process 0, the only one that reads and writes the run directory."""
    return jax.process_index() == 0


def broadcast_from_first_host(tree: Any) -> Any:
    """Return process 0's value of `tree`. Every host must make this call."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


def build_mesh(batch_size: int) -> Mesh:
    """Return a one-axis mesh whose device count is the GCD of `batch_size` and the number of devices."""
    if jax.process_count() > 1 and batch_size % jax.device_count():
        raise LeafError(
            f"The batch size {batch_size} is not divisible by {jax.device_count()} devices. Change --batch."
        )
    return Mesh(np.array(jax.devices()[: math.gcd(batch_size, jax.device_count())]), "batch")


def replicate_tree(tree: Any, mesh: Mesh) -> Any:
    """Copy `tree` to every device of `mesh`. The result shares no buffer with `tree`, so it can be donated."""
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.array(leaf)), tree)


def shard_batch(local_batch: np.ndarray, mesh: Mesh) -> jax.Array:
    """Return the global batch, sharded over `mesh`, of which `local_batch` is this host's slice."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("batch")), local_batch)


def get_host_slice(batch_size: int) -> slice:
    """Return this host's slice of a global batch of `batch_size` samples."""
    local_size = batch_size // jax.process_count()
    return slice(local_size * jax.process_index(), local_size * (jax.process_index() + 1))
