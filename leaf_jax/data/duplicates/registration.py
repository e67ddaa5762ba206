"""Whether two images show one exposure: register them, then compare every part of their overlap.

Matching keypoints prove little. Frames of a fixed camera share their background, and objects on one backdrop share
their outline. So the texture must correlate nearly everywhere, and no region may differ in colour.
"""

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

from leaf_jax.data.duplicates.keypoints import Transform

Image = UInt8[np.ndarray, "height width 3"]
Plane = Float[np.ndarray, "height width"]
Mask = Bool[np.ndarray, "height width"]

COMPARISON_SIZE = 112  # pixels, as the square root of the area
MIN_OVERLAP = 0.3  # as a fraction of the image that shows less
MIN_OVERLAP_PIXELS = 200
MAX_FILL_LEVEL = 6  # augmentation tools fill rotated corners and cutouts with black
DETAIL_SIGMAS = (0.8, 1.6)
IMPULSE_LEVEL = 48  # a pixel this far from its neighbours' median is salt-and-pepper noise
MIN_TEXTURE = 1.2  # RMS gray levels of band-pass detail; compression noise stays below it
MIN_TEXTURED_FRACTION = 0.02
CORRELATION_QUANTILE = 0.03  # the fraction of the textured area that may correlate less
MAX_COLOUR_ERROR = 32  # levels, in any region and channel, after fitting a tone curve
MAX_UNREFINED_COLOUR_ERROR = 64  # the same before the refinement, which is slow
TONE_CURVE_SAMPLE_STEP = 23
ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-4)

_TONE_CURVE_BASIS = np.vander(np.linspace(0, 1, 256), 3)  # quadratics of the 8-bit levels


def measure_similarity(first: Image, second: Image, transform: Transform) -> float:
    """Verify a proposed geometric relation between two images.

    Args:
        first: RGB pixels, in the aspect ratio of the file.
        second: The same for the other image.
        transform: An approximate map from `first` to `second`, in fractions of each image's width and height.

    Returns:
        The local correlation that nearly all of the textured overlap reaches. It is 0 if the images cannot be
        registered, overlap too little, or differ in colour anywhere.
    """
    zoom = abs(np.linalg.det(transform[:, :2])) ** 0.5
    if zoom < 1:  # compare in the frame of the image that shows more, and so has the coarser pixels
        first, second, transform, zoom = second, first, cv2.invertAffineTransform(transform), 1 / zoom
    size = min(COMPARISON_SIZE, (first.size / 3) ** 0.5, zoom * (second.size / 3) ** 0.5)
    first, second = _resize_to_area(first, size), _resize_to_area(second, size / zoom)
    warp = _convert_to_pixels(transform, first, second)
    min_overlap = max(MIN_OVERLAP * second.size / 3, MIN_OVERLAP_PIXELS)
    aligned, overlap = _warp_onto(first, second, warp)
    if overlap.sum() < min_overlap or _measure_colour_error(first, aligned, overlap) > MAX_UNREFINED_COLOUR_ERROR:
        return 0.0
    try:
        aligned, overlap = _warp_onto(first, second, _refine_warp(first, second, warp, overlap))
    except cv2.error:  # no convergence
        return 0.0
    if overlap.sum() < min_overlap or _measure_colour_error(first, aligned, overlap) > MAX_COLOUR_ERROR:
        return 0.0
    return _measure_correlation(first, aligned, overlap)


def _refine_warp(first: Image, second: Image, warp: Transform, overlap: Mask) -> Transform:
    """Maximize the enhanced correlation coefficient. OpenCV masks its second argument, so the inverse is refined."""
    template, source, inverse = _convert_to_gray(second), _convert_to_gray(first), cv2.invertAffineTransform(warp)
    _, inverse = cv2.findTransformECC(template, source, inverse, cv2.MOTION_AFFINE, ECC_CRITERIA, overlap.view("u1"), 3)
    return cv2.invertAffineTransform(inverse)


