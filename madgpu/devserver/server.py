"""`madgpu up` and `down`: a private PostgreSQL with the extension and a runner."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from madgpu.common.errors import NO_PRIVILEGE, NOT_READY, MadgpuError
from madgpu.devices.host.installation import Installation
from madgpu.devserver import runner
from madgpu.devserver.account import Account
from madgpu.devserver.control import SUPERUSER, Postmaster, settings_file_text
from madgpu.devserver.layout import PORT, Layout, Record
from madgpu.devserver.obtain import obtain_postgresql, read_suitable, variables_needed
from madgpu.devserver.relocate import copy_postgresql, relocated
from madgpu.devserver.staging import readable_installation
from madgpu.install.extension import PACKAGE_DIR, install_into, require_importable
from madgpu.install.packages import record_of
from madgpu.install.pg_config import PgConfig

_DATABASE = "madgpu"


def up(
    directory: Path,
    *,
    environment: Mapping[str, str] | None = None,
    run_dir: str = "",
    cache_dir: str | None = None,
    settings: Mapping[str, str] | None = None,
    allow_packages: Sequence[str] = (),
    log: Callable[[str], None] = print,
) -> str:
    """Start the server in `directory`, making it if need be, and return its connection string.

    A running server gets fresh extension files, and restarts only if `environment` or `settings`
    changed. Without `cache_dir`, workers cache rows inside `directory`, and the server's drains
    are kept there too, where they affect no other server.
    """
    layout = Layout(directory)
    environment = dict(environment or {})
    settings_text = settings_file_text(layout, settings or {})
    wanted = json.dumps([settings_text, environment], sort_keys=True)
    start_digest = hashlib.sha256(wanted.encode()).hexdigest()
    installation = Installation(
        python=sys.executable,
        package_dir=str(PACKAGE_DIR),
        run_dir=run_dir and os.path.abspath(run_dir),
        cache_dir=os.path.abspath(cache_dir or layout.cache),
    )
    require_importable(installation)
    installation = replace(installation, packages=record_of(installation, allow_packages))

    with _file_errors_explained(layout), _ordinary_umask(), layout.claimed() as record:
        account = record.account
        postmaster = Postmaster(layout, account)
        origin = _origin(layout, record, postmaster, log)
        _make_working_directories(installation, account)
        installation = readable_installation(installation, layout, account, log)
        if postmaster.is_running() and record.started_with != start_digest:
            log("Restarting the server, because its settings or variables changed")
            runner.stop(layout)
            postmaster.stop()
        must_start = not postmaster.is_running()
        if must_start:
            copy_postgresql(layout, origin, variables_needed(layout, origin))
        install_into(relocated(layout, origin, origin.extension_dir), installation)
        try:
            if must_start:
                log(f"Starting PostgreSQL {origin.major_version} in {layout.root}")
                record.pg_config, record.started_with = str(origin.program), start_digest
                layout.write_record(record)
                if not postmaster.has_data():
                    postmaster.create_data()
                postmaster.start(settings_text, origin.bin_dir, environment)
            dsn = _create_extension(layout)
            runner.start(layout, dsn)
            return dsn
        except BaseException:
            if must_start:
                _stop(layout, postmaster)
            raise


def down(directory: Path) -> None:
    """Stop the server in `directory`, if it runs. Its data stays."""
    layout = Layout(directory)
    with _file_errors_explained(layout):
        _require_server(layout)
        with layout.locked():
            _stop(layout, Postmaster(layout, layout.read_record().account))


def bin_directory(directory: Path) -> Path:
    """Where the server's psql, pg_dump, pg_restore and pg_ctl are."""
    layout = Layout(directory)
    _require_server(layout)
    return layout.bin


def _require_server(layout: Layout) -> None:
    if not layout.record.exists():
        raise MadgpuError(
            f"there is no madgpu server in {layout.root}; name the directory given to madgpu up"
        )


def _stop(layout: Layout, postmaster: Postmaster) -> None:
    runner.stop(layout)
    if postmaster.is_running():
        postmaster.stop()
    # The socket directory may be outside the server's directory, where nobody else would remove it.
    with suppress(OSError):
        layout.socket_dir.rmdir()


def _origin(
    layout: Layout, record: Record, postmaster: Postmaster, log: Callable[[str], None]
) -> PgConfig:
    if not postmaster.has_data():
        return obtain_postgresql(layout, record.account, log)
    try:
        return read_suitable(record.pg_config, record.account)
    except MadgpuError as error:
        raise MadgpuError(
            f"the PostgreSQL that made {layout.data} is no longer usable; "
            f"install it again, or choose a new directory. {error}",
            NOT_READY,
        ) from error


def _make_working_directories(installation: Installation, account: Account) -> None:
    for directory in map(Path, filter(None, [installation.run_dir, installation.cache_dir])):
        account.make_private_directory(directory)
        if not account.can_write(directory):
            raise MadgpuError(
                f"the server runs as {account.name}, who cannot write to {directory}; "
                "name a directory that does not exist yet, in a place that every user can enter",
                NO_PRIVILEGE,
            )


def _create_extension(layout: Layout) -> str:
    server = make_conninfo(host=str(layout.socket_dir), port=PORT, user=SUPERUSER)
    dsn = make_conninfo(server, dbname=_DATABASE)
    try:
        with psycopg.connect(server, dbname="template1", autocommit=True) as connection:
            connection.execute("CREATE EXTENSION IF NOT EXISTS plpython3u")
            found = connection.execute("SELECT FROM pg_database WHERE datname = %s", [_DATABASE])
            if not found.rowcount:
                connection.execute(f"CREATE DATABASE {_DATABASE}")
        with psycopg.connect(dsn, autocommit=True) as connection:
            connection.execute("CREATE EXTENSION IF NOT EXISTS madgpu CASCADE")
            connection.execute("ALTER EXTENSION madgpu UPDATE")
    except psycopg.Error as error:
        raise MadgpuError(
            f"cannot create the extension: {error}\nThe server's log is {layout.log}", NOT_READY
        ) from error
    return dsn


@contextmanager
def _ordinary_umask() -> Iterator[None]:
    """Lets the server's account read new files. The parent directories keep other users out."""
    previous = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(previous)


@contextmanager
def _file_errors_explained(layout: Layout) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MadgpuError(
            f"cannot use {layout.root} for a server: {error}; "
            "choose a directory that you can write to, on a disk with room",
            NOT_READY,
        ) from error
