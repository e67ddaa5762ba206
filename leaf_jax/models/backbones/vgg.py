"""VGG (Simonyan and Zisserman, 2015)."""

from functools import partial
from itertools import count
from math import sqrt

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from leaf_jax.models.backbones.backbone import Backbone, resize_separable
from leaf_jax.nn.layers import KERNEL_INIT, Conv
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.pooling import max_pool
from leaf_jax.ops.shapes import FeatureMap

WIDTHS = (64, 128, 256, 512, 512)
POOLED_SIZE = 7  # the last stage's size for a 224×224 input, which fixes the first dense layer's shape
RENAMES = ((r"^body\.conv", "features."), (r"^head\.", "pre_logits."), (r"^classifier", "head.fc"))


class Vgg(nn.Module):
    """Returns the stage outputs. `depths` is the number of convolutions in each stage."""

    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        stage_outputs, layer_indices = [], count(step=2)  # PyTorch's indices also count ReLU and pooling layers
        for pool_count, (width, depth) in enumerate(zip(WIDTHS, self.depths, strict=True)):
            for _ in range(depth):
                x = nn.relu(Conv(width, 3, use_bias=True, name=f"conv{next(layer_indices) + pool_count}")(x, mode))
            x = max_pool(x, 2, mode)
            stage_outputs.append(x)
        return stage_outputs


def _build_adaptive_average_matrix(old_size: int, new_size: int) -> np.ndarray:
    """Average the inputs that each output overlaps, as PyTorch's adaptive average pooling does."""
    output_index, input_index = np.ogrid[:new_size, :old_size]
    overlaps = ((input_index + 1) * new_size > output_index * old_size) & (
        input_index * new_size < (output_index + 1) * old_size
    )
    return overlaps / overlaps.sum(1, keepdims=True)


class VggTop(nn.Module):
    """Adaptive average pooling to 7×7, then two dense layers."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> dict[str, Array]:
        features = resize_separable(
            x.astype(jnp.float32), POOLED_SIZE, POOLED_SIZE, _build_adaptive_average_matrix
        ).reshape(len(x), -1)
        for name in ("fc1", "fc2"):
            features = nn.relu(nn.Dense(4096, kernel_init=KERNEL_INIT, name=name)(features))
        return {"map": x, "features": features}


VGGS = {
    name: Backbone(
        partial(Vgg, depths),
        VggTop,
        RENAMES,
        f"timm/{name}.tv_in1k",
        licence="bsd-3-clause",
        kernel_gain=sqrt(6),  # He initialization
    )
    for name, depths in (("vgg16", (2, 2, 3, 3, 3)), ("vgg19", (2, 2, 4, 4, 4)))
}
