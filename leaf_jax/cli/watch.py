"""`leaf-jax watch`: the command of barn.pyz."""

from leaf_jax.device.commands import add_watch_arguments as add_arguments
from leaf_jax.device.commands import run_watch as run

__all__ = ["add_arguments", "run"]
