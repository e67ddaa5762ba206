"""The runner's persistent state: the queue of frames, and the cure after the last processed one.

One SQLite transaction marks a frame done and stores the new state with the frame's line, so each frame is processed
exactly once across crashes. The line is then appended to frames.jsonl; the next start completes a partial append.

A journal that was deleted, truncated or rolled back is behind frames.jsonl. Its frames are read again, and the lines
that frames.jsonl already has are not appended twice.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from leaf_jax.device.barn.frames import Frame
from leaf_jax.device.schema import JsonObject
from leaf_jax.errors import LeafError
from leaf_jax.storage import parse_versioned

FORMAT_VERSION = 2
SQLITE_HEADER = b"SQLite format 3\0"
FRAME_COLUMNS = "name, size, written, stamp, hurried, exif_stamp"
JOURNAL_FILE, LOG_FILE = "journal.sqlite", "frames.jsonl"
SETUP_SCRIPT = """
    PRAGMA locking_mode = EXCLUSIVE;  -- held until the process ends: one runner per directory, on any system
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA cache_size = -256;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS frames (
        id INTEGER PRIMARY KEY, camera BLOB, name BLOB, size INTEGER, written REAL, stamp REAL, hurried INTEGER,
        arrived REAL, digest TEXT, exif_stamp REAL, UNIQUE (camera, name, size, written)
    );  -- a frame is pending while it has no digest
    CREATE INDEX IF NOT EXISTS by_digest ON frames (camera, digest, id);
    CREATE TABLE IF NOT EXISTS cure (id INTEGER PRIMARY KEY, state TEXT, line BLOB, line_start INTEGER);
    CREATE TABLE IF NOT EXISTS logged (key TEXT PRIMARY KEY);  -- lines of frames that are not marked done
    COMMIT;
"""


class JournalLockedError(LeafError):
    """Another runner holds the journal's lock."""


class PendingFrame(NamedTuple):
    id: int
    frame: Frame
    arrival_time: float  # by the controller's clock


