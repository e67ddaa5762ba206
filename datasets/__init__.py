"""TFDS builders. Importing this package registers them, so that `tfds.load` finds them by name."""

from leaf_jax.datasets.registry import applies_calibrations, prepare_manifest

__all__ = ["applies_calibrations", "prepare_manifest"]
