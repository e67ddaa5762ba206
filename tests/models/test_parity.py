"""Every network against PyTorch, with the same weights, and the same images."""

import json
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from leaf_jax.device.photo import find_images, read_photo
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.network import Network, NetworkConfig, get_variable_shapes
from leaf_jax.models.registry import network_named
from leaf_jax.models.weights import import_state_dict, load_pretrained
from leaf_jax.ops.mode import EXPORT, get_inference_mode, get_training_mode

pytestmark = pytest.mark.peers

SIZE = 96  # the last stage is 3×3: odd, like the 7×7 of a 224×224 image
TOLERANCE = 1e-4
DOWNLOADED = (  # the others get random weights
    "mobilenetv2",
    "mobilenetv3-small",
    "mobilenetv3-large",
    "mobilenetv4",
    "efficientnet-b0",
    "resnet18",
    "resnet50",
)
parametrize_modes = pytest.mark.parametrize("mode", [EXPORT, get_inference_mode()], ids=["export", "inference"])


@pytest.fixture(scope="module")
def images():
    """Eight seedling images if that dataset is beside the checkout, otherwise noisy colour blocks."""
    directory = Path(__file__).parents[3] / "shared/data/seedlings"
    if directory.is_dir():
        paths = find_images(directory)
        return np.stack([read_photo(path, SIZE) for path in paths[:: len(paths) // 8][:8]])
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 192, (8, 3, 3, 3)).repeat(SIZE // 3, 1).repeat(SIZE // 3, 2)
    return (blocks + rng.integers(0, 64, blocks.shape)).astype(np.uint8)


@pytest.fixture(scope="module")
def references(request, peer_python, images, tmp_path_factory):
    """One PyTorch process, for the networks whose tests were selected."""
    names = {item.callspec.params["name"] for item in request.session.items if item.path == request.path}
    hub_names = {
        name: backbone.weights.removeprefix("timm/") for name, backbone in BACKBONES.items() if backbone.weights
    }
    jobs = {name: (hub_names.get(name), name in DOWNLOADED) for name in sorted(names)}
    directory = tmp_path_factory.mktemp("references")
    np.save(directory / "images.npy", images)
    script = Path(__file__).with_name("torch_references.py")
    subprocess.run([peer_python, script, directory, json.dumps(jobs)], check=True)
    yield directory
    shutil.rmtree(directory)  # the two VGGs alone take half a gigabyte


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def apply_reference_weights(name, directory, images, mode):
    config, state = network_named(name), load_file(directory / "model.safetensors")
    variables = import_state_dict(get_variable_shapes(config), state, (), ["body", "head", "classifier"])
    return jax.jit(partial(Network(config).apply, mode=mode, mutable=["batch_stats"]))(variables, images)[0]


@parametrize_modes
@pytest.mark.parametrize(("name", "stage_count"), [("maturity", 11), ("tfsnet", 7)])
def test_papers_networks_match_pytorch_at_every_stage(name, stage_count, mode, references, images):
    logits, activations = apply_reference_weights(name, references / name, images, mode)
    actual, expected = activations | {"logits": logits}, np.load(references / name / "outputs.npz")
    errors = {
        stage: compute_relative_error(actual[stage], expected[stage])
        for stage in expected
        if stage != "training_logits"
    }
    assert len(errors) == stage_count
    assert max(errors.values()) < TOLERANCE, errors


@pytest.mark.parametrize("name", ["maturity", "tfsnet"])
def test_papers_networks_match_pytorch_in_training(name, references, images):
    logits, _ = apply_reference_weights(name, references / name, images, replace(get_training_mode(), dtype=np.float32))
    assert compute_relative_error(logits, np.load(references / name / "outputs.npz")["training_logits"]) < TOLERANCE


@parametrize_modes
@pytest.mark.parametrize("name", BACKBONES)
def test_backbones_match_their_references(name, mode, references, images):
    config = NetworkConfig(name, classes=1000)
    source = BACKBONES[name].weights if name in DOWNLOADED else str(references / name / "model.safetensors")
    variables = load_pretrained(config, get_variable_shapes(config), source).variables
    logits = jax.jit(lambda *inputs: Network(config).apply(*inputs, mode)[0])(variables, images)
    expected = np.load(references / name / "outputs.npz")["logits"]
    assert compute_relative_error(expected, np.broadcast_to(expected[0], expected.shape)) > 100 * TOLERANCE, (
        "the output must depend on the image"
    )
    assert compute_relative_error(logits, expected) < TOLERANCE


@pytest.mark.parametrize("name", [name for name, backbone in BACKBONES.items() if backbone.weights])
def test_normalization_and_licence_match_timm(name, references):
    expected = json.loads((references / name / "config.json").read_text(encoding="utf-8"))["pretrained_cfg"]
    actual = BACKBONES[name]
    assert (list(actual.mean), list(actual.std), actual.licence) == (
        expected["mean"],
        expected["std"],
        expected["license"],
    )
