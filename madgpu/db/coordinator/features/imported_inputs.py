"""Decides how an imported model reads a source's pictures and its arrays of varying length."""

from __future__ import annotations

import json

from madgpu.common.columns import Column
from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.description import Model
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.exchange import imported_sequences
from madgpu.model.exchange.imported_sequences import SequenceInput


async def suit_source(model: Model, source: Source) -> None:
    """Changes only the features that have no shape yet, so a trained model stays as it is."""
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
    """Returns the input's fixed length or, if it has none, the length of the longest array."""
    if found.steps and found.use.ignores_padding:
        return found.steps
    length = f"pg_catalog.array_length({column.sql}, 1)"
    (lengths,) = await source.session.scan(
        f"SELECT pg_catalog.min({length}), pg_catalog.max({length}) FROM {source.sql}"
    )
    steps: int = found.steps or lengths["max"] or 1
    if (lengths["min"] or steps) < steps and (notice := found.padding_notice(steps)):
        if not (found.steps or found.is_asked_for):
            raise _would_depend_on_other_rows(column)
        source.session.notice(notice)
    return steps


def _would_depend_on_other_rows(column: Column) -> MadgpuError:
    return MadgpuError(
        f"the arrays in column {quote(column.name)} differ in length, and padding them to the "
        "longest could change this network's answers; give its input a fixed length or, if it "
        f'ignores padding, import it with {{"encode": {{{json.dumps(column.name)}: "sequence"}}}}',
        BAD_DATA,
    )
