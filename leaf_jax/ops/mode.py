"""Execution modes: the choice of op implementations, precision and compiler options.

This is the only module that uses NumPy's private CPU feature table and XLA's experimental YNNPACK flag.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features


@dataclass(frozen=True)
class Mode:
    """How a network is executed. Every block receives one.

    Attributes:
        training: Whether BatchNorm uses batch statistics and dropout is active.
        tuned: Whether to use the CPU kernels instead of XLA's convolution, pooling and normalization.
        dtype: The dtype of feature maps. Parameters, statistics and logits are always float32.
    """

    training: bool = False
    tuned: bool = False
    dtype: DTypeLike = jnp.float32


EXPORT = Mode()


def set_matmul_precision(mode: Mode) -> AbstractContextManager[object]:
    """Return a context that disables TF32 on a GPU if `mode` is EXPORT, since exported models use full float32."""
    return jax.default_matmul_precision("highest") if mode == EXPORT else nullcontext()


def get_inference_mode() -> Mode:
    """Return the mode for reported scores: float32, like the exported model."""
    return Mode(tuned=jax.default_backend() == "cpu")


def get_training_mode() -> Mode:
    """Return the fastest training mode for the default backend."""
    on_cpu = jax.default_backend() == "cpu"
    has_bfloat16 = not on_cpu or cpu_features.get("AVX512BF16", False)
    return Mode(training=True, tuned=on_cpu, dtype=jnp.bfloat16 if has_bfloat16 else jnp.float32)


def get_fast_inference_mode() -> Mode:
    """Return an inference mode in training precision, for per-epoch validation and teachers, not reported scores."""
    return replace(get_training_mode(), training=False)


def get_training_compiler_options() -> dict[str, str]:
    """Return XLA options for the training step.

    With AVX2 but no AVX-512, YNNPACK computes weight gradients up to 3× slower than Eigen, so it gets only reductions.
    """
    if cpu_features.get("AVX2") and not cpu_features.get("AVX512F"):
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return {}
