"""A network: a backbone, a head and a classifier, chosen by a frozen config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Real

from leaf_jax.errors import LeafError
from leaf_jax.models.backbones import BACKBONES
from leaf_jax.models.backbones.backbone import Backbone
from leaf_jax.models.stdc import Stdc, StdcConfig
from leaf_jax.nn.layers import KERNEL_INIT
from leaf_jax.nn.pyramid import Pyramid, PyramidConfig
from leaf_jax.ops.mode import EXPORT, Mode, get_inference_mode, set_matmul_precision
from leaf_jax.ops.shapes import FeatureMap

Variables = dict[str, Any]  # `params` and `batch_stats`
Images = Real[Array | np.ndarray, "batch height width 3"]  # RGB from 0 to 255
Outputs = tuple[Float[Array, "batch classes"], dict[str, Array]]

STRIDE = 32  # of the last stage; input sizes must be multiples of it


@dataclass(frozen=True)
class NetworkConfig:
    """A network's architecture. The field names are stored in run configs.

    Attributes:
        backbone: A key of BACKBONES, or the configuration of an STDC backbone.
        pyramid: The feature pyramid that replaces the backbone's top, if any.
        classes: The number of classes.
    """

    backbone: str | StdcConfig
    pyramid: PyramidConfig | None = None
    classes: int = 9


def backbone_of(config: NetworkConfig) -> Backbone:
    """Return the backbone that `config` specifies."""
    if isinstance(config.backbone, StdcConfig):
        return Backbone(partial(Stdc, config.backbone))
    if config.backbone not in BACKBONES:
        raise LeafError(f"Unknown backbone {config.backbone!r}. Choose from {', '.join(BACKBONES)}.")
    return BACKBONES[config.backbone]


class Network(nn.Module):
    """The classifier that `config` specifies."""

    config: NetworkConfig

    def setup(self) -> None:
        backbone = backbone_of(self.config)
        self.body = backbone.body()
        self.head = Pyramid(self.config.pyramid) if self.config.pyramid else backbone.top()
        self.classifier = nn.Dense(self.config.classes, kernel_init=KERNEL_INIT)

    def __call__(self, images: Images, mode: Mode | None = None) -> Outputs:
        """Classify a batch.

        Args:
            images: RGB values from 0 to 255. The height and width must be multiples of STRIDE.
            mode: The execution mode. The default is float32 inference.

        Returns:
            The logits, and activations by name: the stage outputs `c1` …, any pyramid levels `p1` …, the final
            feature `map` and the pooled `features`.
        """
        mode = mode or get_inference_mode()
        return self.classify(self.compute_stages(images, mode), mode)

    def compute_stages(self, images: Images, mode: Mode) -> list[FeatureMap]:
        """Normalize `images` and return the backbone's stage outputs, finest first."""
        if images.shape[1] % STRIDE or images.shape[2] % STRIDE:
            raise LeafError(f"The input size must be a multiple of {STRIDE}, not {images.shape[1]}×{images.shape[2]}.")
        backbone = backbone_of(self.config)
        mean, std = 255 * np.array([backbone.mean, backbone.std], np.float32)
        with set_matmul_precision(mode):
            return self.body(((jnp.asarray(images, jnp.float32) - mean) * (1 / std)).astype(mode.dtype), mode)

    def classify(self, stage_outputs: Sequence[FeatureMap], mode: Mode) -> Outputs:
        """Apply the head and the classifier to `stage_outputs`, and return what `__call__` does."""
        activations = {f"c{index}": output for index, output in enumerate(stage_outputs, 1)}
        with set_matmul_precision(mode):
            activations |= self.head(stage_outputs if self.config.pyramid else stage_outputs[-1], mode)
            return self.classifier(activations["features"]), activations


def get_variable_shapes(config: NetworkConfig, size: int = 224) -> Variables:
    """Return the shapes and dtypes of the variables of `config`, traced with a `size` × `size` image."""
    image = jax.ShapeDtypeStruct((1, size, size, 3), jnp.uint8)
    return jax.eval_shape(partial(Network(config).init, mode=EXPORT), jax.random.key(0), image)


def initialize(config: NetworkConfig, seed: int = 0) -> Variables:
    """Initialize a network's variables with their declared initializers.

    The kernels of layers whose `kernel_init` is KERNEL_INIT are sampled by NumPy from the same distribution, because
    `Network.init` spends seconds compiling a random number generator for each kernel shape.

    Args:
        config: The network.
        seed: The seed of all random initializers.

    Returns:
        `params` and `batch_stats`, as NumPy arrays.
    """
    kernel_paths, kernel_shapes = set(), {}

    def record_kernel(call: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext) -> Any:
        if context.method_name == "__call__" and getattr(context.module, "kernel_init", None) is KERNEL_INIT:
            kernel_paths.add(("params", *context.module.path, "kernel"))
        return call(*args, **kwargs)

    def initialize_other_variables(key: Array) -> dict[tuple[str, ...], Array]:
        with nn.intercept_methods(record_kernel):
            flat = flatten_dict(Network(config).init(key, jnp.zeros((1, 224, 224, 3), jnp.uint8), EXPORT))
        kernel_shapes.update({path: flat.pop(path).shape for path in kernel_paths & flat.keys()})
        return flat  # jit eliminates the forward pass and the removed kernels as dead code

    flat = jax.tree.map(np.array, jax.jit(initialize_other_variables)(jax.random.key(seed)))
    rng, gain = np.random.default_rng(seed), backbone_of(config).kernel_gain
    for path, shape in sorted(kernel_shapes.items()):
        bound = np.prod(shape[:-1]) ** -0.5 * (gain if path[1] == "body" else 1)
        flat[path] = rng.uniform(-bound, bound, shape).astype(np.float32)
    return unflatten_dict(dict(sorted(flat.items())))
