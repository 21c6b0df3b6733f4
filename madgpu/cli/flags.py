"""Declares the flags that several commands share, and reads their values."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import madgpu
from madgpu.cli.declaration import Flag, flag, section, together
from madgpu.cli.values import as_key_and_value, as_table
from madgpu.common.errors import MadgpuError


class _Option(argparse.Action):
    """Collects a flag into `options`, which goes to the SQL function as it is."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        flag: str | None = None,
    ) -> None:
        if self.dest == "options":
            name, value = values
        else:
            name, value = self.dest, True if self.nargs == 0 else values
        namespace.options = {**(getattr(namespace, "options", None) or {}), name: value}


def option(name: str, convert: Callable[[str], Any], metavar: str, summary: str) -> Flag:
    """A flag that sets an option of the SQL function."""
    return flag(name, action=_Option, type=convert, metavar=metavar, help=summary)


def switch(name: str, summary: str) -> Flag:
    """A flag that sets an option of the SQL function to true."""
    return flag(name, action=_Option, nargs=0, help=summary)


# With no default here, these flags work both before and after the command's name.
DSN = flag("--dsn", default=argparse.SUPPRESS, help="connection string (default: MADGPU_DSN, PG*)")
CONNECTION = together(
    DSN, flag("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
)

MODEL = flag("model", metavar="MODEL", help="the model's table")
SOURCE = flag("source", type=as_table, metavar="SOURCE", help="a table or a view")
REPLACE_MODEL = switch("--replace", "replace the model if it exists")
REPLACE_OR_APPEND = together(
    switch("--replace", "replace the output table's rows"),
    switch("--append", "add to the output table"),
)
ANY_OPTION = flag(
    "-o",
    "--option",
    dest="options",
    action=_Option,
    default={},
    type=as_key_and_value,
    metavar="KEY=VALUE",
    help="any option of the SQL function, as JSON or text; repeatable",
)
WAIT_SECONDS = option("--wait-seconds", float, "N", "how long to wait for busy GPUs")
DEVICES = together(
    option("--device", str, "auto|gpu|cpu", "auto uses GPUs first, and then CPUs"),
    option("--gpu-fraction", float, "SHARE", "the share of one GPU that each worker takes (1)"),
    option("--max-gpus", int, "N", "the most GPUs to use"),
    WAIT_SECONDS,
    option("--workers", int, "N", "the number of workers, on PostgreSQL (1)"),
)
PLACEMENT = section(
    "placement", DEVICES, option("--backend", str, "NAME", "tensorflow, jax or torch")
)
SUBMISSION = together(
    option("--retries", int, "N", "how often to try again after a fault (2)"),
    option("--priority", int, "N", "the job's priority, up to that of your role"),
)
BACKGROUND = section(
    "background",
    flag(
        "--background",
        action="store_true",
        help="run as a background job, and print its id for madgpu wait",
    ),
    SUBMISSION,
)


@contextmanager
def connect(arguments: argparse.Namespace) -> Iterator[madgpu.Client]:
    with madgpu.connect(arguments.dsn, dataframes=False) as client, client.reporting():
        yield client


def pick(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def options_for(arguments: argparse.Namespace, method: Callable[..., Any]) -> dict[str, Any]:
    for name in arguments.options.keys() & inspect.signature(method).parameters.keys():
        raise MadgpuError(f'"{name}" is not an option; see madgpu {arguments.command} --help')
    return dict(arguments.options)
