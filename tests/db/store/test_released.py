"""The released extension, from the project's history, is updated in place."""

import subprocess
import uuid

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from madgpu.devserver import server
from tests.helpers import paths
from tests.helpers.background import Runner, Submitted
from tests.helpers.database import Database, install_probes
from tests.helpers.second_installation import EXTENSION_DIR, installed

RELEASES = {"0.1.0": "763fa30", "0.2.0": "3e51ebd"}
CLUSTER = '{"segments": [{"content": 0, "hostname": "a"}], "hosts": {"a": {"cores": 2}}}'

SCHEMA = """
SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'madgpu')
UNION ALL SELECT (to_json(p)::jsonb)::text FROM (
    SELECT p.oid::regprocedure::text AS name, pg_get_function_arguments(p.oid),
        pg_get_function_result(p.oid), prosrc,
        (SELECT lanname FROM pg_language WHERE oid = prolang),
        provolatile, proisstrict, procost,
        prorows, proconfig, to_json(p)->'proexeclocation' AS place,
        to_json(p)->'prodataaccess' AS access,
        ARRAY(SELECT unnest(proacl)::text ORDER BY 1)
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname = 'madgpu') p
UNION ALL SELECT concat_ws(' ', relname, relacl, pg_get_viewdef(c.oid), attname, atttypid::regtype)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
WHERE nspname = 'madgpu'
UNION ALL SELECT extconfig::regclass[]::text FROM pg_extension WHERE extname = 'madgpu'
"""


@pytest.fixture(params=RELEASES)
def released(request, db, private_server, scratch_database):
    """The connection string of a database that has that release's extension and package."""
    version = request.param
    git = ["git", "-c", "safe.directory=*", "-C", paths.ROOT]
    command = [*git, "archive", "--format=tar.gz", RELEASES[version], "madgpu", "sql"]
    archive = subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip("needs the project's git history")
    with installed(db, private_server, archive, version), scratch_database() as dsn:
        with Database(dsn) as old:
            old.run(f"CREATE EXTENSION madgpu VERSION '{version}'")
        yield dsn


