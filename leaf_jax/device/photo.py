"""Find and decode image files. Training, prediction and the barn runner all use this reader."""

import hashlib
import io
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from leaf_jax.device.containers import PNG_SIGNATURE, read_colour_info, repair_heif, repair_png, repair_webp
from leaf_jax.device.jpeg import JPEG_SIGNATURE, JpegFile, load_jpeg, repair_jpeg
from leaf_jax.device.srgb import convert_to_opaque_8_bits, convert_to_srgb
from leaf_jax.device.tiff import TIFF_SIGNATURES, UnsupportedImageError, read_exif, repair_tiff
from leaf_jax.errors import LeafError

MAX_MEGAPIXELS = 250
SERIAL_DECODE_MEGAPIXELS = 100  # a larger image takes about 1 GB, so threads decode one at a time
MAX_BYTES = 1 << 30
SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".heic", ".heif", ".hif", ".webp", ".avif", ".tif", ".tiff", ".bmp",
)  # fmt: skip
SYSTEM_DIRECTORY = re.compile(
    r"""
    @(eadir|tmp|sharebin|sharesnap|syno\w+|cloudstation) | \#(recycle|snapshot)  # Synology, Asustor
    | @(recycle|recently-snapshot|transcode|__thumb) | network\ recycle\ bin(\ \d+)?  # QNAP
    | ~snapshot | trashbox  # NetApp, Buffalo
    | __macosx | network\ trash\ folder | temporary\ items  # macOS, Netatalk
    | \$recycle\.bin | recycler | system\ volume\ information | found\.\d{3} | lost\+found  # Windows, Linux
    """,
    re.IGNORECASE | re.VERBOSE,
)
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
DECODER_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, OverflowError, struct.error,
)  # fmt: skip

_SERIAL_DECODE_LOCK = threading.Lock()

# Pillow's limit is process-wide. Its default warns above 89 megapixels and refuses a 200-megapixel phone's images.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_MEGAPIXELS * 10**6)


