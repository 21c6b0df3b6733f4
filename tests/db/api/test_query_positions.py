"""Every public function and view, in every position of a query, under both optimizers."""

import contextlib

import psycopg
import pytest

from tests.helpers.database import Database, eventually

CLUSTER = '{"segments": [{"content": 0, "hostname": "a"}], "hosts": {"a": {"cores": 2}}}'
QUICK = """features := 'pl', epochs := 1, options := '{"replace": true, "hidden_units": [], %s}'"""
ONE_MORE = """epochs := 1, options := '{"warm_start": true}'"""
REPLACE = """options := '{"replace": true}'"""

# Each call, with a column of its result that is the same every time.
RELATIONS = {
    "autofit": (
        "autofit('chosen', 'flowers', 'species', 'pl', NULL,"
        """ '{"replace": true, "max_seconds": 0.01}')""",
        "rows",
    ),
    "class_report": ("class_report('placed', 'flowers')", "class"),
    "confusion_matrix": ("confusion_matrix('placed', 'flowers')", "rows"),
    "device_map": ("device_map()", "segment_id"),
    "devices_used": ("devices_used('placed')", "segment_id"),
    "doctor": ("doctor()", "check_name"),
    "drain": ("drain('{host}')", "job_id"),
    "evaluate": ("evaluate('placed', 'flowers')", "rows"),
    "feature_importance": (
        """feature_importance('placed', 'flowers', '{"repeats": 1}')""",
        "feature",
    ),
    "features": ("features('placed')", "feature"),
    "fit": (f"fit('counted_model', 'flowers', 'species', {ONE_MORE})", "rows"),
    "gpu_timeline": ("gpu_timeline", "started_at"),
    "gpus": ("gpus", "gpu_uuid"),
    "history": ("history('placed')", "epoch"),
    "hosts": ("hosts", "hostname"),
    "jobs": ("jobs", "job_id"),
    "models": ("models", "model"),
    "plan_devices": (f"plan_devices('{CLUSTER}')", "reason"),
    "reserve": ("""reserve('{"gpu_fraction": 0.1}')""", "gpu_uuid"),
    "submission_details": ("submission_details", "id"),
    "submissions": ("submissions", "id"),
    "thresholds": ("""thresholds('placed', 'flowers', '{"positive": "setosa"}')""", "flagged"),
    "trial_history": ("trial_history('placed')", "epoch"),
    "trials": ("trials('placed')", "trial"),
    "tune": (
        "tune('searched', 'flowers', 'species', '{\"batch_size\": [50]}', "
        + QUICK % '"validation_split": 0.2'
        + ")",
        "state",
    ),
    "usage": ("usage", "job_id"),
}
SCALARS = {
    "apply": f"apply('counts', 'dim', 'placed_output', group_by := 'k', {REPLACE})",
    "cancel": "cancel({submission})",
    "configure_host": "configure_host('*', '{\"simulated_gpus\": 0}')",
    "configure_role": "configure_role(current_user::text, '{}')",
    "embed": f"embed('placed', 'flowers', 'placed_output', {REPLACE})",
    "export_model": "export_model('placed')",
    "export_onnx": "export_onnx('placed')",
    "import_madlib_model": f"import_madlib_model('from_madlib', 'tiny_madlib', {REPLACE})",
    "import_model": f"import_model('imported', '{{file}}', 'pl', 'species', {REPLACE})",
    "predict": f"predict('placed', 'flowers', 'placed_output', {REPLACE})",
    "submit": "submit('SELECT 1')",
    "undrain": "undrain('{host}')",
    "wait": "wait({submission})",
}
# See test_expression_positions.py. embed_text is built as the others are: see test_pretrained.py.
EXPRESSIONS = [
    "embed_text",
    "predict_class",
    "predict_probability",
    "predict_value",
    "predict_vector",
]
# Each gives the column `v`, as often as its number says. `dim` has two rows, and is distributed.
POSITIONS = {
    "alone": ("SELECT {v} FROM {f} f", 1),
    "inner join": ("SELECT {v} FROM dim, {f} f", 2),
    "left join": ("SELECT {v} FROM dim LEFT JOIN {f} f ON true", 2),
    "right join": ("SELECT {v} FROM dim RIGHT JOIN {f} f ON k = 1", 1),
    "full join": ("SELECT {v} FROM dim FULL JOIN {f} f ON {v} = 'none' || k", 1),
    "catalog join": ("SELECT {v} FROM {f} f JOIN pg_stat_activity a ON a.pid = {pid}", 1),
    "union all": ("SELECT {v} FROM {f} f UNION ALL SELECT NULL FROM dim", 1),
    "subquery": ("SELECT v FROM (SELECT {v} AS v FROM {f} f OFFSET 0) t, dim", 2),
    "scalar subquery": ("SELECT unnest((SELECT array_agg({v}) FROM {f} f)) FROM dim", 2),
    "in": ("SELECT NULL FROM dim WHERE k::text IN (SELECT {v} FROM {f} f)", 0),
    "cte": ("WITH c AS (SELECT {v} AS v FROM {f} f) SELECT v FROM c, dim", 2),
    "whole row": ("SELECT {v} FROM {f} f, dim WHERE to_json(f)::text > k::text || '' OR k > 0", 2),
    "lateral": ("SELECT v FROM dim, LATERAL (SELECT {v} AS v FROM {f} f WHERE k > 0) t", 2),
    "perform": ("DO $do$ BEGIN PERFORM {v} FROM {f} f, dim; END $do$; SELECT NULL", 0),
    "cursor": ("DECLARE c CURSOR FOR SELECT {v} FROM {f} f, dim; FETCH ALL FROM c", 2),
    "create table as": ("CREATE TABLE made AS SELECT {v} AS v FROM {f} f; TABLE made", 1),
    "whole row into a table": (
        "CREATE TABLE made AS SELECT {v} AS v, to_json(f) AS j FROM {f} f; SELECT v FROM made",
        1,
    ),
    "insert": ("CREATE TABLE made (v text); INSERT INTO made SELECT {v} FROM {f} f; TABLE made", 1),
    "view": ("CREATE VIEW made AS SELECT {v} AS v FROM {f} f; SELECT v FROM made, dim", 2),
}
# A call of doctor starts a framework, so it gets the positions that Greenplum plans differently.
FEW = ["left join", "whole row into a table"]


