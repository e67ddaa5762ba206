"""set-state.json: the operator's override, passed in a file since the runner may be another process."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from leaf_jax.device.barn.frames import HOUR
from leaf_jax.device.barn.liveness import CLOCK_SLACK_SECONDS
from leaf_jax.device.labels import match_label
from leaf_jax.device.schema import DECODE_ERRORS, Key, decode, encode
from leaf_jax.device.tracker import OPERATOR_HOLD_HOURS
from leaf_jax.errors import LeafError
from leaf_jax.storage import read_versioned, write_versioned

FORMAT_VERSION = 1
REQUEST_FILE = "set-state.json"


@dataclass(frozen=True)
class OverrideRequest:
    state: Annotated[str, Key("state")]
    request_time: Annotated[float, Key("at")]  # also identifies the request, so that it is applied once

    def is_current(self, now: float) -> bool:
        """Whether the override would be in force at the Unix time `now`, if applied on request."""
        return -CLOCK_SLACK_SECONDS <= now - self.request_time < OPERATOR_HOLD_HOURS * HOUR


def resolve_state(name: str, labels: Sequence[str]) -> str:
    """Return the entry of the model's `labels` that `name` spells."""
    state = match_label(name, labels)
    if state is None:
        raise LeafError(f"The model has no state {name!r}. Its states are: {', '.join(labels)}.")
    return state


def request_state(output_directory: Path, state: str) -> None:
    """Ask the runner that writes to `output_directory` to switch to `state`."""
    write_versioned(output_directory / REQUEST_FILE, encode(OverrideRequest(state, time.time())), FORMAT_VERSION)


def read_request(output_directory: Path) -> OverrideRequest | None:
    """Return the request in `output_directory`, if any. A damaged file is ignored: it must not stop the runner."""
    try:
        return decode(OverrideRequest, read_versioned(output_directory / REQUEST_FILE, FORMAT_VERSION))
    except (FileNotFoundError, LeafError, *DECODE_ERRORS):
        return None
