"""The metadata that every exported model file contains."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

from leaf_jax.device.schema import DECODE_ERRORS, Key, decode, encode
from leaf_jax.errors import LeafError
from leaf_jax.storage import parse_versioned

FORMAT_VERSION = 2  # format 1 has no `seen_content`
ONNX_KEY = "leaf_jax"  # in the model's metadata_props
TFLITE_MEMBER = "leaf_jax.json"  # in the zip appended to the model
SHORT_DIGEST_BYTES = 6  # among a million images, the false positive rate is 1 in 280 million


@dataclass(frozen=True)
class ModelInfo:
    """A model's metadata.

    Attributes:
        name: The architecture's name.
        labels: Class names, in the order of the outputs.
        size: Images are resized to `size` × `size`.
        unsure_below: A prediction whose highest probability is lower is unsure.
        ordered: Whether the labels are the consecutive states of a process.
        state_hours: Duration of each state in the training data; empty if the images had no timestamps.
        needs_calibration: Whether the training images were colour-corrected.
        baked_calibration: The colour matrix that the graph itself applies, if any.
        synthetic: Whether the training images were synthetic.
        licence: The licence of any pretrained weights.
        seen: `pack_digests` of the training and validation images that have no content hash.
        seen_content: The content hashes of the other training and validation images, in base64.
    """

    name: Annotated[str, Key("name")]
    labels: Annotated[tuple[str, ...], Key("labels")]
    size: Annotated[int, Key("size")]
    unsure_below: Annotated[float, Key("unsure_below")] = 0.0
    ordered: Annotated[bool, Key("ordered")] = False
    state_hours: Annotated[tuple[float, ...], Key("state_hours")] = ()
    needs_calibration: Annotated[bool, Key("needs_calibration")] = False
    baked_calibration: Annotated[tuple[tuple[float, ...], ...] | None, Key("baked_calibration")] = None
    synthetic: Annotated[bool, Key("drawn")] = False
    licence: Annotated[str, Key("licence")] = ""
    seen: Annotated[str, Key("seen")] = field(default="", repr=False)
    seen_content: Annotated[str, Key("seen_content", optional=True)] = field(default="", repr=False)

    def has_seen(self, digest: str) -> bool:
        """Whether the image with the hex `digest` is listed in `seen`."""
        return _truncate_digest(digest) in self._short_digests

    @cached_property
    def _short_digests(self) -> frozenset[bytes]:
        packed = base64.b64decode(self.seen)
        return frozenset(
            packed[offset : offset + SHORT_DIGEST_BYTES] for offset in range(0, len(packed), SHORT_DIGEST_BYTES)
        )

    def to_json(self) -> str:
        """Serialize the metadata, with the preprocessing in words for app developers."""
        preparation = f"Upright sRGB, stretched (never cropped) to {self.size}x{self.size}, as uint8 RGB, unscaled."
        return json.dumps({"format_version": FORMAT_VERSION, "preparation": preparation, **encode(self)})

    @classmethod
    def from_json(cls, text: str | bytes, source: Path | str = "The model") -> ModelInfo:
        """Parse the metadata `text`. `source` names the model in errors."""
        try:
            return decode(cls, parse_versioned(text, FORMAT_VERSION, source))
        except DECODE_ERRORS as error:
            raise LeafError(f"{source} has incomplete or invalid metadata ({error!r}). Export it again.") from error


def pack_digests(digests: Iterable[str]) -> str:
    """Truncate the hex `digests` and pack them for `ModelInfo.seen`."""
    return base64.b64encode(b"".join(sorted({_truncate_digest(digest) for digest in digests if digest}))).decode()


def _truncate_digest(digest: str) -> bytes:
    return bytes.fromhex(digest[: 2 * SHORT_DIGEST_BYTES])