@pytest.fixture(scope="module")
def prepared(dsn, iris):
    with Database(dsn) as db:
        db.run("CREATE TABLE dim AS SELECT generate_series(1, 2) AS k; ANALYZE dim")
        db.run(
            "CREATE FUNCTION counts(madgpu.batches) RETURNS TABLE (n int) LANGUAGE plpython3u"
            " AS $$return {'n': batches.num_rows}$$"
        )
        db.tune("placed", iris, "species", {"batch_size": [50]}, features="pl", epochs=2)
        db.fit("counted_model", iris, "species", epochs=1, hidden_units=[])
        network = '{"class_name": "Sequential", "config": {"layers": [{"class_name": "Dense",'
        network += ' "config": {"units": 1, "batch_input_shape": [null, 1]}}]}}'
        db.run(
            f"CREATE TABLE tiny_madlib AS SELECT %s::bytea AS model_weights, '{network}'::json"
            " AS model_arch",
            bytes(8),
        )
        db.run(
            "CREATE TABLE tiny_madlib_summary AS SELECT 'pl'::text AS independent_varname,"
            " 'pw'::text AS dependent_varname, 'real'::text AS dependent_vartype,"
            " 1 AS normalizing_const, $$loss='mse'$$::text AS compile_params"
        )
        submission = db.value("SELECT madgpu.submit('SELECT 1')")
        db.call("cancel", submission)
        yield db, db.export("placed"), submission


@pytest.fixture(params=["off", "on"])
def planned(request, prepared):
    db = prepared[0]
    if not db.greenplum and request.param == "on":
        pytest.skip("needs ORCA")
    eventually(db.recovered)
    if db.greenplum:
        db.run(f"SET optimizer = {request.param}")
    return db


@pytest.fixture
def call(planned, configure, hold_gpus, name):
    """The call of this name. A drain finds a job on its GPU, and the timeline has a drain."""
    needs_drain = name in ("drain", "gpu_timeline")
    configure(simulated_gpus=int(needs_drain or name in ("gpus", "reserve")))
    text = RELATIONS[name][0] if name in RELATIONS else SCALARS[name]
    if not (needs_drain or name == "undrain"):
        yield text
        return
    host = planned.value("SELECT min(hostname) FROM madgpu.hosts")
    release = hold_gpus()
    planned.call("drain", host)
    yield text.replace("{host}", host)
    planned.call("undrain", host)
    release()


def values(db, sql):
    """Those of the last statement that are not NULL, sorted."""
    cursor = db.connection.execute(sql)
    while cursor.nextset():
        pass
    return sorted(row[0] for row in cursor if row[0] is not None)


def test_every_public_name_is_covered(db):
    public = db.column(
        "SELECT proname FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace"
        " WHERE nspname = 'madgpu' AND proname !~ '^_'"
        " UNION SELECT viewname FROM pg_views WHERE schemaname = 'madgpu' AND viewname !~ '^_'"
    )
    assert sorted(public) == sorted([*RELATIONS, *SCALARS, *EXPRESSIONS])


