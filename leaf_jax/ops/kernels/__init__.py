"""Numba kernels for the ops that XLA's CPU backend runs slowly: sliding windows and spatial reductions."""
