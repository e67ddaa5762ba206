"""The frontend: from a JAX function to the IR, through jax2tf and TensorFlow's TFLite converter."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from leaf_jax.data.tensorflow_import import import_tensorflow
from leaf_jax.errors import LeafError, suppress_stderr
from leaf_jax.export.head import Head, apply_network
from leaf_jax.export.ir.graph import Graph
from leaf_jax.export.ir.passes import simplify_graph
from leaf_jax.export.tflite.flatbuffer import parse_tflite
from leaf_jax.models.network import Network, NetworkConfig, Variables
from leaf_jax.ops.mode import EXPORT

MAX_INLINE_WEIGHTS = 10_000_000  # a larger array, such as one of VGG's dense kernels, is deferred


def convert_function(function: Callable[..., Array], size: int, deferred: Sequence[np.ndarray] = ()) -> Graph:
    """Convert a JAX function to a simplified graph.

    Args:
        function: Called as `function(image, *deferred)`, with a uint8 image of shape [1, size, size, 3].
        size: Height and width of the image in pixels.
        deferred: Arrays that become constants only after the conversion, which would copy each about 30 times.

    Raises:
        LeafError: If `function` uses an operation that TFLite has no built-in operator for.
    """
    tf = import_tensorflow()
    from jax.experimental import jax2tf

    constants = {f"deferred_{index}_weights": array for index, array in enumerate(deferred)}
    specs = [tf.TensorSpec((1, size, size, 3), np.uint8)]
    specs += [tf.TensorSpec(array.shape, array.dtype, name) for name, array in constants.items()]
    with suppress_stderr(), jax.default_device(jax.devices("cpu")[0]):
        lowered = jax2tf.convert(function, with_gradient=False, native_serialization_platforms=["cpu"])
        traced = tf.function(lowered, autograph=False).get_concrete_function(*specs)
        try:
            content = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
        except Exception as error:  # the converter's exception class is private
            cause = " ".join(str(error).split())[:200]
            raise LeafError(f"TensorFlow could not convert the network ({cause}). Use simpler ops there.") from error
    return simplify_graph(parse_tflite(content, constants))


def convert_network(config: NetworkConfig, variables: Variables, size: int, head: Head | None = None) -> Graph:
    """Convert a network to a graph from an image to class probabilities.

    Args:
        config: The architecture.
        variables: Its parameters and batch statistics.
        size: Height and width of the input in pixels.
        head: Maps the network's outputs to probabilities. The default is a plain softmax.
    """
    leaves, structure = jax.tree.flatten(variables)
    deferred_indices = [index for index, leaf in enumerate(leaves) if leaf.size > MAX_INLINE_WEIGHTS]

    def compute_probabilities(image: Array, *deferred: Array) -> Array:
        traced = dict(zip(deferred_indices, deferred, strict=True))
        merged = jax.tree.unflatten(structure, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        if head:
            return head(*apply_network(config, merged, image, EXPORT))
        return jax.nn.softmax(Network(config).apply(merged, image, EXPORT)[0])

    return convert_function(compute_probabilities, size, [np.asarray(leaves[index]) for index in deferred_indices])
