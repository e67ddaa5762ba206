"""Parameter and multiply-add counts, from abstract evaluation: nothing is compiled or run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from leaf_jax.models.backbones.mobilevit import Transformer
from leaf_jax.models.network import NetworkConfig, get_variable_shapes
from leaf_jax.nn.layers import BatchNorm, Conv
from leaf_jax.nn.pyramid import PooledNorm

MACS_PER_NORMALIZED_VALUE = 4  # the curing paper's convention for BatchNorm


class Cost(NamedTuple):
    """A network's size and compute. The field names are the JSON keys of `leaf-jax models`."""

    parameters: int
    parameters_with_statistics: int
    macs: int  # multiply-adds for one image


def compute_network_cost(config: NetworkConfig, size: int = 224) -> Cost:
    """Count the parameters of `config`, and its multiply-adds for one `size` × `size` image.

    Multiply-adds cover convolutions, dense layers, self-attention and normalization, but not biases, activations or
    pooling.
    """
    counter = _CostCounter()
    with nn.intercept_methods(counter):
        other_variables = get_variable_shapes(config, size)
    parameters = sum(counter.parameters.values())
    return Cost(
        parameters + _count_elements(other_variables.get("params")),
        parameters + counter.statistic_count + _count_elements(other_variables),
        counter.macs,
    )


@dataclass
class _CostCounter:
    """A Flax method interceptor. It replaces Conv, Dense and BatchNorm calls, whose initializers are slow to trace."""

    parameters: dict[tuple[str, ...], int] = field(default_factory=dict)  # by path, as a layer may be called twice
    statistic_count: int = 0
    macs: int = 0

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext) -> Any:
        if context.method_name != "__call__" or not args:
            return call(*args, **kwargs)
        layer, x = context.module, args[0]
        match layer:
            case Conv():
                positions = len(x), -(-x.shape[1] // layer.stride), -(-x.shape[2] // layer.stride)
                tap_count = int(np.broadcast_to(layer.size, 2).prod())
                return self._count_linear(layer, positions, tap_count * x.shape[3] // layer.groups, x.dtype)
            case nn.Dense():
                return self._count_linear(layer, x.shape[:-1], x.shape[-1], x.dtype)
            case BatchNorm():
                self.parameters[layer.path] = 2 * x.shape[-1]
                self.statistic_count += 2 * x.shape[-1]
                self.macs += MACS_PER_NORMALIZED_VALUE * x.size
                return x
            case nn.LayerNorm():
                self.macs += MACS_PER_NORMALIZED_VALUE * x.size
            case PooledNorm():
                self.macs += MACS_PER_NORMALIZED_VALUE * args[1].size
            case Transformer():  # the two attention products
                self.macs += 2 * x.size * x.shape[1]
        return call(*args, **kwargs)

    def _count_linear(self, layer: Conv | nn.Dense, positions: tuple[int, ...], fan_in: int, dtype: np.dtype) -> Array:
        output = lax.broadcast(np.zeros((), dtype), (*positions, layer.features))
        self.parameters[layer.path] = (fan_in + layer.use_bias) * layer.features
        self.macs += output.size * fan_in
        return output


def _count_elements(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
