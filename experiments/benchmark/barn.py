"""Time per frame and peak memory of one barn.pyz process over ten consecutive cures of 1,008 3264×2448 JPEGs.

The frames are synthetic, and the network is TFSNet at 224×224. It needs Linux, and 1 GB in the temporary directory.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from PIL import Image

from experiments.benchmark.harness import FRAME_SHAPE, Baselines, Rates
from leaf_jax.data.synthetic import render_cure_frame
from leaf_jax.errors import LeafError
from leaf_jax.export.bundle import write_bundle

UNIT = "frames/s"
FRAME_COUNT, FRAME_INTERVAL = 1008, timedelta(minutes=10)
IMAGE_COUNT = 28  # rendering one takes ten times as long as decoding it
CURE_COUNT, DAYS_APART = 10, 8


@dataclass(frozen=True)
class CureMeasurement:
    frames: int  # not skipped
    frames_per_second: float
    peak_megabytes: float  # of the runner, since it started


def measure_rates(baselines: Baselines | None) -> Rates:
    """Measure the first and the last cure. `baselines` is unused."""
    from experiments.benchmark.photo import write_untrained_model

    with tempfile.TemporaryDirectory() as scratch:
        cures = replay_cures(write_untrained_model("tfsnet", Path(scratch)), Path(scratch))
    return {
        name: {"ours": cure.frames_per_second, "peak_megabytes": cure.peak_megabytes}
        for name, cure in (("first cure", cures[0]), ("tenth cure", cures[-1]))
    }


def replay_cures(model: Path, scratch: Path) -> list[CureMeasurement]:
    """Feed the cures to a runner with `model`, working in `scratch`. Each appears atomically and is then deleted."""
    if sys.platform != "linux":
        raise LeafError("This benchmark reads the runner's peak memory from /proc, so it needs Linux.")
    camera, jpegs = scratch / "camera", _render_jpegs(scratch)
    camera.mkdir()
    command = [sys.executable, "-I", write_bundle(model, scratch), "watch", camera, "--out", scratch / "out", "--json"]
    cures = []
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as runner:
        assert runner.stdout is not None
        try:
            for index in range(CURE_COUNT):
                directory = _write_cure(scratch / "next", index, jpegs).rename(camera / f"cure_{index}")
                lines = [(json.loads(runner.stdout.readline()), time.perf_counter()) for _ in range(FRAME_COUNT)]
                _wait_for_page(scratch / "out" / "timeline.html", lines[-1][0]["time"])
                used_count = sum(line["skipped"] is None for line, _ in lines)
                rate = (FRAME_COUNT - 1) / (lines[-1][1] - lines[0][1])
                cures.append(CureMeasurement(used_count, rate, _read_peak_megabytes(runner.pid)))
                for frame in directory.iterdir():
                    frame.unlink()
        finally:
            runner.kill()
    return cures


def _render_jpegs(scratch: Path) -> list[bytes]:
    jpegs = []
    for index in range(IMAGE_COUNT):
        Image.fromarray(render_cure_frame(index / IMAGE_COUNT, 0, FRAME_SHAPE)).save(scratch / "frame.jpg", quality=90)
        jpegs.append((scratch / "frame.jpg").read_bytes())
    return jpegs


def _write_cure(directory: Path, index: int, jpegs: list[bytes]) -> Path:
    """Alternate adjacent images, and append the file name to each, so that no frame is skipped as a duplicate."""
    directory.mkdir()
    for frame in range(FRAME_COUNT):
        name = f"{datetime(2024, 6, 1) + timedelta(days=DAYS_APART * index) + frame * FRAME_INTERVAL:%Y%m%d_%H%M%S}.jpg"
        (directory / name).write_bytes(jpegs[(frame * IMAGE_COUNT // FRAME_COUNT) // 2 * 2 + frame % 2] + name.encode())
    return directory


def _wait_for_page(page: Path, last_frame_time: str) -> None:
    """Writing the page decodes a frame for its thumbnail, which counts towards peak memory."""
    expected, deadline = last_frame_time[:16].replace("T", " ").encode(), time.monotonic() + 60
    while not (page.exists() and expected in page.read_bytes()):
        if time.monotonic() > deadline:
            raise LeafError(f"{page.name} was not updated within 60 s. Run `leaf-jax watch` to see its errors.")
        time.sleep(0.05)


def _read_peak_megabytes(pid: int) -> float:
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(encoding="utf-8"))[0]
    return int(kibibytes) * 1024 / 1e6
