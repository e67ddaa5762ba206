"""Fit a colour correction matrix to a chart's patches (the curing paper's section 2.2), and plot the result."""

from dataclasses import dataclass
from io import BytesIO

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from PIL import Image
from scipy.optimize import minimize, minimize_scalar

from leaf_jax.colour.charts import PATCH_COORDINATES, compute_delta_e
from leaf_jax.colour.detection import ChartMeasurement, RgbImage, compute_patch_outlines
from leaf_jax.device.calibration import Calibration, linear_to_srgb
from leaf_jax.errors import LeafError

MIN_UNCLIPPED_PATCHES = 14
MAX_HELD_OUT_DELTA_E = 8.0
SVG_CREATOR = "leaf-jax calibrate"

# The log-illumination of a patch is a linear gradient across the chart plus a radial fall-off.
_x, _y = ((PATCH_COORDINATES - PATCH_COORDINATES.mean(axis=0)) / 2.5).T
_ILLUMINATION_BASIS = np.array([_x, _y, _x**2 + _y**2 - np.mean(_x**2 + _y**2)])


@dataclass(frozen=True)
class CalibrationFit:
    """A calibration and its mean CIEDE2000 over the unclipped patches, under the image's own illumination."""

    calibration: Calibration
    delta_e_held_out: float  # leave-one-out cross-validation over the patches
    delta_e_exposure_only: float  # with the optimal single gain on all three channels


def fit_calibration(measurement: ChartMeasurement) -> CalibrationFit:
    """Fit a matrix to the unclipped patches of `measurement`, and validate it by leave-one-out.

    Raises:
        LeafError: Too many patches are clipped, or the held-out error exceeds `MAX_HELD_OUT_DELTA_E`.
    """
    chart, usable = measurement.chart, ~measurement.clipped
    if usable.sum() < MIN_UNCLIPPED_PATCHES:
        raise LeafError(
            f"{measurement.clipped.sum()} of the 24 patches are clipped in some channel, and the fit needs "
            f"{MIN_UNCLIPPED_PATCHES} unclipped ones. Change the exposure and capture the chart again."
        )
    measured, lab = measurement.linear[usable], chart.lab[usable]
    matrix = _minimize_delta_e(measurement, usable, np.linalg.lstsq(measured, chart.linear[usable])[0].T)
    masks = [usable & (np.arange(len(usable)) != patch) for patch in np.flatnonzero(usable)]
    predicted = [_minimize_delta_e(measurement, mask, matrix) @ rgb for mask, rgb in zip(masks, measured, strict=True)]
    held_out = float(compute_delta_e(np.array(predicted), lab).mean())
    if not held_out <= MAX_HELD_OUT_DELTA_E:
        raise LeafError(
            f"The fit is poor: delta_e_held_out is {held_out:.1f}, and the limit is {MAX_HELD_OUT_DELTA_E:g}. "
            "Capture the chart again in uniform white light, without glare or shadows."
        )
    exposure = minimize_scalar(lambda stops: compute_delta_e(measured * 2**stops, lab).mean(), bounds=(-8, 8))
    before, after = (float(compute_delta_e(rgb, lab).mean()) for rgb in (measured, measured @ matrix.T))
    return CalibrationFit(Calibration(matrix.tolist(), chart.name, before, after), held_out, float(exposure.fun))


def _minimize_delta_e(
    measurement: ChartMeasurement, mask: Bool[np.ndarray, " 24"], initial_matrix: Float[np.ndarray, "3 3"]
) -> Float[np.ndarray, "3 3"]:
    """Find the matrix M that minimizes the mean of ΔE(M · patch / illumination, reference) over `mask`.

    The illumination is fitted jointly and then discarded: it is specific to this image, and would otherwise bias M.
    """
    measured, lab, basis = measurement.linear[mask], measurement.chart.lab[mask], _ILLUMINATION_BASIS[:, mask]
    scale, step = np.linalg.norm(initial_matrix), 1e-6
    perturbations = step * np.eye(13, 12, k=-1)  # one batch evaluates the loss and its 12 forward differences

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        matrices, illumination = np.split(parameters + perturbations, [9], axis=1)
        corrected = (measured / np.exp(illumination @ basis)[..., None]) @ (scale * matrices.reshape(-1, 3, 3).mT)
        losses = np.hypot(compute_delta_e(corrected, lab), 0.5).mean(axis=1)  # differentiable at ΔE = 0
        return losses[0], (losses[1:] - losses[0]) / step

    initial = np.concatenate([initial_matrix.ravel() / scale, np.zeros(len(basis))])
    return scale * minimize(compute_loss_and_gradient, initial, jac=True, method="BFGS", tol=1e-2).x[:9].reshape(3, 3)


def render_preview(image: RgbImage, measurement: ChartMeasurement, calibration: Calibration) -> bytes:
    """Render an SVG of the chart before and after correction, with the reference colours overlaid.

    Args:
        image: The image that contains the chart.
        measurement: The chart's position in `image`.
        calibration: The correction to show.
    """
    outlines = compute_patch_outlines(measurement.corners)
    low, high = outlines.min(axis=(0, 1)), outlines.max(axis=(0, 1))
    margin = 0.3 * (high - low).max()
    left, top = np.maximum(low - margin, 0).astype(int)
    right, bottom = np.minimum(high + margin, image.shape[1::-1]).astype(int)
    crop = Image.fromarray(image[top:bottom, left:right])
    crop.thumbnail((800, 800))
    panels = {
        f"Before: ΔE2000 {calibration.delta_e_before:.1f}": np.asarray(crop),
        f"After: ΔE2000 {calibration.delta_e_after:.1f}": calibration.apply(np.asarray(crop)),
    }
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.imshow(pixels, extent=(left, right, bottom, top))
        axes.add_collection(PolyCollection(list(outlines), facecolors=linear_to_srgb(measurement.chart.linear)))
        axes.plot(*outlines[measurement.clipped].mean(axis=1).T, "kx")
        axes.set_title(title)
        axes.set_axis_off()
    figure.supxlabel("The inner squares are the chart's reference colours. × marks a clipped patch, which is excluded.")
    figure.savefig(svg := BytesIO(), format="svg", metadata={"Creator": SVG_CREATOR, "Date": None})
    return svg.getvalue()
