"""Sends the weights of a built Keras model to the server, because its JSON does not have them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from madgpu.client import keras_objects, sources
from madgpu.client.names import quoted
from madgpu.client.session import Session
from madgpu.common.errors import MadgpuError
from madgpu.model.architecture import ends


def _columns(kind: str, named: list[ends.Names]) -> str:
    """Name the columns after the model's inputs or outputs, so that the import gives no notice."""
    names = [own[0] if len(named) > 1 else f"madgpu {kind}" for own in named]
    repeated = len(set(names)) < len(names)
    return ", ".join(quoted(f"{name} {i}" if repeated else name) for i, name in enumerate(names))


def _built(initial: Any, models: Sequence[Any]) -> Any:
    model = models[0] if initial is True else initial
    if not (hasattr(model, "to_json") and getattr(model, "built", False)):
        raise MadgpuError(
            "initial_weights is a stored model's name, a built keras.Model, or True for the "
            "weights of a built keras.Model that is the architecture"
        )
    return model


@contextmanager
def with_their_state(
    session: Session, models: Sequence[Any], options: Mapping[str, Any]
) -> Iterator[Mapping[str, Any]]:
    """Import the needed models into temporary tables, and yield options that name those tables."""

    def imported(model: Any) -> str:
        table, architecture = (
            stack.enter_context(sources.temporary_table(session)),
            keras_objects.outline(model),
        )
        session.call(
            "import_model",
            model=table,
            keras_file=keras_objects.uncompiled_file(model),
            features=_columns("input", ends.inputs(architecture)),
            label=_columns("output", ends.outputs(architecture)),
        )
        return table

    chosen = dict(options)
    initial = chosen.pop("initial_weights", None)
    with ExitStack() as stack:
        if initial:
            chosen["initial_weights"] = (
                initial if isinstance(initial, str) else imported(_built(initial, models))
            )
        elif not (options.get("warm_start") or options.get("frozen_weights")) and (
            tables := list(map(imported, filter(keras_objects.has_unlearnable_state, models)))
        ):
            chosen["frozen_weights"] = tables
        yield chosen
