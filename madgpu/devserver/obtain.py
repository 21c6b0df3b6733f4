"""Find a PostgreSQL with plpython3u on this machine, or get one."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from madgpu.common.errors import NOT_READY, NOT_SUPPORTED, MadgpuError
from madgpu.devserver.account import Account
from madgpu.devserver.layout import Layout
from madgpu.install.pg_config import OLDEST_POSTGRESQL, PgConfig
from madgpu.install.programs import run

_USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin/pg_config",
    "/usr/pgsql-*/bin/pg_config",
    "/usr/lib/postgresql*/bin/pg_config",
    "/usr/local/pgsql/bin/pg_config",
    "/usr/bin/pg_server_config",
)
_WHAT_TO_INSTALL = """Install one of these, then try again:
  Debian, Ubuntu:  apt-get install postgresql-plpython3-NN  (NN: the version that apt offers)
  Fedora, Red Hat: dnf install postgresql-server postgresql-server-devel postgresql-plpython3
  Without root:    micromamba create -p DIR -c conda-forge postgresql-plpython
For one in an unusual place, such as DIR, set MADGPU_PG_CONFIG to its bin/pg_config."""

Log = Callable[[str], None]


def obtain_postgresql(layout: Layout, account: Account, log: Log) -> PgConfig:
    chosen = os.environ.get("MADGPU_PG_CONFIG")
    if chosen:
        try:
            return read_suitable(shutil.which(chosen) or chosen, account)
        except MadgpuError as error:
            raise MadgpuError(f"MADGPU_PG_CONFIG: {error}", error.sqlstate) from error
    reasons = []
    for program in _installed():
        try:
            return read_suitable(program, account)
        except MadgpuError as error:
            reasons.append(str(error))
    for get in (_install_debs if os.geteuid() == 0 else _unpack_debs, _create_conda_environment):
        try:
            return read_suitable(get(layout, log), account)
        except MadgpuError as error:
            reasons.append(str(error))
    tried = "".join(f"- {reason}\n" for reason in dict.fromkeys(reasons))
    raise MadgpuError(
        f"found no PostgreSQL {OLDEST_POSTGRESQL} or later with plpython3u, and could not get "
        f"one:\n{tried}{_WHAT_TO_INSTALL}",
        NOT_READY,
    )


def read_suitable(program: str | Path, account: Account) -> PgConfig:
    found = PgConfig.read(program)
    if found.is_greenplum:
        raise MadgpuError(
            f"{program} is Greenplum's, and a private server needs PostgreSQL; "
            "for Greenplum, use madgpu install",
            NOT_SUPPORTED,
        )
    found.require_supported()
    if not account.can_execute(found.bin_dir / "postgres"):
        raise MadgpuError(
            f"{account.name} cannot run {found.bin_dir / 'postgres'}; "
            "install the server where every user can read it",
            NOT_READY,
        )
    return found


def variables_needed(layout: Layout, origin: PgConfig) -> dict[str, str]:
    """The variables that let programs from unpacked packages find their unpacked libraries."""
    if not origin.bin_dir.is_relative_to(layout.packages):
        return {}
    variables = {}
    libraries = sorted(layout.packages.glob("**/lib/*-linux-*"))
    if libraries:
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
    if any(layout.packages.glob("usr/lib/python3*/os.py")):
        variables["PYTHONHOME"] = str(layout.packages / "usr")
    return variables


def _installed() -> Iterator[str]:
    for directory in os.get_exec_path():
        program = shutil.which("pg_config", path=directory)
        if program:
            yield program
    for pattern in _USUAL_PLACES:
        yield from sorted(glob.glob(pattern), reverse=True)


def _install_debs(layout: Layout, log: Log) -> Path:
    version = _version_offered_by_apt([])
    package = f"postgresql-plpython3-{version}"
    log(f"Installing {package} from the system's packages")
    run(
        *("apt-get", "install", "--yes", "--no-install-recommends", "--no-remove", package),
        failure=f"apt-get could not install {package}",
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
    )
    return Path(f"/usr/lib/postgresql/{version}/bin/pg_config")


def _unpack_debs(layout: Layout, log: Log) -> Path:
    """Downloads and unpacks the server and its missing dependencies. This does not need root."""
    shutil.rmtree(layout.packages, ignore_errors=True)
    state = layout.packages / "apt"
    for directory in ("lists", "archives"):
        (state / directory / "partial").mkdir(parents=True)
    options = [
        f"--option={setting}"
        for setting in (f"Dir::State::Lists={state}/lists", f"Dir::Cache={state}")
    ]
    try:
        version = _version_offered_by_apt(options)
        log(f"Unpacking PostgreSQL {version} from the system's packages into {layout.packages}")
        run(
            *("apt-get", *options, "--option=Debug::NoLocking=true", "install", "--yes"),
            *("--download-only", "--reinstall", "--no-install-recommends"),
            *(f"postgresql{part}-{version}" for part in ("", "-client", "-plpython3")),
            failure="apt-get could not download PostgreSQL",
        )
        for archive in state.glob("archives/*.deb"):
            run("dpkg-deb", "-x", archive, layout.packages, failure=f"cannot unpack {archive.name}")
    finally:
        shutil.rmtree(state)
    return layout.packages / f"usr/lib/postgresql/{version}/bin/pg_config"


def _version_offered_by_apt(options: list[str]) -> int:
    run("apt-get", *options, "update", failure="cannot use the system's packages")
    names = run(
        *("apt-cache", *options, "search", "--names-only", "^postgresql-plpython3-"),
        failure="cannot search the system's packages",
    )
    versions = re.findall(r"^postgresql-plpython3-(\d+) ", names, re.MULTILINE)
    newest = max(map(int, versions), default=0)
    if newest < OLDEST_POSTGRESQL:
        raise MadgpuError(f"apt offers no PostgreSQL {OLDEST_POSTGRESQL} or later", NOT_READY)
    return newest


def _create_conda_environment(layout: Layout, log: Log) -> Path:
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not manager:
        raise MadgpuError("there is no micromamba, mamba or conda on PATH", NOT_READY)
    log(f"Getting PostgreSQL from conda-forge into {layout.conda}")
    shutil.rmtree(layout.conda, ignore_errors=True)
    run(
        *(manager, "create", "--yes", "--quiet", "--prefix", layout.conda),
        *("--override-channels", "--channel", "conda-forge"),
        f"postgresql-plpython>={OLDEST_POSTGRESQL}",
        failure="could not get postgresql-plpython from conda-forge",
    )
    return layout.conda / "bin" / "pg_config"