class Journal:
    """The journal and frames.jsonl in `directory`, locked until `close`."""

    def __init__(self, directory: Path) -> None:
        self.path, self._log_path = directory / JOURNAL_FILE, directory / LOG_FILE
        self.is_behind = False  # whether `resume` found lines that the stored state does not account for
        try:
            self._connect()
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise JournalLockedError(
                    f"Another watch is writing to {directory}. Stop it, or pass another --out."
                ) from error
            if not self._is_truncated(error):
                raise
            self._discard_database()
            self._connect()
        self._file_status = self.path.stat()

    def close(self) -> None:
        self._db.close()

    def is_lost(self) -> bool:
        """Whether the file has been deleted, replaced or truncated since the last call."""
        previous = self._file_status
        try:
            self._file_status = self.path.stat()
        except FileNotFoundError:
            return True
        return not os.path.samestat(previous, self._file_status) or self._file_status.st_size < previous.st_size

    def resume(self) -> JsonObject | None:
        """Complete any partial append to frames.jsonl, and return the stored state."""
        text, line, offset = self._db.execute("SELECT state, line, line_start FROM cure").fetchone() or (None, b"", 0)
        state = None if text is None else parse_versioned(text, FORMAT_VERSION, self.path)
        log_size, end = self._get_log_size(), offset + len(line)
        if line and offset <= log_size <= end:  # any shorter: the user rotated the file
            self._write_line(line, offset)
        self.is_behind = log_size > end
        if self.is_behind:
            self._index_lines(end)
        return state

    def get_last_frame(self, camera: Path) -> Frame | None:
        """The frame of `camera` that was enqueued last."""
        query = f"SELECT {FRAME_COLUMNS} FROM frames WHERE id = (SELECT max(id) FROM frames WHERE camera = ?)"
        row = self._db.execute(query, (bytes(camera),)).fetchone()
        return None if row is None else _parse_frame(row)

    def iterate_finished(self, camera: Path) -> Iterator[tuple[Frame, float]]:
        """Each distinct, readable frame of `camera` that is done, with its arrival time, in the order of reading."""
        query = f"""SELECT arrived, {FRAME_COLUMNS} FROM frames
            WHERE id IN (SELECT min(id) FROM frames WHERE camera = ? AND digest != '' GROUP BY digest) ORDER BY id"""
        return ((_parse_frame(row[1:]), row[0]) for row in self._db.execute(query, (bytes(camera),)))

    def is_known(self, camera: Path, name: str, size: int, file_time: float) -> bool:
        """Whether a file of `camera` with this `name`, `size` and `file_time` has been enqueued."""
        query = "SELECT 1 FROM frames WHERE camera = ? AND name = ? AND size = ? AND written = ?"
        return self._db.execute(query, (bytes(camera), os.fsencode(name), size, file_time)).fetchone() is not None

    def has_content(self, camera: Path, digest: str) -> bool:
        """Whether a processed frame of `camera` has this `digest`."""
        query = "SELECT 1 FROM frames WHERE camera = ? AND digest = ?"
        return self._db.execute(query, (bytes(camera), digest)).fetchone() is not None

    def enqueue(self, camera: Path, frames: Iterable[Frame], earliest: float, latest: float) -> None:
        """Queue `frames` of `camera`. Their arrival times are their file times, clipped to [`earliest`, `latest`]."""
        rows = ((bytes(camera), *_format_frame(frame), min(max(frame.file_time, earliest), latest)) for frame in frames)
        query = f"INSERT OR IGNORE INTO frames (camera, {FRAME_COLUMNS}, arrived) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        with self._db:
            self._db.executemany(query, rows)

    def get_next_pending(self, camera: Path) -> PendingFrame | None:
        """Return the first frame in the queue of `camera`."""
        query = f"""SELECT id, arrived, {FRAME_COLUMNS} FROM frames
            WHERE camera = ? AND digest IS NULL ORDER BY id LIMIT 1"""
        row = self._db.execute(query, (bytes(camera),)).fetchone()
        return None if row is None else PendingFrame(row[0], _parse_frame(row[2:]), row[1])

    def remove_pending(self, pending: PendingFrame) -> None:
        """Remove `pending` from the queue unprocessed. The next poll lists it again if it still exists."""
        with self._db:
            self._db.execute("DELETE FROM frames WHERE id = ?", (pending.id,))

    def commit_frame(self, pending: PendingFrame, digest: str, state: JsonObject, line: JsonObject) -> None:
        """Mark `pending` done with its `digest`, store the `state` after it, and append its `line` to the log."""
        encoded, offset = (json.dumps(line) + "\n").encode(), self._get_log_size()
        with self._db:
            self._db.execute("UPDATE frames SET digest = ? WHERE id = ?", (digest, pending.id))
            if self._db.execute("DELETE FROM logged WHERE key = ?", (_get_line_key(line),)).rowcount:
                encoded = b""
            self._store_state(state, encoded, offset)
        self._write_line(encoded, offset)

    def save_state(self, state: JsonObject) -> None:
        """Store a `state` that changed without a frame."""
        with self._db:
            self._store_state(state, b"", self._get_log_size())

    def _connect(self) -> None:
        self._db = sqlite3.connect(self.path, timeout=0.5)
        try:
            self._db.executescript(SETUP_SCRIPT)
            if (result := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                error = sqlite3.DatabaseError(result)
                error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
                raise error
            self._migrate_format_1()
        except BaseException:
            self.close()
            raise

    def _migrate_format_1(self) -> None:
        """Format 1 has no `exif_stamp`, and a `line_start` of 0 beside a state that has no line."""
        if not self._db.execute("SELECT 1 FROM pragma_table_info('frames') WHERE name = 'exif_stamp'").fetchone():
            with self._db:  # the UPDATE opens the transaction
                self._db.execute("UPDATE cure SET line_start = ? WHERE length(line) = 0", (self._get_log_size(),))
                self._db.execute("ALTER TABLE frames ADD COLUMN exif_stamp REAL")

    def _is_truncated(self, error: sqlite3.Error) -> bool:
        """Whether `error` comes from a damaged database, and not from a full disk or a file of another kind."""
        if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return False
        with self.path.open("rb") as file:
            return SQLITE_HEADER.startswith(file.read(len(SQLITE_HEADER)).rstrip(b"\0"))

    def _discard_database(self) -> None:
        self.path.replace(self.path.with_name(f"{JOURNAL_FILE}.damaged"))
        self.path.with_name(f"{JOURNAL_FILE}-wal").unlink(missing_ok=True)

    def _index_lines(self, offset: int) -> None:
        """Record the lines from byte `offset` on. A torn last line is removed: its frame is read again."""
        with self._db, self._log_path.open("r+b") as file:
            file.seek(offset)
            for text in file:
                if not text.endswith(b"\n"):
                    file.truncate(file.tell() - len(text))
                    break
                with suppress(ValueError, KeyError, TypeError):
                    self._db.execute("INSERT OR IGNORE INTO logged VALUES (?)", (_get_line_key(json.loads(text)),))

    def _store_state(self, state: JsonObject, line: bytes, offset: int) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **state})
        self._db.execute("INSERT OR REPLACE INTO cure VALUES (0, ?, ?, ?)", (text, line, offset))

    def _get_log_size(self) -> int:
        try:
            return self._log_path.stat().st_size
        except FileNotFoundError:  # `exists` would take a disk error for no file, and the lines would be overwritten
            return 0

    def _write_line(self, line: bytes, offset: int) -> None:
        self._log_path.touch()
        with self._log_path.open("r+b") as file:
            file.seek(offset)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())


def _format_frame(frame: Frame) -> tuple[object, ...]:
    """The values of `FRAME_COLUMNS`."""
    return (
        os.fsencode(frame.name),
        frame.size,
        frame.file_time,
        frame.timestamp,
        frame.is_backfilled,
        frame.exif_timestamp,
    )


def _parse_frame(row: tuple[Any, ...]) -> Frame:
    name, size, file_time, timestamp, is_backfilled, exif_timestamp = row
    return Frame(
        os.fsdecode(name), size, file_time, timestamp, is_backfilled=bool(is_backfilled), exif_timestamp=exif_timestamp
    )


def _get_line_key(line: JsonObject) -> str:
    return json.dumps([line["path"], line["time"]])
