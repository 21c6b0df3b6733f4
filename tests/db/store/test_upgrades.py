"""What users stored, and the programs they wrote, outlive this version."""

import subprocess

import psycopg
import pytest

import madgpu
from tests.helpers import paths
from tests.helpers.database import Database

CASES = paths.CASES

SIGNATURES = """
SELECT proname || '(' || pg_get_function_arguments(p.oid) || ') -> '
    || pg_get_function_result(p.oid)
FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
WHERE nspname = 'madgpu' AND proname !~ '^_'
UNION ALL
SELECT relname || ': ' || string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
WHERE nspname = 'madgpu' AND relkind IN ('v', 'c') AND attnum > 0 GROUP BY relname
"""


def test_the_public_signatures(db):
    """A line of the file may only be added, or gain a default argument or a column at its end."""
    found = db.column(SIGNATURES)
    # On Greenplum 6, plan_devices gives the same columns as a named type.
    for named in [line for line in found if line.startswith("_planned_device: ")]:
        table = f"TABLE({named.partition(': ')[2]})"
        found = [e.replace("SETOF madgpu._planned_device", table) for e in found if e != named]
    assert sorted(found) == (CASES / "signatures.txt").read_text().splitlines()


def test_the_extension_has_the_packages_version(db):
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'madgpu'")
    assert version == madgpu.__version__


@pytest.mark.parametrize("dump", sorted(CASES.glob("model_format_*.sql")), ids=lambda p: p.stem)
def test_a_model_of_every_released_format_opens(db, dump):
    with db.connection.transaction(force_rollback=True):
        db.run(dump.read_text())
        db.run("SET LOCAL search_path = released, public")
        expected = db.rows("SELECT * FROM expected ORDER BY id")
        predicted = db.predict("model", "probe", keep="id")
        assert [row["prediction"] for row in predicted] == [row["prediction"] for row in expected]
        for row, then in zip(predicted, expected):
            assert row["probabilities"] == pytest.approx(then["probabilities"], abs=1e-5)
        history = db.call("history", "model")
        assert len(history) == 3 and history[-1]["val_metrics"]["accuracy"] > 0
        assert [row["state"] for row in db.call("trials", "model")] == ["complete"] * 2
        assert db.call("devices_used", "model")[0]["rows"] > 0
        assert db.fit("model", "probe", "species", epochs=1, warm_start=True)["epochs"] == 4
        assert not db.said("afresh")


def test_format_2_keeps_its_label_scaling_and_its_held_out_rows(db):
    with db.connection.transaction(force_rollback=True):
        db.run((CASES / "model_format_2.sql").read_text())
        db.run("SET LOCAL search_path = released, public")
        expected = db.column("SELECT prediction FROM expected_values ORDER BY id")
        predicted = [row["prediction"] for row in db.predict("regressor", "probe", keep="id")]
        assert predicted == pytest.approx(expected, abs=1e-4)
        still = {"compile_params": "optimizer=SGD(0)", "epochs": 1, "validation_split": 0.2}
        then = db.call("history", "regressor")[-1]["val_loss"]
        again = db.fit("regressor", "probe", "stamp", warm_start=True, **still)
        assert again["val_loss"] == pytest.approx(then, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE copied SET madgpu_format = 4", "is in format 4, but this madgpu reads"),
        ("DELETE FROM copied WHERE piece = 1", "piece 1 is missing"),
        ("DELETE FROM copied WHERE piece = 0", "is damaged"),
        ("UPDATE copied SET data = set_byte(data, 9, get_byte(data, 9) # 1)", "checksum"),
    ],
)
def test_a_newer_or_damaged_model_is_refused(db, table, iris, iris_model, change, message):
    table("copied", f"AS SELECT * FROM {iris_model}{db.distributed('RANDOMLY')}")
    db.run(change)
    with pytest.raises(psycopg.Error, match=message):
        db.evaluate("copied", iris)


def test_a_model_survives_dump_restore_and_drop_extension(
    db, dsn, programs, scratch_database, iris, iris_model
):
    dump = [programs / "pg_dump", "--table", iris_model, "--table", iris, "--no-acl", dsn]
    script = subprocess.run(dump, check=True, capture_output=True).stdout
    with scratch_database() as other_dsn, Database(other_dsn) as other:
        other.run("CREATE EXTENSION madgpu")
        restore = [programs / "psql", "--set=ON_ERROR_STOP=1", "--quiet", other_dsn]
        subprocess.run(restore, input=script, check=True, capture_output=True)
        other.run("DROP EXTENSION madgpu")
        other.run("CREATE EXTENSION madgpu")
        expected = db.evaluate(iris_model, iris)["loss"]
        assert other.evaluate(iris_model, iris)["loss"] == pytest.approx(expected, rel=1e-4)


def pretend_version(db, content):
    db.run_on(
        content,
        "installation(); sys.modules['madgpu'].__version__ = '9.9'\n"
        "sys.modules['madgpu.db.segment.dispatch'].VERSION = '9.9'",
    )


def test_a_package_of_another_version_names_its_host(connect):
    db = connect()
    hostname = db.probe_coordinator("result = os.uname().nodename")
    pretend_version(db, -1)
    with pytest.raises(psycopg.Error, match=f"but host {hostname} has the package 9.9"):
        db.call("device_map")


def test_a_segment_of_another_version_names_its_host(greenplum, connect):
    db = connect()
    hostname = db.call("device_map")[0]["hostname"]
    pretend_version(db, 0)
    with pytest.raises(psycopg.Error, match=f"segment 0 on host {hostname}: .* has 9.9"):
        db.call("device_map")


def test_a_worker_of_another_version_names_its_host(connect, iris):
    db = connect()
    db.probe("installation(); sys.modules['madgpu.devices.host.workers'].VERSION = '9.9'")
    with pytest.raises(psycopg.Error, match=r"on host \S+: .*the database process has 9.9"):
        db.fit("mismatched", iris, "species")
