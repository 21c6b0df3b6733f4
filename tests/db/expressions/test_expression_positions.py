"""An expression in every position of a statement, and which version of a model it then sees."""

import json
import subprocess

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from madgpu.devserver import server
from madgpu.devserver.account import Account
from madgpu.devserver.layout import Layout
from madgpu.install.pg_config import PgConfig
from tests.helpers.database import Database, eventually

ROW = json.dumps({"pl": 1.5})
CALL = "madgpu.predict_value('live', {})"
ROWS = "petals s"
TRIGGER = """
CREATE TABLE made (id int, pl real, v float8);
CREATE FUNCTION fill() RETURNS trigger {} LANGUAGE plpgsql AS
$f$ BEGIN NEW.v := madgpu.predict_value('live', NEW); RETURN NEW; END $f$;
CREATE TRIGGER fill BEFORE INSERT ON made FOR EACH ROW EXECUTE PROCEDURE fill()
"""
# What is made once, and a statement that gives the prediction for pl = 1.5, once or more.
POSITIONS = {
    "constant": ("", "SELECT {one}"),
    "select": ("", "SELECT {v} FROM {t}"),
    "where": ("", "SELECT {v} FROM {t} WHERE {v} > -1e9"),
    "join": ("", "SELECT {v} FROM {t} JOIN petals o ON o.id + 1 = s.id AND {v} > o.pl - 1e9"),
    "outer join": ("", "SELECT max({v}) FROM petals o LEFT JOIN {t} ON s.id = 2 * o.id"),
    "above a sort": ("", "SELECT {v} FROM (SELECT * FROM petals ORDER BY id LIMIT 5) s"),
    "after an aggregate": ("", "SELECT {v} FROM (SELECT max(pl) AS pl FROM petals) s"),
    "order and group": ("", "SELECT {v} FROM {t} GROUP BY 1 ORDER BY 1"),
    "window": ("", "SELECT max({v}) OVER (ORDER BY id) FROM {t}"),
    "subquery": ("", "SELECT (SELECT max({v}) FROM {t}) FROM petals"),
    "cte": ("", "WITH c AS (SELECT {v} AS v FROM {t}) SELECT v FROM c"),
    "no table": ("", "SELECT {v} FROM (SELECT 1.5 AS pl FROM generate_series(1, 3)) s"),
    "beside a catalog": ("", "SELECT {v} FROM {t}, pg_am WHERE amname = 'btree'"),
    "cursor": ("", "CLOSE ALL; DECLARE c CURSOR FOR SELECT {v} FROM {t}; FETCH ALL FROM c"),
    "view": ("CREATE VIEW made AS SELECT {v} AS v FROM {t}", "TABLE made"),
    "create table as": (
        "",
        "DROP TABLE IF EXISTS made; CREATE TABLE made AS SELECT {v} AS v FROM {t}; TABLE made",
    ),
    "insert": (
        "CREATE TABLE made (v float8)",
        "DELETE FROM made; INSERT INTO made SELECT {v} FROM {t}; TABLE made",
    ),
    "insert values": (
        "CREATE TABLE made (v float8)",
        "DELETE FROM made; INSERT INTO made VALUES ({one}), ({one}); TABLE made",
    ),
    "update": (
        "CREATE TABLE made AS SELECT *, 0::float8 AS v FROM petals",
        "UPDATE made s SET v = {v}; SELECT v FROM made",
    ),
    "prepared": ("PREPARE p(int) AS SELECT {v} FROM {t} WHERE id > $1", "EXECUTE p(0)"),
    "prepared without parameters": ("PREPARE p AS SELECT {v} FROM {t}", "EXECUTE p"),
    "prepared name": (
        "PREPARE p(text, jsonb) AS SELECT madgpu.predict_value($1, $2) FROM petals",
        f"EXECUTE p('live', '{ROW}')",
    ),
    "function": (
        "CREATE FUNCTION f() RETURNS float8 LANGUAGE plpgsql AS"
        " $f$ BEGIN RETURN (SELECT max({v}) FROM {t}); END $f$",
        "SELECT f()",
    ),
    "function of a row": (
        "CREATE FUNCTION f(s petals) RETURNS float8 LANGUAGE plpgsql AS"
        " $f$ BEGIN RETURN {v}; END $f$",
        "SELECT f(s) FROM {t}",
    ),
    "name by row": ("", "SELECT madgpu.predict_value(name, s) FROM {t}"),
    "name by subquery": (
        "",
        "SELECT madgpu.predict_value((SELECT max(name) FROM petals), s) FROM {t}",
    ),
    **{
        f"{kind} trigger": (
            TRIGGER.format(kind),
            "DELETE FROM made; INSERT INTO made SELECT id, pl FROM petals; SELECT v FROM made",
        )
        for kind in ("stable", "volatile")
    },
}
INPUTS = {"row": "s", "json": "json_build_object('pl', s.pl)"}


