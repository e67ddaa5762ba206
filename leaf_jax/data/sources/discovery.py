"""Detect the layout of a data source and build its manifest. No image is decoded."""

import os
from dataclasses import replace
from pathlib import Path

from leaf_jax.data.manifest import SYNTHETIC_MARKER, Manifest
from leaf_jax.data.sources.curing_log import read_logged_frames
from leaf_jax.data.sources.directories import LAYOUT_ADVICE, read_directory_layout
from leaf_jax.data.sources.image_table import read_image_tables
from leaf_jax.data.sources.spreadsheet import TABLE_SUFFIXES
from leaf_jax.data.sources.table import is_ungrouped
from leaf_jax.data.sources.table_search import TableSearch, is_log_file
from leaf_jax.data.table_options import DEFAULT_TABLE_OPTIONS, TableOptions
from leaf_jax.device.photo import find_images
from leaf_jax.errors import LeafError


def build_manifest(source: Path | str, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> Manifest:
    """List the labelled images of any layout in docs/photos.md. A single class is accepted; only splitting needs two.

    Args:
        source: A directory of images, a table that lists images, or a curing log.
        options: How to read the table or the log.

    Returns:
        The manifest. Its `table` is set if a table or a log gave the labels.
    """
    source = _normalize_path(source)
    if not source.exists():
        raise LeafError(f"{source} does not exist. Give a directory of images, or a table that lists them.")
    if source.is_dir():
        if options.root:
            raise LeafError(f"--root applies to a table, and {source} is a directory. Give the table's file instead.")
        manifest = _read_directory(source, options)
    elif source.suffix.lower() in TABLE_SUFFIXES:
        manifest = _read_table(source, options)
    else:
        raise LeafError(f"{source} is neither a directory nor a table (CSV or .xlsx). If it is an archive, unpack it.")
    is_synthetic = any((directory / SYNTHETIC_MARKER).exists() for directory in (manifest.root, *manifest.root.parents))
    return replace(manifest, synthetic=is_synthetic)


def _normalize_path(path: Path | str) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _read_table(source: Path, options: TableOptions) -> Manifest:
    root = _normalize_path(options.root or source.parent)
    if not root.is_dir():
        raise LeafError(f"--root {root} is not a directory. Give the directory of the images.")
    if is_log_file(source, root, options):
        return read_logged_frames(root, _find_images(root), [source], options)
    return read_image_tables(root, [source], options)


def _read_directory(root: Path, options: TableOptions) -> Manifest:
    paths = _find_images(root)
    search = TableSearch(root, paths, options)
    if logs := search.find_named_logs():
        return read_logged_frames(root, paths, logs, options)
    try:
        manifest = read_directory_layout(root, paths)
    except LeafError:  # the directories give no labels, but a table may
        if image_tables := search.find_image_tables():
            return read_image_tables(root, image_tables, options)
        if logs := search.find_logs(None):
            return read_logged_frames(root, paths, logs, options)
        raise
    if logs := search.find_logs(manifest):
        return read_logged_frames(root, paths, logs, options)
    search.check_directories_are_labels(manifest)
    if not any(record.group for record in manifest.records) and (image_tables := search.find_group_tables()):
        return _add_listed_groups(manifest, read_image_tables(root, image_tables, options))
    has_group_column = options.group_column and not is_ungrouped(options)
    if options.path_column or options.label_column or options.time_column or has_group_column:
        raise LeafError(f"The labels in {root} come from directories, which have no columns. Give the table's file.")
    return manifest


def _add_listed_groups(manifest: Manifest, listed: Manifest) -> Manifest:
    """Take the groups from a table beside the class directories, which cannot express them."""
    groups = {record.path: record.group for record in listed.records}
    records = tuple(replace(record, group=groups.get(record.path)) for record in manifest.records)
    return replace(manifest, records=records, table=listed.table)


def _find_images(root: Path) -> list[Path]:
    paths = find_images(root)
    if not paths:
        raise LeafError(f"{root} holds no images (JPEG, PNG, HEIC, WebP, AVIF, TIFF or BMP). {LAYOUT_ADVICE}")
    _check_name_encoding(paths)
    return paths


def _check_name_encoding(paths: list[Path]) -> None:
    """A zip made on Chinese Windows and unpacked on Linux leaves names that are not text, and cannot be recorded."""
    for path in paths:
        try:
            str(path).encode()
        except UnicodeEncodeError as error:
            raise LeafError(
                f"The name {os.fsencode(path)!r} is not UTF-8. Rename it, or unpack its zip with `unzip -O gbk`."
            ) from error
