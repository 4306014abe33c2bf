"""JSON that any parser reads."""

import json
import math
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any


def to_json(value: Any, *, indent: int | None = 2) -> str:
    """Encode `value`, with null for NaN and the infinities, and with numpy's numbers as plain ones."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return fspath(value) if isinstance(value, PathLike) else value
