"""Metrics, statistics, class activation maps, robustness, tracking and the dataset check."""