def _resize_to_area(image: Image, size: float) -> Image:
    scale = size / (image.size / 3) ** 0.5
    width, height = (max(2, round(length * scale)) for length in image.shape[1::-1])
    median = cv2.medianBlur(image, 3)
    despeckled = cv2.copyTo(median, (cv2.absdiff(image, median) > IMPULSE_LEVEL).view(np.uint8), image.copy())
    return cv2.resize(despeckled, (width, height), interpolation=cv2.INTER_AREA)


def _convert_to_pixels(transform: Transform, first: Image, second: Image) -> Transform:
    """OpenCV puts the centre of the first pixel at 0, and `transform` its corner."""
    source, target = np.array(first.shape[1::-1]), np.array(second.shape[1::-1])
    linear = transform[:, :2] * target[:, None] / source
    return np.column_stack([linear, linear.sum(1) / 2 + transform[:, 2] * target - 0.5]).astype(np.float32)


def _convert_to_gray(image: Image) -> Plane:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _warp_onto(first: Image, second: Image, warp: Transform) -> tuple[Image, Mask]:
    """`second` in the frame of `first`, and the pixels at which both have content."""
    shape = first.shape[1::-1]
    aligned = cv2.warpAffine(second, warp, shape, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    fill = cv2.max(*(cv2.inRange(image, (0, 0, 0), (MAX_FILL_LEVEL,) * 3) for image in (first, aligned)))
    fill = cv2.dilate(fill, np.ones((7, 7), np.uint8), borderType=cv2.BORDER_CONSTANT, borderValue=255)
    return aligned, fill == 0


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def _measure_colour_error(first: Image, second: Image, overlap: Mask) -> float:
    """The largest local difference that no tone curve explains. The curve is fitted to the darker image."""
    mask = overlap.view(np.uint8)
    darker, brighter = sorted((first, second), key=lambda image: sum(cv2.mean(image, mask)))
    samples = np.flatnonzero(overlap)[::TONE_CURVE_SAMPLE_STEP]
    inputs, outputs = (image.reshape(-1, 3)[samples].ravel() for image in (darker, brighter))
    coefficients = np.linalg.lstsq(_TONE_CURVE_BASIS[inputs], outputs)[0]
    predicted = cv2.LUT(darker, (_TONE_CURVE_BASIS @ coefficients).astype(np.float32))
    residual = cv2.copyTo(cv2.subtract(brighter, predicted, dtype=cv2.CV_32F), mask)
    return cv2.norm(cv2.blur(residual, (5, 5)), cv2.NORM_INF)


def _measure_correlation(first: Image, second: Image, overlap: Mask) -> float:
    """A low quantile of the local correlation of band-pass detail, where both images have texture."""
    weights = overlap.astype(np.float32)
    coverages = [_blur(weights, sigma) + 1e-6 for sigma in DETAIL_SIGMAS]

    def extract_detail(image: Image) -> Plane:
        """A difference of Gaussians by normalized convolution, so that the overlap's border is not an edge."""
        gray = _convert_to_gray(image) * weights
        fine, coarse = (_blur(gray, sigma) / coverage for sigma, coverage in zip(DETAIL_SIGMAS, coverages, strict=True))
        return weights * (fine - coarse)

    first_detail, second_detail = extract_detail(first), extract_detail(second)
    first_energy, second_energy, product = (
        cv2.blur(plane, (9, 9)) for plane in (first_detail**2, second_detail**2, first_detail * second_detail)
    )
    textured = overlap & (np.minimum(first_energy, second_energy) > MIN_TEXTURE**2)
    if textured.mean() < MIN_TEXTURED_FRACTION:
        return 0.0
    correlations = product[textured] / np.sqrt(first_energy[textured] * second_energy[textured])
    return float(np.quantile(correlations, CORRELATION_QUANTILE))
