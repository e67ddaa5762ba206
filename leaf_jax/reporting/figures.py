"""Lay out panels as a figure, and render it as SVG, PDF or PNG."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO, StringIO
from pathlib import Path

import matplotlib.figure
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from leaf_jax.reporting.localization import find_cjk_characters, load_plot_fonts
from leaf_jax.storage import write_atomically

Panel = Callable[[Axes], None]

DPI = 300
SVG_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))  # None omits each
# Paul Tol's palettes, which are colour-blind safe.
COLOURS = (
    *("#117733", "#4477aa", "#cc6677", "#ddaa33", "#332288", "#66ccee"),
    *("#aa4499", "#999933", "#ee7733", "#44aa99", "#882255", "#777777"),
)
STYLE = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": "#888888",
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "svg.fonttype": "none",  # write text elements, not paths
    "svg.hashsalt": "leaf-jax",
    "text.parse_math": False,  # a $ in a label is a dollar sign
}


@dataclass(frozen=True)
class Figure:
    """A grid of panels."""

    name: str  # the stem of its file names
    caption: str
    panels: Sequence[Panel]
    columns: int = 1
    panel_inches: tuple[float, float] = (4.4, 3.0)

    @property
    def inches(self) -> tuple[float, float]:
        row_count, column_count = self.shape
        return column_count * self.panel_inches[0], row_count * self.panel_inches[1]

    @property
    def shape(self) -> tuple[int, int]:
        return -(-len(self.panels) // self.columns), min(self.columns, len(self.panels))


def render_svg(figure: Figure, directory: Path | None = None) -> str:
    """Render `figure` as an inline `<svg>` element. With a `directory`, also save it there, as `save_figure` does."""
    with _plot_figure(figure) as plotted:
        if directory:
            _write_files(plotted, figure.name, directory)
        plotted.savefig(text := StringIO(), format="svg", metadata=SVG_METADATA)
    return "<svg" + text.getvalue().partition("<svg")[2]


def save_figure(figure: Figure, directory: Path) -> None:
    """Save `figure` in `directory`, as PDF and as 300-dpi PNG."""
    with _plot_figure(figure) as plotted:
        _write_files(plotted, figure.name, directory)


def _write_files(plotted: matplotlib.figure.Figure, name: str, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    # Journals require TrueType (Type 42) fonts, but the bundled CJK font has CFF outlines.
    has_cjk = find_cjk_characters("".join(text.get_text() for text in plotted.findobj(Text)))
    with style.context({"pdf.fonttype": 3 if has_cjk else 42}):
        for suffix in ("png", "pdf"):
            plotted.savefig(file := BytesIO(), format=suffix, dpi=DPI)
            write_atomically(directory / f"{name}.{suffix}", file.getvalue())
            plotted.set_layout_engine(None)  # later formats reuse the layout


@contextmanager
def _plot_figure(figure: Figure) -> Iterator[matplotlib.figure.Figure]:
    with style.context(["default", {**STYLE, "font.family": load_plot_fonts()}]):
        plotted = matplotlib.figure.Figure(figure.inches, layout="constrained")
        grid = plotted.add_gridspec(*figure.shape)
        for index, panel in enumerate(figure.panels):
            panel(plotted.add_subplot(grid[index]))
        yield plotted
