import os
import shutil
import stat
import subprocess
import tempfile
import venv
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import madgpu
from madgpu.common.errors import MadgpuError
from madgpu.devices.host.installation import Installation
from madgpu.devserver import obtain
from madgpu.devserver.account import Account
from madgpu.devserver.layout import Layout
from madgpu.devserver.mirror import mirror
from madgpu.devserver.server import bin_directory, down, up
from madgpu.devserver.staging import readable_installation
from tests.helpers.background import Submitted, statement
from tests.helpers.database import Database, eventually

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root's servers run as another user")


def reachable_directory():
    """A directory that the server's account can enter. Under root, it cannot enter pytest's."""
    with tempfile.TemporaryDirectory(prefix="madgpu-test-") as name:
        os.chmod(name, 0o711)
        yield Path(name)
        for record in Path(name).glob("*/madgpu-server.json"):
            down(record.parent)


scratch = pytest.fixture(reachable_directory, name="scratch")
module_scratch = pytest.fixture(reachable_directory, name="module_scratch", scope="module")


@pytest.fixture(scope="module")
def directory(module_scratch):
    return module_scratch / "it's a sérver"


@pytest.fixture
def private_dsn(directory):
    return up(directory)


def value(dsn, query):
    with psycopg.connect(dsn) as connection:
        return connection.execute(query).fetchone()[0]


def python_value(dsn, expression):
    with psycopg.connect(dsn) as connection:
        connection.execute(
            "CREATE FUNCTION pg_temp.f() RETURNS text LANGUAGE plpython3u "
            f"AS $$import os; return {expression}$$"
        )
        return connection.execute("SELECT pg_temp.f()").fetchone()[0]


def started_at(dsn):
    return value(dsn, "SELECT pg_postmaster_start_time()")


def extension_dir(dsn):
    return Path(value(dsn, "SELECT setting FROM pg_config WHERE name = 'SHAREDIR'"), "extension")


def test_gives_a_superuser_a_database_with_the_extension(private_dsn):
    extensions = "SELECT array_agg(extname::text) FROM pg_extension"
    assert {"madgpu", "plpython3u"} <= set(value(private_dsn, extensions))
    assert "plpython3u" in value(f"{private_dsn} dbname=template1", extensions)
    assert value(private_dsn, "SHOW is_superuser") == "on"
    assert value(private_dsn, "SHOW server_encoding") == "UTF8"


def test_listens_only_on_a_private_socket(private_dsn):
    assert value(private_dsn, "SHOW listen_addresses") == ""
    assert stat.S_IMODE(os.stat(conninfo_to_dict(private_dsn)["host"]).st_mode) == 0o700


def test_installs_into_its_own_copy(directory, private_dsn):
    assert extension_dir(private_dsn).resolve().is_relative_to(directory / "postgres")
    assert not (extension_dir(private_dsn) / "madgpu.control").is_symlink()


def test_the_server_can_run_the_recorded_interpreter(private_dsn):
    installation = Installation.read(extension_dir(private_dsn) / "madgpu.json")
    command = [installation.python, "-I", "-c", "import madgpu, numpy; print(madgpu.__path__[0])"]
    found = python_value(private_dsn, f"__import__('subprocess').check_output({command}).decode()")
    assert os.path.samefile(found.strip(), installation.package_dir)


def test_up_again_refreshes_the_files_without_a_restart(directory, private_dsn):
    before = started_at(private_dsn)
    control = extension_dir(private_dsn) / "madgpu.control"
    control.write_text("stale")

    assert up(directory) == private_dsn
    assert started_at(private_dsn) == before
    assert "default_version" in control.read_text()


def test_data_survives_down_and_up(directory, private_dsn):
    with psycopg.connect(private_dsn) as connection:
        connection.execute("CREATE TABLE kept AS SELECT 42 AS answer")
    down(directory)
    down(directory)
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(private_dsn)

    assert up(directory) == private_dsn
    dump = [bin_directory(directory) / "pg_dump", "--table=kept", private_dsn]
    assert "\n42\n" in subprocess.check_output(dump, text=True)


def test_new_settings_and_variables_take_effect(directory, private_dsn, monkeypatch):
    monkeypatch.setenv("CALLERS_SECRET", "not for the server")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    text = "it's \\ $(text)\n#"
    up(directory, environment={"GREETING": text}, settings={"custom.greeting": text})

    assert value(private_dsn, "SHOW custom.greeting") == text
    assert python_value(private_dsn, "os.getenv('GREETING')") == text
    assert python_value(private_dsn, "os.getenv('CUDA_VISIBLE_DEVICES')") == "3"
    assert python_value(private_dsn, "os.getenv('CALLERS_SECRET')") is None


def test_a_failed_start_shows_the_log_and_can_be_retried(directory):
    with pytest.raises(MadgpuError, match=r"(?s)did not start.*work_mem"):
        up(directory, settings={"work_mem": "plenty"})
    assert value(up(directory), "SELECT 1") == 1


def test_a_long_path_gets_a_short_socket_that_down_removes(scratch):
    directory = scratch / ("long" * 25)
    dsn = up(directory)
    socket_dir = Path(conninfo_to_dict(dsn)["host"])
    assert value(dsn, "SELECT 1") == 1
    assert stat.S_IMODE(socket_dir.stat().st_mode) == 0o700
    down(directory)
    assert not socket_dir.exists()


