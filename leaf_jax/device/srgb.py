"""Convert the pixel formats and colour spaces that cameras write to 8-bit sRGB."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from leaf_jax.device.calibration import linear_to_srgb, srgb_to_linear
from leaf_jax.device.tiff import UnsupportedImageError, read_exif, scale_to_8_bits

PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by bytes 16 to 20 of an ICC profile
# Linear light to linear sRGB, for the wide-gamut spaces that cameras name in a tag without embedding a profile.
ADOBE_RGB = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]])
DISPLAY_P3 = np.array([[1.22494, -0.22494, 0], [-0.04206, 1.04206, 0], [-0.01964, -0.07864, 1.09827]])
BT2020 = np.array([[1.66049, -0.58764, -0.07285], [-0.12455, 1.13290, -0.00835], [-0.01815, -0.10058, 1.11873]])
# Code points of ITU-T H.273.
BT2020_PRIMARIES, P3_PRIMARIES = 9, 12
BT709_TRANSFERS = (1, 6, 14, 15)  # one function, also used by BT.601 and BT.2020
UNSUPPORTED_PRIMARIES = {10: "CIE XYZ", 11: "DCI-P3"}
# Their conversion needs a choice of exposure and tone mapping, which would change the colours that are classified.
UNSUPPORTED_TRANSFERS = {8: "linear", 9: "logarithmic", 10: "logarithmic", 16: "PQ HDR", 17: "ST 428", 18: "HLG HDR"}


def convert_to_opaque_8_bits(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit RGB, grey or CMYK in its own colour space, composited over white."""
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255
        return scale_to_8_bits(image)
    if image.mode == "F":
        raise UnsupportedImageError("floating-point samples, which have no defined range")
    if image.has_transparency_data:
        composite = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return composite.convert("RGB")
    is_profiled_cmyk = image.mode == "CMYK" and "icc_profile" in image.info
    return image if image.mode in ("RGB", "L") or is_profiled_cmyk else image.convert("RGB")


def convert_to_srgb(image: Image.Image, source: Image.Image) -> Image.Image:
    """Convert a downscaled `image` from the colour space that its `source` declares. A damaged profile is ignored."""
    nclx = source.info.get("nclx_profile", {})
    primaries, transfer = nclx.get("color_primaries"), nclx.get("transfer_characteristics")
    if transfer in UNSUPPORTED_TRANSFERS:
        gamut = "BT.2020 colour with " if primaries == BT2020_PRIMARIES else ""
        raise UnsupportedImageError(f"{gamut}the {UNSUPPORTED_TRANSFERS[transfer]} transfer function")
    profile = source.info.get("icc_profile")
    mode = PROFILE_MODES.get(profile[16:20]) if isinstance(profile, bytes) else None
    is_applicable = mode == image.mode or (mode == "L" and source.mode == "LA")  # editors leave stale profiles
    if is_applicable and (transform := _build_transform(profile, mode)):
        return transform.apply(image.convert(mode))
    image = image if image.mode == "RGB" else image.convert("RGB")
    if primaries in UNSUPPORTED_PRIMARIES:
        raise UnsupportedImageError(f"{UNSUPPORTED_PRIMARIES[primaries]} colour primaries")
    if primaries == P3_PRIMARIES:
        return _encode_srgb(srgb_to_linear(np.asarray(image) / 255) @ DISPLAY_P3.T)
    if primaries == BT2020_PRIMARIES:
        linearize = _linearize_bt709 if transfer in BT709_TRANSFERS else srgb_to_linear
        return _encode_srgb(linearize(np.asarray(image) / 255) @ BT2020.T)
    if (mode is None or is_applicable) and _is_tagged_adobe_rgb(source):
        return _encode_srgb((np.asarray(image) / 255) ** (563 / 256) @ ADOBE_RGB.T)
    return image


def _is_tagged_adobe_rgb(source: Image.Image) -> bool:
    """Cameras set to Adobe RGB write an "uncalibrated" colour space and the interoperability index R03."""
    return (
        read_exif(source, ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 0xFFFF
        and read_exif(source, ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
    )


def _linearize_bt709(encoded: np.ndarray) -> np.ndarray:
    return np.where(encoded < 0.081, encoded / 4.5, ((encoded + 0.099) / 1.099) ** (1 / 0.45))


def _encode_srgb(linear: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(linear_to_srgb(linear) * 255).astype(np.uint8))


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
