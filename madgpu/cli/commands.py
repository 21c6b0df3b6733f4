"""What each command does. Each imports what only it needs, to keep the start quick."""

from __future__ import annotations

import inspect
import json
import logging
import math
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from madgpu.client.api import Client, connect
from madgpu.client.loading.csv_options import OPTION_NAMES
from madgpu.client.terminal import output_console, printable, row_table, rows_table
from madgpu.errors import NOT_READY, MadgpuError

_PRINTED_PREDICTIONS = 100
_TRAINING_ARGUMENTS = (
    "features",
    "architecture",
    "compile_params",
    "epochs",
    "batch_size",
    "validation",
)
_TRIAL_COLUMNS = ("trial", "params", "state", "epochs", "val_loss", "val_metrics", "best", "error")
_DEVICE_COLUMNS = ("segment_id", "hostname", "device", "gpu_index", "cpu_threads", "reason")


def _install(arguments: Namespace) -> None:
    from madgpu.install.extension import install

    logging.basicConfig(format="warning: %(message)s")
    where = install(arguments.pg_config, arguments.python, arguments.run_dir, arguments.cache_dir)
    print(f"Installed in {where}. In each database, run: CREATE EXTENSION madgpu CASCADE;")


def _up(arguments: Namespace) -> None:
    from madgpu.devserver.server import up

    print(up(arguments.dir, log=lambda line: print(line, file=sys.stderr)))


def _down(arguments: Namespace) -> None:
    from madgpu.devserver.server import down

    down(arguments.dir)


def _demo(arguments: Namespace) -> None:
    from madgpu.cli.demo import run_demo

    run_demo(arguments.dsn or None)


def _doctor(arguments: Namespace) -> None:
    with _connect(arguments) as client:
        checks = client.doctor()
    _show(arguments, checks, rows_table(checks))
    if failed := [check["check_name"] for check in checks if not check["ok"]]:
        names = ", ".join(dict.fromkeys(failed))
        raise MadgpuError(f"checks failed: {names}; see their hints", NOT_READY)


def _devices(arguments: Namespace) -> None:
    from madgpu.cli import watch

    with _connect(arguments) as client:
        if arguments.watch:
            for_lines = (lambda state: print(_json(state), flush=True)) if arguments.json else None
            watch.watch(client, arguments.interval, for_lines)
        state = {"hosts": client.hosts(), "gpus": client.gpus()}
        state["device_map"] = client.device_map(**_options(arguments, Client.device_map))
    plan = rows_table(_narrowed(state["device_map"], _DEVICE_COLUMNS), "Where a job would run")
    hardware = (watch.hosts_table(state["hosts"]), "", watch.gpus_table(state["gpus"]))
    _show(arguments, state, Group(*hardware, "", plan))


def _jobs(arguments: Namespace) -> None:
    from madgpu.cli.watch import jobs_table

    with _connect(arguments) as client:
        jobs = client.jobs()
    _show(arguments, jobs, jobs_table(jobs))


def _models(arguments: Namespace) -> None:
    with _connect(arguments) as client:
        models = client.models()
    counted = [
        {**model, **{name: len(model[name] or ()) or None for name in ("features", "classes")}}
        for model in models
    ]
    _show(arguments, models, rows_table(counted, when_empty="No models; madgpu fit trains one."))


def _load(arguments: Namespace) -> None:
    flags = _pick(arguments, "replace", "append", "key", "columns", *OPTION_NAMES)
    with _connect(arguments) as client:
        loaded = client.load(arguments.file, arguments.table, **flags)
    columns = rows_table([{"column": name, "type": t} for name, t in loaded["columns"].items()])
    summary = printable(f"Loaded {loaded['rows']:,} rows into {loaded['table']}.")
    _show(arguments, loaded, Group(columns, summary))


def _fit(arguments: Namespace) -> None:
    flags = _pick(arguments, "model", "source", "label", "checkpoint_every", *_TRAINING_ARGUMENTS)
    with _connect(arguments) as client:
        result = client.fit(**flags, **_options(arguments, Client.fit))
    _show(arguments, result, row_table(result))


