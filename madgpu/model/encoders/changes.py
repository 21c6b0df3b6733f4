"""What a user should know of a column that a model can read, but that is not as in training."""

from __future__ import annotations

from madgpu.model.columns import Column
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.frequent import FrequentCategories

# Their bucket is there for rare categories, but more than this share may be a changed spelling.
_MANY_UNSEEN = 0.2


def of_type(encoder: Encoder, column: Column) -> str | None:
    if encoder.family in (None, column.type.family):
        return None
    return (
        f"is {column.declared}, but in training it was {encoder.family}; if its values are not "
        "written as they were, convert it in a view"
    )


def of_categories(feature: Encoder, unseen: int, rows: int) -> str | None:
    """What those rows have."""
    column = f'category in column "{feature.name}"'
    if isinstance(feature, FrequentCategories):
        return f"a rare or unseen {column}" if unseen > _MANY_UNSEEN * rows else None
    every = ", which is every row" * (unseen == rows)
    return f"a {column} that the model never saw{every}: it counts as none of the others"


def of_shape(encoder: Encoder, shape: list[int]) -> str | None:
    now, then = ([axis for axis in each or [] if axis > 1] for each in (shape, encoder.shape))
    if now == then or min(len(now), len(then)) <= 1:
        return None
    return (
        f"has the shape {shape}, but in training it had {encoder.shape}; its values are taken in "
        "row-major order, so transpose it if its axes have moved"
    )
