"""Detect a colour chart in an image, identify its type and orientation, and measure its patches.

Detection is geometric: it finds grids of uniform quadrilaterals, whatever their colours. OpenCV's `mcc` detector
supports only the ColorChecker's colours, and can miss the patches of a small, tilted chart.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import nlargest
from itertools import product

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy.spatial import KDTree
from scipy.stats import trim_mean

from leaf_jax.colour.charts import CHARTS, COLUMN_COUNT, PATCH_COORDINATES, ROW_COUNT, Chart
from leaf_jax.device.calibration import linear_to_srgb, srgb_to_linear
from leaf_jax.errors import LeafError

RgbImage = UInt8[np.ndarray, "height width 3"]
Points = Float[np.ndarray, "points 2"]
Cells = Int[np.ndarray, "points 2"]
Quads = Float[np.ndarray, "quads 4 2"]

SEARCH_SIZES = (400, 800, 1600)  # downscaling suppresses noise and blur; a distant chart needs the resolution
EDGE_THRESHOLDS = (2, 4, 8, 16)  # in code values across two pixels
MIN_PATCH_AREA = 20  # pixels, at the search size
MIN_PATCH_COUNT = 10  # dark patches often merge with the chart's frame
MAX_PATCH_COUNT = 48  # a larger grid is a mesh or a tiled wall
BLOCKS_PER_GRID = 4  # an undetected row or column can lie at either edge
MAX_MISMATCH = 0.2  # in real images, the correct chart scores about 0.03 and the other one 0.5
SAMPLE_RADIUS = 0.22  # around a patch's centre, as a fraction of the patch spacing
CLIPPED_ABOVE, CLIPPED_BELOW = 251, 3  # after JPEG compression, a clipped channel is not exactly 255 or 0

CHART_SHAPE = (COLUMN_COUNT, ROW_COUNT)
CORNER_COORDINATES = PATCH_COORDINATES[[0, COLUMN_COUNT - 1, -1, -COLUMN_COUNT]]  # clockwise

_REFERENCE_SRGB = {name: linear_to_srgb(chart.linear) for name, chart in CHARTS.items()}


@dataclass(frozen=True, eq=False)
class ChartMeasurement:
    """A chart's position and patch colours in one image."""

    chart: Chart
    corners: Float[np.ndarray, "4 2"]  # the centres of the corner patches, in the order of CORNER_COORDINATES
    linear: Float[np.ndarray, "24 3"]  # in the order of `chart.lab`
    clipped: Bool[np.ndarray, " 24"]


def measure_chart(image: RgbImage, chart: Chart, corners: Points | None = None) -> ChartMeasurement:
    """Locate a chart and measure its patches.

    Args:
        image: An upright sRGB image.
        chart: The expected chart.
        corners: The centres of the four corner patches, in any order. None detects them.

    Raises:
        LeafError: The image contains no chart, or a different one.
    """
    outlines = _find_outlines(image) if corners is None else [_order_corners(corners, image)]
    mismatch, name, pose = _select_pose(image, outlines)
    if mismatch > MAX_MISMATCH and corners is None:
        raise LeafError(
            f"No {chart.title} was found. Capture all 24 patches, in focus and evenly lit, "
            "or pass the centres of the four corner patches with --corners."
        )
    if mismatch > MAX_MISMATCH:
        raise LeafError(f"There is no {chart.title} between those corners. Pass the centres of its corner patches.")
    if name != chart.name:
        raise LeafError(f"The chart is a {CHARTS[name].title}, not a {chart.title}. Use --card {name}.")
    pixels = _sample_patches(image, pose, 24)
    clipped = (np.quantile(pixels, 0.75, axis=1) > CLIPPED_ABOVE) | (np.median(pixels, axis=1) < CLIPPED_BELOW)
    # The interquartile mean rejects dust and specular highlights, and resolves less than one code value.
    linear = trim_mean(srgb_to_linear(pixels / 255), 0.25, axis=1)
    return ChartMeasurement(chart, pose, linear, np.asarray(clipped.any(axis=1)))


def compute_patch_outlines(corners: Points) -> Float[np.ndarray, "24 4 2"]:
    """Compute the sampled quadrilateral of each patch from `corners`, the centres of the corner patches."""
    offsets = SAMPLE_RADIUS * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    return _map_to_image(corners, PATCH_COORDINATES[:, None] + offsets)


