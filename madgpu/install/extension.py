"""`madgpu install`: put the extension into a server and record the workers' interpreter."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from madgpu.common.errors import NO_PRIVILEGE, NOT_READY, MadgpuError
from madgpu.devices.host.installation import FILE_NAME, Installation, child_environment
from madgpu.install.files import write_atomically
from madgpu.install.packages import record_of
from madgpu.install.pg_config import PgConfig
from madgpu.install.programs import run
from madgpu.install.scripts import extension_files

PACKAGE_DIR = Path(__file__).resolve().parent.parent
_EMPTIED_AT_BOOT = ("/tmp", "/dev/shm", "/run")

_logger = logging.getLogger(__name__)


def install(
    pg_config: str | None = None,
    python: str | None = None,
    run_dir: str = "",
    cache_dir: str = "/var/tmp",
    allow_packages: Sequence[str] = (),
    state_dir: str = "",
) -> Path:
    """Install into the server that `pg_config` describes, and return its extension directory."""
    program = pg_config or shutil.which("pg_config")
    if not program:
        raise MadgpuError(
            "there is no pg_config on PATH; name the server's with --pg-config "
            "(on Greenplum, source greenplum_path.sh first)",
            NOT_READY,
        )
    server = PgConfig.read(program)
    server.require_supported()
    # Symbolic links are not resolved, because a virtual environment's interpreter is a link to the
    # base interpreter.
    interpreter = os.path.abspath(shutil.which(python) or python) if python else sys.executable
    installation = Installation(
        python=interpreter,
        package_dir=str(PACKAGE_DIR),
        run_dir=run_dir and os.path.abspath(run_dir),
        cache_dir=os.path.abspath(cache_dir),
        state_dir=_lasting_directory(state_dir, cache_dir),
    )
    require_importable(installation)
    installation = replace(installation, packages=record_of(installation, allow_packages))
    _warn_of_withdrawn(server.extension_dir / FILE_NAME, installation)
    install_into(server.extension_dir, installation)
    _warn_if_private(installation)
    return server.extension_dir


def _lasting_directory(state_dir: str, cache_dir: str) -> str:
    """Choose the directory that remembers drained GPUs, which a reboot must not empty.

    An empty result stands for the cache directory.
    """
    chosen = Path(os.path.abspath(state_dir or cache_dir))
    if not any(map(chosen.resolve().is_relative_to, _EMPTIED_AT_BOOT)):
        return state_dir and str(chosen)
    if state_dir:
        raise MadgpuError(
            f"a reboot may empty {chosen}, and drained GPUs would then return to service; "
            "give another --state-dir, such as /var/tmp"
        )
    return "/var/tmp"


def install_into(extension_dir: Path, installation: Installation) -> None:
    """Write the extension's files, and the record of `installation` that they look for."""
    files = {FILE_NAME: installation.to_json(), **extension_files()}
    try:
        for name, text in files.items():
            write_atomically(extension_dir / name, text)
    except OSError as error:
        raise MadgpuError(
            f"cannot write to {extension_dir}: {error.strerror}; run madgpu install as that "
            "directory's owner, or start a private server with madgpu up",
            NO_PRIVILEGE,
        ) from error


def require_importable(installation: Installation) -> None:
    """Workers start in isolated mode, which ignores PYTHONPATH and `pip install --user`."""
    remedy = "install this madgpu into a virtual environment and use that environment's python"
    found = run(
        installation.python,
        "-I",
        "-c",
        "import madgpu, sys; sys.stdout.buffer.write(madgpu.__path__[0].encode())",
        failure=f"{installation.python} -I cannot import madgpu; {remedy}",
        env=child_environment(),
    )
    if os.path.realpath(found) != os.path.realpath(installation.package_dir):
        raise MadgpuError(
            f"{installation.python} -I imports madgpu from {found}, "
            f"not from {installation.package_dir}; {remedy}",
            NOT_READY,
        )


def _warn_of_withdrawn(record: Path, installation: Installation) -> None:
    with contextlib.suppress(OSError, TypeError, ValueError):
        for name in Installation.read(str(record)).packages.keys() - installation.packages.keys():
            _logger.warning(f"{name} is no longer allowed; to keep it, add --allow-package {name}")


def _warn_if_private(installation: Installation) -> None:
    python = Path(installation.python)
    for what, paths in (
        ("interpreter", [python, python.resolve()]),
        ("package", [Path(installation.package_dir, "__init__.py")]),
    ):
        obstacle = next(filter(None, map(_closed_to_others, paths)), None)
        if obstacle:
            _logger.warning(
                f"other users cannot read madgpu's {what}, because {obstacle} is "
                "private; unless the server's user can, install madgpu in a place such as /opt"
            )


def _closed_to_others(file: Path) -> Path | None:
    for directory in reversed(file.parents):
        if not directory.stat().st_mode & stat.S_IXOTH:
            return directory
    return None if file.stat().st_mode & stat.S_IROTH else file
