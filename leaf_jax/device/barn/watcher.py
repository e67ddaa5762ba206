"""Poll the cameras' directories: process the new frames, then rewrite the status and the timeline page."""

import time
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from leaf_jax.device.barn.cure import Cure, FrameResult, Observation
from leaf_jax.device.barn.frames import list_new_frames
from leaf_jax.device.barn.journal import JOURNAL_FILE, LOG_FILE, Journal, PendingFrame
from leaf_jax.device.barn.override import read_request
from leaf_jax.device.barn.status import STATUS_FILE, ModelSummary, Status, build_status
from leaf_jax.device.barn.timeline import TIMELINE_FILE, render_timeline
from leaf_jax.device.photo import MAX_BYTES, ImageError, compute_digest, decode_image
from leaf_jax.device.predictor import Predictor
from leaf_jax.device.quality import find_quality_issue, is_out_of_distribution
from leaf_jax.device.schema import DECODE_ERRORS, encode
from leaf_jax.errors import LeafError
from leaf_jax.storage import write_atomically

WRITE_TIMEOUT_SECONDS = 120.0  # a broken file that has not changed for this long is not being written
FROZEN_ROW_FRACTION = 0.8  # of bit-identical rows; a frozen camera may still overlay a running clock on the rest
MAX_FLAT_RANGE = 4  # grey levels; a row of plain backdrop repeats on a working camera too
OUTPUT_SIGNATURES = {STATUS_FILE: b'"last_known_state"', LOG_FILE: b'"frame_label"', TIMELINE_FILE: b"data-expires"}
SIGNATURE_SEARCH_BYTES = 1 << 16


def open_model(model: Path, calibration: Path | None) -> Predictor:
    """Open `model` with an optional `calibration` file, and check that its labels are ordered."""
    predictor = Predictor(model, calibration, threads=1)
    if not predictor.info.ordered:
        raise LeafError(
            f"{predictor.file} has no order of states, so it cannot track a cure. Train it on timed runs "
            "(<run>/<state>/*.jpg), or classify single images with `predict`."
        )
    return predictor


