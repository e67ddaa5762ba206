"""The time-to-accuracy benchmark, on stub processes that print the real commands' progress lines."""

import math
import os
import sys

import pytest

from experiments.benchmark.accuracy import BASELINE_EPOCH_PATTERN, EPOCH_PATTERN, time_to_target
from leaf_jax.errors import LeafError


def time_stub(line, pattern, final_statement="pass"):
    code = f"import time; print({line!r}, flush=True); {final_statement}"
    return time_to_target([sys.executable, "-c", code], os.environ, pattern)


@pytest.mark.parametrize(
    ("line", "pattern", "reaches_target"),
    [
        ("epoch  17/32  224 px  loss 0.600  validation  96.5%  25 images/s", EPOCH_PATTERN, True),
        ("epoch  16/32  224 px  loss 0.600  validation  96.4%  25 images/s", EPOCH_PATTERN, False),
        ("epoch  12/32  128 px  loss 0.600  validation  97.0%  72 images/s", EPOCH_PATTERN, False),
        ('{"epoch": 11, "validation": 96.51, "seconds": 900}', BASELINE_EPOCH_PATTERN, True),
        ('{"epoch": 10, "validation": 96.39, "seconds": 820}', BASELINE_EPOCH_PATTERN, False),
    ],
)
def test_only_a_full_size_epoch_at_the_target_counts(line, pattern, reaches_target):
    assert math.isfinite(time_stub(line, pattern, "time.sleep(3600)" if reaches_target else "pass")) == reaches_target


def test_a_crash_is_an_error_and_not_a_missed_target():
    with pytest.raises(LeafError, match="failed"):
        time_stub("No module named timm", BASELINE_EPOCH_PATTERN, "raise SystemExit(1)")
