"""A model built by hand, and frames for it: the redder a frame, the later its state. Needs no JAX."""

import io
import json
import os
from datetime import datetime, timedelta

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import ExifTags, Image

from leaf_jax.cli import main
from leaf_jax.device.labels import CURING_STATES
from leaf_jax.device.model_info import ONNX_KEY, ModelInfo

STATES = CURING_STATES
START = datetime(2024, 7, 1, 6)
STEP = timedelta(minutes=10)


def get_red_level(state):
    return 50 + 25 * state


def write_model(path, **fields):
    """Its output is uniform for a blue frame, as an exported model's is for an out-of-distribution image."""
    defaults = {"name": "toy", "labels": STATES, "size": 32, "unsure_below": 0.6, "ordered": True}
    info = ModelInfo(**defaults | {"state_hours": (4.0,) * len(fields.get("labels", STATES))} | fields)
    constants = {
        "reds": [get_red_level(state) for state in range(len(info.labels))],
        "slope": -0.008,
        "blue_limit": 150,
    }
    nodes = [
        helper.make_node("Cast", ["image"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["pixels"], ["colour"], axes=[1, 2], keepdims=0),
        helper.make_node("Split", ["colour"], ["red", "green", "blue"], axis=1),
        helper.make_node("Sub", ["red", "reds"], ["distance"]),
        helper.make_node("Mul", ["distance", "distance"], ["squared"]),
        helper.make_node("Sub", ["blue_limit", "blue"], ["margin"]),
        helper.make_node("Sigmoid", ["margin"], ["in_distribution"]),
        helper.make_node("Mul", ["in_distribution", "slope"], ["scale"]),
        helper.make_node("Mul", ["squared", "scale"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, [1, info.size, info.size, 3])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [1, len(info.labels)])],
        [numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    helper.set_model_props(model, {ONNX_KEY: info.to_json()})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def generate_pixels(state, seed, size=32):
    """`state` is an index, or "dark", "glare", "blurred" or "empty"."""
    noise = np.random.default_rng(seed).normal(0, 12, (size, size, 1))
    special = {"dark": (4, 4, 4), "glare": (258, 258, 258), "blurred": (90, 110, 50), "empty": (90, 110, 220)}
    colour = np.array(special.get(state) or (get_red_level(state), 110, 50))
    return (colour + (np.full_like(noise, seed % 50) if state == "blurred" else noise)).clip(0, 255).astype(np.uint8)


def encode_jpeg(pixels, timestamp=None):
    tags = Image.Exif()
    if timestamp:
        tags.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{timestamp:%Y:%m:%d %H:%M:%S}"
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90, exif=tags)
    return file.getvalue()


def write_file(path, content, file_time=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if file_time is not None:
        os.utime(path, (file_time, file_time))
    return path


def write_frames(camera, states, first_index=0, step=STEP):
    """Write one timestamped frame for each of `states`, all at once, starting at frame `first_index` of the cure."""
    seed_offset = sum(camera.name.encode()) * 100_000
    return [
        write_file(
            camera / f"{START + index * step:%Y%m%d_%H%M%S}.jpg",
            encode_jpeg(generate_pixels(state, seed_offset + index)),
        )
        for index, state in enumerate(states, first_index)
    ]


def run_cli(capsys, *arguments):
    """The exit status, the JSON lines and the messages of a `leaf-jax` command."""
    status = main([*map(str, arguments), "--json"])
    output, messages = capsys.readouterr()
    return status, [json.loads(line) for line in output.splitlines()], messages
