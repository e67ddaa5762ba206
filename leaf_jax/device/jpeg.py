"""JPEG decoding that tells a complete scan from a truncated one, with or without the end-of-image (EOI) marker.

libjpeg fills in missing data without an error. A scan is complete if bytes appended to it change no pixel.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

JPEG_SIGNATURE, END_OF_IMAGE = b"\xff\xd8\xff", b"\xff\xd9"
SOI, EOI, SOS = 0xD8, 0xD9, 0xDA
MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # not a stuffed byte, a restart marker or a fill byte
VIDEO_TRAILER = re.compile(rb"\x00\x00\x00.ftyp", re.DOTALL)  # a motion photo's MP4
# The application segments that affect the pixels or hold EXIF, each with at least its fixed fields.
USED_METADATA = re.compile(rb"\xff(\xe0..JFIF.{10}|\xe1|\xe2..ICC_PROFILE\x00..|\xee..Adobe.{7})", re.DOTALL)
RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
PROBE_DATA = bytes(range(0xB7, 0, -3)) * 8  # arbitrary scan data
PROBE_SIZE = (2048, 2048)  # an image of twice this size or more is probed at a reduced scale, to bound memory


class JpegFile(JpegImageFile):
    """Pillow's JPEG reader, without the EXIF parsing that can fail while the header is read."""

    def _read_dpi_from_exif(self) -> None:
        pass


class _Segment(NamedTuple):
    marker: int
    start: int
    end: int  # after the entropy-coded data, for a scan


def load_jpeg(image: JpegImageFile, data: bytes, min_size: tuple[int, int]) -> JpegImageFile:
    """Decode a JPEG at the smallest scale that covers `min_size`.

    Args:
        image: The header opened from `data`, with its file positioned at the first scan's data.
        data: The file's bytes.
        min_size: Minimum width and height of the result.

    Returns:
        The decoded image.

    Raises:
        EOFError: The scan data is incomplete.
    """
    assert image.fp is not None
    if data.rfind(END_OF_IMAGE, image.fp.tell()) >= 0:
        with suppress(OSError):  # the marker may belong to a trailer, on which libjpeg fails
            _load_scaled(image, min_size, len(data))
            if _is_terminated_image_complete(image, data, min_size):
                return image
    return _decode_stream(_extract_complete_stream(image, data), min_size)


def repair_jpeg(data: bytes) -> bytes:
    """Remove unused or malformed application segments, and stray bytes, from the header of the JPEG `data`."""
    parts = [data[:2]]
    for marker, start, end in _iterate_segments(data):
        if marker == SOS:
            return b"".join([*parts, data[start:]])
        if marker < 0xE0 or USED_METADATA.match(data, start, end):
            parts.append(data[start:end])
    return data


def _is_terminated_image_complete(image: JpegImageFile, data: bytes, min_size: tuple[int, int]) -> bool:
    """Probe a file that has an EOI only on a sign of truncation: libjpeg's mid-grey fill, or missing scans."""
    corner = set(image.crop((image.width - 1, image.height - 1, *image.size)).tobytes())
    # With LOAD_TRUNCATED_IMAGES, Pillow ignores a decoder error and leaves the remaining rows black.
    is_filled = corner <= {127, 128} or (ImageFile.LOAD_TRUNCATED_IMAGES and corner == {0})
    if not is_filled and not image.info.get("progressive"):
        return True
    end, has_all_scans = _find_last_scan_end(image, data)
    is_terminated = data.startswith(END_OF_IMAGE, end)
    if not has_all_scans and not is_terminated:
        return False
    if has_all_scans and is_terminated and not is_filled:
        return True
    return _decode_stream(_append_probe(data[:end].rstrip(b"\xff")), min_size).tobytes() == image.tobytes()


def _extract_complete_stream(header: JpegImageFile, data: bytes) -> bytes:
    """Return `data` up to the end of its last scan, without any trailer or padding."""
    end, has_all_scans = _find_last_scan_end(header, data)
    if has_all_scans:
        video = VIDEO_TRAILER.search(data, data.rfind(b"\xff\xda", 0, end), end)
        stream = data[: video.start() if video else end].rstrip(b"\xff")
        # A preallocated file ends in a run of one byte value, which would decode as pixels.
        unpadded = stream[: len(stream.rstrip(stream[-1:])) + 1]
        if _is_stream_complete(unpadded):
            return unpadded
        # A flat region also encodes as such a run. The decoder then consumes the run to its end.
        if unpadded != stream and _is_stream_complete(stream) and not _is_stream_complete(stream[:-4]):
            return stream
    raise EOFError("its scan data is incomplete")


def _is_stream_complete(stream: bytes) -> bool:
    """Compare at the smallest scale first, which refuses a half-written file cheaply."""
    probed = _append_probe(stream)
    sizes = ((1, 1), PROBE_SIZE)
    return all(_decode_stream(stream, size).tobytes() == _decode_stream(probed, size).tobytes() for size in sizes)


def _append_probe(stream: bytes) -> bytes:
    """Append scan data, with the next restart marker for a scan that is cut exactly before one."""
    restart_count = len(RESTART_MARKER.findall(stream, stream.rfind(b"\xff\xda")))
    return b"".join([stream, PROBE_DATA, bytes([0xFF, 0xD0 + restart_count % 8]), PROBE_DATA])


def _find_last_scan_end(header: JpegImageFile, data: bytes) -> tuple[int, bool]:
    """Return the last scan's end offset, and whether the scans cover every coefficient at full precision."""
    missing = {(component, index) for component, *_ in header.layer for index in range(64)}
    scan_end = 0
    for marker, start, end in _iterate_segments(data):
        if marker != SOS:
            continue
        scan_end, fields = end, data[start + 4 : start + 2 + _read_length(data, start)]
        components, (first, last, approximation) = fields[1:-3:2], fields[-3:].rjust(3, b"\xff")
        if not header.info.get("progressive"):
            first, last, approximation = 0, 63, 0  # libjpeg ignores these fields in a sequential scan
        if approximation & 0x0F == 0:
            missing -= {(component, index) for component in components for index in range(first, last + 1)}
        if not missing:
            break
    return scan_end, not missing


def _iterate_segments(data: bytes) -> Iterator[_Segment]:
    """Yield the first image's marker segments, skipping stray bytes between them."""
    offset = 2
    while (match := MARKER.search(data, offset)) and (marker := match[0][1]) not in (SOI, EOI):
        if marker < 0xC0:  # reserved codes
            offset = match.end()
            continue
        offset = match.end() + _read_length(data, match.start())
        if marker == SOS:
            following = MARKER.search(data, offset)
            offset = following.start() if following else len(data)
        yield _Segment(marker, match.start(), offset)


def _read_length(data: bytes, segment_start: int) -> int:
    return int.from_bytes(data[segment_start + 2 : segment_start + 4])


def _decode_stream(stream: bytes, min_size: tuple[int, int]) -> JpegImageFile:
    data = stream + END_OF_IMAGE
    return _load_scaled(JpegFile(io.BytesIO(data)), min_size, len(data))


def _load_scaled(image: JpegImageFile, min_size: tuple[int, int], byte_count: int) -> JpegImageFile:
    image.draft(None, min_size)  # decode at 1/2, 1/4 or 1/8 scale
    image.decodermaxblock = byte_count  # in one call, during which other threads run
    image.load()
    return image
