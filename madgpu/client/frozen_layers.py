"""Carries the state of a built model's frozen and adapted layers, which its JSON lacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from madgpu.client import keras_objects, sources
from madgpu.client.names import quoted
from madgpu.client.session import Session
from madgpu.model.architecture import ends
from madgpu.model.architecture.network import parse_architecture


def _columns(kind: str, named: list[ends.Names]) -> str:
    """Named as the model names them, so that the import has nothing to remark on."""
    names = [own[0] if len(named) > 1 else f"madgpu {kind}" for own in named]
    repeated = len(set(names)) < len(names)
    return ", ".join(quoted(f"{name} {i}" if repeated else name) for i, name in enumerate(names))


@contextmanager
def with_their_state(
    session: Session, models: Sequence[Any], options: Mapping[str, Any]
) -> Iterator[Mapping[str, Any]]:
    """The options, with `frozen_weights` naming a temporary import of each model that needs one."""
    if options.get("warm_start") or options.get("frozen_weights"):
        models = []
    with ExitStack() as stack:
        tables = []
        for model in filter(keras_objects.has_unlearnable_state, models):
            tables.append(stack.enter_context(sources.temporary_table(session)))
            architecture = parse_architecture(model.to_json())
            session.call(
                "import_model",
                model=tables[-1],
                keras_file=keras_objects.uncompiled_file(model),
                features=_columns("input", ends.inputs(architecture)),
                label=_columns("output", ends.outputs(architecture)),
            )
        yield {**options, "frozen_weights": tables} if tables else options