def _prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory`, refusing one in which another program's files would be overwritten."""
    if not (output_directory / JOURNAL_FILE).exists():
        for name, signature in OUTPUT_SIGNATURES.items():
            if (output_directory / name).exists() and not _has_signature(output_directory / name, signature):
                raise LeafError(f"{output_directory} contains a foreign {name}. Pass another --out.")
    output_directory.mkdir(parents=True, exist_ok=True)


def _has_signature(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        head = file.read(SIGNATURE_SEARCH_BYTES)
    return not head or signature in head


def _classify_frame(predictor: Predictor, content: bytes, path: Path, previous_checksums: Sequence[int]) -> Observation:
    """Raises `ImageError` if `content` cannot be decoded, as when the file is still being written."""
    image = decode_image(content, predictor.info.size, path)
    checksums = tuple(zlib.crc32(row.tobytes()) for row in image[np.ptp(image[..., 1], axis=1) > MAX_FLAT_RANGE])
    if issue := find_quality_issue(image):  # before colour correction, which can hide a clipped sensor
        return Observation(issue, None, checksums)
    if len(set(checksums) & set(previous_checksums)) > FROZEN_ROW_FRACTION * len(set(checksums)):
        return Observation("frozen", None, checksums)
    probabilities = predictor.compute_probabilities(predictor.correct_colour(image, path))
    if not np.isfinite(probabilities).all() or is_out_of_distribution(probabilities, predictor.info.unsure_below):
        return Observation("unfamiliar", None, checksums)
    return Observation(None, probabilities, checksums)


class Watcher:
    """Tracks one barn.

    Args:
        predictor: A model with ordered labels.
        cameras: Each camera's directory.
        directory: The output directory. It is locked until `close`.
        interval: Seconds between one camera's frames.
        barn: The barn's name in the status; by default that of `directory`.
    """

    def __init__(
        self, predictor: Predictor, cameras: Sequence[Path], directory: Path, interval: float = 600.0, barn: str = ""
    ) -> None:
        self.predictor, self.output_directory, self.interval = predictor, directory, interval
        self.barn = barn or directory.resolve().name
        self.cameras = sorted({camera.resolve() for camera in cameras})
        self.camera_errors: dict[str, str] = {}  # by camera: why its frames cannot be read
        self.warnings: list[str] = []  # about files that the last poll deferred
        self._open_journal()

    def close(self) -> None:
        self._journal.close()

    def replace_model(self, predictor: Predictor) -> None:
        """Continue the cure with `predictor`."""
        self.predictor = predictor
        self.cure.adopt_model(predictor.info)

    def poll(self) -> Iterator[FrameResult]:
        """Yield the result of each new frame, with the cameras merged by time, then publish the status."""
        self.camera_errors, self.warnings = {}, []
        if self._journal.is_lost():
            self.close()
            self._open_journal()
        self._scan_cameras()
        while heads := self._get_queue_heads():
            camera = min(heads, key=lambda key: self.cure.align_frame(str(key), heads[key].frame, self.interval).time)
            if result := self._process_frame(camera, heads[camera]):
                yield result
        self._apply_override()
        self._publish_status()  # last, so that a state from the backlog is never reported as current

    def _open_journal(self) -> None:
        _prepare_output_directory(self.output_directory)
        self._journal = Journal(self.output_directory)
        try:
            self._resume_cure()
            self._publish_status(is_starting=True)  # a backlog can take minutes
        except BaseException:
            self.close()
            raise

    def _resume_cure(self) -> None:
        stored, cameras = self._journal.resume(), [str(camera) for camera in self.cameras]
        try:
            self.cure = Cure.from_json(stored) if stored else Cure.from_model_info(self.predictor.info)
        except DECODE_ERRORS as error:
            raise LeafError(f"{self._journal.path} has an invalid state ({error!r}). Delete it.") from error
        if self.cure.cameras and not set(self.cure.cameras) & set(cameras):
            raise LeafError(f"{self.output_directory} tracks another barn ({self.cure.cameras[0]}). Change --out.")
        self.cure.cameras = cameras
        self.cure.adopt_model(self.predictor.info)
        is_format_1 = stored is not None and "paces" not in stored
        if is_format_1:
            for camera in self.cameras:
                self.cure.restore_liveness(str(camera), self._journal.iterate_finished(camera), self.interval)
        is_state_lost = self._journal.is_behind or (not stored and (self.output_directory / STATUS_FILE).exists())
        if is_state_lost and (request := read_request(self.output_directory)):
            self.cure.discarded_request_time = request.request_time  # the lost state had applied it
        if is_state_lost or is_format_1 or not stored:
            self._journal.save_state(encode(self.cure))
        for name in (STATUS_FILE, TIMELINE_FILE):
            for leftover in self.output_directory.glob(f".{name}.*.partial"):  # of a killed process
                leftover.unlink()

    def _scan_cameras(self) -> None:
        started = time.time()
        for camera in self.cameras:
            if not camera.is_dir():
                self.camera_errors[str(camera)] = "folder missing"
            is_known, previous = partial(self._journal.is_known, camera), self._journal.get_last_frame(camera)
            frames = list_new_frames(camera, is_known, self.interval, previous)
            self._journal.enqueue(camera, frames, self.cure.last_poll_time, time.time())
        self.cure.last_poll_time = started

    def _get_queue_heads(self) -> dict[Path, PendingFrame]:
        healthy = (camera for camera in self.cameras if str(camera) not in self.camera_errors)
        return {camera: pending for camera in healthy if (pending := self._journal.get_next_pending(camera))}

    def _process_frame(self, camera: Path, pending: PendingFrame) -> FrameResult | None:
        try:
            observed = self._observe_frame(camera, pending)
        except LeafError as error:  # such as a missing calibration: the frames stay queued until it is fixed
            self.camera_errors[str(camera)] = str(error)
            return None
        if observed is None:
            self._journal.remove_pending(pending)
            return None
        content_digest, observation = observed
        result = self.cure.process_frame(str(camera), pending.frame, pending.arrival_time, observation, self.interval)
        self._journal.commit_frame(pending, content_digest, encode(self.cure), encode(result))
        return result

    def _observe_frame(self, camera: Path, pending: PendingFrame) -> tuple[str, Observation] | None:
        """Return the digest and the observation; None if the file has gone, has changed or is still being written."""
        frame, path = pending.frame, camera / pending.frame.name
        if frame.size > MAX_BYTES:
            return "", Observation("unreadable")
        try:
            content, file_status = path.read_bytes(), path.stat()
            if (file_status.st_size, file_status.st_mtime) != (frame.size, frame.file_time):
                return None
            content_digest = compute_digest(content)
            if self._journal.has_content(camera, content_digest):
                return content_digest, Observation("repeated")
            if self.cure.assess_timing(str(camera), frame, pending.arrival_time, self.interval).is_late:
                return content_digest, Observation("late")
            previous_checksums = self.cure.row_checksums.get(str(camera), ())
            return content_digest, _classify_frame(self.predictor, content, path, previous_checksums)
        except FileNotFoundError:
            return None
        except ImageError:
            if abs(time.time() - frame.file_time) > WRITE_TIMEOUT_SECONDS:
                return "", Observation("unreadable")
            self.warnings.append(f"{path} is still being written, and will be tried again.")
            return None
        except OSError as error:  # no permission, or a lost network mount: the file itself may be intact
            self.warnings.append(f"{path} cannot be opened ({error.strerror}), and will be tried again.")
            return None

    def _apply_override(self) -> None:
        request = read_request(self.output_directory)
        if request is None or request.request_time in (self.cure.override_time, self.cure.discarded_request_time):
            return
        if request.is_current(time.time()) and request.state in self.cure.labels:
            self.cure.set_state(request.state, request.request_time)
            self._journal.save_state(encode(self.cure))

    def _publish_status(self, is_starting: bool = False) -> None:
        info = self.predictor.info
        model = ModelSummary(info.name, str(self.predictor.file), info.synthetic)
        current = build_status(self.barn, model, self.cure, self.camera_errors, time.time(), self.interval, is_starting)
        if is_starting or current != self.status:  # limits the wear of a controller's flash memory
            write_atomically(self.output_directory / STATUS_FILE, current.to_json())
            write_atomically(self.output_directory / TIMELINE_FILE, render_timeline(current, self.cure))
            self.status: Status = current
