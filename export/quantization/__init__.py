"""Post-training quantization: calibration, the int8 and float16 lowerings, and the mixed-precision search."""
