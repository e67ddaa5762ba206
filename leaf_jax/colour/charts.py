"""Colour chart definitions, and the CIEDE2000 difference from their reference values."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

with np.printoptions():  # colour-science sets numpy's legacy print mode for the whole process on import
    import colour

ROW_COUNT, COLUMN_COUNT = 4, 6
PATCH_COORDINATES = np.array([(column, row) for row in range(ROW_COUNT) for column in range(COLUMN_COUNT)])

# Datacolor's values, CIELAB under D50: the chart's columns H, G, F and E, each from patch 1 to patch 6.
SPYDER_LAB = (
    (70.19, -31.85, 1.98), (54.38, 8.84, -25.71), (42.03, -15.78, 22.93),
    (48.82, -5.11, -23.08), (65.10, 18.14, 18.68), (36.13, 14.15, 15.78),
    (60.94, 38.21, 61.31), (37.80, 7.30, -43.04), (49.81, 48.50, 15.76),
    (28.88, 19.36, -24.48), (72.45, -23.57, 60.47), (71.65, 23.74, 72.28),
    (47.12, -32.50, -28.75), (50.49, 53.45, -13.55), (83.61, 3.36, 87.02),
    (41.05, 60.75, 31.17), (54.14, -40.80, 34.75), (24.75, 13.78, -49.48),
    (96.04, 2.16, 2.60), (80.44, 1.17, 2.05), (65.52, 0.69, 1.86),
    (49.62, 0.58, 1.56), (33.55, 0.35, 1.40), (16.91, 1.43, -0.81),
)  # fmt: skip

_D50 = colour.CCS_ILLUMINANTS["CIE 1931 2 Degree Standard Observer"]["ICC D50"]
_SRGB_TO_XYZ = colour.RGB_to_XYZ(np.eye(3), "sRGB", _D50, "Bradford")  # for row vectors


def compute_delta_e(rgb: Float[np.ndarray, "*patches 3"], lab: Float[np.ndarray, "*patches 3"]) -> np.ndarray:
    """Compute CIEDE2000 between `rgb`, in linear sRGB, and the reference `lab`, in CIELAB under D50."""
    return colour.difference.delta_E_CIE2000(colour.XYZ_to_Lab(rgb @ _SRGB_TO_XYZ, _D50), lab)


@dataclass(frozen=True, eq=False)
class Chart:
    """A 24-patch colour chart. `name` is its value for --card, and `title` its product name."""

    name: str
    title: str
    lab: Float[np.ndarray, "24 3"]  # row-major, in landscape orientation with the greys in the last row

    @property
    def linear(self) -> Float[np.ndarray, "24 3"]:
        """The patches in linear sRGB. Cyan is out of gamut, so its red component is negative."""
        return colour.Lab_to_XYZ(self.lab, _D50) @ np.linalg.inv(_SRGB_TO_XYZ)


def _load_classic_lab() -> np.ndarray:
    chart = colour.CCS_COLOURCHECKERS["ColorChecker24 - After November 2014"]
    return colour.XYZ_to_Lab(colour.xyY_to_XYZ(list(chart.data.values())), chart.illuminant)


CHARTS = {
    chart.name: chart
    for chart in (
        Chart("spyder24", "SpyderCheckr 24", np.array(SPYDER_LAB)),
        Chart("classic24", "ColorChecker 24", _load_classic_lab()),
    )
}
