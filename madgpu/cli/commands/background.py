"""Commands for background jobs: submit, submissions, wait, cancel and runner."""

from __future__ import annotations

import logging
import os
import signal
from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import ANY_OPTION, CONNECTION, DSN, SUBMISSION, connect, options_for
from madgpu.cli.output import narrowed, show, show_submitted
from madgpu.cli.values import as_count, as_path, as_seconds
from madgpu.client.terminal import row_table, rows_table
from madgpu.common.errors import NOT_READY, MadgpuError

_ID = flag("id", type=int, metavar="ID", help="the submission's id")
_COLUMNS = ("id", "username", "state", "attempts", "epoch", "epochs", "submitted_at", "error")


@command(
    "submit",
    "run a SQL statement in the background",
    example="\"SELECT * FROM madgpu.autofit('loan_model', 'loans', 'defaulted')\"",
    flags=[flag("statement", metavar="STATEMENT"), SUBMISSION, ANY_OPTION, CONNECTION],
)
def submit(arguments: Namespace) -> None:
    with connect(arguments) as client:
        options = options_for(arguments, madgpu.Client.submit)
        show_submitted(arguments, client.submit(arguments.statement, **options))


@command("submissions", "list background jobs", example="--json", flags=[CONNECTION])
def submissions(arguments: Namespace) -> None:
    with connect(arguments) as client:
        rows = client.submissions()
    show(arguments, rows, rows_table(narrowed(rows, _COLUMNS), when_empty="No submissions."))


@command(
    "wait",
    "follow a background job to its end",
    example="7",
    flags=[
        _ID,
        flag("--seconds", type=as_seconds, help="stop waiting after this many seconds"),
        CONNECTION,
    ],
)
def wait(arguments: Namespace) -> None:
    with connect(arguments) as client:
        client.wait(arguments.id, arguments.seconds)
        row = client.submission(arguments.id)
    results = [rows_table(row["result"])] if row["result"] else []
    show(arguments, row, row_table(narrowed([row], _COLUMNS[:-1])[0]), *results)
    if row["state"] != "done":
        cause = f": {row['error']}" if row["error"] else ""
        raise MadgpuError(
            f"the state of submission {row['id']} is {row['state']}{cause}", NOT_READY
        )


@command("cancel", "cancel a background job", example="7", flags=[_ID, CONNECTION])
def cancel(arguments: Namespace) -> None:
    with connect(arguments) as client:
        cancelled = client.cancel(arguments.id)
    said = "Cancelled." if cancelled else "There was nothing to cancel."
    show(arguments, {"id": arguments.id, "cancelled": cancelled}, said)


@command(
    "runner",
    "run a database's submissions, until stopped",
    example="--dsn dbname=sales",
    flags=[
        flag(
            "--max-jobs",
            type=as_count,
            default=16,
            metavar="N",
            help="how many submissions may run at once (16)",
        ),
        flag("--while-exists", type=as_path, metavar="FILE", help="stop once this file is gone"),
        DSN,
    ],
)
def runner(arguments: Namespace) -> None:
    from madgpu.client.connections import chosen_dsn
    from madgpu.runner.service import Runner

    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    service, needed = Runner(chosen_dsn(arguments.dsn), arguments.max_jobs), arguments.while_exists
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stopping.set())
    service.serve(lambda: needed is None or os.path.exists(needed))
