"""Writes histories as TensorBoard's event files, with the runs and tags of Keras's callback."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorboardX import SummaryWriter

from madgpu.client.results import Row
from madgpu.common.errors import MadgpuError

# The suffix marks madgpu's own files, so that writing again replaces only those.
_SUFFIX = ".madgpu"


def _write(directory: Path, history: Sequence[Row], text: str = "") -> Iterator[Path]:
    for run, prefix in (("train", ""), ("validation", "val_")):
        points = [
            (f"epoch_{name}", value, row["epoch"])
            for row in history
            for name, value in {
                "loss": row[f"{prefix}loss"],
                **(row[f"{prefix}metrics"] or {}),
            }.items()
            if value is not None
        ]
        if points:
            with SummaryWriter(str(directory / run), filename_suffix=_SUFFIX) as writer:
                for point in points:
                    writer.add_scalar(*point)
                if text and not prefix:
                    writer.add_text("params", text)
            yield directory / run


def write_runs(
    directory: Path, history: Sequence[Row], trials: Sequence[Row], trial_history: Sequence[Row]
) -> list[Path]:
    if not history:
        raise MadgpuError("the model was imported, so it has no history; train it first")
    directory = directory.absolute()
    for pattern in ("*", "trial_*/*"):
        for earlier in directory.glob(f"{pattern}/events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
    runs = list(_write(directory, history))
    for trial in trials:
        own = [row for row in trial_history if row["trial"] == trial["trial"]]
        runs += _write(directory / f"trial_{trial['trial']}", own, json.dumps(trial["params"]))
    return runs
