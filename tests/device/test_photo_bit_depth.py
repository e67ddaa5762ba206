"""Bit depths, and colour spaces that a container declares by code point."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from leaf_jax.device.photo import ImageError, decode_image

LEAF = Image.new("RGB", (64, 64), (110, 150, 90))


def encode_tiff(samples, bit_depth, order="<", photometric=None, sample_format=1, compress=False):
    """Write `samples` as one strip by the TIFF 6.0 specification, without Pillow."""
    height, width, channel_count = samples.shape
    if bit_depth in (16, 32):
        strip = samples.astype(f"{order}u{bit_depth // 8}").tobytes()
    else:
        bits = samples[..., None] >> np.arange(bit_depth)[::-1] & 1
        strip = np.packbits(bits.reshape(height, -1).astype(np.uint8), axis=1).tobytes()
    strip = zlib.compress(strip) if compress else strip
    photometric = (2 if channel_count == 3 else 1) if photometric is None else photometric
    tags = {256: width, 257: height, 258: bit_depth, 259: 8 if compress else 1, 262: photometric, 273: 134}
    tags |= {277: channel_count, 278: height, 279: len(strip), 339: sample_format}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    signature = b"II*\0" if order == "<" else b"MM\0*"
    return signature + struct.pack(f"{order}IH", 8, len(tags)) + entries + bytes(4) + strip


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("bit_depth", "channel_count"), [(32, 1), *((depth, count) for depth in (8, 10, 12, 14, 16) for count in (1, 3))]
)
def test_tiff_samples_are_scaled_by_their_bit_depth(bit_depth, channel_count, order, compress):
    samples = np.random.default_rng(bit_depth).integers(0, 1 << bit_depth, (15, 15, channel_count))
    data = encode_tiff(samples, bit_depth, order, compress=compress)
    expected = np.broadcast_to(samples / ((1 << bit_depth) - 1) * 255, (15, 15, 3))
    np.testing.assert_allclose(decode_image(data, 15), expected, atol=1)
    with pytest.raises(ImageError, match="truncated"):
        decode_image(data[:-20], 15)


@pytest.mark.parametrize(
    ("value", "bit_depth", "options"),
    [
        (65535 - 90 * 257, 16, {"photometric": 0}),
        (90 << 7, 16, {"sample_format": 2}),
        (90 << 23, 32, {"sample_format": 2}),
        (90 * 257, 32, {"sample_format": 2}),
        (90, 32, {"sample_format": 2}),
    ],
)
def test_inverted_signed_and_widened_tiff_samples(value, bit_depth, options):
    assert (decode_image(encode_tiff(np.full((4, 4, 1), value), bit_depth, **options), 4) == 90).all()


@pytest.mark.parametrize(
    ("bit_depth", "options", "cause"), [(6, {}, "BitsPerSample=6"), (32, {"sample_format": 3}, "floating-point")]
)
def test_an_unsupported_tiff_is_refused_by_name(bit_depth, options, cause):
    with pytest.raises(ImageError, match=f"{cause}.*not supported"):
        decode_image(encode_tiff(np.zeros((4, 4, 1), int), bit_depth, **options), 4)


def encode_with_code_points(image_format, primaries, transfer):
    file = io.BytesIO()
    if image_format == "HEIF":
        code_points = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        pixels = (np.asarray(LEAF, np.uint16) * 257).tobytes()  # stored in 10 bits, as cameras do
        pillow_heif.encode("RGB;16", LEAF.size, pixels, file, quality=-1, **code_points)
        return file.getvalue()
    LEAF.save(file, image_format, quality=100)
    data = file.getvalue()
    if image_format == "AVIF":
        offset = data.index(b"colrnclx") + 8
        return data[:offset] + struct.pack(">HH", primaries, transfer) + data[offset + 4 :]
    chunk = b"cICP" + bytes([primaries, transfer, 0, 1])
    return data[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + data[33:]


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "cause"),
    [(9, 16, r"BT\.2020.*PQ"), (9, 18, r"BT\.2020.*HLG"), (12, 16, "PQ"), (1, 8, "linear"), (11, 13, "DCI-P3")],
)
def test_hdr_is_refused_by_name(image_format, primaries, transfer, cause):
    with pytest.raises(ImageError, match=f"{cause}.*sRGB"):
        decode_image(encode_with_code_points(image_format, primaries, transfer), 8)


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "space"),
    [(1, 13, "sRGB"), (2, 2, "sRGB"), (12, 13, "Display P3"), (9, 14, "ITU-R BT.2020")],
)
def test_sdr_code_points_match_colour_science(image_format, primaries, transfer, space):
    import colour

    data = encode_with_code_points(image_format, primaries, transfer)
    codes = np.asarray(Image.open(io.BytesIO(data)) if image_format == "AVIF" else LEAF)[0, 0] / 255  # AVIF is lossy
    expected = colour.RGB_to_RGB(codes, space, "sRGB", apply_cctf_decoding=True, apply_cctf_encoding=True) * 255
    assert decode_image(data, 8)[0, 0] == pytest.approx(expected, abs=2)
