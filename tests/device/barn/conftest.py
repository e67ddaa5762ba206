import json
import time
from datetime import timedelta

import pytest

from leaf_jax.device.barn.watcher import Watcher
from leaf_jax.device.predictor import Predictor
from tests.toy_barn import START, STEP, encode_jpeg, generate_pixels, run_cli, write_file, write_model


class Barn:
    """Two cameras' directories, a model, and `leaf-jax watch --once` on them."""

    def __init__(self, directory, capsys, monkeypatch):
        self.left, self.right, self.output_directory = directory / "left", directory / "right", directory / "out"
        self.model, self._capsys = write_model(directory / "model.onnx"), capsys
        self._monkeypatch = monkeypatch
        self.left.mkdir()
        self.right.mkdir()

    def try_watch(self, *options):
        return run_cli(
            self._capsys, "watch", self.model, self.left, self.right, "--once", "--out", self.output_directory, *options
        )

    def watch(self, *options):
        status, lines, self.messages = self.try_watch(*options)
        assert status == 0, self.messages
        return lines

    def open_watcher(self):
        return Watcher(Predictor(self.model), [self.left, self.right], self.output_directory)

    def set_clock_to_frame(self, index):
        """Stop the controller's clock at the timestamp of frame `index`."""
        self._monkeypatch.setattr(time, "time", (START + index * STEP).timestamp)

    @property
    def status(self):
        return json.loads((self.output_directory / "status.json").read_bytes())

    @property
    def lines(self):
        return [json.loads(line) for line in (self.output_directory / "frames.jsonl").read_bytes().splitlines()]


class RunningBarn:
    """A running watcher on a simulated clock. `statuses` holds status.json as it was after each poll."""

    def __init__(self, barn, monkeypatch):
        self.barn, self.now, self.statuses, self.watcher, self._frame_count = barn, START, [], None, 0
        monkeypatch.setattr(time, "time", lambda: self.now.timestamp())

    def poll(self):
        if self.watcher is None:
            self.watcher = self.barn.open_watcher()
        lines = list(self.watcher.poll())
        self.statuses.append(self.barn.status)
        return lines

    def stop(self):
        if self.watcher is not None:
            self.watcher.close()
        self.watcher = None

    def write_frame(self, state, timestamp, directory=None, file_time=None, exif_time=None):
        """Name the frame for `timestamp`, or with a counter if that is None. `file_time` defaults to now."""
        self._frame_count += 1
        name = f"{timestamp:%Y%m%d_%H%M%S}.jpg" if timestamp else f"IMG_{self._frame_count:04}.jpg"
        content = encode_jpeg(generate_pixels(state, self._frame_count), exif_time)
        return write_file((directory or self.barn.left) / name, content, (file_time or self.now).timestamp())

    def capture(self, states, clock_error=timedelta(), is_timed=True, **options):
        """Let the left camera write one frame each interval, and return the status's state after each."""
        for state in states:
            self.now += STEP
            self.write_frame(state, self.now + clock_error if is_timed else None, **options)
            self.poll()
        return self.get_states()[-len(states) :]

    def get_states(self):
        return [status["state"] for status in self.statuses]


@pytest.fixture
def barn(tmp_path, capsys, monkeypatch):
    return Barn(tmp_path.resolve(), capsys, monkeypatch)


@pytest.fixture
def running_barn(barn, monkeypatch):
    running = RunningBarn(barn, monkeypatch)
    yield running
    running.stop()
