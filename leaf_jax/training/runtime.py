"""Process-wide allocator and compilation-cache settings. The commands apply them; importing the library does not."""

import ctypes
import platform
from contextlib import suppress

import jax
import numpy as np
import psutil

from leaf_jax.data.cache import get_cache_directory

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
COMPILATION_CACHE_BYTES = 2**30
POOL_BYTES, SEPARATOR_BYTES, HUGE_PAGE_BYTES = 2**30, 2**26, 2**33


def tune_process() -> None:
    """Stop glibc from returning freed memory to the kernel, and enable JAX's persistent compilation cache.

    XLA frees gigabytes after every step. If glibc returns them, the kernel must zero the pages again for the next
    step, which takes as long as the step itself.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_ARENA_MAX, 1)
        with suppress(MemoryError):
            _partition_heap(libc)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
        jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)


def _partition_heap(libc: ctypes.CDLL) -> None:
    """Reserve a free pool for small allocations, apart from the step's scratch memory. No page is committed.

    glibc allocates by best fit. Without the pool, an allocation between two steps would fragment the block that the
    first step freed, and the second would need as much memory again.
    """
    pool = np.empty(POOL_BYTES, np.uint8)
    libc.malloc(SEPARATOR_BYTES)  # never freed, so the pool cannot coalesce with the scratch memory
    # NumPy requests huge pages for a large array, and the setting persists for the steps that reuse the range.
    np.empty(min(HUGE_PAGE_BYTES, psutil.virtual_memory().total // 2), np.uint8)
    del pool
