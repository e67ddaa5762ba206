"""Import TensorFlow without its start-up messages."""

import logging
import os
from importlib import import_module
from types import ModuleType

from leaf_jax.errors import suppress_stderr


def import_tensorflow() -> ModuleType:
    """Import TensorFlow with stderr silenced, since it logs some lines before it reads its log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with suppress_stderr():
        tensorflow = import_module("tensorflow")
        tensorflow.config.list_physical_devices()  # the first device query logs errors if there is no GPU
    tensorflow.get_logger().setLevel(logging.ERROR)
    return tensorflow
