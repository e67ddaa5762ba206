"""Batched inference with a Flax network."""

from collections.abc import Callable
from functools import partial

import cv2
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from leaf_jax.data.transforms import Batch
from leaf_jax.models.network import Images, Network, NetworkConfig, Variables
from leaf_jax.ops.mode import Mode, get_inference_mode

INFERENCE_BATCH_SIZE = 16


@partial(jax.jit, static_argnums=(0, 1))
def _apply_network(config: NetworkConfig, mode: Mode, variables: Variables, images: Images) -> tuple[Array, Array]:
    logits, activations = Network(config).apply(variables, images, mode)
    return logits, activations["features"]


def compute_logits_and_features(
    config: NetworkConfig,
    variables: Variables,
    images: Batch,
    indices: Int[np.ndarray, " samples"] | None = None,
    size: int | None = None,
    mode: Mode | None = None,
) -> tuple[Float[np.ndarray, "samples classes"], Float[np.ndarray, "samples features"]]:
    """Run a network on any number of images. The last batch is padded, so only one shape is compiled.

    Args:
        config: The network.
        variables: Its `params` and `batch_stats`.
        images: RGB images from 0 to 255. They are read one batch at a time, so this may be a memory map.
        indices: The indices of the images to use. Default: all.
        size: The input size in pixels to resize to. Default: no resizing.
        mode: The lowering and precision. Default: `get_inference_mode()`.

    Returns:
        The logits and the classifier's input features of each selected image.
    """
    indices = np.arange(len(images)) if indices is None else indices
    variables = jax.device_put(variables)

    def predict_batch(batch_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch = images[batch_indices]
        if size not in (None, batch.shape[1]):
            batch = np.stack([cv2.resize(image, (size, size)) for image in batch])
        return _apply_network(config, mode or get_inference_mode(), variables, batch)

    return map_padded_batches(predict_batch, indices)


def map_padded_batches[T](function: Callable[[np.ndarray], T], indices: np.ndarray) -> T:
    """Call `function` on each batch of `indices`, and concatenate the arrays that it returns on the host.

    The last batch is padded with repeated indices, so that only one shape is compiled.
    """
    batches = (
        np.resize(indices[offset : offset + INFERENCE_BATCH_SIZE], INFERENCE_BATCH_SIZE)
        for offset in range(0, len(indices), INFERENCE_BATCH_SIZE)
    )
    outputs = [jax.device_get(function(batch)) for batch in batches]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(indices)], *outputs)
