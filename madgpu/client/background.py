"""Submits a method's call as a background job, and follows its progress."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from madgpu.client import keras_objects
from madgpu.client.progress import Reporter
from madgpu.client.session import Session
from madgpu.client.steps import Step
from madgpu.common.errors import MadgpuError
from madgpu.common.submissions import FINAL_STATES, SUBMIT_RULES

_POLL_SECONDS = 0.5


def submit_call(
    session: Session, function: str, arguments: Mapping[str, Any], models: Sequence[Any] = ()
) -> int:
    """Submit the call. The options `retries` and `priority` go to `submit`, not to the function."""
    for name in ("source", "validation"):
        if not isinstance(arguments.get(name), (str, type(None))):
            raise MadgpuError(
                f"a background job outlives this connection, so its {name} must be a table's "
                "name; store the data with load() first"
            )
    options = dict(arguments["options"])
    if not isinstance(options.get("initial_weights", ""), str):
        raise MadgpuError(
            "a background job cannot be handed a model's weights; store the model with "
            "import_model() first, and give its name as initial_weights"
        )
    has_weights = any(map(options.get, ("warm_start", "frozen_weights", "initial_weights")))
    if not has_weights and any(map(keras_objects.has_unlearnable_state, models)):
        raise MadgpuError(
            "a background job cannot be handed the weights of frozen or adapted layers; store the "
            'model with import_model() first, and name it in the option "frozen_weights"'
        )
    own = {name: options.pop(name) for name in SUBMIT_RULES if name in options}
    statement = session.call_text(function, **{**arguments, "options": options})
    return int(session.call("submit", statement=statement, options=own).rows[0]["submit"])


def follow(session: Session, reporter: Reporter, number: int, seconds: float | None) -> str:
    """Poll the submission with separate statements, so that no transaction lasts for hours."""
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    shown = None
    while True:
        patience = max(0, min(_POLL_SECONDS, deadline - time.monotonic()))
        state: str = session.call("wait", id=number, seconds=patience).rows[0]["wait"]
        sql = "SELECT progress, notices FROM madgpu.submission_details WHERE id = %s"
        for row in session.query(sql, [number], binary=True).rows:
            for notice in row["notices"] or ():
                level, _, text = notice.partition(": ")
                reporter.note(text, level)
            if row["progress"] not in (None, shown):
                reporter.show(Step(**(shown := row["progress"])))
        if state in FINAL_STATES or time.monotonic() >= deadline:
            return state
