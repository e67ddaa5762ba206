"""timeline.html: the operator's status page, in one self-contained file."""

import base64
import io
from collections.abc import Iterable
from functools import lru_cache
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from leaf_jax.device.barn.cure import UNKNOWN, Cure, FrameRecord
from leaf_jax.device.barn.status import Status
from leaf_jax.device.labels import get_chinese_name
from leaf_jax.device.photo import open_image
from leaf_jax.device.predictor import SYNTHETIC_MODEL_WARNING
from leaf_jax.errors import LeafError

TIMELINE_FILE = "timeline.html"
THUMBNAIL_SIZE = 640


def render_timeline(status: Status, cure: Cure) -> bytes:
    """Render the page for `status`, with the history of `cure`."""
    is_known, usable = status.state != UNKNOWN, cure.last_usable
    expected_hours = dict(zip(cure.labels, cure.tracker.state_hours, strict=True))
    texts = {
        "barn": status.barn,
        "state": _format_label(status.state),
        "detail": f"Confidence {status.confidence:.0%}" if is_known else f"Reason: {status.reason}.",
        "last_known": _format_label(cure.state),
        "expires": status.expires if is_known else "",
        "frame_time": _format_minutes(usable.time) if usable else "none yet",
        "model": status.model.name,
        "warning": SYNTHETIC_MODEL_WARNING if status.model.is_synthetic else "",
        "counts": ", ".join(f"{count} {kind}" for kind, count in cure.counts.items()) or "none",
    }
    markup = {
        "thumbnail": _render_thumbnail(usable) if usable else "",
        "bar": "".join(
            f'<i style="flex:{hours:.3f};background:{_get_state_colour(cure, change.state)}" '
            f'title="{escape(_format_label(change.state))}: {hours:.1f} h"></i>'
            for change, hours in cure.list_durations()
        ),
        "states": "".join(
            f'<tr><td><i style="background:{_get_state_colour(cure, label)}"></i>{escape(_format_label(label))}</td>'
            f"<td>{hours:.1f}</td><td>{expected_hours[label]:.1f}</td></tr>"
            for label, hours in status.hours_in_state.items()
        ),
        "changes": _render_rows(
            (_format_minutes(change.time), _format_label(change.state), _format_label(change.event))
            for change in reversed(cure.changes)
        ),
        "cameras": _render_rows(
            (
                camera,
                camera_status.condition,
                _format_minutes(camera_status.last_frame.time) if camera_status.last_frame else "",
            )
            for camera, camera_status in status.cameras.items()
        ),
    }
    template = Template(files(__package__).joinpath(TIMELINE_FILE).read_text(encoding="utf-8"))
    return template.substitute({name: escape(text) for name, text in texts.items()} | markup).encode(errors="replace")


@lru_cache(maxsize=1)
def _render_thumbnail(frame: FrameRecord) -> str:
    """Re-encode the pixels, so that none of the frame's tags reach the page."""
    try:
        image = open_image(Path(frame.path), THUMBNAIL_SIZE)
    except LeafError, OSError:  # deleted, or being overwritten
        return ""
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    source = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    return f'<img alt="The latest usable frame" src="{source}">'


def _render_rows(rows: Iterable[Iterable[str]]) -> str:
    return "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)


def _get_state_colour(cure: Cure, label: str) -> str:
    """From green through yellow to brown. A state of an earlier model is grey."""
    if label not in cure.labels:
        return "#999"
    progress = cure.labels.index(label) / max(len(cure.labels) - 1, 1)
    return f"hsl({18 + 92 * (1 - progress) ** 1.6:.0f} 65% {52 - 80 * (progress - 0.45) ** 2:.0f}%)"


def _format_label(label: str) -> str:
    return f"{label.replace('_', ' ')} {get_chinese_name(label) or ''}".strip()


def _format_minutes(time: str) -> str:
    return time[:16].replace("T", " ")