def _select_pose(image: RgbImage, outlines: Iterable[Points]) -> tuple[float, str, Points]:
    """Return the lowest mismatch over all charts and outlines, that chart's name, and its corners."""
    convex = (outline for outline in outlines if cv2.isContourConvex(outline.astype(np.float32)))
    poses = [
        pose for outline in convex for pose in _list_poses(outline) if _is_inside(compute_patch_outlines(pose), image)
    ]
    candidates = [
        (mismatch, name, pose)
        for pose in poses
        for name, mismatch in _compute_mismatches(np.median(_sample_patches(image, pose, 3), axis=1) / 255).items()
    ]
    if not candidates:
        return 1.0, "", np.empty((0, 2))
    mismatch, name, best = min(candidates, key=lambda candidate: candidate[0])
    # The chart is detected at many scales and thresholds; the median detection is more precise than the best one.
    tolerance = np.linalg.norm(best[0] - best[-1]) / (ROW_COUNT - 1) / 2
    return mismatch, name, np.median([pose for pose in poses if abs(pose - best).max() <= tolerance], axis=0)


def _list_poses(outline: Points) -> list[Points]:
    """List the four rotations of `outline` and their reflections, since some cameras mirror the image."""
    return [np.roll(order, rotation, axis=0) for order in (outline, outline[::-1]) for rotation in range(4)]


def _compute_mismatches(colours: Float[np.ndarray, "24 3"]) -> dict[str, float]:
    """For each chart, compute the fraction of its colours' variance that no affine map of `colours` explains."""
    inputs = np.column_stack([colours, np.ones(len(colours))])
    to_residual = np.eye(len(colours)) - inputs @ np.linalg.pinv(inputs)
    return {
        name: float((to_residual @ reference).var(axis=0).sum() / reference.var(axis=0).sum())
        for name, reference in _REFERENCE_SRGB.items()
    }


def _sample_patches(image: RgbImage, corners: Points, size: int) -> UInt8[np.ndarray, "24 pixels 3"]:
    offsets = np.array(list(product(np.linspace(-SAMPLE_RADIUS, SAMPLE_RADIUS, size), repeat=2)))
    x, y = np.rint(_map_to_image(corners, PATCH_COORDINATES[:, None] + offsets)).astype(int).transpose(2, 0, 1)
    return image[y.clip(0, image.shape[0] - 1), x.clip(0, image.shape[1] - 1)]


def _map_to_image(corners: Points, coordinates: np.ndarray) -> np.ndarray:
    homography = cv2.getPerspectiveTransform(CORNER_COORDINATES.astype(np.float32), corners.astype(np.float32))
    return _project_points(homography, coordinates)


def _project_points(homography: np.ndarray, points: np.ndarray) -> Points:
    return cv2.perspectiveTransform(points.reshape(-1, 1, 2).astype(float), homography).reshape(points.shape)


def _is_inside(points: np.ndarray, image: RgbImage) -> bool:
    return bool(((points >= 0) & (points <= np.subtract(image.shape[1::-1], 1))).all())


def _order_corners(corners: Points, image: RgbImage) -> Points:
    outline = cv2.convexHull(np.asarray(corners, np.float32)).reshape(-1, 2)
    if len(outline) != 4 or not _is_inside(outline, image):
        height, width, _ = image.shape
        raise LeafError(f"--corners must form a convex quadrilateral inside the {width}×{height} image.")
    return outline


def _find_outlines(image: RgbImage) -> Iterator[Points]:
    """Yield the corners of the best-filled 6×4 blocks of each grid. A Passport's grid has additional patches."""
    for cells, centres in _find_grids(image):
        blocks = [
            oriented - origin
            for oriented in (cells, cells[:, ::-1])
            for origin in product(*map(range, oriented.min(0) - 1, oriented.max(0) - CHART_SHAPE + 3, strict=True))
        ]
        masks = [((block >= 0) & (block < CHART_SHAPE)).all(axis=1) for block in blocks]
        for block, inside in nlargest(BLOCKS_PER_GRID, zip(blocks, masks, strict=True), key=lambda pair: pair[1].sum()):
            if inside.sum() >= MIN_PATCH_COUNT:
                homography, _ = cv2.findHomography(block[inside].astype(float), centres[inside])
                if homography is not None:
                    yield _project_points(homography, CORNER_COORDINATES)


