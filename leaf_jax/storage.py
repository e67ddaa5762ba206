"""Atomic writes, CSV output, and JSON with a format version."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leaf_jax.errors import LeafError

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content`, so that a reader sees the old file or the new one, even after a power cut."""
    staging = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with staging.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty staging directory beside `path`, and rename it to `path` if the block succeeds.

    A directory that is already at `path` is replaced. The staging name is fixed, so that the next call removes what a
    killed process left; concurrent writers of one `path` must hold a lock.
    """
    staging, previous = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "previous"))
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        if path.is_dir():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
        staging.rename(path)
    finally:
        if previous.is_dir() and not path.exists():
            previous.rename(path)
        for directory in (staging, previous):
            shutil.rmtree(directory, ignore_errors=True)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `path`, for Excel. Text that would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str | Path) and FORMULA.match(str(cell)) else cell for cell in row]
        for row in (header, *rows)
    )
    write_atomically(path, "\ufeff" + text.getvalue())  # without the byte-order mark, Excel garbles Chinese


def write_versioned(path: Path, fields: Mapping[str, object], version: int) -> None:
    """Write `fields` to `path` atomically, as a JSON object whose `format_version` is `version`."""
    write_atomically(path, json.dumps({"format_version": version, **fields}, indent=1, ensure_ascii=False) + "\n")


def parse_versioned(text: str | bytes, version: int, source: Path | str) -> dict[str, Any]:
    """Parse the JSON object `text`, refusing a format newer than `version`. `source` names it in errors."""
    try:
        fields: dict[str, Any] = json.loads(text)
        stored_version = int(fields.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LeafError(f"{source} is damaged or was not written by leaf-jax. Restore it or make it again.") from error
    if stored_version > version:
        raise LeafError(
            f"{source} has format {stored_version}, and this leaf-jax reads up to {version}. Upgrade leaf-jax."
        )
    return fields


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read the JSON object at `path`, refusing a format newer than `version`."""
    return parse_versioned(path.read_bytes(), version, path)
