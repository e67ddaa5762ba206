"""MobileViT-XXS (Mehta and Rastegari, 2022)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from leaf_jax.models.backbones.backbone import Backbone, ConvTop, resize_separable
from leaf_jax.models.backbones.inverted import ArchitectureConfig, BlockConfig, InvertedResidualBlock
from leaf_jax.nn.layers import KERNEL_INIT, Conv, ConvNorm
from leaf_jax.ops.mode import Mode
from leaf_jax.ops.shapes import FeatureMap

Tokens = Float[Array, "sequences tokens channels"]

# Per stage: width, inverted residual count, transformer width, transformer depth.
STAGES = ((16, 1, 0, 0), (24, 3, 0, 0), (48, 1, 64, 2), (64, 1, 80, 4), (80, 1, 96, 3))
ARCHITECTURE = ArchitectureConfig(stem_width=16, activation="silu", stages=())
HEAD_COUNT = 4
RENAMES = (
    (r"\.norm\.(?=\w+$)", ".bn."),
    (r"^body\.stem", "stem"),
    (r"^body\.block(\d)_", r"stages.\1."),
    (r"\.expand\.", ".conv1_1x1."),
    (r"\.depthwise\.", ".conv2_kxk."),
    (r"\.project\.", ".conv3_1x1."),
    (r"\.transformer(\d)", r".transformer.\1"),
    (r"\.(qkv|proj)\.", r".attn.\1."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"\.last_norm", ".norm"),
    (r"^head\.widen", "final_conv"),
    (r"^classifier", "head.fc"),
)

_layer_norm = partial(nn.LayerNorm, epsilon=1e-5, use_fast_variance=False)


class Transformer(nn.Module):
    """A pre-norm transformer encoder layer."""

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        sequences, tokens, width = x.shape
        dense, norm = partial(nn.Dense, kernel_init=KERNEL_INIT, dtype=x.dtype), partial(_layer_norm, dtype=x.dtype)
        heads = dense(3 * width, name="qkv")(norm(name="norm1")(x)).reshape(sequences, tokens, 3 * HEAD_COUNT, -1)
        queries, keys, values = jnp.split(heads.swapaxes(1, 2), 3, 1)
        scores = (queries @ keys.swapaxes(2, 3)).astype(jnp.float32) * (width // HEAD_COUNT) ** -0.5
        attended = nn.softmax(scores).astype(x.dtype) @ values
        x += dense(width, name="proj")(attended.swapaxes(1, 2).reshape(x.shape))
        return x + dense(width, name="fc2")(nn.silu(dense(2 * width, name="fc1")(norm(name="norm2")(x))))


def _build_bilinear_matrix(old_size: int, new_size: int) -> np.ndarray:
    output_index, input_index = np.ogrid[:new_size, :old_size]
    centres = np.clip((output_index + 0.5) * old_size / new_size - 0.5, 0, old_size - 1)
    return np.maximum(1 - abs(centres - input_index), 0)


def _unfold_patches(x: FeatureMap) -> Tokens:
    """Form one sequence per position in the 2×2 patches, in two steps: TFLite transposes at most four axes."""
    batch, height, _, channels = x.shape
    grouped_rows = x.reshape(batch, height // 2, 2, -1).swapaxes(1, 2)
    return grouped_rows.reshape(2 * batch, -1, 2, channels).swapaxes(1, 2).reshape(4 * batch, -1, channels)


def _fold_patches(tokens: Tokens, shape: tuple[int, ...]) -> FeatureMap:
    batch, height, _, channels = shape
    grouped_rows = tokens.reshape(2 * batch, 2, -1, channels).swapaxes(1, 2)
    return grouped_rows.reshape(batch, 2, height // 2, -1).swapaxes(1, 2).reshape(shape)


class VitBlock(nn.Module):
    """A local convolution, `depth` transformer layers of `width` over unfolded patches, and fusion with the input."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> FeatureMap:
        _, height, width, channels = x.shape
        layer = partial(ConvNorm, channels, activation="silu")
        y = Conv(self.width, name="conv_1x1")(layer(3, name="conv_kxk")(x, mode), mode)
        y = resize_separable(y, height + height % 2, width + width % 2, _build_bilinear_matrix)
        tokens = _unfold_patches(y)
        for index in range(self.depth):
            tokens = Transformer(name=f"transformer{index}")(tokens)
        y = _fold_patches(_layer_norm(dtype=x.dtype, name="last_norm")(tokens), y.shape)
        y = layer(name="conv_proj")(resize_separable(y, height, width, _build_bilinear_matrix), mode)
        return layer(3, name="conv_fusion")(jnp.concatenate([x, y], 3), mode)


class MobileVit(nn.Module):
    """Returns the stage outputs."""

    @nn.compact
    def __call__(self, x: FeatureMap, mode: Mode) -> list[FeatureMap]:
        x, stage_outputs = ConvNorm(ARCHITECTURE.stem_width, 3, 2, activation="silu", name="stem")(x, mode), []
        for stage, (width, block_count, transformer_width, depth) in enumerate(STAGES):
            for block in range(block_count):
                config = BlockConfig(InvertedResidualBlock, width, stride=2 if stage and not block else 1, expansion=2)
                x = InvertedResidualBlock(config, ARCHITECTURE, name=f"block{stage}_{block}")(x, mode)
            if depth:
                x = VitBlock(transformer_width, depth, name=f"block{stage}_{block_count}")(x, mode)
            stage_outputs.append(x)
        return stage_outputs


MOBILEVITS = {
    "mobilevit": Backbone(
        MobileVit,
        partial(ConvTop, 320, "silu"),
        RENAMES,
        "timm/mobilevit_xxs.cvnets_in1k",
        licence="cvnets-license",
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
    )
}
