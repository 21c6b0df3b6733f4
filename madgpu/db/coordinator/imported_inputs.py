"""Settles how an imported model reads a source's pictures, and its arrays of varying length."""

from __future__ import annotations

from madgpu.db.coordinator.source import Source
from madgpu.model import imported_sequences
from madgpu.model.columns import Column
from madgpu.model.description import Model
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.imported_sequences import SequenceInput


async def suit_source(model: Model, source: Source) -> None:
    """It changes only features that have no shape yet, so it leaves a trained model as it is."""
    encoding, architecture = model.encoding, model.architecture
    encoding.take_pictures(source.binary_columns, architecture)
    steps = {}
    for name, found in imported_sequences.open_inputs(encoding, architecture).items():
        column = source.column(found.feature.column_name)
        if found.is_asked_for:
            steps[name] = await _steps(source, found.feature.read(column), found)
        elif Sequences.reads(column) and len(await source.shape_of(column) or []) <= 1:
            steps[name] = await _steps(source, column, found)
    imported_sequences.take_sequences(encoding, architecture, steps)


async def _steps(source: Source, column: Column, found: SequenceInput) -> int:
    """The input's length or, if it leaves that open, the length of the longest array."""
    if found.steps and found.use.ignores_padding:
        return found.steps
    length = f"pg_catalog.array_length({column.sql}, 1)"
    (lengths,) = await source.session.scan(
        f"SELECT pg_catalog.min({length}), pg_catalog.max({length}) FROM {source.sql}"
    )
    steps: int = found.steps or lengths["max"] or 1
    if (lengths["min"] or steps) < steps and (notice := found.padding_notice(steps)):
        source.session.notice(notice)
    return steps
