"""TIFF structures: EXIF directories, bit depths that Pillow does not scale or decode, and tags that it rejects."""

import io
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

Tag = ExifTags.Base

TIFF_SIGNATURES = (b"II*\0", b"MM\0*")  # without BigTIFF
STRIP_TAGS = {Tag.ImageLength, Tag.Compression, Tag.StripOffsets, Tag.RowsPerStrip, Tag.StripByteCounts}
PIXEL_TAGS = STRIP_TAGS | {
    Tag.ImageWidth, Tag.BitsPerSample, Tag.PhotometricInterpretation, Tag.FillOrder, Tag.Orientation,
    Tag.SamplesPerPixel, Tag.PlanarConfiguration, Tag.T4Options, Tag.T6Options, Tag.Predictor, Tag.ColorMap,
    Tag.TileWidth, Tag.TileLength, Tag.TileOffsets, Tag.TileByteCounts, Tag.InkSet, Tag.ExtraSamples, Tag.SampleFormat,
    Tag.JPEGTables, Tag.YCbCrCoefficients, Tag.YCbCrSubSampling, Tag.YCbCrPositioning, Tag.ReferenceBlackWhite,
    Tag.InterColorProfile,
}  # fmt: skip
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # values of PhotometricInterpretation
SIGNED_INTEGER = 2  # a value of SampleFormat
LONG = 4  # a field type


class UnsupportedImageError(Exception):
    """An intact image with no defined conversion to 8-bit sRGB. The message names its pixel format."""


def read_exif(image: Image.Image, directory: ExifTags.IFD | None = None) -> dict[int, Any]:
    """Read one EXIF directory without decoding the pixels.

    Args:
        image: An opened image of any format.
        directory: The subdirectory to read, or None for the main directory.

    Returns:
        The values by tag. Malformed tags and directories are left out.
    """
    values = {}
    with suppress(Exception):  # Pillow raises a different type for each kind of malformed field
        # Called on the base class, since PNG's own method decodes the pixels to look for tags behind them.
        exif = Image.Image.getexif(image)
        if directory is not None:
            return exif.get_ifd(directory)
        for tag in exif:
            with suppress(Exception):
                values[tag] = exif[tag]
    return values


def scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale an integer greyscale `image` by its bit depth: a TIFF's BitsPerSample, otherwise 16."""
    tags, samples = getattr(image, "tag_v2", {}), np.asarray(image)
    bit_depth = tags.get(Tag.BitsPerSample, (16,))[0]
    is_signed = tags.get(Tag.SampleFormat, (1,))[0] == SIGNED_INTEGER
    if samples.dtype == np.int32:
        samples = samples.clip(0) if is_signed else samples.view(np.uint32)
    if bit_depth == 32 and (maximum := samples.max()) < 1 << 16:
        bit_depth = 8 if maximum < 1 << 8 else 16  # Pillow and NumPy store narrower data in 32 bits, unscaled
    elif is_signed:
        bit_depth -= 1
    pixels = (samples >> (bit_depth - 8)).astype(np.uint8)
    return Image.fromarray(~pixels if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO else pixels)


def repair_tiff(data: bytes) -> bytes:
    """Rebuild the TIFF `data` with only the tags that affect its pixels, and 9- to 15-bit samples as 8-bit ones."""
    data = _rewrite_directory(data, PIXEL_TAGS, {})
    file, tags = io.BytesIO(data), ImageFileDirectory_v2(data[:8])
    file.seek(tags.next)
    tags.load(file)
    bit_depths = set(tags.get(Tag.BitsPerSample, (1,)))
    return data if bit_depths <= {1, 2, 4, 8, 16, 32} else _convert_packed_samples(data, tags)


def _convert_packed_samples(data: bytes, tags: ImageFileDirectory_v2) -> bytes:
    """Decode the strips as rows of bytes, and return a TIFF of each sample's 8 most significant bits."""
    bit_depth, channel_count = tags[Tag.BitsPerSample][0], tags.get(Tag.SamplesPerPixel, 1)
    layout_tags = (Tag.PlanarConfiguration, Tag.Predictor, Tag.FillOrder)
    if (
        not 8 < bit_depth < 16
        or (tags.get(Tag.PhotometricInterpretation), channel_count) not in ((BLACK_IS_ZERO, 1), (RGB, 3))
        or any(tags.get(tag, 1) != 1 for tag in layout_tags)
        or Tag.TileWidth in tags
    ):
        raise UnsupportedImageError(f"a TIFF layout with BitsPerSample={bit_depth}")
    sample_count = tags[Tag.ImageWidth] * channel_count
    row_bytes = (sample_count * bit_depth + 7) // 8
    as_bytes = {Tag.ImageWidth: row_bytes, Tag.BitsPerSample: 8, Tag.PhotometricInterpretation: BLACK_IS_ZERO}
    strips = TiffImageFile(io.BytesIO(_rewrite_directory(data, STRIP_TAGS, as_bytes)))
    if max(map(sum, zip(tags[Tag.StripOffsets], tags[Tag.StripByteCounts], strict=True))) > len(data):
        raise EOFError("a strip ends after the end of the file")
    rows = np.asarray(strips)
    index, shift = np.divmod(np.arange(sample_count) * bit_depth, 8)
    shift = shift.astype(np.uint8)
    samples = rows[:, index] << shift | rows[:, index + 1] >> (8 - shift)
    image, file = Image.fromarray(samples.reshape(len(rows), -1, 3) if channel_count == 3 else samples), io.BytesIO()
    orientation = {Tag.Orientation: tags.get(Tag.Orientation, 1)}
    image.save(file, "TIFF", tiffinfo=orientation, icc_profile=tags.get(Tag.InterColorProfile))
    return file.getvalue()


def _rewrite_directory(data: bytes, kept_tags: set[Tag], new_values: Mapping[Tag, int]) -> bytes:
    """Overwrite the first image file directory in place, so that every offset in the file stays valid."""
    order = "<" if data.startswith(b"II") else ">"
    (offset,) = struct.unpack_from(f"{order}I", data, 4)
    (entry_count,) = struct.unpack_from(f"{order}H", data, offset)
    entries = dict(struct.unpack_from(f"{order}H10s", data, offset + 2 + 12 * index) for index in range(entry_count))
    entries = {tag: field for tag, field in entries.items() if tag in kept_tags}
    entries |= {tag: struct.pack(f"{order}HII", LONG, 1, value) for tag, value in new_values.items()}
    fields = b"".join(struct.pack(f"{order}H10s", *entry) for entry in sorted(entries.items()))
    directory = struct.pack(f"{order}H", len(entries)) + fields + bytes(4)
    if len(entries) > entry_count:
        raise ValueError("its image file directory lacks required tags")
    return data[:offset] + directory + data[offset + len(directory) :]
