import os
import shlex
import stat
import sys
import venv
from pathlib import Path

import pytest

import madgpu
from madgpu.common.errors import MadgpuError
from madgpu.devices.host.installation import Installation
from madgpu.install.extension import install, install_into

PACKAGE = Path(madgpu.__file__).resolve().parent
SCRIPT = f"madgpu--{madgpu.__version__}.sql"


def described_server(root, version="15.4", plpython=True, greenplum=False):
    """The directories of a server, and the path of a pg_config that reports them."""
    (root / "share/extension").mkdir(parents=True)
    (root / "bin").mkdir()
    if plpython:
        (root / "share/extension/plpython3u.control").touch()
    if greenplum:
        (root / "share/cdb_init.d").mkdir()
    answers = [f"PostgreSQL {version}", *(str(root / d) for d in ("bin", "share", "lib", "lib"))]
    program = root / "bin/pg_config"
    program.write_text(f"#!/bin/sh\nprintf '%s\\n' {shlex.join(answers)}\n")
    program.chmod(0o755)
    return str(program)


def environment_importing(root, *paths):
    venv.create(root, symlinks=True)
    [site_packages] = root.glob("lib/python*/site-packages")
    (site_packages / "paths.pth").write_text("".join(f"{path}\n" for path in paths))
    return str(root / "bin/python")


def test_records_this_interpreter_and_package(tmp_path):
    extension_dir = install(described_server(tmp_path), run_dir="/run/m", cache_dir="/scratch")

    assert extension_dir == tmp_path / "share/extension"
    recorded = Installation.read(extension_dir / "madgpu.json")
    assert recorded == Installation(sys.executable, str(PACKAGE), "/run/m", "/scratch")


def test_finds_pg_config_on_path(tmp_path, monkeypatch):
    described_server(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    assert install() == tmp_path / "share/extension"


def test_no_script_holds_a_path_of_this_installation(tmp_path):
    """pg_upgrade carries the functions' bodies into a server with another directory."""
    scripts = []
    for name in ("one", "another"):
        (tmp_path / name).mkdir()
        install_into(tmp_path / name, Installation(name, name))
        scripts.append((tmp_path / name / SCRIPT).read_text(encoding="utf-8"))
    assert scripts[0] == scripts[1]


def test_files_are_world_readable_under_a_strict_umask(tmp_path):
    previous = os.umask(0o077)
    try:
        install_into(tmp_path, Installation("python", "package"))
    finally:
        os.umask(previous)

    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert {"madgpu.json", "madgpu.control", SCRIPT} <= set(modes)
    assert all(name.startswith("madgpu") for name in modes)
    assert set(modes.values()) == {0o644}


def test_reinstalling_leaves_an_open_file_whole(tmp_path):
    first, second = Installation("old", "package"), Installation("new", "package")
    install_into(tmp_path, first)
    with open(tmp_path / "madgpu.json") as being_read:
        install_into(tmp_path, second)
        assert being_read.read() == first.to_json()
    assert Installation.read(tmp_path / "madgpu.json") == second


@pytest.mark.parametrize("version", ["9.4.26", "12.12", "14.4"])
def test_accepts_greenplum_and_cloudberry(tmp_path, version):
    extension_dir = install(described_server(tmp_path, version, greenplum=True))
    assert (extension_dir / "madgpu.control").exists()


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"version": "12.9"}, "PostgreSQL 12; madgpu needs PostgreSQL 13"),
        ({"version": "8.3.23", "greenplum": True}, "Greenplum 6 or 7"),
        ({"plpython": False}, "install postgresql-plpython3-15"),
    ],
)
def test_refuses_an_unsuitable_server_before_writing(tmp_path, server, message):
    with pytest.raises(MadgpuError, match=message):
        install(described_server(tmp_path, **server))
    assert not list(tmp_path.glob("share/extension/madgpu*"))


def test_explains_a_missing_or_wrong_pg_config(tmp_path, monkeypatch):
    with pytest.raises(MadgpuError, match="does not answer as pg_config"):
        install("true")
    with pytest.raises(MadgpuError, match=r"cannot run pg_config.*No such file"):
        install(str(tmp_path / "absent"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MadgpuError, match=r"no pg_config on PATH.*--pg-config"):
        install()


def test_explains_a_directory_that_cannot_be_written(tmp_path):
    # A file in place of the directory makes the write fail even for root.
    (tmp_path / "extension").touch()
    with pytest.raises(MadgpuError, match=r"cannot write to .*extension.*madgpu up"):
        install_into(tmp_path / "extension", Installation("python", "package"))


def test_pythonpath_does_not_count_as_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))
    with pytest.raises(MadgpuError, match="-I cannot import madgpu"):
        install(described_server(tmp_path), python=environment_importing(tmp_path / "venv"))


def test_refuses_an_interpreter_with_another_madgpu(tmp_path):
    (tmp_path / "other/madgpu").mkdir(parents=True)
    (tmp_path / "other/madgpu/__init__.py").touch()
    python = environment_importing(tmp_path / "venv", tmp_path / "other")
    with pytest.raises(MadgpuError, match=r"imports madgpu from .*other"):
        install(described_server(tmp_path), python=python)


def test_warns_of_an_interpreter_in_a_private_directory(tmp_path, caplog):
    tmp_path.chmod(0o700)
    python = environment_importing(tmp_path / "venv", PACKAGE.parent)
    extension_dir = install(described_server(tmp_path), python=python)

    assert "other users cannot read madgpu's interpreter" in caplog.text
    assert Installation.read(extension_dir / "madgpu.json").python == python


def test_only_a_package_that_registers_keras_objects_is_allowed(tmp_path, caplog):
    server = described_server(tmp_path)
    for name, message in (
        ("no such", "the name that Python imports"),
        ("json", "registers no layer"),
    ):
        with pytest.raises(MadgpuError, match=message):
            install(server, allow_packages=[name])
    directory = tmp_path / "share/extension"
    install_into(directory, Installation("python", "package", packages={"earlier": {}}))
    install(server)
    assert not Installation.read(directory / "madgpu.json").packages
    assert "earlier is no longer allowed" in caplog.text


def test_drains_are_kept_where_a_reboot_leaves_them(tmp_path):
    def state_dir(**directories):
        extension_dir = install(server, **directories)
        return Installation.read(extension_dir / "madgpu.json").state_dir

    server = described_server(tmp_path)
    assert state_dir(cache_dir="/dev/shm/rows") == "/var/tmp"
    assert state_dir(state_dir="/var/lib/madgpu") == "/var/lib/madgpu"
    with pytest.raises(MadgpuError, match="a reboot may empty"):
        state_dir(state_dir="/tmp/state")
