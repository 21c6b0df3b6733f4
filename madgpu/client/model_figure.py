"""Asks the server for everything that a model's figure shows, and has it drawn."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from madgpu.client import plot, residuals, sources
from madgpu.client.loading.dataset import Note
from madgpu.client.session import Session
from madgpu.common.errors import MadgpuError


def make(
    session: Session, note: Note, model: str, source: Any, time: str | None, options: dict[str, Any]
) -> Figure:
    if (options or time) and source is None:
        given = next(iter(options), "time")
        raise MadgpuError(f'"{given}" is for the reports; give their source too')
    history = session.call("history", model=model).rows
    trials = session.call("trials", model=model).rows
    gpus = session.query("SELECT * FROM madgpu.gpus").rows if trials else []
    stored = session.stored_model(model) or {}
    reports, sampled = {}, []
    if source is not None:
        with sources.scoring_table(session, model, source, note) as table:
            sampled = residuals.sample(
                session, stored, table.table, options.get("label"), time, note
            )
            if sampled:
                # The label is a regressor's. The other reports that take one need classes.
                options.pop("label", None)
            for name, own in plot.wanted_reports(stored, options).items():
                reports[name] = session.call(
                    name, model=model, source=table.table, options=own
                ).rows
    return plot.draw(model, history, trials, gpus, stored.get("best_epoch"), reports, sampled)
