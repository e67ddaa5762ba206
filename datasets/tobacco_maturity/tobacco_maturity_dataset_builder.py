"""tobacco_maturity: leaves in the field, by position on the stalk and maturity."""

from typing import ClassVar

import tensorflow_datasets.public_api as tfds

from leaf_jax.data.manifest import ImageRecord
from leaf_jax.data.split_fractions import TASK_FRACTIONS
from leaf_jax.datasets.builder import ImageConfig
from leaf_jax.datasets.tobacco import DEMO, TobaccoBuilder
from leaf_jax.device.labels import MATURITIES, MATURITY_LABELS, POSITIONS


class Builder(TobaccoBuilder):
    BUILDER_CONFIGS: ClassVar = [ImageConfig(name="photos", description="Your images."), DEMO]
    LABELS = MATURITY_LABELS
    SPLIT_FRACTIONS = TASK_FRACTIONS["maturity"]
    SYNTHETIC_TASK = "maturity"
    HOMEPAGE = "https://doi.org/10.3390/s23135964"
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"""\
The paper's images are not public. Put yours in manual_dir, named in English or Chinese:
  tobacco_maturity/<position>/<maturity>/*.jpg
  positions: {", ".join(POSITIONS)}
  maturities: {", ".join(MATURITIES)}
For synthetic leaves instead, load tobacco_maturity/demo."""

    def _get_extra_features(self) -> dict[str, tfds.features.FeatureConnector]:
        return {
            "position": tfds.features.ClassLabel(names=list(POSITIONS)),
            "maturity": tfds.features.ClassLabel(names=list(MATURITIES)),
        }

    def _get_extra_values(self, record: ImageRecord) -> dict[str, str | None]:
        position, maturity = record.label.split("_", 1)
        return {"position": position, "maturity": maturity}