def test_refuses_a_socket_directory_that_others_can_enter(directory, private_dsn):
    down(directory)
    socket_dir = Path(conninfo_to_dict(private_dsn)["host"])
    socket_dir.mkdir(mode=0o755)
    socket_dir.chmod(0o755)
    with pytest.raises(MadgpuError, match="is not private"):
        up(directory)


def test_leaves_someone_elses_directory_alone(scratch):
    (scratch / "thesis.tex").touch()
    with pytest.raises(MadgpuError, match="is not empty"):
        up(scratch)
    with pytest.raises(MadgpuError, match="no madgpu server"):
        down(scratch)
    assert os.listdir(scratch) == ["thesis.tex"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cost$5", {}, "a path that contains"),
        ("server", {"Listen_Addresses": "localhost"}, "only its own socket"),
        ("server", {"a = b": "c"}, "not the name of a PostgreSQL setting"),
    ],
)
def test_refuses_bad_arguments_before_making_anything(scratch, name, settings, message):
    with pytest.raises(MadgpuError, match=message):
        up(scratch / name, settings=settings)
    assert os.listdir(scratch) == []


def test_a_chosen_postgresql_is_never_swapped_for_another(scratch, monkeypatch):
    monkeypatch.setenv("MADGPU_PG_CONFIG", str(scratch / "absent"))
    with pytest.raises(MadgpuError, match="MADGPU_PG_CONFIG: cannot run pg_config"):
        up(scratch / "server")


def test_says_what_to_install_when_nothing_can_be_had(scratch, monkeypatch):
    monkeypatch.delenv("MADGPU_PG_CONFIG", raising=False)
    monkeypatch.setenv("PATH", str(scratch))
    monkeypatch.setattr(obtain, "_USUAL_PLACES", ())
    with pytest.raises(MadgpuError, match=r"(?s)no micromamba.*apt-get install postgresql-plpy"):
        up(scratch / "server")


@as_root
def test_roots_server_is_unprivileged(private_dsn):
    assert python_value(private_dsn, "0 in [os.getuid(), os.getgid(), *os.getgroups()]") == "False"


@as_root
def test_explains_a_directory_that_the_account_cannot_reach(scratch):
    scratch.chmod(0o700)
    for directory in (scratch, scratch / "below"):
        with pytest.raises(MadgpuError, match=f"cannot enter {scratch};"):
            up(directory)
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700
    assert os.listdir(scratch) == []


@as_root
def test_stages_an_editable_install_from_a_private_home(scratch):
    home, layout, account = scratch / "home", Layout(scratch / "server"), Account.for_new_server()
    home.mkdir(mode=0o700)
    layout.root.mkdir()
    package = shutil.copytree(Path(madgpu.__file__).parent, home / "checkout/madgpu")
    (home / "checkout/private-notes").touch()
    venv.create(home / "venv", symlinks=True)
    [site_packages] = home.glob("venv/lib/python*/site-packages")
    (site_packages / "editable.pth").write_text(str(home / "checkout"))
    (site_packages / "dependency.py").touch(mode=0o600)
    original = Installation(str(home / "venv/bin/python"), str(package))

    for greeting in ("first", "after an edit"):
        (package / "greet.py").write_text(f"import dependency, ssl; print({greeting!r})")
        staged = readable_installation(original, layout, account, print)
        command = staged.command("madgpu.greet")
        said = subprocess.check_output(command, text=True, **account.process_options())
        assert said == f"{greeting}\n"

    assert account.can_read_all(Path(staged.package_dir))
    assert not list(layout.root.rglob("private-notes"))
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert stat.S_IMODE((site_packages / "dependency.py").stat().st_mode) == 0o600


def test_mirror_links_public_files_and_copies_the_rest(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    modes = {"public": 0o644, "private": 0o600, "writable": 0o666, "program": 0o744}
    for name, mode in modes.items():
        (source / name).touch()
        (source / name).chmod(mode)
    mirror(source, target)

    assert [name for name in modes if (target / name).samefile(source / name)] == ["public"]
    assert {name: stat.S_IMODE((source / name).stat().st_mode) for name in modes} == modes
    assert [stat.S_IMODE((target / name).stat().st_mode) for name in modes] == [0o644] * 3 + [0o755]


def test_mirror_follows_changes_and_survives_bad_links(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "becomes_file").mkdir(parents=True)
    (source / "removed").touch()
    (source / "cycle").symlink_to(source)
    (source / "broken").symlink_to("nowhere")
    mirror(source, target)
    (source / "removed").unlink()
    (source / "becomes_file").rmdir()
    (source / "becomes_file").write_text("now a file")
    mirror(source, target)

    assert {path.name: path.read_text() for path in target.iterdir()} == {
        "becomes_file": "now a file"
    }


def test_a_submission_survives_a_restart(directory, private_dsn):
    with Database(private_dsn) as db:
        db.run("CREATE TABLE sine AS SELECT sin(i) x, sin(i) > 0 y FROM generate_series(1, 3000) i")
        job = Submitted(db, statement("fit", "restarted", "sine", "y", epochs=10**6), retries=0)
        job.reaches(3)
    down(directory)
    assert not Layout(directory).runner_pid.exists()
    with Database(up(directory)) as job.db:
        eventually(lambda: job.said("resuming"))
        assert job["attempts"] == 2 and job.cancel()
