"""barn.pyz: a zip application with the float32 ONNX model and the code of `leaf_jax.device`."""

import io
import zipfile
from collections.abc import Iterator
from importlib.metadata import requires
from pathlib import Path

from leaf_jax import device
from leaf_jax.device.predictor import BUNDLED_MODEL
from leaf_jax.storage import write_atomically

BUNDLE_FILE, REQUIREMENTS_FILE = "barn.pyz", "requirements.txt"
UNIT_FILE = "leaf-barn@.service"
TOP_LEVEL_MODULES = ("__init__", "concurrency", "errors", "storage")  # these need only the standard library
LIBRARIES = ("numpy", "onnxruntime", "pillow")
MAIN = """\
import sys
from pathlib import Path

if sys.version_info < (3, 14):
    sys.exit("error: this needs Python 3.14 or later.")

from leaf_jax.device.commands import main

sys.exit(main(Path(__file__).parent, sys.argv[1:]))
"""


def write_bundle(onnx_file: Path, directory: Path) -> Path:
    """Write barn.pyz for `onnx_file`, and requirements.txt, to `directory`. The output is reproducible."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, content in _iterate_members(onnx_file):
            entry = zipfile.ZipInfo(name)  # dated 1980, not now
            entry.external_attr = 0o644 << 16
            bundle.writestr(entry, content, zipfile.ZIP_DEFLATED)
    write_atomically(directory / BUNDLE_FILE, archive.getvalue())
    write_atomically(directory / REQUIREMENTS_FILE, "".join(f"{line}\n" for line in list_requirements()))
    return directory / BUNDLE_FILE


def _iterate_members(onnx_file: Path) -> Iterator[tuple[str, bytes]]:
    source = Path(device.__file__).parent
    yield "__main__.py", MAIN.encode()
    yield BUNDLED_MODEL, onnx_file.read_bytes()
    yield UNIT_FILE, (source / "barn" / UNIT_FILE).read_bytes()
    top_level = (file for file in source.parent.glob("*.py") if file.stem in TOP_LEVEL_MODULES)
    for file in sorted([*top_level, *source.rglob("*.py"), *source.rglob("*.html")]):
        yield f"leaf_jax/{file.relative_to(source.parent).as_posix()}", file.read_bytes()


def list_requirements() -> list[str]:
    """Return the bundle's requirements, with the version bounds that the package declares."""
    declared = requires("leaf-jax") or []
    return [line for line in declared if line.partition("<")[0].partition(">")[0].strip().lower() in LIBRARIES]
