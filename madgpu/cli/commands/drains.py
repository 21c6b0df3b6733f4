"""Commands that take GPUs out of service and put them back: drain and undrain."""

from __future__ import annotations

from argparse import Namespace

from madgpu.cli.declaration import command, flag, together
from madgpu.cli.flags import CONNECTION, connect
from madgpu.cli.output import show
from madgpu.client.terminal import rows_table

_WHICH = together(
    flag("hostname", metavar="HOST", help="a host's name"),
    flag("gpu", metavar="GPU", nargs="?", help="an index or a UUID (default: all of the host's)"),
)


@command(
    "drain",
    "keep new jobs off a GPU or a host",
    example='sdw1 2 --reason "fan" --evict',
    flags=[
        _WHICH,
        flag("--reason", metavar="TEXT", help="a note that is shown with the GPU's state"),
        flag("--evict", action="store_true", help="move its background jobs, and cancel others"),
        CONNECTION,
    ],
)
def drain(arguments: Namespace) -> None:
    with connect(arguments) as client:
        jobs = client.drain(
            arguments.hostname, arguments.gpu, arguments.reason, evict=arguments.evict
        )
    title = "Evicted jobs" if arguments.evict else "Jobs that are still running there"
    show(arguments, jobs, rows_table(jobs, title, when_empty="Drained; no job is running there."))


@command(
    "undrain",
    "put a drained or faulty GPU back in service",
    example="sdw1 2",
    flags=[_WHICH, CONNECTION],
)
def undrain(arguments: Namespace) -> None:
    with connect(arguments) as client:
        client.undrain(arguments.hostname, arguments.gpu)
    show(arguments, {"hostname": arguments.hostname, "gpu": arguments.gpu})
