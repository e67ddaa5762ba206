"""Benchmarks that time leaf-jax and a baseline in the same invocation."""

import leaf_jax  # noqa: F401  (disables telemetry before a benchmark imports onnxruntime)
