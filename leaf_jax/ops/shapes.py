"""Array types of the values that pass between layers."""

from jaxtyping import Array, Float

FeatureMap = Float[Array, "batch height width channels"]
PerImageChannel = Float[Array, "batch channels"]
PerChannel = Float[Array, " channels"]
