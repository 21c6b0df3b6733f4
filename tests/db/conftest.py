import os
import tempfile
import uuid
from pathlib import Path

import pytest
from mlxtend.data import iris_data
from psycopg.conninfo import make_conninfo

from madgpu.cli.demo import load_digits
from madgpu.devserver import server
from tests.helpers import cuda_stand_in, nvml_stand_in
from tests.helpers.database import Database, eventually
from tests.helpers.messy import messy_rows
from tests.helpers.pictures import as_file, insert, shuffled_digits

SPECIES = ["setosa", "versicolor", "virginica"]


@pytest.fixture(scope="session")
def iris(dsn):
    """Fisher's irises, sorted by species: flowers(id, sl, sw, pl, pw, species)."""
    with Database(dsn) as db:
        db.run(
            "CREATE TABLE flowers (id int PRIMARY KEY, sl real, sw real, pl real, pw real,"
            " species text)"
        )
        with db.connection.cursor().copy("COPY flowers FROM STDIN") as copy:
            for number, (x, y) in enumerate(zip(*iris_data())):
                copy.write_row([number, *x.tolist(), SPECIES[y]])
    return "flowers"


@pytest.fixture(scope="session")
def digits(dsn):
    with Database(dsn) as db:
        load_digits(db.connection, "mnist_train", "mnist_test")
    return "mnist_train", "mnist_test"


@pytest.fixture(scope="session")
def scans(dsn):
    """MNIST digits as PNG files, with the columns id, png and digit: 4,000, and 1,000 others."""
    rows = [(n, as_file(x), int(y)) for n, (x, y) in enumerate(zip(*shuffled_digits()))]
    with Database(dsn) as db:
        for name, own in (("scans", rows[:4000]), ("scans_test", rows[4000:])):
            db.run(f"CREATE TABLE {name} (id int PRIMARY KEY, png bytea, digit int)")
            insert(db, name, own)
    return "scans", "scans_test"


@pytest.fixture(scope="session")
def scan_model(shared_db, scans):
    """autofit's. Tests must leave it as it is."""
    eventually(shared_db.recovered)
    shared_db.autofit("scan_model", scans[0], "digit")
    return "scan_model"


@pytest.fixture(scope="session")
def iris_model(shared_db, iris):
    """Trained once. Tests must leave it as it is."""
    eventually(shared_db.recovered)
    shared_db.fit("flower_model", iris, "species", epochs=30)
    return "flower_model"


@pytest.fixture(scope="session")
def messy_model(shared_db):
    """autofit's, of the table messy. The table messy_test has other rows."""
    eventually(shared_db.recovered)
    shared_db.run(f"CREATE TABLE messy AS {messy_rows(1, 2000)}")
    shared_db.run(f"CREATE TABLE messy_test AS {messy_rows(2001, 2400)}")
    # The table has dates, so autofit would otherwise end with a second pass over all its rows.
    shared_db.autofit("messy_model", "messy", "y", validation_by="random")
    return "messy_model"


@pytest.fixture(scope="session")
def second_db(dsn):
    with Database(dsn) as db:
        yield db


@pytest.fixture
def parallel(db, second_db):
    """The connection for jobs of several workers. Changing their number would restart them."""
    chosen = db if db.greenplum else second_db
    eventually(chosen.recovered)
    chosen.notices.clear()
    return chosen


@pytest.fixture
def greenplum(db):
    if not db.greenplum:
        pytest.skip("needs Greenplum: set MADGPU_TEST_DSN")
    return db


@pytest.fixture
def postgresql(db):
    if db.greenplum:
        pytest.skip("is about PostgreSQL")
    return db


@pytest.fixture(scope="session")
def backends(shared_db):
    """The Keras backends that the workers have."""
    eventually(shared_db.recovered)
    code = (
        "import subprocess\n"
        "python = installation().python\n"
        'finds = \'import importlib.util as u; print(*filter(u.find_spec, ["jax", "torch"]))\'\n'
        "result = subprocess.check_output([python, '-I', '-c', finds], text=True).split()"
    )
    return ["tensorflow", *shared_db.probe_coordinator(code)]


@pytest.fixture
def programs(db, private_server):
    """The directory of the server's own pg_dump, pg_restore and psql."""
    if private_server:
        return server.bin_directory(private_server.directory)
    directory = Path(db.probe_coordinator("result = os.readlink('/proc/self/exe')")).parent
    if not (directory / "pg_dump").exists():
        pytest.skip("the server's pg_dump is not on this machine")
    return directory


@pytest.fixture
def table(db):
    """Creates tables and views from `CREATE <kind> <name> <rest>`, and drops them afterwards."""
    created = []

    def table(name, rest, kind="TABLE"):
        db.run(f"CREATE {kind} {name} {rest}")
        created.append((kind, name))
        return name

    yield table
    eventually(db.recovered)
    for kind, name in reversed(created):
        db.run(f"DROP {kind.removeprefix('TEMPORARY ')} IF EXISTS {name} CASCADE")


@pytest.fixture
def new_role(db, dsn):
    """Makes a member of madgpu_user that can log in, and gives its connection."""
    made = []

    def new_role(**settings):
        name = f"madgpu_test_{uuid.uuid4().hex[:8]}"
        db.run(f"CREATE ROLE {name} LOGIN IN ROLE madgpu_user")
        db.run(f"CREATE SCHEMA AUTHORIZATION {name}")
        db.run(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}")
        db.call("configure_role", name, settings)
        made.append(own := Database(make_conninfo(dsn, user=name)))
        own.role = name
        return own

    yield new_role
    sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s"
    for own in made:
        own.__exit__()
        db.run(f"ALTER ROLE {own.role} NOLOGIN")
        eventually(lambda own=own: not db.rows(sessions, own.role))
        db.call("configure_role", own.role, {})
        db.run(f"DROP OWNED BY {own.role} CASCADE; DROP ROLE {own.role}")


@pytest.fixture
def hold_gpus(connect):
    """Leases every GPU for a pretend job. Returns the function that frees them."""

    def hold():
        holder = connect()
        uuids = holder.rows("SELECT gpu_uuid, hostname FROM madgpu.gpus")
        for host in holder.rows(
            "SELECT hostname, min(segment_id) FROM madgpu.device_map() GROUP BY 1"
        ):
            own = [gpu["gpu_uuid"] for gpu in uuids if gpu["hostname"] == host["hostname"]]
            holder.run_on(
                host["min"] if holder.greenplum else -1,
                "place = installation()\n"
                "from madgpu.devices.host import leases, ledger\n"
                "take = leases.Leases(ledger.run_directory(place)).take\n"
                f"GD['held'] = [take(uuid, 1, 0) for uuid in {own}]",
            )
        return holder.connection.close

    return hold


@pytest.fixture
def with_driver(private_server, connect):
    """Gives a new connection whose workers have the stand-in driver loaded from their start."""
    if private_server is None:
        pytest.skip("needs the private server, which has the stand-in NVML")

    def connected(gpu=cuda_stand_in.GPU, **variables):
        nvml_stand_in.write_scenario(private_server.nvml_scenario, nvml_stand_in.Device(gpu))
        other = connect()
        other.probe(f"os.environ.update({ {'LD_PRELOAD': str(library), **variables} })")
        return other

    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        library = cuda_stand_in.build(directory)
        yield connected
        private_server.nvml_scenario.unlink()
