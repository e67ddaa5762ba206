"""The PNG, WebP and HEIF/AVIF containers: colour tags that Pillow omits, and repair of metadata that it rejects.

A repair never alters compressed pixel data, so the decoder still refuses a truncated image.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from PIL.PngImagePlugin import PngStream

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_CRITICAL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT")
PNG_PARSED_CHUNKS = (b"tRNS", b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # the text chunks may hold EXIF or XMP
WEBP_PIXEL_CHUNKS = (b"VP8 ", b"VP8L", b"ALPH", b"ANMF")
MAX_PROFILE_BYTES = 32 << 20
# An item info entry, version 2 or 3, up to the type of an EXIF or XMP item.
HEIF_METADATA_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))(?:Exif|mime)", re.DOTALL)
PARSER_ERRORS = (OSError, ValueError, SyntaxError, LookupError, struct.error, zlib.error)


def read_colour_info(data: bytes) -> dict[str, Any]:
    """Read the colour tags of a PNG, HEIF or AVIF file. A malformed tag counts as absent.

    Args:
        data: The file's bytes.

    Returns:
        Entries for `Image.info`: `nclx_profile`, with pillow-heif's keys, and a PNG's `icc_profile`.
    """
    info: dict[str, Any] = {}
    with suppress(*PARSER_ERRORS):
        if data.startswith(PNG_SIGNATURE):
            for kind, body, _ in _iterate_png_chunks(data, stop_at=b"IDAT"):
                if kind == b"cICP":
                    info["nclx_profile"] = {"color_primaries": body[0], "transfer_characteristics": body[1]}
                elif kind == b"iCCP":  # Pillow rejects a profile above 1 MB
                    compressed = body.partition(b"\0")[2][1:]
                    info.setdefault("icc_profile", zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES))
        elif data[4:8] == b"ftyp":
            for kind, box in _iterate_primary_properties(memoryview(data)):
                if kind == b"colr" and box[:4] == b"nclx":
                    primaries, transfer = struct.unpack_from(">HH", box, 4)
                    info["nclx_profile"] = {"color_primaries": primaries, "transfer_characteristics": transfer}
    return info


def repair_png(data: bytes) -> bytes:
    """Rebuild the PNG `data` with an end chunk, and without ancillary chunks that Pillow cannot parse."""
    parts, parser = [PNG_SIGNATURE], PngStream(io.BytesIO())
    for kind, body, checksum in _iterate_png_chunks(data.rstrip(b"\0"), stop_at=b"IEND"):  # zeros: preallocation
        chunk = _encode_png_chunk(kind, body)
        if kind in PNG_CRITICAL_CHUNKS and not chunk[-4:].startswith(checksum):
            raise ValueError(f"wrong checksum in its {kind.decode()} chunk")
        with suppress(*PARSER_ERRORS):
            if kind == b"IHDR" or kind in PNG_PARSED_CHUNKS:
                parser.fp = io.BytesIO(body)
                parser.call(kind, 0, len(body))
            if kind in PNG_CRITICAL_CHUNKS + PNG_PARSED_CHUNKS:
                parts.append(chunk)
    return b"".join([*parts, _encode_png_chunk(b"IEND", b"")])


def repair_webp(data: bytes) -> bytes:
    """Rebuild the WebP `data` with consistent sizes, where only the metadata after the pixels is cut."""
    parts, offset = [b"WEBP"], 12
    while offset + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, offset)
        body = data[offset + 8 : offset + 8 + length]
        if kind in WEBP_PIXEL_CHUNKS and len(body) < length:
            raise EOFError(f"its {kind.decode().strip()} chunk has {len(body)} of {length} bytes")
        if body:
            parts += [kind, struct.pack("<I", len(body)), body, bytes(len(body) % 2)]
        offset += 8 + length + length % 2
    return b"".join([b"RIFF", struct.pack("<I", sum(map(len, parts))), *parts])


def repair_heif(data: bytes) -> bytes:
    """Give the EXIF and XMP items of the HEIF or AVIF `data` an unknown type, so that decoders skip them."""
    return HEIF_METADATA_ITEM.sub(rb"\1skip", data)


def _iterate_png_chunks(data: bytes, stop_at: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Yield each chunk's type, body and checksum. The last body and checksum may be cut short."""
    offset = len(PNG_SIGNATURE)
    while (kind := data[offset + 4 : offset + 8]).isalpha() and kind != stop_at:
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        yield kind, data[offset + 8 : end], data[end : end + 4]
        offset = end + 4


def _encode_png_chunk(kind: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)


def _iterate_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and body of each ISO base media file format box."""
    while len(data) >= 8:
        size, kind = struct.unpack_from(">I4s", data)
        header_size, size = (16, int.from_bytes(data[8:16])) if size == 1 else (8, size or len(data))
        yield kind, data[header_size:size]
        data = data[max(size, header_size) :]


def _iterate_primary_properties(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the primary item's property boxes. A gain map or a thumbnail may declare another colour space."""
    meta = dict(_iterate_boxes(dict(_iterate_boxes(data))[b"meta"][4:]))
    primary_id, boxes = int.from_bytes(meta[b"pitm"][4:]), dict(_iterate_boxes(meta[b"iprp"]))
    properties, associations = list(_iterate_boxes(boxes[b"ipco"])), io.BytesIO(boxes[b"ipma"])
    version, flags = struct.unpack(">B2xB4x", associations.read(8))
    index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
    while item_id := associations.read(4 if version else 2):
        for _ in range(int.from_bytes(associations.read(1))):
            index = int.from_bytes(associations.read(index_size)) & index_mask  # 1-based
            if index and int.from_bytes(item_id) == primary_id:
                yield properties[index - 1]