@pytest.fixture(scope="module")
def versions(shared_db, iris):
    """The models version_0 and version_1, and what each predicts."""
    db = shared_db
    eventually(db.recovered)
    db.run(
        "CREATE TABLE petals AS SELECT i AS id, 1.5::real AS pl, 'live'::text AS name"
        f" FROM generate_series(1, 12) i{db.distributed('BY (id)')}; ANALYZE petals"
    )
    answers = []
    for number, label in enumerate(("pw", "sl")):
        db.fit(f"version_{number}", iris, label, features="pl", epochs=2)
        answers.append(db.predict(f"version_{number}", "petals")[0]["prediction"])
    assert abs(answers[0] - answers[1]) > 1
    return [pytest.approx(each, abs=1e-5) for each in answers]


@pytest.fixture
def live(db, versions):
    db.run(f"CREATE TABLE live AS TABLE version_0{db.distributed('REPLICATED')}")
    yield versions
    eventually(db.recovered)
    db.run("DROP TABLE IF EXISTS live, retired")


def promote(db, number):
    db.run(f"DELETE FROM live; INSERT INTO live TABLE version_{number}")


def distinct(db, sql):
    cursor = db.connection.execute(sql)
    while cursor.nextset():
        pass
    return list({row[0] for row in cursor})


def answers(db):
    return distinct(db, f"SELECT {CALL.format('s')} FROM {ROWS}")


@pytest.mark.parametrize("optimizer", ["off", "on"])
@pytest.mark.parametrize("given", INPUTS)
@pytest.mark.parametrize("position", POSITIONS)
def test_any_position_follows_the_model(db, live, position, given, optimizer):
    if optimizer == "on" and not db.greenplum:
        pytest.skip("needs ORCA")
    names = {"v": CALL.format(INPUTS[given]), "one": CALL.format(f"'{ROW}'"), "t": ROWS}
    setup, statement = POSITIONS[position]
    for name, text in names.items():
        setup, statement = (each.replace(f"{{{name}}}", text) for each in (setup, statement))
    db.run("DEALLOCATE ALL")
    with db.connection.transaction(force_rollback=True):
        db.run(f"SET {'optimizer' if db.greenplum else 'jit'} = {optimizer}; {setup}")
        # A plan is kept after five uses.
        for _ in range(7 if position.startswith(("prepared", "function")) else 1):
            assert distinct(db, statement) == [live[0]]
        with db.connection.transaction(force_rollback=True):
            promote(db, 1)
            assert distinct(db, statement) == [live[1]]
        assert distinct(db, statement) == [live[0]]


@pytest.mark.parametrize("optimizer", ["off", "on"])
def test_rows_are_scored_on_their_segments(greenplum, connect, live, optimizer):
    db = connect()
    db.run(f"SET optimizer = {optimizer}; ALTER TABLE live SET DISTRIBUTED BY (piece)")
    assert answers(db) == [live[0]]
    assert distinct(db, f"SELECT {CALL.format(INPUTS['json'])} FROM {ROWS}") == [live[0]]
    # The coordinator has read the model, but has opened no channel to a scorer.
    code = "installation(); models = GD['madgpu']._expressions._models.values()\n"
    assert not db.probe_coordinator(code + "result = [len(m._channels) for m in models]")[0]
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="SET DISTRIBUTED REPLICATED"):
        db.run(f"SELECT madgpu.predict_value(name, s) FROM {ROWS}")


def test_a_statement_with_parameters_outside_a_transaction_block(connect, live):
    """Greenplum evaluates the model's name while it binds them."""
    own, by_key = connect(), f"SELECT {CALL.format('s')} FROM {ROWS} WHERE id = {{}}"
    assert own.value(by_key.format("%s"), 1) == own.value(by_key.format(1))
    own.run("SELECT madgpu._pin_path(false)")
    assert own.value("SELECT count(*) FROM petals WHERE id = %s", 1) == 1


def test_only_a_small_model_is_replicated(greenplum, iris, iris_model):
    db = greenplum
    db.fit("spread_model", iris, "species", epochs=1, hidden_units=[1500, 1500])
    sql = "SELECT policytype FROM gp_distribution_policy WHERE localoid = %s::regclass"
    assert [db.value(sql, each) for each in (iris_model, "spread_model")] == ["r", "p"]
    assert db.value(f"SELECT count(madgpu.predict_class('spread_model', s)) FROM {iris} s") == 150
    db.run("DROP TABLE spread_model")


