"""Look up a builder by name, for `--data tobacco_curing/corrected`."""

import sys
from contextlib import redirect_stdout

from leaf_jax.data.manifest import Manifest
from leaf_jax.data.tensorflow_import import import_tensorflow
from leaf_jax.datasets.builder import ImageBuilder
from leaf_jax.datasets.plant_seedlings_v2 import plant_seedlings_v2_dataset_builder as seedlings
from leaf_jax.datasets.tobacco_curing import tobacco_curing_dataset_builder as curing
from leaf_jax.datasets.tobacco_maturity import tobacco_maturity_dataset_builder as maturity
from leaf_jax.errors import LeafError

BUILDERS: tuple[type[ImageBuilder], ...] = (maturity.Builder, curing.Builder, seedlings.Builder)
CONFIGS = {builder.name: (builder, builder.BUILDER_CONFIGS[0]) for builder in BUILDERS} | {
    f"{builder.name}/{config.name}": (builder, config) for builder in BUILDERS for config in builder.BUILDER_CONFIGS
}


def prepare_manifest(name: str) -> Manifest:
    """Prepare the dataset `name`, such as `tobacco_curing/raw`, and return its manifest with its labels and splits.

    The paths are those of the original files, so that a run can decode them at any size and identify them by content.
    """
    if name not in CONFIGS:
        raise LeafError(f"{name} is not a directory, a CSV or one of these datasets: {', '.join(sorted(CONFIGS))}.")
    import_tensorflow()
    builder_class, config = CONFIGS[name]
    builder = builder_class(config=config.name)
    with redirect_stdout(sys.stderr):
        builder.download_and_prepare()
    return builder.load_prepared_manifest()


def applies_calibrations(name: str) -> bool:
    """Return whether the dataset `name` applies its images' calibrations."""
    return name not in CONFIGS or CONFIGS[name][1].colour != "raw"
