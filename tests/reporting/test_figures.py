import warnings
from functools import partial
from io import BytesIO
from xml.etree import ElementTree

import pytest
from fontTools.ttLib import TTFont
from PIL import Image

from leaf_jax.reporting import panels
from leaf_jax.reporting.figures import Figure, render_svg, save_figure
from leaf_jax.reporting.localization import build_web_font


def test_chinese_and_special_characters_are_rendered_literally(tmp_path):
    labels = ["变黄凋萎", r"$\nonsense$", "<b>&"]
    figure = Figure(
        "f", "", [partial(panels.plot_confusion_matrix, labels=labels, counts=[[1, 0, 0], [0, 2, 1], [0, 0, 0]])]
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each character that no font has
        save_figure(figure, tmp_path)
        texts = set(ElementTree.fromstring(render_svg(figure)).itertext())
    assert set(labels) <= texts
    assert (tmp_path / "f.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(tmp_path / "f.png") as png:
        assert png.info["dpi"] == pytest.approx((300, 300), abs=0.01)


def test_the_web_font_has_only_the_requested_characters():
    font = build_web_font("变黄过熟")
    assert set(map(chr, TTFont(BytesIO(font)).getBestCmap())) == set("变黄过熟")
    assert len(font) < 10_000
