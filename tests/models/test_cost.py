import json
import subprocess
import sys

import jax
import pytest

from leaf_jax.cli import main
from leaf_jax.models.cost import compute_network_cost
from leaf_jax.models.network import get_variable_shapes
from leaf_jax.models.registry import list_network_names, network_named

TRAINABLE = {  # the curing paper's Tables 3 and 4, with two inconsistent entries corrected
    "tfsnet": 203_058,
    "stdc": 763_495,
    "stdc-ssc": 756_610,
    "stdc-dc": 757_159,
    "stdc-dsc": 203_607,
    "stdc-ssc-dc": 756_610,  # printed as 756,622, though dilation adds no weights
    "stdc-ssc-dsc": 203_058,
    "stdc-dsc-dc": 203_607,
    "stdc-ssc-dsc-dc": 203_058,
    "tfsnet-se": 254_258,  # printed as 203,058, though SE has weights
    "tfsnet-ca": 280_002,
    "tfsnet-cbam": 254_650,
    "tfsnet-eca": 203_070,
}
WITH_STATISTICS = {  # the maturity paper's Table 2, which is Keras's count
    "maturity": 3_357_276,
    "mobilenetv1": 3_238_089,
    "mobilenetv2": 2_269_513,
    "mobilenetv3-small": 1_539_193,
    "mobilenetv3-large": 4_237_961,
    "vgg16": 134_297_417,
    "vgg19": 139_607_113,
    "efficientnet-b0": 4_061_100 - 7,  # Keras counts the 7 values of its input normalization
    "efficientnet-b1": 6_586_768 - 7,
    "resnet50": 23_606_153 - 26_560,  # and its ResNet has a bias before each BatchNorm
}
MILLIONS = {  # the curing paper's Table 5: parameters, multiply-adds
    "tfsnet": (0.203, 172.39),
    "resnet18": (11.18, 1823.53),
    "shufflenetv2": (1.26, 151.69),
    "fastvit": (3.26, 550.3),
}


@pytest.fixture(scope="module")
def listing():
    command = [sys.executable, "-c", "from leaf_jax.cli import main; main()", "models", "--json"]
    return {row["name"]: row for row in json.loads(subprocess.run(command, capture_output=True, check=True).stdout)}


def test_every_network_is_listed(listing):
    assert list(listing) == list_network_names()


def test_parameter_counts_match_the_papers(listing):
    assert {name: listing[name]["parameters"] for name in TRAINABLE} == TRAINABLE
    assert {name: listing[name]["parameters_with_statistics"] for name in WITH_STATISTICS} == WITH_STATISTICS
    assert listing["maturity"]["parameters"] == 3_335_260


@pytest.mark.parametrize("name", MILLIONS)
def test_multiply_adds_match_the_curing_paper(name, listing):
    assert (listing[name]["parameters"] / 1e6, listing[name]["macs"] / 1e6) == pytest.approx(MILLIONS[name], rel=3e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("maturity", "tfsnet-cbam", "mobilevit") else pytest.mark.slow)
        for name in list_network_names()
    ],
)
def test_counts_match_the_variable_shapes(name):
    config = network_named(name)
    shapes = get_variable_shapes(config)
    expected = tuple(sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in (shapes["params"], shapes))
    assert compute_network_cost(config)[:2] == expected


def test_multiply_adds_scale_with_the_input_area():
    config, classifier = network_named("resnet18"), 512 * 9
    assert compute_network_cost(config, 128).macs - classifier == 4 * (
        compute_network_cost(config, 64).macs - classifier
    )


def test_table_of_selected_networks(capsys):
    assert main(["models", "tfsnet", "mobilenetv1+fpn-sp-se"]) == 0
    table = capsys.readouterr().out
    assert "203,058" in table
    assert "3,357,276" in table


def test_unknown_name_lists_the_known_ones(capsys):
    assert main(["models", "mobilenet", "--json"]) == 1
    captured = capsys.readouterr()
    assert not captured.out
    assert "mobilenetv1" in captured.err
