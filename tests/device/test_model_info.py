import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.device.calibration import Calibration
from leaf_jax.device.model_info import ModelInfo, pack_digests
from leaf_jax.device.photo import compute_digest
from leaf_jax.errors import LeafError
from tests.toy_barn import STATES

RED_GAIN = Calibration(np.diag([1.6, 1, 1]))  # turns state 2 into state 3


@given(st.lists(st.text(), unique=True), st.sets(st.binary(), max_size=20))
def test_metadata_round_trips_with_its_digests(labels, images):
    seen = pack_digests(map(compute_digest, images))
    info = ModelInfo("名", tuple(labels), 64, baked_calibration=RED_GAIN.matrix, seen=seen)
    restored = ModelInfo.from_json(info.to_json())
    assert restored == info and len(seen) == 8 * len(images)
    assert all(restored.has_seen(compute_digest(content)) for content in images)
    assert not restored.has_seen(compute_digest(b"another image"))


@pytest.mark.parametrize("key", ["needs_calibration", "baked_calibration", "ordered", "drawn", "unsure_below", "seen"])
def test_a_missing_key_never_loads_as_its_default(key):
    stored = json.loads(ModelInfo("toy", STATES, 32).to_json())
    del stored[key]
    with pytest.raises(LeafError, match=key):
        ModelInfo.from_json(json.dumps(stored))