def _tune(arguments: Namespace) -> None:
    flags = _pick(arguments, "model", "source", "label", "space", *_TRAINING_ARGUMENTS)
    with _connect(arguments) as client:
        trials = client.tune(**flags, **_options(arguments, Client.tune))
    _show(arguments, trials, rows_table(_narrowed(trials, _TRIAL_COLUMNS)))


def _predict(arguments: Namespace) -> None:
    flags = _pick(arguments, "model", "source", "output", "keep")
    with _connect(arguments) as client:
        result = client.predict(**flags, **_options(arguments, Client.predict))
    if arguments.output is not None:
        summary = printable(f"Wrote {result:,} predictions to {arguments.output}.")
        _show(arguments, {"table": arguments.output, "rows": result}, summary)
    elif arguments.json:
        print(_json(result))
    else:
        shown = result[:_PRINTED_PREDICTIONS]
        output_console().print(rows_table(shown))
        if len(shown) < len(result):
            print(f"{len(shown)} of {len(result):,} rows; --output or --json gives them all.")


def _evaluate(arguments: Namespace) -> None:
    options = _options(arguments, Client.evaluate)
    with _connect(arguments) as client:
        result = client.evaluate(arguments.model, arguments.source, **options)
    _show(arguments, result, row_table(result))


def _plot(arguments: Namespace) -> None:
    # A quoted table name may hold slashes and dots.
    path = arguments.output or Path(re.sub(r"[^\w-]+", "_", arguments.model).strip("_") + ".png")
    with _connect(arguments) as client:
        client.plot(arguments.model, path)
    _show(arguments, {"file": str(path)}, printable(f"Wrote {path}."))


def _export(arguments: Namespace) -> None:
    with _connect(arguments) as client:
        size = len(client.export_model(arguments.model, arguments.file))
    if arguments.file.suffix != ".keras":
        print("note: Keras loads this file only under a name that ends in .keras", file=sys.stderr)
    summary = printable(f"Wrote {arguments.file} ({size:,} bytes).")
    _show(arguments, {"file": str(arguments.file), "bytes": size}, summary)


def _import(arguments: Namespace) -> None:
    flags = _pick(arguments, "features", "label", "classes")
    options = _options(arguments, Client.import_model)
    with _connect(arguments) as client:
        client.import_model(arguments.model, arguments.file, **flags, **options)
    summary = printable(f"Stored {arguments.file} as {arguments.model}.")
    _show(arguments, {"model": arguments.model}, summary)


def _connect(arguments: Namespace) -> Client:
    return connect(arguments.dsn, dataframes=False)


def _pick(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _options(arguments: Namespace, method: Callable[..., Any]) -> dict[str, Any]:
    for name in arguments.options.keys() & inspect.signature(method).parameters.keys():
        raise MadgpuError(f'"{name}" is not an option; see madgpu {arguments.command} --help')
    return dict(arguments.options)


def _narrowed(rows: list[dict[str, Any]], columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """The columns that fit a terminal. --json has them all."""
    return [{name: row[name] for name in columns} for row in rows]


def _show(arguments: Namespace, value: Any, readable: RenderableType) -> None:
    if arguments.json:
        print(_json(value))
    else:
        output_console().print(readable)


def _json(value: Any) -> str:
    return json.dumps(_jsonable(value), default=str)


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_jsonable(item) for item in value]
    if isinstance(value, (float, Decimal)):
        if not math.isfinite(value):
            return None
        is_whole = isinstance(value, Decimal) and value == int(value)
        return int(value) if is_whole else float(value)
    return value.isoformat() if hasattr(value, "isoformat") else value


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "install": _install,
    "up": _up,
    "down": _down,
    "demo": _demo,
    "doctor": _doctor,
    "devices": _devices,
    "jobs": _jobs,
    "models": _models,
    "load": _load,
    "fit": _fit,
    "tune": _tune,
    "predict": _predict,
    "evaluate": _evaluate,
    "plot": _plot,
    "export": _export,
    "import": _import,
}
