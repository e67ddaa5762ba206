"""The user-facing exception, and what a command writes to standard error."""

import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STDERR_LOCK = threading.RLock()  # otherwise one thread could restore another's redirection


class LeafError(Exception):
    """An error in the user's input or environment. The message gives the cause and the remedy."""


def _is_keyboard_interrupt(error: BaseException) -> bool:
    """XLA wraps an interrupt inside a kernel in another exception, whose text ends with the kernel's traceback."""
    return isinstance(error, KeyboardInterrupt) or str(error).rstrip().endswith("\nKeyboardInterrupt:")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_HANDLER = _StderrHandler()


def _configure_logging() -> None:
    logging.getLogger().addHandler(_HANDLER)  # on the root, or absl would add another and print each line twice
    for name in ("leaf_jax", "experiments"):
        logging.getLogger(name).setLevel(logging.INFO)


def run_with_error_handling(command: Callable[[], int | None]) -> int:
    """Run `command` and return its exit status. An expected failure is printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name or a label that the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    _configure_logging()
    try:
        return command() or 0
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LeafError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BaseException as error:
        if not _is_keyboard_interrupt(error):
            raise
        print("Stopped.", file=sys.stderr)
        return 130


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard writes to file descriptor 2, including those of native code. Exceptions propagate."""
    with _STDERR_LOCK, open(os.devnull, "wb") as null_device:  # noqa: PTH123
        sys.stderr.flush()
        saved_descriptor = os.dup(2)
        try:
            os.dup2(null_device.fileno(), 2)
            yield
        finally:
            sys.stderr.flush()
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)
