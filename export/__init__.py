"""A compiler from a trained run to validated TFLite and ONNX files, and the barn bundle.

`pipeline` drives the stages: `head` and `ood` extend the network, `conversion` lowers it to the graph of `ir`,
`quantization` reduces its precision, `onnx` and `tflite` serialize it, and `validation` compares each file with JAX.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leaf_jax.export.pipeline import export_run

__all__ = ["export_run"]


def __getattr__(name: str) -> Any:
    """Import JAX and the runtimes only when `export_run` is requested."""
    if name == "export_run":
        from leaf_jax.export.pipeline import export_run

        return export_run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
