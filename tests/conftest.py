import contextlib
import os
import shutil
import sysconfig
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from madgpu.devserver import server
from tests.helpers import nvml_stand_in
from tests.helpers.background import Runner
from tests.helpers.database import Database, eventually, install_probes
from tests.helpers.leftovers import Leftovers
from tests.helpers.networks import PACKAGE

LEFTOVERS = Leftovers()


class SharedFixtures:
    """As a plug-in: pytest would not call this file's own hooks for the session's fixtures."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        with LEFTOVERS.sparing() if fixturedef.scope == "session" else contextlib.nullcontext():
            return (yield)


def pytest_configure(config):
    config.pluginmanager.register(SharedFixtures())


@pytest.fixture(scope="module", autouse=True)
def own_names():
    yield
    LEFTOVERS.drop()


class PrivateServer:
    """A PostgreSQL whose NVML is the stand-in."""

    def __init__(self, root):
        root.chmod(0o711)
        self.directory = root / "server"
        library = nvml_stand_in.build(root)
        self.nvml_scenario = root / "scenario"
        # In one step, since another test process may be importing it.
        target = Path(sysconfig.get_path("purelib"), f"{PACKAGE}.py")
        staged = target.with_suffix(f".{os.getpid()}")
        shutil.copy(Path(__file__).with_name("helpers") / target.name, staged).replace(target)
        self.dsn = server.up(
            self.directory,
            environment=nvml_stand_in.environment(library, self.nvml_scenario),
            run_dir=str(root / "run"),
            settings={"fsync": "off"},
            allow_packages=[PACKAGE],
            log=lambda line: None,
        )


@pytest.fixture(scope="session")
def private_server():
    """None when the tests run against MADGPU_TEST_DSN."""
    if os.environ.get("MADGPU_TEST_DSN"):
        yield None
        return
    root = Path(tempfile.mkdtemp(prefix="madgpu-test-"))
    try:
        private = PrivateServer(root)
        yield private
        server.down(private.directory)
    finally:
        shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="session")
def scratch_database(private_server):
    """Makes an empty database with plpython3u, and gives its connection string."""
    server_dsn = private_server.dsn if private_server else os.environ["MADGPU_TEST_DSN"]

    @contextlib.contextmanager
    def scratch():
        name = f"madgpu_test_{uuid.uuid4().hex[:8]}"
        with psycopg.connect(server_dsn, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8'")
        dsn = make_conninfo(server_dsn, dbname=name)
        try:
            with psycopg.connect(dsn, autocommit=True) as connection:
                connection.execute("CREATE EXTENSION plpython3u")
            yield dsn
        finally:
            with Database(server_dsn) as admin:
                admin.drop_database(name)

    return scratch


@pytest.fixture(scope="session")
def dsn(scratch_database):
    with scratch_database() as dsn:
        with Database(dsn) as db:
            db.run("CREATE EXTENSION madgpu")
            install_probes(db)
        LEFTOVERS.dsn = dsn
        yield dsn
        LEFTOVERS.dsn = None


@pytest.fixture(scope="session")
def shared_db(dsn):
    with Database(dsn) as db:
        yield db


@pytest.fixture
def db(shared_db):
    """One connection for all tests, so that its workers import their framework once."""
    eventually(shared_db.recovered)
    shared_db.notices.clear()
    return shared_db


@pytest.fixture
def connect(dsn):
    """Opens further connections, which close with the test."""
    with contextlib.ExitStack() as connections:
        yield lambda: connections.enter_context(Database(dsn))


@pytest.fixture
def start_runner(db):
    """The test's runners, and any submissions that it leaves unfinished, end with it."""
    started = []
    yield lambda *flags: started.append(Runner(db, *flags)) or started[-1]
    eventually(db.recovered)
    for number in db.column("SELECT id FROM madgpu.submissions WHERE finished_at IS NULL"):
        db.call("cancel", number)
    for runner in started:
        runner.end()
    eventually(lambda: not db.rows("SELECT * FROM madgpu.jobs"))


@pytest.fixture
def runner(start_runner):
    return start_runner()


@pytest.fixture
def configure(db):
    """configure_host, undone after the test."""
    configured = set()

    def configure(hostname="*", **settings):
        configured.add(hostname)
        db.call("configure_host", hostname, settings)

    yield configure
    for hostname in configured:
        db.call("configure_host", hostname, {})
