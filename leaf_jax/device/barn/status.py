"""status.json: the state that is reported to the controller."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from leaf_jax.device.barn.cure import UNKNOWN, Cure, FrameRecord, describe_timeout
from leaf_jax.device.barn.frames import HOUR
from leaf_jax.device.barn.liveness import CLOCK_SLACK_SECONDS, TIMEOUT_INTERVALS
from leaf_jax.device.schema import Key, encode

FORMAT_VERSION = 1
STATUS_FILE = "status.json"


@dataclass(frozen=True)
class ModelSummary:
    name: Annotated[str, Key("name")]
    file: Annotated[str, Key("file")]
    is_synthetic: Annotated[bool, Key("drawn")]


@dataclass(frozen=True)
class FrameSummary:
    path: Annotated[str, Key("path")]
    time: Annotated[str, Key("time")]
    arrival_time: Annotated[str, Key("arrived")]


@dataclass(frozen=True)
class ChangeSummary:
    event: Annotated[str, Key("event")]
    time: Annotated[str, Key("time")]


@dataclass(frozen=True)
class CameraStatus:
    condition: Annotated[str, Key("condition")]
    last_frame: Annotated[FrameSummary | None, Key("last_frame")]


@dataclass(frozen=True)
class Status:
    """The content of status.json, which docs/barn.md describes."""

    barn: Annotated[str, Key("barn")]
    model: Annotated[ModelSummary, Key("model")]
    state: Annotated[str, Key("state")]
    confidence: Annotated[float, Key("confidence")]
    reason: Annotated[str | None, Key("reason")]
    expires: Annotated[str, Key("expires")]
    last_known_state: Annotated[str, Key("last_known_state")]
    last_usable_frame: Annotated[FrameSummary | None, Key("last_usable_frame")]
    last_change: Annotated[ChangeSummary | None, Key("last_change")]
    hours_in_state: Annotated[dict[str, float], Key("hours_in_state")]
    frame_counts: Annotated[dict[str, int], Key("frames")]
    cameras: Annotated[dict[str, CameraStatus], Key("cameras")]

    def to_json(self) -> str:
        """Serialize in ASCII, which any controller can parse."""
        return json.dumps({"format_version": FORMAT_VERSION, **encode(self)}, indent=1) + "\n"


def build_status(
    barn: str,
    model: ModelSummary,
    cure: Cure,
    camera_errors: Mapping[str, str],
    now: float,
    interval: float,
    is_starting: bool = False,
) -> Status:
    """Build the status. A state is valid for `TIMEOUT_INTERVALS` after a usable frame's capture, or an override.

    Args:
        barn: The barn's name.
        model: The model in use.
        cure: The cure so far.
        camera_errors: Why a camera's frames cannot be read, by camera.
        now: The controller's clock, in Unix seconds.
        interval: Seconds between one camera's frames.
        is_starting: Whether the cameras' directories are yet to be read.
    """
    timeout, usable = TIMEOUT_INTERVALS * interval, cure.last_usable

    def is_recent(time: float) -> bool:  # a future time means that the controller's clock was set back
        return time - CLOCK_SLACK_SECONDS <= now < time + timeout

    def build_camera_status(camera: str) -> CameraStatus:
        last = cure.last_frames.get(camera)
        if last is None or not is_recent(last.arrival_time):
            condition = "silent"
        else:
            condition = last.skipped or ("ok" if is_recent(last.capture_time or 0) else "not live")
        return CameraStatus(camera_errors.get(camera, condition), _summarize_frame(last))

    cameras = {camera: build_camera_status(camera) for camera in cure.cameras}
    newest = max((record.hour for record in cure.last_frames.values()), default=0.0)
    has_recent_usable = usable is not None and round((newest - usable.hour) * HOUR, 2) < timeout
    capture_time = cure.last_live.capture_time if has_recent_usable and cure.last_live else None
    override_time = cure.override_time if cure.tracker.is_held else None
    evidence_times = [time for time in (capture_time, override_time) if time is not None and is_recent(time)]
    if evidence_times:
        reason = cure.describe_inconsistency(timeout)
    elif is_starting:
        reason = "the runner has started, and has not finished reading the frames"
    elif usable and has_recent_usable and is_recent(usable.arrival_time):
        reason = (
            f"no evidence that frames are being captured now: the newest has the time {usable.time}, and frames are "
            f"not arriving at the pace of their timestamps or, without any, of --interval {interval / 60:g}"
        )
    else:
        conditions = ", ".join(sorted({camera.condition for camera in cameras.values()}))
        reason = f"{describe_timeout(timeout)} (cameras: {conditions})"
    hours: dict[str, float] = defaultdict(float)
    for change, duration in cure.list_durations():
        hours[change.state] += duration
    return Status(
        barn=barn,
        model=model,
        state=UNKNOWN if reason else cure.state,
        confidence=0.0 if reason else round(cure.tracker.confidence, 4),
        reason=reason,
        expires=_format_utc((usable.arrival_time if usable else 0) if reason else max(evidence_times) + timeout),
        last_known_state=cure.state,
        last_usable_frame=_summarize_frame(usable),
        last_change=ChangeSummary(cure.changes[-1].event, cure.changes[-1].time) if cure.changes else None,
        hours_in_state={label: round(hours[label], 2) for label in cure.labels},
        frame_counts=dict(cure.counts),
        cameras=cameras,
    )


def _summarize_frame(record: FrameRecord | None) -> FrameSummary | None:
    return None if record is None else FrameSummary(record.path, record.time, _format_utc(record.arrival_time))


def _format_utc(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
