"""TFLite metadata, which lets MediaPipe and ML Kit load a file without configuration.

It is a flatbuffer in the model's `TFLITE_METADATA` entry, and an uncompressed zip after the model's last byte.
The field ids below are those of TensorFlow's metadata_schema.fbs.
"""

import io
import zipfile
from typing import Any

import flatbuffers
import numpy as np

from leaf_jax.device.labels import get_chinese_name
from leaf_jax.device.model_info import TFLITE_MEMBER, ModelInfo
from leaf_jax.export.ir.graph import INPUT_NAME, OUTPUT_NAME, Graph
from leaf_jax.export.tflite.flatbuffer import serialize_tflite
from leaf_jax.export.tflite.runtime import optimize_for_litert

Table = dict[int, Any]  # field id → value

LABELS_FILE = "labels.txt"
DESCRIPTIONS, AXIS_LABELS = 1, 2  # AssociatedFileType
FEATURE, IMAGE = 1, 2  # ContentProperties
NORMALIZATION, SCORE_THRESHOLD = 1, 3  # ProcessUnitOptions
RGB = 1  # ColorSpaceType


def format_labels(labels: tuple[str, ...]) -> str:
    """Format `labels` as the content of a label file, one per line."""
    return "".join(" ".join(label.splitlines()) + "\n" for label in labels)


def serialize_tflite_with_metadata(graph: Graph, info: ModelInfo) -> bytes:
    """Optimize `graph` for LiteRT, and serialize it with the metadata and label files for `info`."""
    # MediaPipe takes its labels from the first file, and display names from the one with the requested locale.
    names = {"en": (LABELS_FILE, info.labels)}
    if any(map(get_chinese_name, info.labels)):
        names["zh"] = "labels_zh.txt", tuple(get_chinese_name(label) or label for label in info.labels)
    builder = flatbuffers.Builder()
    model_table = _build_model_table(info, {locale: file for locale, (file, _) in names.items()})
    builder.Finish(_pack_value(builder, model_table), b"M001")
    content = io.BytesIO(serialize_tflite(optimize_for_litert(graph), {"TFLITE_METADATA": bytes(builder.Output())}))
    members = {file: format_labels(labels) for file, labels in names.values()} | {TFLITE_MEMBER: info.to_json()}
    with zipfile.ZipFile(content, "a") as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text)  # no timestamp, so that the bytes are reproducible
    return content.getvalue()


def _build_model_table(info: ModelInfo, label_files: dict[str, str]) -> Table:
    image = _build_tensor_table(
        INPUT_NAME,
        f"An upright sRGB image, stretched (never cropped) to {info.size}x{info.size}, as unscaled uint8 RGB.",
        content={0: IMAGE, 1: {0: RGB}},
        process={0: NORMALIZATION, 1: {0: np.zeros(1, np.float32), 1: np.ones(1, np.float32)}},
        maximum=255,
    )
    probabilities = _build_tensor_table(
        OUTPUT_NAME,
        f"One for each label. The prediction is unsure when all are below {info.unsure_below:.3f}.",
        content={0: FEATURE, 1: {}},
        process={0: SCORE_THRESHOLD, 1: {0: float(info.unsure_below)}},
        maximum=1,
    )
    probabilities[6] = [{0: file, 2: AXIS_LABELS, 3: locale} for locale, file in label_files.items()]
    warning = " Trained on synthetic data: not for real use." if info.synthetic else ""
    description = f"Classifies leaf images.{warning}"
    subgraph, info_file = {2: [image], 3: [probabilities]}, {0: TFLITE_MEMBER, 2: DESCRIPTIONS}
    return {0: info.name, 1: description, 3: [subgraph], 5: info.licence, 6: [info_file], 7: "1.0.0"}


def _build_tensor_table(name: str, description: str, content: Table, process: Table, maximum: float) -> Table:
    stats = {0: np.array([maximum], np.float32), 1: np.zeros(1, np.float32)}
    return {0: name, 1: description, 3: content, 4: [process], 5: stats}


def _pack_value(builder: flatbuffers.Builder, value: Table | list[Table] | np.ndarray | str) -> int:
    """Write a value and return its offset. In a table, an int is a one-byte enum and a float is a float32."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [_pack_value(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    offsets = {slot: _pack_value(builder, field) for slot, field in value.items() if not isinstance(field, int | float)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, field in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            (builder.PrependFloat32Slot if isinstance(field, float) else builder.PrependUint8Slot)(slot, field, 0)
    return builder.EndObject()
