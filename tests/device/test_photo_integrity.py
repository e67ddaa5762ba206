"""Complete pixel data is decoded whatever surrounds it, and incomplete pixel data is refused."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile

from leaf_jax.device.photo import ImageError, decode_image, read_tags

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # about the malformed tags

SCENE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)).resize((160, 120))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged, so that a reader that ignores the profile is caught.
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
EOI = b"\xff\xd9"
VIDEO = b"\0\0\0\x18ftypmp42" + np.random.default_rng(1).bytes(5000) + EOI
JPEG_OPTIONS = {
    "baseline": {},
    "optimized": {"optimize": True, "subsampling": 0},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_rows": 1},
}
JPEG_TRAILERS = {"none": b"", "zeros": bytes(20_000), "erased flash": b"\xff" * 999, "video": VIDEO}


def encode_image(image_format, image=SCENE, **options):
    file = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.encode(image.mode, image.size, image.tobytes(), file, **options)
    else:
        image.save(file, image_format, **options)
    return file.getvalue()


def encode_exif(orientation=1):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Model: "camera " * 20})
    return exif.tobytes()


def insert_jpeg_segment(data, marker, body):
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + data[2:]


def insert_png_chunk(data, kind, body, checksum=None, offset=33):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    return data[:offset] + struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", checksum) + data[offset:]


def assert_same_pixels(data, expected_data):
    np.testing.assert_array_equal(decode_image(data, 32), decode_image(expected_data, 32))


def assert_refused(data):
    with pytest.raises(ImageError, match=r"truncated|damaged"):
        decode_image(data, 32)


@pytest.fixture(params=[False, True], ids=["strict Pillow", "lenient Pillow"])
def any_truncation_setting(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)  # as other libraries set it


@pytest.mark.usefixtures("any_truncation_setting")
@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize(
    "trailer", [*JPEG_TRAILERS.values(), b"\xff", b"SEFH" * 9, encode_image("JPEG")], ids=lambda trailer: len(trailer)
)
def test_a_complete_jpeg_needs_no_end_marker(options, trailer):
    data = encode_image("JPEG", **JPEG_OPTIONS[options])
    assert_same_pixels(data[:-2] + trailer, data)


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("colour", ["white", "gray", "green"])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_flat_region_is_not_taken_for_padding(options, colour, mode):
    for height in range(16, 80, 8):  # moves the last code across byte boundaries
        image = Image.new("RGB", (160, height), colour)
        for image_variant in (image, Image.fromarray(np.vstack([SCENE, image]))):
            data = encode_image("JPEG", image_variant.convert(mode), **JPEG_OPTIONS[options])
            assert_same_pixels(data[:-2], data)


@pytest.mark.usefixtures("any_truncation_setting")
@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("trailer", JPEG_TRAILERS)
def test_an_incomplete_jpeg_is_refused_whatever_follows_it(options, trailer):
    data = encode_image("JPEG", **JPEG_OPTIONS[options])
    marker_offsets = [index for index in range(len(data) - 2) if data[index] == 0xFF and data[index + 1] >= 0xC0]
    # Zeros or a video can supply valid codes for the last blocks, and such a file is a complete JPEG.
    last_length = len(data) - (100 if trailer in ("zeros", "video") else 3)
    for length in (*range(200, last_length, 211), *range(last_length - 5, last_length + 1), *marker_offsets[1:]):
        assert_refused(data[:length] + JPEG_TRAILERS[trailer])


def test_a_jpeg_closed_at_a_restart_marker_or_in_an_early_scan_is_refused():
    data = encode_image("JPEG", restart_marker_rows=1)
    assert_refused(data[: data.rindex(b"\xff\xd3")] + EOI)
    data = encode_image("JPEG", progressive=True)
    assert_refused(data[: len(data) // 3] + EOI)


@pytest.mark.parametrize(
    ("marker", "body"),
    [
        (0xE0, b"JFIF\0"),
        (0xE1, b"Exif\0\0" + bytes(64)),
        (0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        (0xE1, b"Exif\0\0II+\0\x08\0\0\0"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"ICC_PROFILE\0\1\1" + SRGB_PROFILE[:300]),
        (0xE2, b"ICC_PROFILE\0\1\2" + SRGB_PROFILE[:300]),
        (0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
        (0xEE, b"Adobe"),
        (0xF3, b"\xff\x01 a reserved segment"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_malformed_jpeg_metadata_is_ignored(marker, body):
    data = encode_image("JPEG", dpi=(72, 72))
    assert_same_pixels(insert_jpeg_segment(data, marker, body), data)


def test_intact_metadata_survives_a_repair(tmp_path):
    options = {"exif": encode_exif(orientation=6), "icc_profile": SWAPPED_PROFILE}
    jpeg, png = encode_image("JPEG", **options), encode_image("PNG", **options)
    for data, damaged in (
        (jpeg, insert_jpeg_segment(jpeg, 0xEE, b"Adobe")),
        (png, insert_png_chunk(png, b"pHYs", b"")),
    ):
        assert_same_pixels(damaged, data)
        (tmp_path / "image").write_bytes(damaged)
        assert read_tags(tmp_path / "image")[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("offset", [33, -12], ids=["before the pixels", "after the pixels"])
@pytest.mark.parametrize(
    ("kind", "body", "checksum"),
    [
        (b"tEXt", b"exif\0b'Exif\\x00'", None),
        (b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hexadecimal", None),
        (b"tEXt", b"Comment\0edited in place", 0),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3 << 20)), None),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * (3 << 20)), None),
        (b"iCCP", b"name\0\7not deflate", None),
        (b"eXIf", b"garbage", None),
        (b"gAMA", b"", None),
        (b"cICP", b"", None),
        (b"acTL", b"", None),
    ],
    ids=lambda value: repr(value)[:16],
)
def test_malformed_or_oversized_png_metadata_is_ignored(kind, body, checksum, offset):
    data = encode_image("PNG")
    assert_same_pixels(insert_png_chunk(data, kind, body, checksum, offset), data)


def test_a_large_png_profile_is_applied():
    pixels = decode_image(encode_image("PNG", icc_profile=SWAPPED_PROFILE + bytes(2 << 20)), 32)
    np.testing.assert_allclose(pixels[..., ::-1], decode_image(encode_image("PNG"), 32), atol=1)


@pytest.mark.usefixtures("any_truncation_setting")
@pytest.mark.parametrize("padding", [b"", bytes(99_000)], ids=["cut", "preallocated"])
def test_a_png_needs_its_pixels_but_not_its_end_chunk(padding):
    data = encode_image("PNG")
    for missing_count in (1, 8, 12, 16, 20):  # IEND is 12 bytes, after two checksums of 4
        assert_same_pixels(data[:-missing_count] + padding, data)
    for length in range(50, len(data) - 30, 997):
        assert_refused(data[:length] + padding)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_any_corruption_of_exif_leaves_the_pixels(image_format):
    data = encode_image(image_format, exif=encode_exif())
    start, expected = data.index(b"MM\0*"), decode_image(data, 32)

    @given(st.integers(0, 40), st.binary(min_size=1, max_size=12))
    def check_corruption(offset, noise):
        corrupted = data[: start + offset] + noise + data[start + offset + len(noise) :]
        pixels = decode_image(corrupted, 32)
        assert np.array_equal(np.sort(pixels, None), np.sort(expected, None))  # the noise may set an orientation

    check_corruption()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize("profile", [SRGB_PROFILE[:300], b"not a profile"], ids=["cut", "garbage"])
def test_a_damaged_profile_is_ignored(image_format, profile):
    assert_same_pixels(encode_image(image_format, icc_profile=profile), encode_image(image_format))


@pytest.mark.parametrize("image_format", ["WEBP", "HEIF"])
def test_a_file_cut_in_its_trailing_metadata_is_decoded(image_format):
    data = encode_image(image_format, exif=encode_exif(orientation=6))
    assert b"camera" in data[-50:]
    assert_same_pixels(data[:-50], data)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("tag", [ExifTags.Base.ImageDescription, ExifTags.Base.XResolution, ExifTags.Base.XMLPacket])
@pytest.mark.parametrize("field", [(2, 99, 1 << 30), (2, 1 << 30, 8), (2, 3, 0x4141), (3, 2, 7), (99, 1, 0)], ids=str)
def test_a_malformed_tiff_tag_is_ignored(compression, tag, field):
    tags = {270: "description", 282: 72, 283: 72, 296: 3, 700: b"<xmp/>"}
    data = encode_image("TIFF", tiffinfo=tags, compression=compression, icc_profile=SWAPPED_PROFILE)
    (directory,) = struct.unpack_from("<I", data, 4)
    entry = next(
        offset for offset in range(directory + 2, len(data), 12) if data[offset : offset + 2] == struct.pack("<H", tag)
    )
    assert_same_pixels(data[: entry + 2] + struct.pack("<HII", *field) + data[entry + 12 :], data)


@pytest.mark.usefixtures("any_truncation_setting")
@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("BMP", {}),
        ("GIF", {}),
        ("HEIF", {}),
        ("TIFF", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"exif": encode_exif()}),
        ("AVIF", {"exif": encode_exif()}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_truncated_pixel_data_is_refused_in_every_format(image_format, options):
    data = encode_image(image_format, **options)
    for length in range(20, len(data) - 250, len(data) // 23):
        assert_refused(data[:length])
