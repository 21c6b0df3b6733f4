"""The client behind PgBouncer in transaction mode, where nothing outlives a transaction."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import madgpu
from madgpu import MadgpuError
from madgpu.cli.demo import run_demo
from madgpu.devserver.account import Account
from tests.helpers.database import eventually
from tests.helpers.reservations import PATIENT, Run, gpu_host, jobs, usage

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(PGBOUNCER is None, reason="needs pgbouncer")

# With DISCARD ALL each transaction finds the server connection as if it were another one, and yet
# a single worker serves all the tests.
SETTINGS = """
[databases]
pooled = {server}
[pgbouncer]
unix_socket_dir = {directory}
listen_port = 6432
auth_type = any
server_tls_sslmode = prefer
pool_mode = transaction
default_pool_size = 1
server_reset_query = DISCARD ALL
server_reset_query_always = 1
"""


@pytest.fixture(scope="module")
def pooled_dsn(dsn):
    with psycopg.connect(dsn) as connection:
        names = ("host", "port", "dbname", "user", "password")
        values = {name: str(getattr(connection.info, name)).replace("'", "''") for name in names}
    server = " ".join(f"{name}='{value}'" for name, value in values.items() if value)
    # PgBouncer refuses to run as root, and only this account reaches the private server.
    account = Account.for_new_server()
    with tempfile.TemporaryDirectory(prefix="madgpu-pooler-") as directory:
        os.chown(directory, account.uid, -1)
        settings = Path(directory, "pgbouncer.ini")
        settings.write_text(SETTINGS.format(server=server, directory=directory))
        settings.chmod(0o644)
        with subprocess.Popen([PGBOUNCER, settings], **account.process_options()) as pooler:
            try:
                socket = Path(directory, ".s.PGSQL.6432")
                eventually(lambda: socket.exists() or pooler.poll() is not None)
                assert pooler.poll() is None
                yield make_conninfo(host=directory, port=6432, dbname="pooled")
            finally:
                pooler.kill()


@pytest.fixture
def pooled(pooled_dsn):
    with madgpu.connect(pooled_dsn, dataframes=False) as client:
        yield client


def test_the_pooler_keeps_nothing_between_transactions(pooled):
    pooled.query("CREATE TEMPORARY TABLE forgotten (a int)")
    with pytest.raises(MadgpuError, match="does not exist"):
        pooled.query("SELECT * FROM forgotten")


def test_data_from_memory_is_trained_on_and_scored(pooled, points, points_table, table):
    result = pooled.fit(table, points, "Side", epochs=1, validation=points[:50])
    assert result["val_loss"] is not None
    space = {"learning_rate": [0.05]}
    [trial] = pooled.tune(table, points, "Side", space, epochs=3, validation=points, replace=True)
    assert trial["state"] == "complete"
    assert pooled.evaluate(table, points)["rows"] == 300
    guesses = pooled.predict(table, np.array([[5.0, 0], [-5, 0]]))
    assert [row["prediction"] for row in guesses] == ["right", "left"]
    assert len(pooled.predict(table, points_table)) == 300
    with pytest.raises(MadgpuError, match=r'^the data has no column "up"'):
        pooled.predict(table, points.drop(columns="up"))


def test_stages_commit_resume_and_need_the_same_data(pooled, points, table, capsys):
    features = points[["Across, cm", "up"]].to_numpy(copy=True)

    def validation_losses(every):
        call = {"epochs": 3, "seed": 1, "validation_split": 0.2, "replace": True}
        pooled.fit(table, (features, points["Side"]), checkpoint_every=every, **call)
        return [row["val_loss"] for row in pooled.history(table)]

    def flip(notice):
        if notice.message_primary.startswith("epoch 1/"):
            features[0] *= -1

    pooled.connection.add_notice_handler(flip)
    with pytest.raises(MadgpuError, match="the data changed between two stages"):
        validation_losses(every=1)
    pooled.connection.remove_notice_handler(flip)
    assert len(pooled.history(table)) == 1

    features[0] *= -1
    resumed = validation_losses(every=1)
    assert "after epoch 1 of 3" in capsys.readouterr().err
    # Each copy of the data must hold out the same rows.
    assert resumed == pytest.approx(validation_losses(every=1), rel=1e-4)


@pytest.mark.parametrize("autocommit", [True, False])
def test_repeated_calls_on_the_callers_connection_prepare_nothing(pooled_dsn, table, autocommit):
    with psycopg.connect(pooled_dsn, autocommit=autocommit) as connection:
        client = madgpu.connect(connection, dataframes=False)
        client.load({"a": [0]}, table)
        rounds = connection.prepare_threshold + 2
        # A value of another type goes through a staging table.
        for value in [1] * rounds + [1.0]:
            client.load({"a": [value]}, table, append=True)
            connection.commit()
        assert client.query(f"SELECT sum(a) FROM {table}") == [{"sum": rounds + 1}]


def test_the_callers_transaction_is_not_committed(pooled_dsn, db, points, table):
    with psycopg.connect(pooled_dsn) as connection:
        client = madgpu.connect(connection)
        client.fit(table, points, "Side", epochs=1)
        assert len(client.predict(table, points)) == 300
        connection.rollback()
    assert not db.exists(table)


def test_the_demo_runs(pooled_dsn):
    assert run_demo(pooled_dsn, log=lambda line: None) > 0.9


def test_expressions_need_nothing_of_an_earlier_transaction(pooled, points_table, points_model):
    assert pooled.predict_class(points_model, {"Across, cm": 5, "up": 0}) == "right"
    right = f"""madgpu.predict_class('{points_model}', p) = "Side" """
    assert pooled.query(f"SELECT count(*) FROM {points_table} p WHERE {right}") == [{"count": 300}]


def test_floats_are_exact_and_no_setting_is_left_behind(pooled):
    with pooled.connection.transaction():
        pooled.connection.execute("SET LOCAL extra_float_digits = 0")
        assert pooled.query("SELECT 0.1::float8 + 0.2::float8 AS sum") == [{"sum": 0.1 + 0.2}]
        assert pooled.connection.execute("SHOW extra_float_digits").fetchone() == ("0",)
    assert pooled.query("SELECT 1.2345678::real AS single") == [{"single": 1.2345678}]


def test_a_reservation_keeps_its_server_connection(db, pooled_dsn, configure):
    configure(simulated_gpus=1)
    with Run(pooled_dsn, gpu_host(db), PATIENT) as run:
        run.pids()
        (job,) = jobs(db)
        activity = db.row("SELECT * FROM pg_stat_activity WHERE pid = %s", job["pid"])
        assert activity["xact_start"] and activity["backend_xid"] is None
        eventually(
            lambda: db.rows(
                "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND backend_xmin IS NULL", job["pid"]
            ),
            10,
        )
        assert run.ends() == 0
    assert usage(db, job)["state"] == "done"
