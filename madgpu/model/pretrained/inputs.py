"""Decides which of a row's columns a pretrained model reads, for tables and for single rows."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from madgpu.common import errors
from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import some_of
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.pretrained.description import Pretrained


def takes(model: Pretrained) -> str:
    return "pictures as bytea" if model.reads_pictures else "text"


def can_read(model: Pretrained, column: Column) -> bool:
    return Pictures.reads(column) if model.reads_pictures else column.type.is_text


def choose(
    model: Pretrained,
    suited: Sequence[str],
    where: str,
    remedy: str,
    unlikely: Collection[str] = (),
) -> str:
    """Returns the one column, among those of a suitable type, that a model of one input reads.

    An `unlikely` column, such as a key, is taken only if there is no other.
    """
    likely = [name for name in suited if name not in unlikely] or suited
    if len(likely) == 1:
        return likely[0]
    if model.inputs[0] in likely:
        return model.inputs[0]
    if likely:
        raise MadgpuError(
            f"{where} has several columns that the model could read, {some_of(likely)}; {remedy}",
            errors.AMBIGUOUS_COLUMN,
        )
    raise MadgpuError(
        f"the model takes {takes(model)}, but {where} has no such column; add one, or cast one",
        errors.UNDEFINED_COLUMN,
    )
