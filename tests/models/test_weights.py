import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from experiments.maturity import MATURITY as MATURITY_EXPERIMENT
from leaf_jax.errors import LeafError
from leaf_jax.models import hub
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.network import NetworkConfig, initialize
from leaf_jax.models.registry import MATURITY, TFSNET
from leaf_jax.models.weights import load_pretrained
from leaf_jax.options import Options
from leaf_jax.pipeline import plan_run
from leaf_jax.runs.directory import RunConfig, is_run_directory
from leaf_jax.training.initialization import load_initial_variables

HUB_NAME = BACKBONES["mobilenetv1"].weights


@pytest.fixture(scope="module")
def state():
    """MobileNetV1 as timm names and shapes it."""
    shapes = {"classifier.weight": (1000, 1024), "classifier.bias": (1000,)}

    def add_layer(conv, norm, *shape):
        shapes[f"{conv}.weight"] = shape
        shapes.update({f"{norm}.{leaf}": shape[:1] for leaf in ("weight", "bias", "running_mean", "running_var")})
        shapes[f"{norm}.num_batches_tracked"] = ()

    add_layer("conv_stem", "bn1", 32, 3, 3, 3)
    inputs = 32
    for stage, blocks in enumerate((1, 2, 2, 6, 2)):
        for block in (f"blocks.{stage}.{index}" for index in range(blocks)):
            add_layer(f"{block}.conv_dw", f"{block}.bn1", inputs, 1, 3, 3)
            add_layer(f"{block}.conv_pw", f"{block}.bn2", 64 * 2**stage, inputs, 1, 1)
            inputs = 64 * 2**stage
    rng = np.random.default_rng(0)
    return {key: rng.random(shape, np.float32) for key, shape in shapes.items()}


@pytest.fixture(scope="module")
def initial_variables():
    return initialize(MATURITY)


