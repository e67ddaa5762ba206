"""Recipes, optimizers, the training step and loop, weight initialization and sharding."""
