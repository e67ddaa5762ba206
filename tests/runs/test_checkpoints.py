import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from leaf_jax.errors import LeafError
from leaf_jax.runs import checkpoints
from leaf_jax.runs.directory import load_run

SAMPLE_RUN = Path(__file__).parents[1] / "stored/1/run"


def test_a_damaged_checkpoint_or_a_newer_format_is_reported(tmp_path):
    run = shutil.copytree(SAMPLE_RUN, tmp_path / "run")
    for path in (run / "checkpoints").rglob("*"):
        if path.is_file() and path.parent.name == "d":
            path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(LeafError, match="is damaged"):
        load_run(run)
    (run / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(LeafError, match="Upgrade leaf-jax"):
        load_run(run)


def test_one_flipped_bit_in_the_weights_is_detected(tmp_path):
    run = shutil.copytree(SAMPLE_RUN, tmp_path / "run")
    checkpoints.save_best_variables(run, {"params": {"kernel": np.random.default_rng(0).random(50_000)}})
    largest = max((path for path in (run / "checkpoints").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    with pytest.raises(LeafError, match="is damaged"):
        checkpoints.load_best_variables(run)
