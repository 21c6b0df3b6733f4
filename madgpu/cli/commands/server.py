"""Commands that set a server up: install, up, down and demo."""

from __future__ import annotations

import logging
import sys
from argparse import Namespace

from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import DSN
from madgpu.cli.values import as_path

_DIRECTORY = flag("--dir", type=as_path, required=True, help="the server's directory")
_PACKAGES = flag(
    "--allow-package",
    action="append",
    default=[],
    metavar="NAME",
    help="let SQL use the Keras objects that this installed package registers; may be repeated",
)


@command(
    "install",
    "put the extension into a server",
    example="--pg-config PATH",
    flags=[
        flag(
            "--pg-config", metavar="PATH", help="the server's pg_config (default: the one on PATH)"
        ),
        flag("--python", metavar="PATH", help="the workers' interpreter (default: this one)"),
        flag("--run-dir", metavar="DIR", default="", help="where leases and the queue are kept"),
        flag("--cache-dir", metavar="DIR", default="/var/tmp", help="where workers spill rows"),
        _PACKAGES,
    ],
)
def install(arguments: Namespace) -> None:
    from madgpu.install.extension import install

    logging.basicConfig(format="warning: %(message)s")
    where = install(
        arguments.pg_config,
        arguments.python,
        arguments.run_dir,
        arguments.cache_dir,
        arguments.allow_package,
    )
    print(f"Installed in {where}. In each database, run: CREATE EXTENSION madgpu CASCADE;")


@command(
    "up",
    "start a private PostgreSQL with madgpu",
    example="--dir ~/madgpu-db",
    flags=[_DIRECTORY, _PACKAGES],
)
def up(arguments: Namespace) -> None:
    from madgpu.devserver.server import up

    print(
        up(
            arguments.dir,
            allow_packages=arguments.allow_package,
            log=lambda line: print(line, file=sys.stderr),
        )
    )


@command("down", "stop the private PostgreSQL", example="--dir ~/madgpu-db", flags=[_DIRECTORY])
def down(arguments: Namespace) -> None:
    from madgpu.devserver.server import down

    down(arguments.dir)


@command("demo", "train on handwritten digits, on a private server or --dsn", flags=[DSN])
def demo(arguments: Namespace) -> None:
    from madgpu.cli.demo import run_demo

    run_demo(arguments.dsn or None)