@pytest.fixture(autouse=True)
def offline_hub(monkeypatch, tmp_path):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(hub, "get_hf_file_metadata", raise_connection_error)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def save_weights(directory, state, architecture="mobilenetv1_100", model_args=None, **changes):
    directory.mkdir(parents=True, exist_ok=True)
    save_file(state, directory / "model.safetensors")
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "tag": "ra4_e3600_r224_in1k"} | changes
    config = {"architecture": architecture, "pretrained_cfg": preprocessing, "model_args": model_args or {}}
    (directory / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return str(directory / "model.safetensors")


def get_load_error(config, variables, source):
    with pytest.raises(LeafError, match=r"another backbone.*--weights none") as caught:
        load_pretrained(config, variables, source)
    return str(caught.value)


def test_only_the_body_is_loaded_under_a_pyramid(state, initial_variables, tmp_path):
    loaded, licence = load_pretrained(MATURITY, initial_variables, save_weights(tmp_path, state))
    assert jax.tree.structure(loaded) == jax.tree.structure(initial_variables)
    assert loaded["params"]["body"]["stem"]["conv"]["kernel"][0, 1, 2, 7] == state["conv_stem.weight"][7, 2, 0, 1]
    np.testing.assert_array_equal(loaded["batch_stats"]["body"]["stem"]["norm"]["var"], state["bn1.running_var"])
    unchanged = jax.tree.map(np.array_equal, loaded["params"], initial_variables["params"])
    assert not any(jax.tree.leaves(unchanged["body"]))
    assert jax.tree.all([unchanged["head"], unchanged["classifier"]])
    assert licence == "apache-2.0"


@pytest.mark.parametrize("classes", [9, 1000])
def test_classifier_is_loaded_only_for_imagenets_classes(classes, state, tmp_path):
    config = NetworkConfig("mobilenetv1", classes=classes)
    variables = initialize(config)
    kernel = load_pretrained(config, variables, save_weights(tmp_path, state)).variables["params"]["classifier"][
        "kernel"
    ]
    expected = state["classifier.weight"].T if classes == 1000 else variables["params"]["classifier"]["kernel"]
    np.testing.assert_array_equal(kernel, expected)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_files_and_directories_load_as_float32(dtype, state, initial_variables, tmp_path):
    save_weights(tmp_path, {key: value.astype(dtype) for key, value in state.items()})
    bias = load_pretrained(MATURITY, initial_variables, str(tmp_path)).variables["params"]["body"]["stem"]["norm"][
        "bias"
    ]
    assert bias.dtype == np.float32
    np.testing.assert_allclose(bias, state["bn1.bias"], rtol=2**-8)


def test_cached_weights_need_no_network(state, initial_variables, tmp_path):
    repository = tmp_path / "hub" / f"models--{HUB_NAME.replace('/', '--')}"
    save_weights(repository / "snapshots" / "abc", state)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    loaded = load_pretrained(MATURITY, initial_variables, HUB_NAME).variables
    np.testing.assert_array_equal(loaded["params"]["body"]["stem"]["norm"]["scale"], state["bn1.weight"])


def test_unreachable_hub_error_lists_the_alternatives(initial_variables):
    message = get_load_error(MATURITY, initial_variables, HUB_NAME)
    assert "could not be downloaded" in message
    assert "HF_ENDPOINT" in message
    assert "--weights DIRECTORY" in message


@pytest.mark.parametrize("filename", ["model.safetensors", "mobilenetv1.safetensors"])
def test_training_starts_from_a_directory_of_weights(filename, state, tmp_path):
    Path(save_weights(tmp_path, state)).rename(tmp_path / filename)
    plan = plan_run(MATURITY_EXPERIMENT, Options(data="images", model="maturity", weights=str(tmp_path)))
    assert plan.recipe == plan_run(MATURITY_EXPERIMENT, Options(data="images", model="maturity")).recipe
    config = RunConfig(plan.model, plan.network, plan.recipe, weights=plan.weights)
    variables, licence = load_initial_variables(config, ["green", "yellow"])
    np.testing.assert_array_equal(variables["params"]["body"]["stem"]["norm"]["scale"], state["bn1.weight"])
    assert licence == "apache-2.0"


def test_a_directory_without_safetensors_is_not_a_run(state, initial_variables, tmp_path):
    Path(save_weights(tmp_path, state)).rename(tmp_path / "pytorch_model.bin")
    assert not is_run_directory(str(tmp_path))
    assert "file not found" in get_load_error(MATURITY, initial_variables, str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "licence"),
    [({"tag": "other", "license": "cc-by-nc-4.0"}, "cc-by-nc-4.0"), ({"tag": "other"}, "unknown")],
)
def test_other_weights_do_not_inherit_the_licence(changes, licence, state, initial_variables, tmp_path):
    assert load_pretrained(MATURITY, initial_variables, save_weights(tmp_path, state, **changes)).licence == licence


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mean": [0.485, 0.456, 0.406]}, "normalized by mean"),
        ({"std": [1, 1, 1]}, "normalized by mean"),
        ({"architecture": "tf_mobilenetv1_100"}, "architecture mismatch"),
        ({"model_args": {"pad_type": "same"}}, "pad_type"),
        ({"mean": None}, "not a timm model's config"),
    ],
)
def test_an_incompatible_config_is_rejected(changes, cause, state, initial_variables, tmp_path):
    assert cause in get_load_error(MATURITY, initial_variables, save_weights(tmp_path, state, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blocks.4.1.bn2.bias": None}, "missing tensor blocks.4.1.bn2.bias"),
        ({"blocks.4.2.bn2.bias": np.zeros(1024)}, "unexpected tensor blocks.4.2.bn2.bias"),
        ({"conv_stem.weight": np.zeros((40, 3, 3, 3))}, "(40, 3, 3, 3)"),
        ({"bn1.bias": np.full(32, np.nan)}, "non-finite"),
    ],
)
def test_the_error_names_the_invalid_tensor(changes, cause, state, initial_variables, tmp_path):
    changed = {key: value for key, value in (state | changes).items() if value is not None}
    assert cause in get_load_error(MATURITY, initial_variables, save_weights(tmp_path, changed))


def test_a_file_without_config_loads_only_if_its_normalization_is_unambiguous(
    state, initial_variables, tmp_path, caplog
):
    file = save_weights(tmp_path, state)
    (tmp_path / "config.json").unlink()
    assert load_pretrained(MATURITY, initial_variables, file).licence == "unknown"
    assert "mean (0.5, 0.5, 0.5)" in caplog.text
    assert "config.json is missing" in get_load_error(replace(MATURITY, backbone="efficientnet-b0"), {}, file)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a PyTorch checkpoint", b"\x40\0\0\0\0\0\0\0{"])
def test_other_formats_and_truncated_files_are_rejected(content, initial_variables, tmp_path):
    (tmp_path / "model.pth").write_bytes(content)
    assert "invalid safetensors file" in get_load_error(MATURITY, initial_variables, str(tmp_path / "model.pth"))


@pytest.mark.parametrize("source", ["weights/typo.safetensors", "typo", "a/b/c"])
def test_a_missing_file_is_not_requested_from_the_hub(source, initial_variables):
    assert "file not found" in get_load_error(MATURITY, initial_variables, source)


def test_tfsnet_has_no_imagenet_weights():
    assert "no ImageNet weights" in get_load_error(TFSNET, {}, HUB_NAME)