def _find_grids(image: RgbImage) -> Iterator[tuple[Cells, Points]]:
    """Yield each grid's patches, as integer grid coordinates and as centres in `image`. A grid may repeat."""
    for scale in sorted({min(1, search_size / max(image.shape)) for search_size in SEARCH_SIZES}):
        size = np.maximum(1, np.rint(np.multiply(image.shape[1::-1], scale))).astype(int)
        resized = cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)
        edges = cv2.morphologyEx(cv2.medianBlur(resized, 3), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(axis=2)
        for threshold in EDGE_THRESHOLDS:
            for cells, centres in _group_quads(_find_quads(edges <= threshold)):
                yield cells, (centres + 0.5) * image.shape[1::-1] / size - 0.5


def _find_quads(uniform_mask: np.ndarray) -> Quads:
    """Find the corners of the regions of `uniform_mask` that approximate parallelograms."""
    quads = []
    opened = cv2.morphologyEx(uniform_mask.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    contours, hierarchy = cv2.findContours(opened, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for contour, (*_, parent) in zip(contours, hierarchy[0] if contours else (), strict=True):
        area = cv2.contourArea(contour)
        if parent >= 0 or area < MIN_PATCH_AREA:  # a contour with a parent is a hole
            continue
        hull = cv2.convexHull(contour)
        corners = cv2.approxPolyN(hull, 4).reshape(-1, 2) if len(hull) >= 4 else hull
        if len(corners) == 4 and area > 0.83 * cv2.contourArea(corners):  # a disc fills 0.79 of its square
            skew = np.linalg.norm(corners[0] - corners[1] + corners[2] - corners[3])
            if skew < 0.5 * np.sqrt(area):
                quads.append(corners)
    return np.array(quads, float).reshape(-1, 4, 2)


def _group_quads(quads: Quads) -> Iterator[tuple[Cells, Points]]:
    if len(quads) < MIN_PATCH_COUNT:
        return
    centres = quads.mean(axis=1)
    tree, assigned = KDTree(centres), np.zeros(len(quads), bool)
    for seed, (a, b, c, d) in enumerate(quads):
        if assigned[seed]:
            continue
        _, neighbours = tree.query(centres[seed], k=min(len(quads), 80))
        basis = _estimate_basis(centres[neighbours] - centres[seed], np.array([b - a + c - d, d - a + c - b]) / 2)
        if basis is not None:
            cells, members = _grow_grid(centres[neighbours], basis)
            if len(cells) >= MIN_PATCH_COUNT:
                assigned[neighbours[members]] = True
            if MIN_PATCH_COUNT <= len(cells) <= MAX_PATCH_COUNT:
                yield cells, centres[neighbours[members]]


def _estimate_basis(offsets: Points, edges: Points) -> Points | None:
    """Select from `offsets` the nearest neighbour along each of a patch's two `edges`."""
    coordinates = offsets @ np.linalg.inv(edges)
    basis = []
    for along, across in (coordinates.T, coordinates.T[::-1]):
        (adjacent,) = np.nonzero((abs(along) > 1) & (abs(along) < 3) & (abs(across) < 0.25 * abs(along)))
        if not adjacent.size:
            return None
        basis.append(offsets[adjacent[abs(along[adjacent]).argmin()]])
    return np.array(basis)


def _grow_grid(centres: Points, basis: Points) -> tuple[Cells, np.ndarray]:
    """Grow a grid from `centres[0]`, refitting the homography at each radius."""
    coordinates = (centres - centres[0]) @ np.linalg.inv(basis)
    for radius in (1, 2, 3, 5, 7):
        cells = np.rint(coordinates.clip(-99, 99)).astype(int)
        members = (abs(coordinates - cells).max(axis=1) < 0.2) & (abs(cells).max(axis=1) <= radius)
        if members.sum() >= 6:
            homography, _ = cv2.findHomography(centres[members], cells[members].astype(float))
            if homography is not None:
                coordinates = _project_points(homography, centres)
    return cells[members], members
