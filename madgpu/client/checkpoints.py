"""Runs a fit in stages and commits each, so that the same call can resume it after a crash.

Until the last stage, the model's tag identifies the call and the final epoch.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from psycopg import sql

from madgpu.client.names import existing_table, table_identifier
from madgpu.client.progress import Reporter
from madgpu.client.results import Row
from madgpu.client.session import Session, to_json
from madgpu.client.sources import Source, names
from madgpu.common.errors import DUPLICATE_TABLE, SERIALIZATION_FAILURE, MadgpuError
from madgpu.common.placement_options import PLACEMENT_RULES

# Gives a fit's source and validation data as tables, for the length of a `with` block.
MakeTables = Callable[[], AbstractContextManager[Mapping[str, Source]]]
# Adds the weights of frozen layers to a fit's options, for the length of a `with` block.
WithState = Callable[[Mapping[str, Any]], AbstractContextManager[Mapping[str, Any]]]

_UNFINISHED = re.compile(r"unfinished checkpointed fit (?P<call>\w+), to epoch (?P<final>\d+)")
# A call is the same even if these options differ, since the hardware may change after a crash.
_NOT_PART_OF_A_CALL = (*PLACEMENT_RULES, "backend", "replace")
_FIRST_STAGE_ONLY = ("architecture", "compile_params")


def require_stages_possible(
    session: Session, every: int, epochs: int, options: Mapping[str, Any]
) -> None:
    for name, value in (("checkpoint_every", every), ("epochs", epochs)):
        if not hasattr(value, "__index__") or value < 1:
            raise MadgpuError(f"{name} is {value!r}; give a whole number of epochs, at least 1")
    if options.get("patience") is not None:
        raise MadgpuError(
            "patience would start counting afresh in each stage; use patience or checkpoint_every"
        )
    if options.get("replace") and options.get("warm_start"):
        raise MadgpuError("replace and warm_start contradict each other; give one")
    if not session.commits_each_call:
        raise MadgpuError(
            "checkpoint_every commits each stage, which would end your transaction; "
            "use a connection with autocommit, outside any transaction"
        )


def fit_in_stages(
    session: Session,
    reporter: Reporter,
    arguments: Mapping[str, Any],
    make_tables: MakeTables,
    with_state: WithState,
    every: int,
) -> Row:
    if session.is_direct():
        with make_tables() as tables:
            call = _fingerprint(session, arguments, tables)
            return _run_stages(
                session, reporter, arguments, call, lambda: nullcontext(tables), with_state, every
            )

    # Behind a pooler a temporary table is lost at each commit, so each stage makes its own.
    with session.atomic(), make_tables() as tables:
        call = _fingerprint(session, arguments, tables)

    @contextmanager
    def make_same_tables() -> Iterator[Mapping[str, Source]]:
        with make_tables() as tables:
            if _fingerprint(session, arguments, tables) != call:
                raise MadgpuError(
                    "the data changed between two stages; put it back and repeat the call to "
                    "resume, or load it into a table and start again with replace",
                    SERIALIZATION_FAILURE,
                )
            yield tables

    return _run_stages(session, reporter, arguments, call, make_same_tables, with_state, every)


def _run_stages(
    session: Session,
    reporter: Reporter,
    arguments: Mapping[str, Any],
    call: str,
    stage_tables: MakeTables,
    with_state: WithState,
    every: int,
) -> Row:
    model, options = arguments["model"], arguments["options"]
    stored = session.stored_model(model)
    unfinished = _UNFINISHED.fullmatch(stored["tag"] or "") if stored else None
    done, final, is_resumed = 0, arguments["epochs"], False
    if stored and unfinished and unfinished["call"] == call:
        done, final = stored["epochs"], int(unfinished["final"])
        is_resumed = done < final
    if is_resumed:
        reporter.note(f"resuming {model} after epoch {done} of {final}")
    elif stored and stored["epochs"] is not None and options.get("warm_start"):
        # A damaged model has no epochs, and is left for the server to explain.
        done, final = stored["epochs"], stored["epochs"] + arguments["epochs"]
    elif unfinished and not options.get("replace"):
        raise MadgpuError(
            f"model {model} is the unfinished fit of a call with other data or arguments; repeat "
            "that call to resume it, or use replace to start again",
            DUPLICATE_TABLE,
        )
    else:
        done, final = 0, arguments["epochs"]

    reporter.final_epoch = final
    results: list[Row] = []
    while done < final:
        stage = {**arguments, "epochs": min(every, final - done), "options": dict(options)}
        if is_resumed or results:
            stage.update(dict.fromkeys(_FIRST_STAGE_ONLY))
            stage["options"].update(replace=None, warm_start=True, initial_weights=None)
        if done + every < final:
            stage["options"]["tag"] = f"unfinished checkpointed fit {call}, to epoch {final}"
        else:
            # A finished model is not resumed: with replace, the same call trains a new one.
            stage["options"]["tag"] = options.get("tag") or "checkpointed fit"
        with session.atomic(), stage_tables() as tables, with_state(stage["options"]) as chosen:
            stage["options"] = chosen
            [result] = session.call("fit", **stage, **names(tables)).rows
            _require_undisturbed(model, expected=done + stage["epochs"], found=result["epochs"])
        results.append(result)
        done = result["epochs"]
    return {**results[-1], "seconds": sum(result["seconds"] for result in results)}


def _require_undisturbed(model: str, expected: int, found: int) -> None:
    if found != expected:
        raise MadgpuError(
            f"model {model} was changed by another connection between two stages (epoch {found} "
            f"instead of {expected}); wait for that one, or train under another name",
            SERIALIZATION_FAILURE,
        )


def _fingerprint(
    session: Session, arguments: Mapping[str, Any], sources: Mapping[str, Source]
) -> str:
    call = {
        **arguments,
        **{name: _source_identity(session, source) for name, source in sources.items()},
        "model": None,
        "architecture": _without_layer_names(arguments["architecture"]),
        "options": {
            # A keras.Model that is given as initial_weights is identified by its layers.
            name: _without_layer_names(value.to_json()) if hasattr(value, "layers") else value
            for name, value in arguments["options"].items()
            if name not in _NOT_PART_OF_A_CALL and value is not None
        },
    }
    canonical = json.dumps(json.loads(to_json(call)), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def _source_identity(session: Session, source: Source) -> str:
    """Identify a table by its full name, and data from memory by its content."""
    if not source.is_temporary:
        with session.atomic():
            table = existing_table(session.connection, source.table)
        return table.as_string(session.connection) if table else source.table
    content = sql.SQL(
        "SELECT count(*), sum(hashtext(madgpu_source::text)) FROM {} AS madgpu_source"
    ).format(table_identifier(source.table))
    return str(session.query(content, binary=True).rows)


def _without_layer_names(architecture: str | None) -> Any:
    """Replace names with positions, since Keras names layers anew each time it builds a model."""
    numbers: dict[str, int] = {}

    def number_names(node: dict[str, Any]) -> dict[str, Any]:
        node.pop("shared_object_id", None)
        config = node.get("config")
        is_named = isinstance(config, dict) and isinstance(config.get("name"), str)
        if is_named and "Policy" not in str(node.get("class_name")):
            numbers.setdefault(node["config"]["name"], len(numbers))
        return node

    def renamed(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: node[key] if key == "activation" else renamed(node[key]) for key in node}
        if isinstance(node, list):
            return [renamed(item) for item in node]
        return numbers.get(node, node) if isinstance(node, str) else node

    try:
        return renamed(json.loads(architecture or "null", object_hook=number_names))
    except (ValueError, RecursionError):
        return architecture  # The server says what is wrong with it.
