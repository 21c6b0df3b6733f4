"""Commands that give GPUs to the user's own code: run and apply."""

from __future__ import annotations

import argparse
import os
import shutil
import socket
import sys
from argparse import Namespace
from contextlib import closing, suppress
from typing import Any

import madgpu
from madgpu.cli.declaration import command, flag, section
from madgpu.cli.flags import (
    ANY_OPTION,
    BACKGROUND,
    CONNECTION,
    DEVICES,
    DSN,
    REPLACE_OR_APPEND,
    SOURCE,
    WAIT_SECONDS,
    connect,
    option,
    options_for,
    pick,
    switch,
)
from madgpu.cli.output import show_written
from madgpu.cli.values import as_count, as_json_object, as_key_and_value, as_names
from madgpu.client.terminal import printable
from madgpu.common.errors import NOT_SUPPORTED, MadgpuError


class _CommandLine(argparse.Action):
    """Takes all that follows madgpu's own flags, whether or not -- stands before it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: Namespace,
        words: Any,
        flag: str | None = None,
    ) -> None:
        namespace.words = words[1:] if words[:1] == ["--"] else words
        if not namespace.words:
            parser.error("give the command to run, as in: madgpu run -- python train.py")


@command(
    "run",
    "reserve GPUs of this host, and run a command on them",
    example="--gpus 2 -- python train.py --epochs 10",
    flags=[
        option("--gpus", as_count, "N", "how many different GPUs to reserve (1)"),
        option("--gpu-fraction", float, "SHARE", "the share of each GPU to reserve (1)"),
        switch("--same-gpu-model", "take only GPUs of one model"),
        WAIT_SECONDS,
        option("--hostname", str, "NAME", "the database's name for this host, if that differs"),
        DSN,
        flag(
            "words",
            nargs=argparse.REMAINDER,
            action=_CommandLine,
            metavar="-- COMMAND...",
            help="the program and its arguments",
        ),
    ],
)
def run(arguments: Namespace) -> int:
    if sys.platform != "linux":
        raise MadgpuError(
            "madgpu run uses this host's GPUs; run it on a host of the database", NOT_SUPPORTED
        )
    from madgpu.cli import supervision
    from madgpu.client.connections import open_connection
    from madgpu.client.progress import Reporter
    from madgpu.client.reservations import Reservation

    # A mistyped command should not wait in the queue first.
    program = arguments.words[0]
    if not (shutil.which(program) or (os.sep in program and os.path.exists(program))):
        print(printable(f"madgpu: error: {program}: command not found"), file=sys.stderr)
        return supervision.NOT_FOUND
    options = {"hostname": socket.gethostname(), **getattr(arguments, "options", {})}
    with closing(open_connection(arguments.dsn)) as connection:
        reservation = Reservation(connection, Reporter(show_progress=False), options)
        gpus = reservation.gpus
        environment = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": ",".join(g["gpu_uuid"] for g in gpus if not g["simulated"]),
            "MADGPU_GPU_UUIDS": ",".join(gpu["gpu_uuid"] for gpu in gpus),
            "MADGPU_GPU_FRACTION": f"{min(gpu['gpu_fraction'] for gpu in gpus):g}",
        }
        try:
            status = supervision.run(
                arguments.words, environment, reservation.check, connection.fileno()
            )
        except MadgpuError as error:
            raise MadgpuError(f"{error}. The command was ended", error.sqlstate) from None
        # The command has finished, so a loss at this moment does not change its status.
        with suppress(MadgpuError):
            reservation.release()
    return status


@command(
    "apply",
    "run your own function over a table, on the GPUs",
    example="sharpen photos --output scores --argument strength=2",
    flags=[
        flag("function", metavar="FUNCTION", help="a function that takes madgpu.batches"),
        SOURCE,
        flag("--output", metavar="TABLE", help="create this table (default: print)"),
        flag(
            "--arguments",
            type=as_json_object,
            default={},
            metavar="JSON",
            help="the function's further arguments, as an object or a file that holds one",
        ),
        flag(
            "--argument",
            type=as_key_and_value,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="one such argument, as JSON or text; repeatable",
        ),
        flag("--group-by", metavar="A,B", help="call the function once for each group"),
        option("--columns", as_names, "A,B", "the columns that the function gets (default: all)"),
        option("--batch-rows", int, "N", "the most rows in a batch"),
        switch("--distributed", "start all workers together, as torchrun does"),
        option("--on-error", str, "skip", "store the other groups if one fails"),
        REPLACE_OR_APPEND,
        section("placement", DEVICES),
        BACKGROUND,
        ANY_OPTION,
        CONNECTION,
    ],
)
def apply(arguments: Namespace) -> None:
    flags = pick(arguments, "function", "source", "output", "group_by", "background")
    flags["arguments"] = {**arguments.arguments, **dict(arguments.argument)}
    with connect(arguments) as client:
        result = client.apply(**flags, **options_for(arguments, madgpu.Client.apply))
    show_written(arguments, result, "rows")
