"""Runs a Numba kernel inside a JAX computation, on XLA's buffers and on every core.

This is the only module that uses `jax.experimental.buffer_callback`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import PartitionSpec
from jaxtyping import Array

THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
VALUES_PER_THREAD = 100_000  # below this, thread wake-up costs more than it saves

OutputSpec = tuple[tuple[int, ...], Any]  # an output's shape without the batch axis, and its dtype


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix="kernel")


def _as_array(buffer: Any) -> np.ndarray:
    array = np.asarray(buffer)
    return array.view(np.uint16) if array.itemsize == 2 else array  # Numba has no bfloat16


def _run_in_threads(kernel: Callable[..., None], batched: list[np.ndarray], shared: list[Any]) -> None:
    batch_size = len(batched[0])
    thread_count = max(1, min(THREAD_COUNT, batch_size, max(array.size for array in batched) // VALUES_PER_THREAD))
    boundaries = [batch_size * thread // thread_count for thread in range(thread_count + 1)]
    first, *rest = ([array[start:stop] for array in batched] for start, stop in pairwise(boundaries))
    futures = [_get_thread_pool().submit(kernel, *part, *shared) for part in rest]
    try:
        kernel(*first, *shared)
        for future in futures:
            future.result()
    except BaseException:
        wait(futures)  # also on KeyboardInterrupt: XLA frees the output buffers once this call returns
        raise


def launch_kernel(
    kernel: Callable[..., None],
    outputs: Sequence[OutputSpec],
    batched: Sequence[Array],
    shared: Sequence[Array] = (),
    static_args: Sequence[Any] = (),
) -> list[Array]:
    """Call `kernel(*outputs, *batched, *shared, *static_args)` on slices of the batch, in parallel.

    Kernels process images independently and leave batch reductions to JAX. Results are therefore independent of the
    thread count, and under data parallelism the reductions cover the global batch.

    Args:
        kernel: A function that writes its results into its leading arguments.
        outputs: The per-image shape and the dtype of each result.
        batched: Inputs that are sliced along their first axis.
        shared: Inputs that every slice receives whole.
        static_args: Python values, which are not traced.

    Returns:
        One array for each entry of `outputs`.
    """

    def callback(_: Any, outputs: Any, batched: Any, shared: Any) -> None:
        _run_in_threads(
            kernel, [_as_array(buffer) for buffer in (*outputs, *batched)], [*map(_as_array, shared), *static_args]
        )

    def call(batched: Sequence[Array], shared: Sequence[Array]) -> list[Array]:
        shapes = [jax.ShapeDtypeStruct((len(batched[0]), *shape), jnp.dtype(dtype)) for shape, dtype in outputs]
        return buffer_callback(callback, shapes, vmap_method="sequential")(batched, shared)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1:
        batch_spec = PartitionSpec(mesh.axis_names)
        call = jax.shard_map(call, in_specs=(batch_spec, PartitionSpec()), out_specs=batch_spec, check_vma=False)
    return call(batched, shared)
