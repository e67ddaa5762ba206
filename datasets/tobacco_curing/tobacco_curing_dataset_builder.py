"""tobacco_curing: frames from a curing barn, by the state of the cure."""

from typing import ClassVar

import tensorflow_datasets.public_api as tfds

from leaf_jax.data.manifest import ImageRecord
from leaf_jax.data.split_fractions import TASK_FRACTIONS
from leaf_jax.datasets.builder import ImageConfig
from leaf_jax.datasets.tobacco import DEMO, TobaccoBuilder
from leaf_jax.device.labels import CURING_STATES


class Builder(TobaccoBuilder):
    BUILDER_CONFIGS: ClassVar = [
        ImageConfig(name="raw", description="Your frames, as the cameras saved them.", colour="raw"),
        ImageConfig(name="corrected", description="Your frames, corrected by calibration.json.", colour="corrected"),
        DEMO,
    ]
    LABELS = CURING_STATES
    SPLIT_FRACTIONS = TASK_FRACTIONS["curing"]
    SYNTHETIC_TASK = "curing"
    HOMEPAGE = "https://doi.org/10.3390/agronomy14102347"
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"""\
The paper's images are not public. Put three or more of your cures in manual_dir, named in English or Chinese:
  tobacco_curing/<run>/[<camera>/]<state>/*.jpg
  or tobacco_curing/<run>/[<camera>/]*.jpg, with tobacco_curing/log.csv of run, state and start time
  states: {", ".join(CURING_STATES)}
For synthetic cures instead, load tobacco_curing/demo."""

    def _get_extra_features(self) -> dict[str, tfds.features.FeatureConnector]:
        return {"run": tfds.features.Text(), "time": tfds.features.Text(doc="ISO 8601, or empty if it is not known")}

    def _get_extra_values(self, record: ImageRecord) -> dict[str, str | None]:
        return {"run": record.group, "time": record.time.isoformat() if record.time else ""}
