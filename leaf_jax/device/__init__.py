"""Inference and the barn runner: the code that runs on a controller. Needs only numpy, Pillow and onnxruntime."""
