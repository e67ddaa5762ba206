"""Small untrained runs: randomized scales, real batch statistics, and a classifier fitted to the features."""

import io
import struct
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from sklearn.linear_model import LogisticRegression

from leaf_jax.data.cache import decode_images
from leaf_jax.data.manifest import save_manifest
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.splitting import assign_splits
from leaf_jax.data.synthetic import render_leaf, sample_colour_cast
from leaf_jax.device.calibration import CALIBRATION_FILE, Calibration, save_calibration
from leaf_jax.device.labels import MATURITY_LABELS
from leaf_jax.export import export_run
from leaf_jax.models.network import Network, NetworkConfig, initialize
from leaf_jax.models.stdc import StdcConfig
from leaf_jax.ops.mode import Mode
from leaf_jax.runs.checkpoints import save_best_variables
from leaf_jax.runs.directory import MANIFEST_FILE, RunConfig, load_run, save_config
from leaf_jax.training.recipes import MATURITY_PAPER

SIZE = 64
NETWORK = NetworkConfig(StdcConfig(widths=(32, 128)), classes=3)
CAST = sample_colour_cast(1)
CALIBRATION = Calibration(np.linalg.inv(CAST.matrix))


def _build_variables(config, images):
    rng = np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: leaf + rng.uniform(-0.3, 0.3, leaf.shape).astype(np.float32) if leaf.ndim == 1 else leaf,
        initialize(config),
    )
    apply = jax.jit(partial(Network(config).apply, mode=Mode(training=True), mutable=["batch_stats"]))
    (_, activations), statistics = jax.device_get(apply({"params": variables["params"]}, images))
    return variables | statistics, activations["features"]


def _write_leaves(root, is_calibrated=False):
    for maturity, label in enumerate(MATURITY_LABELS[:3]):
        (root / label).mkdir(parents=True)
        for seed in range(40):
            leaf = render_leaf(0, maturity, seed, SIZE)
            Image.fromarray(CAST.apply(leaf) if is_calibrated else leaf).save(root / label / f"{seed}.png")
    if is_calibrated:
        save_calibration(root / CALIBRATION_FILE, CALIBRATION)
    return root


def _make_run(directory, is_calibrated=False):
    root = _write_leaves(directory / "images", is_calibrated)
    dataset = assign_splits(decode_images(build_manifest(root), SIZE), (0.7, 0.2, 0.1), 0)
    variables, features = _build_variables(NETWORK, np.asarray(dataset.images))
    indices, std = dataset.manifest.get_indices("train"), features.std()
    targets = dataset.manifest.get_targets()[indices]
    linear = LogisticRegression(alpha=0.1, max_iter=1000).fit(features[indices] / std, targets)
    classifier = {"kernel": np.float32(linear.coef_.T / std), "bias": np.float32(linear.intercept_)}
    variables["params"]["classifier"] = classifier
    run = directory / "run"
    run.mkdir()
    config = RunConfig("tiny", NETWORK, MATURITY_PAPER, SIZE, licence="apache-2.0")
    save_config(run, replace(config, calibrated=is_calibrated))
    save_manifest(run / MANIFEST_FILE, dataset.manifest)
    save_best_variables(run, variables)
    return load_run(run)


@pytest.fixture(scope="session")
def randomize_variables():
    """A function from (config, images) to variables with non-trivial scales and activations that do not vanish."""
    return lambda config, images: _build_variables(config, images)[0]


@pytest.fixture
def leaf_directory(tmp_path):
    """A directory of synthetic leaves in three classes."""
    return _write_leaves(tmp_path / "images")


@pytest.fixture(scope="session")
def exported_run(tmp_path_factory):
    run = _make_run(tmp_path_factory.mktemp("plain"))
    export_run(run)
    return run


@pytest.fixture(scope="session")
def calibrated_run(tmp_path_factory):
    """A run trained on colour-corrected images, not yet exported."""
    return _make_run(tmp_path_factory.mktemp("calibrated"), is_calibrated=True)


@pytest.fixture(scope="session")
def ood_images():
    """Out-of-distribution images: a black frame, a white one, a painted wall, bricks and noise."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:SIZE, :SIZE]
    mortar = (rows % 8 == 0) | ((columns + rows // 8 * 8) % 16 == 0)
    images = {
        "black": np.zeros((SIZE, SIZE, 3)),
        "white": np.full((SIZE, SIZE, 3), 255),
        "wall": rng.normal(0, 2, (SIZE, SIZE, 1)) + np.array((190, 182, 168)),
        "bricks": np.where(mortar[..., None], (200, 196, 190), (150, 70, 50)),
        "noise": rng.integers(0, 256, (SIZE, SIZE, 3)),
    }
    return {name: image.astype(np.uint8) for name, image in images.items()}


@pytest.fixture
def display_p3_image(tmp_path):
    """The path of `leaf.jpg`, saved as an iPhone does: in Display P3, and rotated by an EXIF tag."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    profile = bytearray(srgb.tobytes())
    # Display P3 has sRGB's transfer function and these primaries, in XYZ under D50.
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.001),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    image = Image.fromarray(render_leaf(0, 1, 100, SIZE)).resize((800, 600)).transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    converted = ImageCms.profileToProfile(image, srgb, io.BytesIO(profile))
    converted.save(tmp_path / "leaf.jpg", quality=95, icc_profile=bytes(profile), exif=exif)
    return tmp_path / "leaf.jpg"
