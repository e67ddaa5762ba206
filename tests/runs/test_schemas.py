from dataclasses import fields

import pytest

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.models.network import NetworkConfig
from leaf_jax.models.stdc import StdcConfig
from leaf_jax.nn.pyramid import PyramidConfig
from leaf_jax.runs import schemas
from leaf_jax.runs.directory import RunConfig
from leaf_jax.training.recipes import Recipe

SCHEMAS = {
    RunConfig: schemas.ConfigSchema,
    NetworkConfig: schemas.NetworkSchema,
    StdcConfig: schemas.StdcSchema,
    PyramidConfig: schemas.PyramidSchema,
    Recipe: schemas.RecipeSchema,
    Augmentation: schemas.AugmentationSchema,
}


@pytest.mark.parametrize("config_type", SCHEMAS)
def test_every_config_field_has_a_stored_key(config_type):
    """A field that its schema lacks would not be saved, and would load as its default."""
    assert {field.name for field in fields(config_type)} == set(SCHEMAS[config_type].__struct_fields__)
