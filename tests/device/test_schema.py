import json
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from leaf_jax.device.schema import DECODE_ERRORS, Key, decode, encode


@dataclass(frozen=True)
class Point:
    y: Annotated[float, Key(1)]
    x: Annotated[float, Key(0)]
    note: Annotated[str | None, Key(2, optional=True)] = None


@dataclass(frozen=True)
class Shape:
    vertices: Annotated[dict[str, tuple[Point, ...]], Key("points")]
    style: Annotated[tuple[int, Literal["solid", "dotted"]] | None, Key("pen")]
    is_closed: Annotated[bool, Key("closed")] = False


STORED = {"points": {"outer": [[1, 2.5, "start"]]}, "pen": [2, "solid"], "closed": True}


def test_keys_and_positions_are_independent_of_the_attributes():
    shape = Shape({"outer": (Point(x=1, y=2.5, note="start"),)}, (2, "solid"), is_closed=True)
    assert json.dumps(encode(shape)) == json.dumps(STORED)
    assert decode(Shape, STORED | {"unknown": 1}) == shape


def test_only_an_optional_key_may_be_missing():
    assert decode(Point, [1, 2]) == Point(x=1, y=2)
    with pytest.raises(KeyError, match="closed"):
        decode(Shape, {"points": {}, "pen": None})


@pytest.mark.parametrize(
    "change",
    [{"closed": "no"}, {"closed": None}, {"pen": [2]}, {"pen": [2, "wavy"]}, {"points": []}, {"points": {"a": ["xy"]}}],
    ids=str,
)
def test_a_value_of_the_wrong_type_is_rejected(change):
    with pytest.raises(DECODE_ERRORS):
        decode(Shape, STORED | change)
