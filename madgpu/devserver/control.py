"""Create, start and stop a private server's PostgreSQL."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from madgpu.common.errors import MadgpuError
from madgpu.devserver.account import Account
from madgpu.devserver.layout import PORT, Layout
from madgpu.install.files import write_atomically
from madgpu.install.programs import last_lines, run

SUPERUSER = "postgres"
# The server inherits only the variables that workers need to find and share GPUs. The caller's
# other variables may hold secrets.
_INHERITED = re.compile(r"LD_LIBRARY_PATH|TZ|(CUDA|NVIDIA|TF|XLA|JAX|PYTORCH)_.*")
_SETTING_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_SECONDS_FOR_CLEAN_STOP = 15


def settings_file_text(layout: Layout, settings: Mapping[str, str]) -> str:
    access = {
        "listen_addresses": "",
        "port": str(PORT),
        "unix_socket_directories": f'"{layout.socket_dir}"',
        "unix_socket_permissions": "0700",
    }
    for name in settings:
        if not _SETTING_NAME.fullmatch(name):
            raise MadgpuError(f"{name!r} is not the name of a PostgreSQL setting")
        if name.lower() in access:
            raise MadgpuError(f"{name} cannot be set: a private server has only its own socket")
    lines = ["# Rewritten by madgpu up at each start. For lasting changes, use ALTER SYSTEM."]
    chosen = {"include": str(layout.data / "postgresql.conf"), **settings, **access}
    for name, value in chosen.items():
        quoted = value.replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n")
        lines.append(f"{name} = '{quoted}'")
    return "\n".join(lines) + "\n"


class Postmaster:
    def __init__(self, layout: Layout, account: Account) -> None:
        self._layout = layout
        self._account = account

    def has_data(self) -> bool:
        return (self._layout.data / "PG_VERSION").exists()

    def is_running(self) -> bool:
        if not (self._layout.data / "postmaster.pid").exists():
            return False
        try:
            self._run("pg_ctl", "status", failure="not running")
        except MadgpuError:
            return False
        return True

    def create_data(self) -> None:
        self._account.make_private_directory(self._layout.data)
        self._run(
            *("initdb", f"--username={SUPERUSER}", "--encoding=UTF8", f"--locale={_locale()}"),
            *("--auth-local=trust", "--auth-host=reject", "--no-sync"),
            failure=f"cannot create a database cluster in {self._layout.data}",
        )

    def start(self, settings_text: str, origin_bin: Path, environment: Mapping[str, str]) -> None:
        layout = self._layout
        write_atomically(layout.settings, settings_text)
        self._account.make_private_directory(layout.home)
        layout.make_socket_dir(self._account)
        # PL/Python takes its standard library from the first python3 on PATH, which must not be
        # the caller's virtual environment.
        path = os.pathsep.join([str(origin_bin), "/usr/bin", "/bin", *os.get_exec_path()])
        try:
            self._run(
                *("pg_ctl", "start", "--wait", f"--log={layout.log}"),
                f"--options=-c {shlex.quote(f'config_file={layout.settings}')}",
                failure="PostgreSQL did not start",
                environment={"PATH": path, **environment},
            )
        except MadgpuError as error:
            if not layout.log.exists():
                raise
            said = last_lines(layout.log.read_text(encoding="utf-8", errors="replace"))
            message = f"PostgreSQL did not start; {layout.log} ends with:\n{said}"
            raise MadgpuError(message, error.sqlstate) from error

    def stop(self) -> None:
        failure = f"cannot stop the server in {self._layout.root}"
        try:
            timeout = f"--timeout={_SECONDS_FOR_CLEAN_STOP}"
            self._run("pg_ctl", "stop", "--mode=fast", timeout, failure=failure)
        except MadgpuError:
            # A backend that is blocked inside Python does not notice a fast shutdown.
            if self.is_running():
                self._run("pg_ctl", "stop", "--mode=immediate", failure=failure)

    def _run(
        self,
        program: str,
        *arguments: str,
        failure: str,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        layout = self._layout
        variables = {
            **{name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
            "PATH": os.defpath,
            "HOME": str(layout.home),
            "LANG": "C.UTF-8",
            **(environment or {}),
            "PGDATA": str(layout.data),
        }
        options = self._account.process_options()
        run(layout.bin / program, *arguments, failure=failure, env=variables, **options)


def _locale() -> str:
    """The server's locale decides how PL/Python encodes file names."""
    try:
        available = subprocess.run(["locale", "-a"], capture_output=True).stdout.split()
    except OSError:
        return "C"
    return "C.UTF-8" if {b"C.utf8", b"C.UTF-8"} & set(available) else "C"