@pytest.mark.parametrize("name", RELATIONS)
def test_a_relation_gives_its_rows_anywhere(planned, call, name):
    db, column = planned, RELATIONS[name][1]
    names = {"f": f"madgpu.{call}", "v": f"f.{column}::text", "pid": db.pid}
    expected = values(db, POSITIONS["alone"][0].format(**names))
    assert expected or name == "jobs"
    for position in FEW if name == "doctor" else POSITIONS:
        sql, times = POSITIONS[position]
        with db.connection.transaction(force_rollback=True):
            epochs = len(db.call("history", "counted_model"))
            assert values(db, sql.format(**names)) == sorted(expected * times), position
            assert len(db.call("history", "counted_model")) == epochs + (name == "fit"), position


@pytest.mark.parametrize("name", [name for name, (call, _) in RELATIONS.items() if "(" in call])
def test_a_functions_rows_can_be_numbered(planned, call, name):
    """ORCA crashes on this if it accepts a function that has OUT parameters."""
    with planned.connection.transaction(force_rollback=True):
        sql = f"SELECT ordinality FROM madgpu.{call} WITH ORDINALITY"
        numbers = planned.column(sql)
    assert numbers and numbers == list(range(1, len(numbers) + 1))


def test_no_function_with_out_parameters_crashes_when_numbered(planned):
    """Members can call the internal functions too. An error will do."""
    for name, types in planned.run(
        "SELECT proname, ARRAY(SELECT unnest(proargtypes)::regtype::text) FROM pg_proc p"
        " JOIN pg_namespace n ON n.oid = pronamespace"
        " WHERE nspname = 'madgpu' AND proname ~ '^_' AND proargmodes IS NOT NULL"
    ).fetchall():
        nulls = ", ".join(f"NULL::{each.replace('anyelement', 'dim')}" for each in types)
        with contextlib.suppress(psycopg.Error):
            planned.run(f"SELECT * FROM madgpu.{name}({nulls}) WITH ORDINALITY")
        assert planned.value("SELECT pg_backend_pid()") == planned.pid, name


def test_a_plan_takes_its_clusters_from_a_table(planned):
    db = planned
    with db.connection.transaction(force_rollback=True):
        db.run(f"CREATE TABLE clusters AS SELECT k, '{CLUSTER}'::jsonb AS c FROM dim")
        numbered = (
            "SELECT k, device, ordinality FROM clusters, madgpu.plan_devices(c) WITH ORDINALITY"
        )
        assert sorted(db.run(numbered)) == [(1, "cpu", 1), (2, "cpu", 1)]
        assert db.column("SELECT (madgpu.plan_devices(c)).device FROM clusters") == ["cpu"] * 2
        assert db.row(f"SELECT * FROM madgpu.plan_devices('{CLUSTER}') WITH ORDINALITY")[
            "ordinality"
        ]


@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_gives_its_value_or_a_clear_error(planned, prepared, call, name):
    db = planned
    call = call.replace("{file}", "\\x" + prepared[1].hex())
    call = call.replace("{submission}", str(prepared[2]))
    # A Keras file holds its time of making, and an ONNX file has names that are numbered anew.
    value = {
        "export_model": "length(f.r)",
        "export_onnx": "(length(f.r) > 9999)",
        "submit": "(f.r > 0)",
    }.get(name, "f.r")
    is_void = name.startswith(("configure", "undrain"))
    result = f"'done'::text FROM madgpu.{call} OFFSET 0" if is_void else None
    names = {"f": f"(SELECT {result or f'madgpu.{call}'})", "v": f"{value}::text", "pid": db.pid}

    def run(sql):
        with db.connection.transaction(force_rollback=True):
            return values(db, sql.replace("{f} f", "{f} f(r)").format(**names))

    expected = run(POSITIONS["alone"][0])
    assert len(expected) == 1
    for position, (sql, times) in POSITIONS.items():
        try:
            assert run(sql) == expected * times, position
        except psycopg.errors.FeatureNotSupported as error:
            assert db.greenplum and "in a statement of its own" in str(error), position
    assert run(POSITIONS["alone"][0]) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT epoch::text FROM named, madgpu.history(name)",
        "SELECT (madgpu.history(name)).epoch::text FROM named",
        "SELECT unnest(ARRAY(SELECT epoch::text FROM madgpu.history(name))) FROM named",
    ],
)
def test_an_argument_from_a_table(planned, sql):
    db = planned
    try:
        with db.connection.transaction(force_rollback=True):
            db.run("CREATE TABLE named AS SELECT 'placed'::text AS name")
            assert values(db, sql) == ["1", "2"]
    except psycopg.errors.FeatureNotSupported:
        assert db.greenplum
    assert len(db.call("history", "placed")) == 2


def test_plan_devices_takes_its_cluster_from_a_table(planned):
    db = planned
    with db.connection.transaction(force_rollback=True):
        db.run(f"CREATE TABLE described AS SELECT k, '{CLUSTER}'::jsonb AS cluster FROM dim")
        assert (
            values(db, "SELECT (madgpu.plan_devices(cluster)).device FROM described") == ["cpu"] * 2
        )
