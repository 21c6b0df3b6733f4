"""Commands for a cluster's administrators: usage, configure-role and configure-host."""

from __future__ import annotations

from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag, section
from madgpu.cli.flags import ANY_OPTION, CONNECTION, connect, option, options_for
from madgpu.cli.output import show
from madgpu.cli.values import as_count, as_path
from madgpu.client.terminal import printable, rows_table

_BY_ROLE = """
SELECT username, count(*) AS jobs, count(nullif(state = 'failed', false)) AS failed,
    sum(gpu_seconds) AS gpu_seconds, sum(cpu_seconds) AS cpu_seconds,
    sum(waited_seconds) AS waited_seconds
FROM madgpu.usage WHERE coalesce(finished_at > now() - %s::float8 * interval '1 day', true)
GROUP BY 1 ORDER BY 4 DESC, 5 DESC, 1
"""

_HOST_SETTINGS = """\
Give each as -o KEY=VALUE. One that is left out comes from the host "*", or else has its default.

gpus                  the GPUs that madgpu may use, as indexes or UUIDs, such as [0,1] (all)
reserve_cores         the cores that are left to the database (0)
max_cpu_workers       the most workers without a GPU, over all jobs (as many as fit in memory)
cache_mb              memory for each worker's rows (a 64th of the memory, up to 4096)
idle_seconds          how long an idle worker without a GPU is kept (60)
orphan_seconds        how long a worker keeps its GPU after losing the coordinator (120)
scoring_mb            memory for all scoring processes together (up to 2048)
scoring_idle_seconds  how long an idle scoring process is kept (300)
simulated_gpus        a count or a list of model names; these hide the real GPUs (none)"""


@command(
    "usage",
    "sum what each role's jobs have used",
    example="--days 7",
    flags=[
        flag("--days", type=as_count, metavar="N", help="count only the last N days"),
        flag(
            "--plot",
            type=as_path,
            nargs="?",
            const="usage.png",
            metavar="FILE",
            help="also draw each GPU's timeline, as .png, .svg or .pdf (usage.png)",
        ),
        CONNECTION,
    ],
)
def usage(arguments: Namespace) -> None:
    with connect(arguments) as client:
        rows = client.query(_BY_ROLE, arguments.days)
        if arguments.plot:
            client.plot_usage(arguments.plot, days=arguments.days)
    written = [printable(f"Wrote {arguments.plot}.")] if arguments.plot else []
    show(arguments, rows, rows_table(rows, when_empty="No job has ended."), *written)


@command(
    "configure-role",
    "replace a role's settings",
    example="analyst --max-gpus 4",
    flags=[
        flag("role", metavar="ROLE", help="a role's name, or * for the default of all roles"),
        option("--max-gpus", int, "N", "the most GPUs that the role's jobs may use together"),
        option("--priority", int, "N", "jobs with a higher priority start first (0)"),
        ANY_OPTION,
        CONNECTION,
    ],
)
def configure_role(arguments: Namespace) -> None:
    with connect(arguments) as client:
        settings = options_for(arguments, madgpu.Client.configure_role)
        client.configure_role(arguments.role, **settings)
    show(arguments, settings)


@command(
    "configure-host",
    "replace a host's settings",
    example="sdw1 -o max_cpu_workers=4",
    flags=[
        flag("hostname", metavar="HOST", help="a host's name, or * for the default of all hosts"),
        ANY_OPTION,
        CONNECTION,
        section("settings", description=_HOST_SETTINGS),
    ],
)
def configure_host(arguments: Namespace) -> None:
    with connect(arguments) as client:
        settings = options_for(arguments, madgpu.Client.configure_host)
        client.configure_host(arguments.hostname, **settings)
    show(arguments, settings)
