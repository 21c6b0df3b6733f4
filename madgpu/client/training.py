"""Builds the arguments and the tables that `fit`, `autofit` and `tune` have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from madgpu.client import keras_objects, sources
from madgpu.client.loading.dataset import LABEL_COLUMN, Note
from madgpu.client.names import Columns, column_list
from madgpu.client.session import Session
from madgpu.common.errors import MadgpuError


def columns(source: Any, label: Columns | None, features: Columns | None) -> dict[str, Any]:
    if label is None and not isinstance(source, tuple):
        raise MadgpuError("name the column to predict with label=, or pass an (x, y) pair")
    return {
        "label": LABEL_COLUMN if label is None else column_list(label),
        "features": column_list(features),
    }


def arguments(
    source: Any,
    label: Columns | None,
    features: Columns | None,
    architecture: Any,
    compile_params: str | Mapping[str, Any] | None,
) -> dict[str, Any]:
    return {
        **columns(source, label, features),
        "architecture": keras_objects.architecture_json(architecture),
        "compile_params": keras_objects.compile_text(compile_params, architecture),
    }


@contextmanager
def tables(
    session: Session,
    note: Note,
    source: Any,
    validation: Any,
    label: Columns | None,
    *,
    repeatable: bool = False,
) -> Iterator[dict[str, sources.Source]]:
    """Provide the source and any validation data as tables, by the name of their SQL argument."""
    given = {"source": source}
    if validation is not None:
        given["validation"] = validation
    pair_label = label if isinstance(label, str) else LABEL_COLUMN
    given = {name: sources.with_label_named(data, pair_label) for name, data in given.items()}
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(sources.as_table(session, data, note, repeatable=repeatable))
            for name, data in given.items()
        }
