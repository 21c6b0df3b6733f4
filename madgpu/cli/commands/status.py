"""Commands that report on the cluster: doctor, devices, jobs and models."""

from __future__ import annotations

from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import ANY_OPTION, CONNECTION, PLACEMENT, connect, options_for
from madgpu.cli.output import json_line, narrowed, show
from madgpu.cli.values import as_seconds
from madgpu.client.terminal import output_console, rows_table
from madgpu.common.errors import NOT_READY, MadgpuError

_DEVICE_COLUMNS = ("segment_id", "hostname", "device", "gpu_index", "cpu_threads", "reason")


@command("doctor", "check each host's installation and GPUs", flags=[CONNECTION])
def doctor(arguments: Namespace) -> None:
    with connect(arguments) as client:
        checks = client.doctor()
    show(arguments, checks, rows_table(checks))
    # A GPU that is busy or left out is not checked, and its `ok` is NULL.
    if failed := [check["check_name"] for check in checks if check["ok"] is False]:
        names = ", ".join(dict.fromkeys(failed))
        raise MadgpuError(f"checks failed: {names}; see their hints", NOT_READY)


@command(
    "devices",
    "show the GPUs and where a job would run",
    example="--watch",
    flags=[
        flag("--watch", action="store_true", help="keep showing hosts, GPUs and jobs until Ctrl-C"),
        flag(
            "--interval",
            type=as_seconds,
            default=1.0,
            metavar="SECONDS",
            help="the time between updates (1)",
        ),
        PLACEMENT,
        ANY_OPTION,
        CONNECTION,
    ],
)
def devices(arguments: Namespace) -> None:
    from madgpu.cli import watch

    with connect(arguments) as client:
        if arguments.watch:
            for_lines = (
                (lambda state: print(json_line(state), flush=True)) if arguments.json else None
            )
            watch.watch(client, arguments.interval, for_lines)
        state = {"hosts": client.hosts(), "gpus": client.gpus()}
        state["device_map"] = client.device_map(**options_for(arguments, madgpu.Client.device_map))
    plan = rows_table(narrowed(state["device_map"], _DEVICE_COLUMNS), "Where a job would run")
    hardware = (watch.hosts_table(state["hosts"]), "", watch.gpus_table(state["gpus"]))
    show(arguments, state, *hardware, "", plan)


@command("jobs", "show running and waiting jobs", example="--json", flags=[CONNECTION])
def jobs(arguments: Namespace) -> None:
    from madgpu.cli.watch import jobs_table

    with connect(arguments) as client:
        jobs = client.jobs()
    show(arguments, jobs, jobs_table(jobs))


_MODEL_COLUMNS = (
    "model",
    "task",
    "label",
    "features",
    "classes",
    "epochs",
    "val_loss",
    "created_at",
    "tag",
)
# A terminal of this width has room for two more columns.
_WIDE_TERMINAL, _MORE_MODEL_COLUMNS = 140, ("validation_by", "trained_at")


@command("models", "list the models that you may read", flags=[CONNECTION])
def models(arguments: Namespace) -> None:
    with connect(arguments) as client:
        models = client.models()
    counted = [
        {**model, **{name: len(model[name] or ()) or None for name in ("features", "classes")}}
        for model in models
    ]
    columns: tuple[str, ...] = _MODEL_COLUMNS
    if output_console().width >= _WIDE_TERMINAL:
        columns += _MORE_MODEL_COLUMNS
    table = rows_table(narrowed(counted, columns), when_empty="No models; madgpu fit trains one.")
    show(arguments, models, table)
