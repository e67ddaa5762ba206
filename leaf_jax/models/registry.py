"""The named networks. An ablation is a changed config field."""

from dataclasses import replace
from typing import Any

from leaf_jax.errors import LeafError
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.network import NetworkConfig
from leaf_jax.models.stdc import StdcConfig
from leaf_jax.nn.pyramid import PyramidConfig

MATURITY = NetworkConfig("mobilenetv1", PyramidConfig(), classes=9)
TFSNET = NetworkConfig(StdcConfig(), classes=7)
PYRAMIDS = {
    "fpn": PyramidConfig(spatial_attention=False, channel_attention=False),
    "fpn-se": PyramidConfig(spatial_attention=False),
    "fpn-sp": PyramidConfig(channel_attention=False),
    "fpn-sp-se": PyramidConfig(),
}


def _configure_stdc(attention: str | None = None, **changes: Any) -> NetworkConfig:
    return replace(TFSNET, backbone=StdcConfig(attention=attention, **changes))


NETWORKS = {
    "maturity": MATURITY,
    "tfsnet": TFSNET,
    "stdc": _configure_stdc(separable_stem=False, depthwise=False, dilated=False, downsample_first=True),
    "stdc-ssc": _configure_stdc(depthwise=False, dilated=False),
    "stdc-dc": _configure_stdc(separable_stem=False, depthwise=False),
    "stdc-dsc": _configure_stdc(separable_stem=False, dilated=False),
    "stdc-ssc-dc": _configure_stdc(depthwise=False),
    "stdc-ssc-dsc": _configure_stdc(dilated=False),
    "stdc-dsc-dc": _configure_stdc(separable_stem=False),
    "stdc-ssc-dsc-dc": _configure_stdc(),
    **{f"tfsnet-{attention}": _configure_stdc(attention) for attention in ("se", "ca", "cbam", "eca")},
}


def list_network_names() -> list[str]:
    """Return the names of the papers' networks, their ablations and the backbones."""
    return [*NETWORKS, *BACKBONES]


def network_named(name: str) -> NetworkConfig:
    """Return the config for `name`: a listed network, or a backbone with a pyramid, as in `mobilenetv2+fpn-sp-se`."""
    if name in NETWORKS:
        return NETWORKS[name]
    backbone, has_head, head = name.partition("+")
    if backbone in BACKBONES and (not has_head or head in PYRAMIDS):
        return NetworkConfig(backbone, PYRAMIDS.get(head))
    raise LeafError(
        f"Unknown network {name!r}. Choose from {', '.join(list_network_names())}. "
        f"A backbone's name may end in {', '.join('+' + head for head in PYRAMIDS)}."
    )
