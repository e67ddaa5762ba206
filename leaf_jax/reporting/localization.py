"""Display names of labels, and the fonts that render Chinese ones on a machine with no CJK font."""

from functools import cache
from io import BytesIO

from fontTools import subset
from matplotlib.font_manager import fontManager
from noto_cjk_sans_jp_regular import FONT_PATH

from leaf_jax.data.manifest import Manifest, format_relative_path
from leaf_jax.device.labels import CHINESE

# The bundled font covers every Chinese character, but with Japanese glyphs for a few, so these take precedence.
CHINESE_FONTS = ("Microsoft YaHei", "PingFang SC", "Noto Sans CJK SC", "Source Han Sans SC")
BUNDLED_FONT = "Noto Sans CJK JP"


def get_display_labels(manifest: Manifest) -> list[str]:
    """Return the display names of the labels of `manifest`. Tobacco labels are in Chinese if its directories are."""
    directories = {record.label: record.path.parent for record in manifest.records}
    is_chinese = all(find_cjk_characters(format_relative_path(path, manifest.root)) for path in directories.values())
    names = CHINESE if is_chinese else {label: label.replace("_", " ") for label in CHINESE}
    return [names.get(label, label) for label in manifest.labels]


def find_cjk_characters(text: str) -> str:
    """Return the distinct characters of `text` that need a CJK font."""
    return "".join(sorted(char for char in set(text) if "\u2e80" <= char <= "\uffef" or char >= "\U00020000"))


@cache
def load_plot_fonts() -> list[str]:
    """Register the bundled font with Matplotlib, and return the font families in fallback order."""
    fontManager.addfont(str(FONT_PATH))
    installed = fontManager.get_font_names()
    return ["DejaVu Sans", *(name for name in CHINESE_FONTS if name in installed), BUNDLED_FONT]


def build_web_font(characters: str) -> bytes:
    """Subset the bundled font to `characters`, as a WOFF file of a few kilobytes."""
    options = subset.Options(layout_features=[], hinting=False, desubroutinize=True, flavor="woff")
    options.drop_tables += ["GSUB", "GPOS", "BASE", "VORG", "vhea", "vmtx"]
    with subset.load_font(str(FONT_PATH), options) as font:
        subsetter = subset.Subsetter(options)
        subsetter.populate(text=characters)
        subsetter.subset(font)
        subset.save_font(font, file := BytesIO(), options)
    return file.getvalue()