def test_an_update_keeps_what_users_made(db, released):
    reader = f"madgpu_reader_{uuid.uuid4().hex[:6]}"
    with Database(released) as old:
        old.run(
            "CREATE TABLE t AS SELECT i AS id, sin(i) AS x, 'c' || i % 3 AS c, sin(i) > 0 AS y,"
            " 1000 + 5 * sin(i) AS z FROM generate_series(1, 200) i"
        )
        old.fit("classifier", "t", "y", features="x, c", epochs=2, validation_split=0.2)
        old.fit("regressor", "t", "z", features="x, c", epochs=2)
        predicted = {m: old.predict(m, "t", keep="id") for m in ("classifier", "regressor")}
        old.call("configure_host", "*", {"cache_mb": 123})
        views = {
            "curve": "SELECT * FROM madgpu.history('classifier')",
            "catalogue": "SELECT model, task, classes FROM madgpu.models",
            "cards": "SELECT * FROM madgpu.gpus",
            "machines": "SELECT hostname, cores FROM madgpu.hosts",
            "planned": f"SELECT * FROM madgpu.plan_devices('{CLUSTER}')",
            "planned_devices": "SELECT device FROM planned",
        }
        for name, query in views.items():
            old.run(f"CREATE VIEW {name} AS {query}")
        old.run(f"CREATE MATERIALIZED VIEW plans AS {views['planned']}")
        old.run(
            "CREATE INDEX plans_by_device ON plans (device); CREATE VIEW of_plans AS TABLE plans;"
            " CREATE MATERIALIZED VIEW few_plans AS SELECT device FROM plans"
        )
        old.run(f"CREATE VIEW numbered AS {views['planned']} WITH ORDINALITY")
        shown = {name: old.rows(f"SELECT * FROM {name} ORDER BY 1") for name in views}
        old.run(
            f"CREATE ROLE {reader}; GRANT USAGE ON SCHEMA madgpu TO {reader};"
            f" GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA madgpu TO {reader};"
            f" GRANT SELECT ON classifier, curve, planned, plans, madgpu.jobs TO {reader};"
            f" REVOKE EXECUTE ON FUNCTION madgpu.devices_used(text), madgpu._jobs() FROM {reader}"
        )
    with Database(released) as new:
        new.run("ALTER EXTENSION madgpu UPDATE")
        for model, then in predicted.items():
            for now, row in zip(new.predict(model, "t", keep="id"), then, strict=True):
                assert now == {key: pytest.approx(value, rel=1e-6) for key, value in row.items()}
        assert {name: new.rows(f"SELECT * FROM {name} ORDER BY 1") for name in views} == shown
        assert new.column("SELECT settings FROM madgpu.host_settings") == [{"cache_mb": 123}]
        assert new.rows("SELECT * FROM plans") == shown["planned"]
        new.run("REFRESH MATERIALIZED VIEW plans")
        assert new.rows("SELECT * FROM of_plans") == shown["planned"]
        assert new.column("TABLE few_plans") == ["cpu"] and new.exists("plans_by_device")
        assert new.rows("SELECT * FROM numbered") == [{**shown["planned"][0], "ordinality": 1}]

        new.run(f"SET ROLE {reader}")
        assert new.rows("TABLE planned") == new.rows("TABLE plans") == shown["planned"]
        assert new.rows("SELECT * FROM curve ORDER BY 1") == shown["curve"]
        for refused in (
            "madgpu.jobs",
            "madgpu.devices_used('classifier')",
            """madgpu._rows('devices_used', '{"model": "classifier"}')""",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                new.run(f"SELECT * FROM {refused}")
        new.run(f"RESET ROLE; DROP OWNED BY {reader}; DROP ROLE {reader}")

        assert sorted(new.column(SCHEMA)) == sorted(db.column(SCHEMA))
        assert new.fit("classifier", "t", "y", epochs=1, warm_start=True)["epochs"] == 3


@pytest.mark.parametrize("released", ["0.2.0"], indirect=True)
def test_an_update_keeps_submissions_and_constraints(new_role, released):
    member = new_role().role
    with Database(make_conninfo(released, user=member)) as old:
        waiting = Submitted(old, "SELECT 1 AS one")
    with Database(released) as old:
        old.run("CREATE TABLE t AS SELECT i AS x, i > 50 AS y FROM generate_series(1, 100) i")
        old.fit("m", "t", "y", epochs=1)
        old.run("ALTER TABLE t ADD CHECK (madgpu.predict_class('public.m', t) IS NOT NULL)")
        old.run(f"ALTER TABLE t OWNER TO {member}")
        old.run("CREATE VIEW scored AS SELECT x, madgpu.predict_vector('m', t) AS p FROM t")
        scored = old.rows("SELECT * FROM scored ORDER BY x")
    with Database(released) as new, Database(make_conninfo(released, user=member)) as own:
        new.run("ALTER EXTENSION madgpu UPDATE")
        install_probes(new)
        assert new.rows("SELECT * FROM scored ORDER BY x") == scored
        sql = "SELECT convalidated FROM pg_constraint WHERE conrelid = 't'::regclass"
        assert new.column(sql) == [False]
        waiting.db, later, runner = own, Submitted(own, "SELECT 2 AS two"), Runner(new)
        try:
            assert waiting.finishes() + later.finishes() == [{"one": 1}, {"two": 2}]
        finally:
            runner.end()
        assert later.id > waiting.id


def test_the_extension_follows_its_server_into_a_new_directory(postgresql, private_server):
    if private_server is None:
        pytest.skip("moves a private server")
    first, second = (private_server.directory.with_name(name) for name in ("before", "after"))
    server.up(first, log=lambda line: None)
    server.down(first)
    first.rename(second)
    try:
        with Database(server.up(second, log=lambda line: None)) as moved:
            install_probes(moved)
            assert moved.probe_coordinator(EXTENSION_DIR).startswith(str(second))
            assert len(moved.call("device_map")) == 1
    finally:
        server.down(second)
