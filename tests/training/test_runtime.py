import platform
import subprocess
import sys

import pytest

# The arrays are never touched, so no memory is committed.
TWO_STEPS = """
import numpy as np
from leaf_jax.training.runtime import tune_process

tune_process()
addresses, batches = [], []
for _ in range(2):
    batches.append(np.empty(2**26, np.uint8))
    scratch = np.empty(2**31, np.uint8)
    batches.append(np.empty(2**26, np.uint8))
    addresses.append(scratch.ctypes.data)
    del scratch
print(addresses[1] - addresses[0])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_scratch_memory_is_reused_despite_smaller_allocations_between_steps():
    assert int(subprocess.check_output([sys.executable, "-c", TWO_STEPS])) == 0
