"""Commands that set a server up: install, up, down and demo."""

from __future__ import annotations

import importlib.util
import logging
import sys
from argparse import Namespace

from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import DSN
from madgpu.cli.values import as_path
from madgpu.common.errors import NOT_READY, MadgpuError

_DIRECTORY = flag("--dir", type=as_path, required=True, help="the server's directory")
_PACKAGES = flag(
    "--allow-package",
    action="append",
    default=[],
    metavar="NAME",
    help="let SQL use the Keras objects that this installed package registers; may be repeated",
)


def _require_server_installation(name: str) -> None:
    if sys.platform != "linux":
        raise MadgpuError(
            f"madgpu {name} manages a server, which runs only on Linux; run it there, and connect "
            "from this computer with --dsn",
            NOT_READY,
        )
    # Every server has NVIDIA's bindings, whatever its frameworks are. The light client does not.
    if importlib.util.find_spec("pynvml") is None:
        raise MadgpuError(
            f"madgpu {name} needs the server's libraries, and only the client is installed; "
            'run "pip install ." in the checkout, or connect to a server with --dsn',
            NOT_READY,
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
        flag("--state-dir", metavar="DIR", default="", help="where drained GPUs are remembered"),
        _PACKAGES,
    ],
)
def install(arguments: Namespace) -> None:
    _require_server_installation("install")
    from madgpu.install.extension import install

    logging.basicConfig(format="warning: %(message)s")
    where = install(
        arguments.pg_config,
        arguments.python,
        arguments.run_dir,
        arguments.cache_dir,
        arguments.allow_package,
        arguments.state_dir,
    )
    print(f"Installed in {where}. In each database, run: CREATE EXTENSION madgpu CASCADE;")


@command(
    "up",
    "start a private PostgreSQL with madgpu",
    example="--dir ~/madgpu-db",
    flags=[_DIRECTORY, _PACKAGES],
)
def up(arguments: Namespace) -> None:
    _require_server_installation("up")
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
    _require_server_installation("down")
    from madgpu.devserver.server import down

    down(arguments.dir)


@command("demo", "train on handwritten digits, on a private server or --dsn", flags=[DSN])
def demo(arguments: Namespace) -> None:
    if not arguments.dsn:
        _require_server_installation("demo")
    from madgpu.cli.demo import run_demo

    run_demo(arguments.dsn or None)
