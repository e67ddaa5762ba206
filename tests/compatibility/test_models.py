"""Pins what checkpoints and configs depend on: variable paths and shapes, initial weights, and config keys.

tests/stored/1/networks.json holds the results of this module's `describe_*` functions under release 0.1.
"""

import json
from functools import partial
from hashlib import sha256
from pathlib import Path

import jax
import msgspec
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from leaf_jax.models.network import Network, NetworkConfig, initialize
from leaf_jax.models.registry import network_named
from leaf_jax.ops.mode import Mode

EXPECTED = json.loads((Path(__file__).parents[1] / "stored/1/networks.json").read_text(encoding="utf-8"))


def compute_digest(chunks):
    return sha256(b"".join(chunks)).hexdigest()[:16]


def describe_variables(name):
    init = partial(Network(network_named(name)).init, mode=Mode())
    shapes = flatten_dict(jax.eval_shape(init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.uint8)), sep="/")
    return compute_digest(f"{path} {shapes[path].shape} {shapes[path].dtype}\n".encode() for path in sorted(shapes))


def describe_initial_weights(name):
    return compute_digest(leaf.tobytes() for leaf in jax.tree.leaves(initialize(network_named(name), 7)))


def describe_config(name):
    return json.loads(msgspec.json.encode(network_named(name)))


@pytest.mark.parametrize("name", EXPECTED["variables"])
def test_variable_paths_and_shapes_are_unchanged(name):
    assert describe_variables(name) == EXPECTED["variables"][name]


@pytest.mark.parametrize("name", EXPECTED["initial_weights"])
def test_a_seed_gives_the_same_initial_weights(name):
    assert describe_initial_weights(name) == EXPECTED["initial_weights"][name]


@pytest.mark.parametrize("name", EXPECTED["configs"])
def test_config_keys_are_unchanged(name):
    assert describe_config(name) == EXPECTED["configs"][name]
    assert msgspec.convert(EXPECTED["configs"][name], NetworkConfig) == network_named(name)
