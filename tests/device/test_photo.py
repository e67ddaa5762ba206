import io
import shutil
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFile

from leaf_jax.device.photo import (
    TRANSPOSE_BY_ORIENTATION,
    ImageError,
    decode_image,
    find_images,
    open_image,
    read_photo,
)

UNUSUAL_FILES = [
    "basi2c08.png", "basn0g16.png", "basn2c16.png", "basn3p08.png", "basn6a08.png", "cmyk.jpg", "display_p3.jpg",
    "flower.webp", "heic_named_as.jpg", "icc_swapped_channels.jpg", "phone.heic", "two_frames.mpo",
]  # fmt: skip
SCENE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((320, 240))


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def compute_mean_difference(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int)).mean()


@pytest.mark.parametrize("name", UNUSUAL_FILES)
def test_unusual_formats_match_imagemagick(name, shared, tmp_path):
    magick = shutil.which("magick") or shutil.which("convert-im6")
    if not magick:
        pytest.skip("needs ImageMagick")
    path = shared / "data/formats/odd" / name
    (tmp_path / "srgb.icc").write_bytes(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    image_format = "heic" if "heic" in name else "jpeg" if name.endswith("mpo") else path.suffix[1:]
    # Like browsers, the reader ignores a PNG's gamma chunk. ImageMagick leaves HEIC in YCbCr until it is asked.
    colour = ["-set", "colorspace", "sRGB"] if image_format == "png" else ["-colorspace", "sRGB"]
    if name in ("display_p3.jpg", "icc_swapped_channels.jpg"):
        colour = ["-profile", "srgb.icc"]
    flatten = ["-background", "white", "-alpha", "remove", "-depth", "8", "-strip"]
    subprocess.run(
        [magick, f"{image_format}:{path}[0]", "-auto-orient", *colour, *flatten, "out.ppm"], cwd=tmp_path, check=True
    )
    expected = Image.open(tmp_path / "out.ppm")
    full, small = (
        compute_mean_difference(open_image(path), expected),
        compute_mean_difference(read_photo(path, 224), expected.resize((224, 224), 2)),
    )
    print(f"{name}: {full:.2f} at full size, {small:.2f} at 224")
    assert full < 1
    assert small < 1.5


def test_the_eight_orientation_files_give_one_image(shared):
    upright, *transposed = (read_photo(path, 224) for path in find_images(shared / "data/formats/orientation"))
    differences = [compute_mean_difference(upright, image) for image in transposed]
    print(differences)
    assert len(transposed) == 7
    assert max(differences) < 2  # each file has its own number painted on it


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
def test_orientation_is_applied_once(image_format, orientation):
    stored = SCENE.transpose(TRANSPOSE_BY_ORIENTATION[{6: 8, 8: 6}.get(orientation, orientation)])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert (
        compute_mean_difference(
            decode_image(encode_image(stored, image_format, exif=exif), 32), SCENE.resize((32, 32), 2)
        )
        < 6
    )


def test_a_heic_is_rotated_once():
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    stored = SCENE.transpose(Image.Transpose.ROTATE_90)
    pillow_heif.encode("RGB", stored.size, stored.tobytes(), file, exif=exif.tobytes())
    assert compute_mean_difference(decode_image(file.getvalue(), 32), SCENE.resize((32, 32), 2)) < 6


@pytest.mark.parametrize("space", ["Display P3", "Adobe RGB (1998)"])
def test_wide_colour_that_only_a_tag_declares(space):
    import colour

    leaf, file = Image.new("RGB", (64, 64), (110, 150, 70)), io.BytesIO()
    if space == "Display P3":
        pillow_heif.encode("RGB", leaf.size, leaf.tobytes(), file, quality=-1, color_primaries=12)
    else:
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
        leaf.save(file, "JPEG", quality=100, exif=exif)
    codes = np.array([110, 150, 70]) / 255
    expected = colour.RGB_to_RGB(codes, space, "sRGB", apply_cctf_decoding=True, apply_cctf_encoding=True) * 255
    assert decode_image(file.getvalue(), 8)[0, 0] == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("is_lenient", [False, True])
@pytest.mark.parametrize(
    ("image_format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("AVIF", {})],
)
def test_every_truncation_is_refused(image_format, options, is_lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)  # as other libraries set it
    data = encode_image(SCENE, image_format, **options)
    for length in (0, 1, 3, 20, *range(100, len(data) - 20, len(data) // 17)):
        with pytest.raises(ImageError, match=r"frame\.jpg is"):
            decode_image(data[:length], 32, "frame.jpg")


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(20_000)], ids=["closed", "preallocated"])
def test_a_half_written_jpeg_never_comes_out_grey(ending, options):
    data = encode_image(
        SCENE, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0\xff\xd9", **options
    )  # a thumbnail's end
    for length in range(700, len(data) - 300, 97):
        with pytest.raises(ImageError, match="truncated"):
            decode_image(data[:length] + ending, 32)


def test_grey_images_and_trailing_bytes_are_not_truncation():
    assert (decode_image(encode_image(Image.new("RGB", (99, 99), "gray"), "JPEG"), 16) == 128).all()
    assert (
        compute_mean_difference(
            decode_image(encode_image(SCENE, "JPEG") + b"a motion photo's video", 32), SCENE.resize((32, 32), 2)
        )
        < 6
    )


def test_48_megapixels_are_read_and_more_than_the_limit_are_not():
    data = encode_image(Image.new("L", (8000, 6000), 200), "JPEG")
    assert (decode_image(data, 224) == 200).all()
    with pytest.raises(ImageError, match="250 megapixels"):
        decode_image(data.replace(struct.pack(">HH", 6000, 8000), struct.pack(">HH", 60000, 60000), 1), 224)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_jpeg_is_read_without_a_warning():
    assert (decode_image(encode_image(Image.new("L", (16320, 12240), 200), "JPEG"), 224) == 200).all()


@pytest.mark.slow
def test_a_200_megapixel_heic_is_read(shared):
    assert read_photo(shared / "cases/images/flat_200mp.heic", 224).mean() == pytest.approx(110, abs=1)


def test_open_image_keeps_the_aspect_ratio_and_drops_the_tags(write_blank_images):
    path = write_blank_images("叶 é.jpg", tags={ExifTags.Base.Orientation: 6, ExifTags.IFD.GPSInfo: {1: "N"}})
    assert [open_image(path, size).size for size in (None, 32, 999)] == [(48, 64), (24, 32), (48, 64)]
    assert not open_image(path).getexif()


def test_a_missing_file_is_an_image_error(tmp_path):
    with pytest.raises(ImageError, match="cannot be opened"):
        read_photo(tmp_path / "gone.jpg", 8)


def test_find_images_skips_other_files_and_link_cycles(write_blank_images, tmp_path):
    write_blank_images("a/1.JPG", "a/._1.jpg", ".trash/2.jpg", "__MACOSX/a/1.jpg", "a/@eaDir/3.jpg", "b/4.png")
    for name in ("a/Thumbs.db", "a/notes.docx"):
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/1.JPG", tmp_path / "b/4.png"]


def test_find_images_skips_nas_directories_but_not_similar_class_names(write_blank_images, tmp_path):
    system = ["@Recycle", "@Recently-Snapshot", ".@__thumb", "@Transcode", "#recycle", "#snapshot", "@SynoResource"]
    system += ["~snapshot", "Network Trash Folder", "Network Recycle Bin 1", "$RECYCLE.BIN", "trashbox"]
    classes = ["#1", "@home", "recycled", "snapshot"]
    write_blank_images(
        *(f"{parent}{name}/1.jpg" for name in system for parent in ("", "#1/")), *(f"{name}/1.jpg" for name in classes)
    )
    assert find_images(tmp_path) == [tmp_path / name / "1.jpg" for name in classes]


@pytest.mark.skipif(sys.platform != "linux", reason="the path is longer than other systems allow")
def test_find_images_walks_1200_nested_directories(tmp_path):
    directories = [tmp_path / ("d/" * depth) for depth in range(1, 1201)]
    for directory in directories:
        directory.mkdir()
    (directories[-1] / "1.jpg").touch()
    try:
        assert find_images(tmp_path) == [directories[-1] / "1.jpg"]
    finally:
        shutil.rmtree(directories[0])
