"""Detect duplicate images within a dataset, and recognize those that an earlier run or a model has seen."""
