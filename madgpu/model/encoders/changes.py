"""Notices about a column that a model can read, but that has changed since training.

The `of_` functions return the end of a sentence, or None if no notice is needed.
"""

from __future__ import annotations

import math

from madgpu.common.columns import Column
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoders.reading import DATED

# Rare categories and outliers are ordinary, but not in more than this share of the rows.
_MANY = 0.2
_FEWEST_OUTSIDE = 3
# Within each of these sets of type families, values that SQL finds equal are read alike.
_READ_ALIKE = (
    {"an integer", "a fractional number"},
    {*DATED},
    {"inet", "cidr"},
    {"_text", "_varchar", "_bpchar"},
)


def of_type(encoder: Encoder, column: Column) -> str | None:
    families = {encoder.family, column.type.family}
    if encoder.family is None or len(families) == 1 or any(families <= e for e in _READ_ALIKE):
        return None
    if encoder.choice in ("time", "presence"):
        return None
    return (
        f"is {column.declared}, but in training it was {encoder.family}; if its values are not "
        "written as they were, convert it in a view"
    )


def of_categories(feature: Encoder, unseen: int, rows: int) -> str | None:
    """Completes a notice that starts "N rows have", for rows with an unseen category."""
    column = f'category in column "{feature.name}"'
    if isinstance(feature, FrequentCategories):
        return f"a rare or unseen {column}" if feature.closed or unseen > _MANY * rows else None
    every = ", which is every row" if unseen == rows else ""
    return f"a {column} that the model never saw{every}: it matches no known category"


def of_range(feature: Encoder, outside: int, rows: int) -> str | None:
    """Completes a notice that starts "N rows have", for values far outside training.

    `Encoder.is_far_outside` decides which values those are.
    """
    if outside < _FEWEST_OUTSIDE or outside <= _MANY * rows:
        return None
    if feature.choice == "time":
        return (
            f'a time in column "{feature.name}" that is far outside the period of training, so '
            "their predictions are unreliable; train the model on rows of their period"
        )
    return (
        f'a value in column "{feature.name}" that is far outside the range of training, so their '
        "predictions are unreliable; if its unit has changed, convert it in a view"
    )


def rows_to_judge_by(rows_so_far: int) -> int:
    """Returns the `rows` to give to the functions above while the total is still unknown.

    The count is raised by three standard errors, so that a few unusual rows at the start are not
    taken for a large share.
    """
    return round(rows_so_far + 3 * math.sqrt(rows_so_far * (1 - _MANY) / _MANY))


def of_shape(encoder: Encoder, shape: list[int]) -> str | None:
    now, then = ([axis for axis in each or [] if axis > 1] for each in (shape, encoder.shape))
    if now == then or min(len(now), len(then)) <= 1:
        return None
    return (
        f"has the shape {shape}, but in training it had {encoder.shape}; its values are taken in "
        "row-major order, so transpose it if its axes have moved"
    )
