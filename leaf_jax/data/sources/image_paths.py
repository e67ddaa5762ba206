"""From the paths, ids and URLs in a table to files on disk."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from leaf_jax.data.sources.table import Row, format_names
from leaf_jax.device.photo import find_images, is_image_name
from leaf_jax.errors import LeafError

LABEL_STUDIO_UPLOAD = re.compile(r".*/data/upload/(?:\d+/)?")
LABEL_STUDIO_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=")
UPLOAD_PREFIX = re.compile(r"^[\da-f]{8}-")  # Label Studio adds it to the name of each upload


def resolve_image_paths(rows: Sequence[Row], root: Path, table_name: str) -> list[Path]:
    """Find the file of each row, ignoring Unicode normalization, case and a missing extension.

    If no path starts from `root`, as in an export of Kaggle or Label Studio, each is searched for beneath it.

    Args:
        rows: Rows with a `path` cell.
        root: The directory from which the paths start.
        table_name: The stem of the table's file. For `train`, a match in `train_images/` is preferred.

    Raises:
        LeafError: A row matches no file, or several.
    """
    list_directory = cache(_list_directory)
    listed = [Path(os.path.normpath(root / row["path"].replace("\\", "/"))) for row in rows]
    matches = [[path] if os.path.isfile(path) else _match_spelling(path, list_directory) for path in listed]  # noqa: PTH113
    if not any(matches):  # all or none, so that a missing north/1.jpg is never replaced by another 1.jpg
        images = _index_by_name(find_images(root))
        matches = [_search_images(row["path"], images, root, table_name) for row in rows]
    for row, found in zip(rows, matches, strict=True):
        if len(found) > 1:
            raise LeafError(
                f"{row.location}: '{row['path']}' matches {len(found)} files: {format_names(found)}. "
                "Pass --root, or write the full path."
            )
    missing = {
        path: f"\n  {row.location}: {path}" for row, path, found in zip(rows, listed, matches, strict=True) if not found
    }
    if missing:
        raise LeafError(
            f"{len(missing)} listed image(s) do not exist. Paths start from {root}; pass --root to change that."
            + "".join(list(missing.values())[:20])
        )
    return [found[0] for found in matches]


def normalize_file_name(name: str) -> str:
    """Return a key for `name` that ignores case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def parse_image_reference(text: str) -> list[str]:
    """Split the path or URL `text` into normalized components, without the server's prefix."""
    text = text.replace("\\", "/")
    if upload := LABEL_STUDIO_UPLOAD.match(text) or LABEL_STUDIO_LOCAL_FILE.match(text):
        text = unquote(text[upload.end() :]).replace("\\", "/")
    elif "://" in text:
        text = unquote(text.partition("?")[0])
    return [normalize_file_name(part) for part in text.split("/") if part not in ("", ".", "..")] or [""]


def _index_by_name(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """An image is also listed under its stem."""
    index = defaultdict(list)
    for path in paths:
        for name in (path.name, path.stem) if is_image_name(path.name) else (path.name,):
            index[normalize_file_name(name)].append(path)
    return dict(index)


def _list_directory(directory: Path) -> dict[str, list[Path]]:
    try:
        return _index_by_name(sorted(directory.iterdir()))
    except OSError:
        return {}


def _match_spelling(
    path: Path, list_directory: Callable[[Path], dict[str, list[Path]]], *, is_directory: bool = False
) -> list[Path]:
    """The files, or directories, that `path` names in another spelling."""
    parents = [path.parent]
    if path.parent != path and not list_directory(path.parent):
        parents = _match_spelling(path.parent, list_directory, is_directory=True)
    entries = (entry for parent in parents for entry in list_directory(parent).get(normalize_file_name(path.name), ()))
    return [entry for entry in entries if entry.is_dir() == is_directory and entry.exists()]


def _search_images(text: str, images: dict[str, list[Path]], root: Path, table_name: str) -> list[Path]:
    """The images whose path beneath `root` ends with the listed one, or is the end of it."""
    *directories, name = parse_image_reference(text)
    ranks = {}
    for path in images.get(name) or images.get(UPLOAD_PREFIX.sub("", name), []):
        actual = [normalize_file_name(part) for part in path.parts[len(root.parts) : -1]]
        overlap = min(len(actual), len(directories))
        if actual[len(actual) - overlap :] == directories[len(directories) - overlap :]:
            ranks[path] = overlap, any(part.startswith(normalize_file_name(table_name)) for part in actual)
    top_rank = max(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == top_rank]
