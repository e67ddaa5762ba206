"""Readers that build a manifest from a directory layout, a table of images or a curing log."""
