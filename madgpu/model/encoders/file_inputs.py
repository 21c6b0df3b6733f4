"""What the encoders share to make a column an input of an exported ONNX file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders.graph import Tensor, constant

# The name of the axis along which a file takes its rows.
ROWS = "rows"
# ONNX has no NULL. Among numbers NaN stands for it, and among texts the mark that COPY writes.
NULL = r"\N"
# ONNX Runtime takes any Python object for a text, and these are the texts of None and of pandas's
# missing values. They count as NULL too, or they would silently be taken for unseen categories.
NULL_MARKS = (NULL, "None", "nan", "<NA>", "NaT")
# This fills up an array of texts that is shorter than the others of its batch.
PADDING = r"\."


class FileInput(NamedTuple):
    declared: Tensor
    # What a worker's row would hold, as float64 with a row for each row. NULL is NaN.
    values: Tensor
    # A boolean for each row. It is false for a text that the column's type would refuse.
    is_readable: Tensor | None = None


def refusal(column: str, reason: str, remedy: str = "") -> MadgpuError:
    tensors = 'export the model without "inputs": "columns" and encode its rows yourself'
    return MadgpuError(
        f"column {quote(column)} cannot be an input of an ONNX file, because {reason}; "
        + (f"{remedy}, or {tensors}" if remedy else tensors),
        NOT_SUPPORTED,
    )


def looked_up(keys: Tensor, codes: Mapping[Any, float], default: float) -> Tensor:
    """Returns the code of each text or number, as float64."""
    if not codes:
        return keys.equals(keys).cast("double") * 0 + default
    return keys.apply(
        "LabelEncoder",
        gives="double",
        keys_tensor=constant(list(codes), keys.type),
        values_tensor=constant(list(codes.values()), "double"),
        default_tensor=constant([default], "double"),
    )


def is_among(texts: Tensor, wanted: Collection[str]) -> Tensor:
    return looked_up(texts, dict.fromkeys(wanted, 1), 0) > 0


def is_null(texts: Tensor, known: Collection[str] = ()) -> Tensor:
    """A mark that is among the `known` categories stands for that category."""
    return is_among(texts, [each for each in NULL_MARKS if each not in known])
