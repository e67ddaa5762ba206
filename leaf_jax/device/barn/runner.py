"""The main loop of `watch`: poll, report, sleep, and reload the model when its file changes."""

import argparse
import json
import logging
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from leaf_jax.device.barn.cure import FrameResult
from leaf_jax.device.barn.journal import JOURNAL_FILE, JournalLockedError
from leaf_jax.device.barn.override import request_state, resolve_state
from leaf_jax.device.barn.status import Status
from leaf_jax.device.barn.watcher import Watcher, open_model
from leaf_jax.device.predictor import SYNTHETIC_MODEL_WARNING
from leaf_jax.device.schema import encode
from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)

POLL_SECONDS = 2.0
SLEEP_TO_SCAN_RATIO = 50  # bounds the CPU load of scanning a large directory


def watch_barn(args: argparse.Namespace, output_directory: Path) -> None:
    """Run `watch` with the parsed command line `args`, writing to `output_directory`."""
    predictor = open_model(args.model, args.calibration)
    if not any(camera.is_dir() for camera in args.sources):
        raise LeafError(f"{args.sources[0]} is not a directory. Pass the directories that the cameras write to.")
    if predictor.info.synthetic:
        logger.warning(SYNTHETIC_MODEL_WARNING)
    state = resolve_state(args.set_state, predictor.info.labels) if args.set_state else None

    def submit_request() -> None:
        if state is not None:
            request_state(output_directory, state)
            logger.info("Setting the state to %s.", state)

    try:
        with closing(Watcher(predictor, args.sources, output_directory, args.interval * 60, args.barn)) as watcher:
            submit_request()  # not earlier: a watcher that has lost its journal discards the request that it finds
            _run_poll_loop(watcher, args)
    except JournalLockedError:
        if state is None:
            raise
        submit_request()  # the runner that holds the lock applies it
    except sqlite3.Error as error:
        raise LeafError(
            f"{output_directory / JOURNAL_FILE} cannot be used ({error}). Free some disk space, or delete it, "
            "so that the frames are read again."
        ) from error


def _run_poll_loop(watcher: Watcher, args: argparse.Namespace) -> None:
    previous_messages: list[str] = []
    model_version = _get_file_version(watcher.predictor.file)
    while True:
        started, frame_count = time.monotonic(), 0
        for result in watcher.poll():
            print(json.dumps(encode(result)) if args.json else _format_result(result), flush=True)
            frame_count += 1
        errors = [error for camera, error in watcher.camera_errors.items() if Path(camera).is_dir()]
        if errors and (args.once or (not previous_messages and len(watcher.camera_errors) == len(watcher.cameras))):
            raise LeafError(errors[0])
        messages = [
            *watcher.warnings,
            *map(": ".join, watcher.camera_errors.items()),
            _summarize_status(watcher.status),
        ]
        for message in messages:
            if message not in previous_messages:
                logger.info(message)
        previous_messages = messages
        if args.once:
            return
        scan_seconds = 0 if frame_count else time.monotonic() - started
        time.sleep(min(max(POLL_SECONDS, SLEEP_TO_SCAN_RATIO * scan_seconds), watcher.interval / 4))
        if model_version != (model_version := _get_file_version(watcher.predictor.file)):
            _replace_model(watcher, args)


def _replace_model(watcher: Watcher, args: argparse.Namespace) -> None:
    try:
        watcher.replace_model(open_model(args.model, args.calibration))
    except (LeafError, OSError) as error:
        logger.warning("Keeping the previous model: %s", error)
    else:
        logger.info("Reloaded %s.", watcher.predictor.file)


def _get_file_version(file: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _summarize_status(status: Status) -> str:
    if status.reason is None:
        return f"State: {status.state}."
    return f"State: unknown. Reason: {status.reason}. Last known: {status.last_known_state}."


def _format_result(result: FrameResult) -> str:
    frame = f"skipped: {result.skipped}" if result.skipped else f"frame: {result.frame_label}"
    details = ", ".join(
        filter(None, [frame, result.event, "clock changed" if result.clock_changed else "", result.reason])
    )
    return f"{result.time}\t{result.state}\t{result.confidence:.0%}\t{details}\t{result.path}"