def test_a_snapshot_keeps_its_version(db, connect, live):
    reader = connect()
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    reader.run("TABLE petals")
    promote(db, 1)
    assert (answers(db), answers(reader)) == ([live[1]], [live[0]])
    reader.run("COMMIT; BEGIN READ ONLY")
    assert answers(reader) == [live[1]]
    promote(db, 0)
    assert answers(reader) == [live[0]]
    reader.run("COMMIT")


def test_a_block_sees_each_change_between_its_statements(db, live):
    one = CALL.format(f"'{ROW}'")
    db.run(
        f"""DO $do$ DECLARE seen float8[]; BEGIN
        seen := seen || {one};
        BEGIN
            DELETE FROM live; INSERT INTO live TABLE version_1;
            seen := seen || {one};
            RAISE division_by_zero;
        EXCEPTION WHEN division_by_zero THEN seen := seen || {one};
        END;
        RAISE NOTICE '%', to_json(seen);
        END $do$"""
    )
    assert json.loads(db.notices[-1]) == [live[0], live[1], live[0]]


def test_a_loop_sees_another_connections_change(db, connect, live):
    one, looping = CALL.format(f"'{ROW}'"), connect()
    loop = f"""DO $do$ DECLARE first float8 := {one}; BEGIN
        RAISE NOTICE 'begun';
        WHILE {one} = first LOOP END LOOP;
        END $do$"""
    ended = looping.later("run", loop)
    eventually(lambda: looping.said("begun") or ended.done())
    promote(db, 1)
    ended.result(30)


@pytest.mark.parametrize("position", ["select", "volatile trigger"])
def test_one_statement_uses_one_version(postgresql, connect, live, position):
    db, reader = postgresql, connect()
    gate = "pg_advisory_xact_lock_shared(CASE WHEN id = 6 THEN 14 ELSE 15 END)::text = ''"
    setup, statement = POSITIONS[position]
    statement = statement.format(v=CALL.format("s"), t=ROWS)
    statement = statement.replace(ROWS, "petals").replace("petals", f"{ROWS} WHERE {gate}")
    db.run("SELECT pg_advisory_lock(14)")
    try:
        reader.run(f"BEGIN; {setup}")
        found = reader._thread.submit(distinct, reader, statement)
        eventually(lambda: db.rows("SELECT 1 FROM pg_locks WHERE NOT granted") or found.done())
        promote(db, 1)
    finally:
        db.run("SELECT pg_advisory_unlock(14)")
    assert found.result(30) == [live[0]]
    assert distinct(reader, statement) == [live[1]]
    reader.run("ROLLBACK")


def test_a_renamed_dropped_or_edited_model_never_answers_from_a_cache(db, live):
    assert answers(db) == [live[0]]
    db.run("ALTER TABLE live RENAME TO retired")
    with pytest.raises(psycopg.errors.UndefinedTable):
        answers(db)
    db.run("CREATE TABLE live AS TABLE version_1")
    assert answers(db) == [live[1]]
    db.run("UPDATE live SET info = replace(info::text, '\"pl\"', '\"length\"')::json")
    with pytest.raises(psycopg.errors.UndefinedColumn, match='"length"'):
        answers(db)
    db.run("DELETE FROM live")
    with pytest.raises(psycopg.Error, match="is empty"):
        answers(db)
    db.run("DROP TABLE live")
    with pytest.raises(psycopg.errors.UndefinedTable):
        answers(db)


def test_the_search_path_chooses_the_model(db, live):
    with db.connection.transaction(force_rollback=True):
        db.run("CREATE SCHEMA other; CREATE TABLE other.live AS TABLE version_1")
        assert answers(db) == [live[0]]
        db.run("SET search_path = other, public")
        assert answers(db) == [live[1]]


def test_a_standby_scores(postgresql, private_server, live):
    if not private_server:
        pytest.skip("needs a server of its own")
    db, programs = postgresql, server.bin_directory(private_server.directory)
    account, data = Account.for_new_server(), private_server.directory.parent / "standby"
    account.make_private_directory(data)

    def run(program, *arguments):
        command = [program, "--pgdata", data, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **account.process_options())

    origin = PgConfig.read(Layout(private_server.directory).read_record().pg_config)
    run(
        origin.bin_dir / "pg_basebackup",
        "--dbname",
        db.dsn,
        "--write-recovery-conf",
        "--checkpoint=fast",
        "-N",
    )
    run(programs / "pg_ctl", "start", f"--options=-k {data} -h '' -p 5432", f"--log={data}/log")
    try:
        with Database(make_conninfo(db.dsn, host=str(data))) as standby:
            assert standby.value("SELECT pg_is_in_recovery()") and answers(standby) == [live[0]]
            promote(db, 1)
            eventually(lambda: answers(standby) == [live[1]])
    finally:
        run(programs / "pg_ctl", "stop", "--mode=immediate")
