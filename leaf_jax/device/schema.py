"""Convert dataclasses to and from JSON by declared keys, so that renaming an attribute never changes a stored file.

Every field is annotated with its key: `synthetic: Annotated[bool, Key("drawn")]`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

type JsonObject = dict[str, Any]

DECODE_ERRORS = (LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Key:
    """The stored name of a field. A record whose keys are 0, 1, 2, ... is stored as an array."""

    name: str | int
    optional: bool = False  # only then may a stored record lack the key, and the field take its default


def encode(value: Any) -> Any:
    """Convert `value`, with any dataclasses and arrays in it, to what `json.dumps` accepts."""
    if is_dataclass(value):
        items = {key.name: encode(getattr(value, name)) for name, key, _ in _get_schema(cast(type, type(value)))}
        return [items[index] for index in range(len(items))] if 0 in items else items
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def decode[Record](record_type: type[Record], data: Any) -> Record:
    """Build a dataclass from parsed JSON. Unknown keys are ignored.

    Args:
        record_type: A dataclass whose fields each have a `Key`.
        data: The parsed object or array.

    Raises:
        One of `DECODE_ERRORS`: A required key is missing, or a value has the wrong type.
    """
    items = dict(enumerate(data)) if isinstance(data, list) else _check_type(data, dict)
    values = {
        name: _decode_value(hint, items[key.name])
        for name, key, hint in _get_schema(cast(type, record_type))
        if key.name in items or not key.optional
    }
    return record_type(**values)


@cache
def _get_schema(record_type: type) -> list[tuple[str, Key, Any]]:
    """The attribute name, key and type of each field."""
    hints = get_type_hints(record_type, include_extras=True)
    return [(name, hint.__metadata__[0], hint.__origin__) for name, hint in hints.items()]


def _decode_value(hint: Any, data: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Union:  # always `T | None`
        return None if data is None else _decode_value(arguments[0], data)
    if origin is dict:
        return {key: _decode_value(arguments[1], item) for key, item in _check_type(data, dict).items()}
    if origin in (list, tuple):
        hints = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(_check_type(data, list))
        return origin(map(_decode_value, hints, data, strict=True))
    if origin is Literal:
        return arguments[arguments.index(data)]
    if hint is np.ndarray:
        return np.array(data, float)
    if isinstance(hint, type) and is_dataclass(hint):
        return decode(hint, data)
    return _check_type(data, int | float if hint is float else hint)


def _check_type(data: Any, expected: Any) -> Any:
    if not isinstance(data, expected):
        raise TypeError(f"expected {expected}, got {data!r}")
    return data