class ImageError(LeafError):
    """The file `name` cannot be read as a complete image. `cause` completes a sentence about it."""

    def __init__(self, name: Path | str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = str(name), cause

    def __str__(self) -> str:
        return f"{self.name} {self.cause}"


def read_photo(path: Path | str, size: int) -> np.ndarray:
    """Read an image as a network's input.

    Args:
        path: An image file. Its content determines the format.
        size: The output's width and height. The image is stretched, not cropped.

    Returns:
        Upright sRGB pixels, as uint8 [size, size, 3].
    """
    return decode_image(read_image_bytes(path), size, path)


def decode_image(data: bytes, size: int, name: Path | str = "The image") -> np.ndarray:
    """Decode `data`, which may be incomplete, to `size` as `read_photo` does. `name` identifies it in errors."""
    return np.array(_decode(data, name, size, stretch=True))


def open_image(path: Path | str, max_size: int | None = None) -> Image.Image:
    """Read `path` as upright sRGB with its own aspect ratio, downscaled to at most `max_size` pixels each way."""
    return _decode(read_image_bytes(path), path, max_size, stretch=False)


def read_image_bytes(path: Path | str) -> bytes:
    """Read the file at `path`, up to `MAX_BYTES`."""
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ImageError(path, f"is larger than the limit of {MAX_BYTES >> 30} GB. Save a smaller copy.")
        return Path(path).read_bytes()
    except OSError as error:
        raise ImageError(path, f"cannot be opened ({error.strerror}). Check its path and permissions.") from error


def compute_digest(data: bytes) -> str:
    """Return the first 128 bits of the SHA-256 of `data`, in hex. It identifies an image file."""
    return hashlib.sha256(data).hexdigest()[:32]


def find_images(directory: Path | str) -> list[Path]:
    """List the images beneath `directory`, sorted. Hidden files and system directories are skipped."""
    if not Path(directory).is_dir():
        raise LeafError(f"{directory} is not a directory. Check the path.")
    root, images = Path(directory), []
    # Depth first, with an explicit stack: a tree may be deeper than the recursion limit.
    stack = [(root, real_root := os.path.realpath(root), _list_entries(root))]
    ancestors = {real_root}
    while stack:
        parent, real_path, entries = stack[-1]
        if (entry := next(entries, None)) is None:
            ancestors.remove(real_path)
            stack.pop()
        elif entry.is_dir() and not is_skipped_directory(entry.name):
            real_child = os.path.join(real_path, entry.name)  # noqa: PTH118
            if entry.is_symlink() or entry.is_junction():
                real_child = os.path.realpath(real_child)
            if real_child not in ancestors:  # otherwise a link cycle
                ancestors.add(real_child)
                stack.append((parent / entry.name, real_child, _list_entries(parent / entry.name)))
        elif is_image_name(entry.name):
            images.append(parent / entry.name)
    return images


def is_image_name(name: str) -> bool:
    """Whether the file `name` has an image suffix and is not hidden."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def is_skipped_directory(name: str) -> bool:
    """Whether the directory `name` is hidden, or belongs to an operating system or a NAS."""
    return name.startswith(".") or SYSTEM_DIRECTORY.fullmatch(name) is not None


def _list_entries(directory: Path) -> Iterator[os.DirEntry[str]]:
    try:
        return iter(sorted(os.scandir(directory), key=lambda entry: entry.name))
    except OSError as error:
        raise LeafError(f"Cannot list a directory ({error.strerror}): {directory}") from error


def read_tags(path: Path) -> dict[int, object]:
    """Read the EXIF tags of `path`, except GPS, without decoding it. An unreadable file has none."""
    return _query_header(path, lambda image: read_exif(image) | read_exif(image, ExifTags.IFD.Exif), {})


def read_pixel_count(path: Path) -> int:
    """Return the number of pixels of the image at `path` without decoding it, or 0 if it cannot be read."""
    return _query_header(path, lambda image: image.width * image.height, 0)


def _query_header[Result](path: Path, query: Callable[[Image.Image], Result], default: Result) -> Result:
    try:
        with path.open("rb") as file:
            try:
                image = _open_header(file)
            except DECODER_ERRORS:
                image = _open_header(io.BytesIO(_repair_container(read_image_bytes(path))))
            return query(image)
    except (*DECODER_ERRORS, ModuleNotFoundError, Image.DecompressionBombError, UnsupportedImageError, ImageError):
        return default


def _open_header(file: BinaryIO) -> ImageFile.ImageFile:
    """Open an image without decoding its pixels. The content determines the format, not the suffix."""
    start = file.read(12)
    file.seek(0)
    if start.startswith(JPEG_SIGNATURE):
        return JpegFile(file)  # which is also an MPO's first frame
    if start[4:8] == b"ftyp" and start[8:11] != b"avi":
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    return Image.open(file, formats=("PNG", "BMP", "WEBP", "TIFF", "AVIF", "GIF"))


def _repair_container(data: bytes) -> bytes:
    """Return `data` without the metadata that a decoder may reject."""
    if data.startswith(JPEG_SIGNATURE):
        return repair_jpeg(data)
    if data.startswith(PNG_SIGNATURE):
        return repair_png(data)
    if data.startswith(TIFF_SIGNATURES):
        return repair_tiff(data)
    if data[8:12] == b"WEBP":
        return repair_webp(data)
    return repair_heif(data) if data[4:8] == b"ftyp" else data


def _decode(data: bytes, name: Path | str, size: int | None, *, stretch: bool) -> Image.Image:
    if not data:
        raise ImageError(name, "is empty. Copy it again or remove it.")
    try:
        try:
            source = _load(data, size, stretch=stretch)
        except DECODER_ERRORS:
            if (repaired := _repair_container(data)) == data:
                raise
            source = _load(repaired, size, stretch=stretch)
        source.info.update(read_colour_info(data).items())
        # Downscale first, so that rotation and colour management process few pixels.
        image = convert_to_opaque_8_bits(source).resize(
            _compute_output_size(source, size, stretch=stretch), Image.Resampling.BILINEAR, reducing_gap=3
        )
        image = convert_to_srgb(image, source)
        transpose = TRANSPOSE_BY_ORIENTATION.get(read_exif(source).get(ExifTags.Base.Orientation, 1))
    except Image.DecompressionBombError as error:
        limit = f"{MAX_MEGAPIXELS} megapixels"
        raise ImageError(name, f"has too many pixels (the limit is {limit}). Save a smaller copy.") from error
    except UnsupportedImageError as error:
        raise ImageError(name, f"has {error}. That is not supported: export it as an 8-bit sRGB image.") from error
    except UnidentifiedImageError as error:
        raise ImageError(name, "is not an image, or its header is damaged. Save it as JPEG or remove it.") from error
    except ModuleNotFoundError as error:
        raise ImageError(name, "is HEIC, which needs `pip install pillow-heif`.") from error
    except DECODER_ERRORS as error:
        cause = " ".join(str(error).split())
        raise ImageError(name, f"is truncated or damaged ({cause}). Copy it again or remove it.") from error
    image.info = {}  # so that no tag, such as a GPS position, is saved with a derived image
    return image if transpose is None else image.transpose(transpose)


def _compute_output_size(image: Image.Image, size: int | None, *, stretch: bool) -> tuple[int, int]:
    if size and stretch:
        return size, size
    scale = min(1, size / max(image.size)) if size else 1
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def _load(data: bytes, size: int | None, *, stretch: bool) -> Image.Image:
    """Decode the complete image or fail, even where another library has told Pillow to accept truncated files."""
    image = _open_header(io.BytesIO(data))
    megapixels = image.width * image.height / 1e6
    if megapixels > MAX_MEGAPIXELS:
        raise Image.DecompressionBombError
    if isinstance(image, JpegImageFile):
        return load_jpeg(image, data, _compute_output_size(image, size, stretch=stretch))
    if image.format == "PNG" and data.rfind(b"IEND") < 0:
        raise EOFError("its IEND chunk is missing")  # `repair_png` then verifies the checksums, which Pillow skips
    with _SERIAL_DECODE_LOCK if megapixels > SERIAL_DECODE_MEGAPIXELS else nullcontext():
        if image.format == "HEIF":
            from pillow_heif import open_heif

            return open_heif(data, remove_stride=False).to_pillow()  # the plugin's `load` may return a black image
        return _load_strictly(image)


def _load_strictly(image: ImageFile.ImageFile) -> Image.Image:
    """Load `image`, and fail if the decoder needs more data, whatever `ImageFile.LOAD_TRUNCATED_IMAGES` is."""
    assert image.fp is not None
    read = getattr(image, "load_read", image.fp.read)

    def read_or_fail(byte_count: int) -> bytes:
        if block := read(byte_count):
            return block
        raise EOFError("its pixel data is incomplete")

    vars(image)["load_read"] = read_or_fail
    try:
        image.load()
    finally:
        del vars(image)["load_read"]  # a reference cycle would keep the pixels until the next garbage collection
    return image
