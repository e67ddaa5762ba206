"""No dependency contacts the network or stores a device id. Each process runs in an empty network namespace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from leaf_jax.export.bundle import write_bundle
from tests.tiny import write_images

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "stored" / "1"
MODEL, IMAGE = SAMPLE / "run" / "export" / "model.onnx", SAMPLE / "photo.png"
UPLOAD_DELAY_SECONDS = 12  # ONNX Runtime first tries to upload some seconds after it starts


@pytest.fixture
def run_isolated(tmp_path):
    """A function that runs Python with a fresh home, and returns the files that it leaves there."""
    isolation = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolation, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace (`unshare --map-root-user --net`)")
    home = tmp_path / "home"
    home.mkdir()
    # Nothing else is inherited: this process has the opt-outs set, and ONNX Runtime also looks for CI's variables.
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LEAF_JAX_CACHE": str(tmp_path / "cache")}

    def run(*arguments, tracer=()):
        command = [*isolation, *tracer, sys.executable, *arguments]
        process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        return [path.relative_to(home).as_posix() for path in home.rglob("*") if path.is_file()]

    return run


def test_onnxruntime_alone_stores_a_device_id(run_isolated):
    """The control for the tests below."""
    files = run_isolated("-c", "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])", MODEL)
    assert any(file.endswith("deviceid") for file in files)


@pytest.mark.parametrize("module", ["leaf_jax.cli", "leaf_jax.device.predictor", "experiments.benchmark"])
def test_importing_a_module_disables_the_telemetry_of_onnxruntime(run_isolated, module):
    code = f"import sys, {module}, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    assert run_isolated("-c", code, MODEL) == []


def test_the_bundle_stores_no_device_id(run_isolated, tmp_path):
    assert run_isolated(write_bundle(MODEL, tmp_path), "predict", IMAGE) == []


def test_the_hub_client_has_its_telemetry_disabled(run_isolated):
    code = "import leaf_jax; from huggingface_hub import constants; assert constants.HF_HUB_DISABLE_TELEMETRY"
    assert run_isolated("-c", code) == []


@pytest.mark.slow
def test_whole_pipeline_opens_no_network_connection(run_isolated, tmp_path):
    """Training, checkpoints, TensorFlow's converter, both runtimes, the report and a TFDS builder."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    code = (
        "import sys, time; from pathlib import Path; from tests.tiny import run_tiny_pipeline; "
        "run_tiny_pipeline(Path(sys.argv[1]), Path(sys.argv[2])); "
        "import leaf_jax.datasets, tensorflow_datasets as tfds; "
        "tfds.builder('plant_seedlings_v2', data_dir=sys.argv[3]); "
        f"time.sleep({UPLOAD_DELAY_SECONDS})"
    )
    trace = tmp_path / "trace.txt"
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", trace]
    files = run_isolated("-c", code, write_images(tmp_path / "images"), tmp_path / "run", tmp_path, tracer=tracer)
    assert [line for line in trace.read_text().splitlines() if "AF_INET" in line] == []
    assert [file for file in files if "onnxruntime" in file] == []
