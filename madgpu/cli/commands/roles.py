"""Commands for those who share out a cluster: usage, configure-role and configure-host."""

from __future__ import annotations

from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import ANY_OPTION, CONNECTION, connect, option, options_for
from madgpu.cli.output import show
from madgpu.cli.values import as_count
from madgpu.client.terminal import rows_table

_BY_ROLE = """
SELECT username, count(*) AS jobs, count(nullif(state = 'failed', false)) AS failed,
    sum(gpu_seconds) AS gpu_seconds, sum(cpu_seconds) AS cpu_seconds,
    sum(waited_seconds) AS waited_seconds
FROM madgpu.usage WHERE coalesce(finished_at > now() - %s::float8 * interval '1 day', true)
GROUP BY 1 ORDER BY 4 DESC, 5 DESC, 1
"""


@command(
    "usage",
    "sum what each role's jobs have used",
    example="--days 7",
    flags=[flag("--days", type=as_count, metavar="N", help="only the last N days"), CONNECTION],
)
def usage(arguments: Namespace) -> None:
    with connect(arguments) as client:
        rows = client.query(_BY_ROLE, arguments.days)
    show(arguments, rows, rows_table(rows, when_empty="No job has ended."))


@command(
    "configure-role",
    "replace a role's settings",
    example="analyst --max-gpus 4",
    flags=[
        flag("role", metavar="ROLE", help="or * for the default"),
        option("--max-gpus", int, "N", "over all the role's jobs"),
        option("--priority", int, "N", "higher goes first (0)"),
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
    flags=[flag("hostname", metavar="HOST", help="or * for the default"), ANY_OPTION, CONNECTION],
)
def configure_host(arguments: Namespace) -> None:
    with connect(arguments) as client:
        settings = options_for(arguments, madgpu.Client.configure_host)
        client.configure_host(arguments.hostname, **settings)
    show(arguments, settings)
