"""Takes apart the buffers of a table that MADlib packed."""

from __future__ import annotations

import array
import math
from collections.abc import Iterator
from typing import Any

from madgpu.common import errors
from madgpu.common.errors import MadgpuError


def _rows(data: bytes, shape: list[int], code: str) -> Iterator[array.array[Any]]:
    values: array.array[Any] = array.array(code)
    if min(shape) < 1 or len(data) != math.prod(shape) * values.itemsize:
        raise MadgpuError(
            f"a packed buffer of {len(data)} bytes does not have the shape {shape}; pack it again",
            errors.WRONG_OBJECT,
        )
    values.frombytes(data)
    width = len(values) // shape[0]
    return (values[start : start + width] for start in range(0, len(values), width))


def unpack(data: bytes, shape: list[int], constant: float | None) -> Iterator[list[float]]:
    """Yields each row's features without their normalization.

    Without a constant, the buffer is a label's, and has int16 values.
    """
    rows = _rows(data, shape, "h" if constant is None else "f")
    return ([value * (constant or 1) for value in row] for row in rows)


def unpack_classes(data: bytes, shape: list[int], classes: list[str | None]) -> list[str | None]:
    hot = [row.index(max(row)) for row in _rows(data, shape, "h")]
    return [classes[index] if index < len(classes) else None for index in hot]
