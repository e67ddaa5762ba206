"""A self-contained HTML page, for the report of a run or of a study."""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import numpy as np
import PIL.Image
from markupsafe import Markup

from leaf_jax.storage import write_atomically

if TYPE_CHECKING:  # the contact sheet uses this module, and needs neither Matplotlib nor JAX
    from leaf_jax.reporting.figures import Figure
    from leaf_jax.reporting.tables import Table

FORMAT_VERSION = 1
REPORT_FILE = "report.html"
MAX_IMAGE_SIZE = 256
SYNTHETIC_DATA_WARNING = (
    "The images are synthetic. They show that the pipeline works; the accuracy is no result about real leaves."
)


@dataclass(frozen=True)
class Card:
    """A row of uint8 RGB images, with a caption."""

    images: Sequence[np.ndarray]
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    """A titled part of a page. Its contents are rendered in the order of the fields."""

    title: str
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()
    cards: Sequence[Card] = ()
    code: str = ""


@dataclass(frozen=True)
class Finding:
    """A headline result at the top of a page."""

    title: str
    value: str
    detail: str


@dataclass(frozen=True)
class Page:
    """The contents of a report."""

    title: str
    subtitle: str
    warnings: Sequence[str]
    findings: Sequence[Finding]
    sections: Sequence[Section]


def write_page(page: Page, directory: Path, figure_directory: Path | None = None) -> Path:
    """Render a page as one HTML file, with its figures, images and font embedded.

    Args:
        page: The contents.
        directory: Where to write `report.html`.
        figure_directory: Where to save each figure as PDF and PNG too, if anywhere.

    Returns:
        The path of the HTML file.
    """
    from leaf_jax.reporting.figures import render_svg
    from leaf_jax.reporting.localization import CHINESE_FONTS, build_web_font, find_cjk_characters

    templates = create_template_environment()
    templates.filters["svg"] = partial(render_svg, directory=figure_directory)
    body = templates.get_template("page_body.jinja").render(page=page)
    characters = find_cjk_characters(body)
    html = templates.get_template("page.jinja").render(
        page=page,
        body=body,
        version=FORMAT_VERSION,
        font=build_web_font(characters) if characters else None,
        font_names=CHINESE_FONTS,
    )
    write_atomically(directory / REPORT_FILE, html.encode(errors="replace"))  # a file name may be invalid Unicode
    return directory / REPORT_FILE


def create_template_environment() -> jinja2.Environment:
    """Create an autoescaping Jinja environment for the templates in this package."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"jpeg": _encode_jpeg, "breakable": _insert_word_breaks}
    templates.filters["base64"] = lambda data: b64encode(data).decode()
    return templates


def _insert_word_breaks(text: str) -> Markup:
    """Escape `text`, and allow a line break after each / and _."""
    return Markup("<wbr>").join(re.split(r"(?<=[/_])", text))


def _encode_jpeg(image: np.ndarray, max_size: int = MAX_IMAGE_SIZE) -> bytes:
    """Encoding from pixels drops the source file's metadata, such as its GPS position."""
    thumbnail = PIL.Image.fromarray(np.asarray(image))
    thumbnail.thumbnail((max_size, max_size))
    thumbnail.save(file := BytesIO(), "JPEG", quality=85)
    return file.getvalue()
