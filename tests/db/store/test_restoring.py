"""A dump restores whole, with the objects that score rows."""

import subprocess
import uuid

import psycopg
import pytest

from tests.helpers.database import Database

ROW = "json_build_object('a', a)"
# A dump lists objects by name, so these come both before the models and after them.
OBJECTS = f"""
CREATE VIEW a_view AS SELECT id, madgpu.predict_class('m', t) FROM t;
CREATE MATERIALIZED VIEW a_bare AS SELECT id, madgpu.predict_probability('m', t, 'true') FROM t;
CREATE MATERIALIZED VIEW z_named AS SELECT id, madgpu.predict_vector('public.m', t) FROM t;
CREATE MATERIALIZED VIEW a_stacked AS SELECT * FROM a_view WHERE predict_class = 'true';
CREATE MATERIALIZED VIEW a_constant AS SELECT 1 AS id, madgpu.predict_class('m', '{{"a": 3}}');
CREATE MATERIALIZED VIEW a_history AS SELECT epoch, loss FROM madgpu.history('m');
CREATE MATERIALIZED VIEW a_report AS SELECT rows FROM madgpu.evaluate('m', 't');

CREATE TABLE a_checked (
    id int, a int, guess text DEFAULT madgpu.predict_class('m', '{{"a": 3}}'), risk float8,
    CHECK (madgpu.predict_probability('public.m', {ROW}, 'true') >= 0),
    CONSTRAINT answered CHECK (madgpu.predict_class('m', {ROW}) IS NOT NULL)
);
COMMENT ON CONSTRAINT answered ON a_checked IS 'It''s kept.';
CREATE FUNCTION score() RETURNS trigger STABLE LANGUAGE plpgsql AS
$$ BEGIN NEW.risk := madgpu.predict_probability('m', NEW, 'true'); RETURN NEW; END $$;
CREATE TRIGGER score BEFORE INSERT ON a_checked FOR EACH ROW EXECUTE PROCEDURE score();
INSERT INTO a_checked (id, a) SELECT id, a FROM t;
CREATE TABLE a_child () INHERITS (a_checked);
INSERT INTO a_child (id, a) VALUES (1000, 1);
CREATE TABLE a_twin (LIKE a_checked INCLUDING CONSTRAINTS) INHERITS (a_checked);
INSERT INTO a_twin (id, a) VALUES (1001, 1);

CREATE FUNCTION guess(a int) RETURNS text STABLE LANGUAGE plpgsql AS
$$ BEGIN RETURN madgpu.predict_class('public.m', {ROW}); END $$;
CREATE FUNCTION has_guess(a int) RETURNS bool STABLE LANGUAGE sql AS
'SELECT public.guess(a) IS NOT NULL';
CREATE DOMAIN scorable AS int CHECK (madgpu.predict_class('m', json_build_object('a', VALUE)) > '');
CREATE TABLE a_wrapped (id int, a int, b scorable, CHECK (id > 0));
INSERT INTO a_wrapped SELECT id, a, a FROM t;
ALTER TABLE a_wrapped ADD CHECK (has_guess(a));

SET search_path = elsewhere, public;
CREATE MATERIALIZED VIEW elsewhere.own AS SELECT id, madgpu.predict_value('m', t) FROM t;
CREATE MATERIALIZED VIEW public.a_far AS SELECT id, madgpu.predict_value('only_there', t) FROM t;
RESET search_path;
"""
PARTITIONED = {
    False: f"""
        CREATE TABLE a_parted (id int, a int CHECK (madgpu.predict_class('m', {ROW}) NOTNULL))
        PARTITION BY RANGE (id);
        CREATE TABLE a_part PARTITION OF a_parted FOR VALUES FROM (0) TO (999)""",
    True: f"""
        CREATE TABLE a_parted (id int, a int CHECK (madgpu.predict_class('m', {ROW}) NOTNULL))
        DISTRIBUTED BY (id) PARTITION BY RANGE (id) (START (0) END (1000) EVERY (500))""",
}
RELATIONS = """
SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname IN ('public', 'elsewhere') AND relkind IN ('r', 'p', 'v', 'm')
"""
CONSTRAINTS = """
SELECT conrelid::regclass::text, conname, pg_get_constraintdef(c.oid), obj_description(c.oid)
FROM pg_constraint c JOIN pg_namespace n ON n.oid = connamespace WHERE nspname = 'public'
AND conrelid::regclass::text !~ '_prt_'
"""


def contents(db):
    rows = {
        name: sorted(db.column(f"SELECT r::text FROM {name} r")) for name in db.column(RELATIONS)
    }
    return rows, sorted(db.run(CONSTRAINTS).fetchall(), key=str)


@pytest.fixture(scope="module")
def original(scratch_database):
    with scratch_database() as dsn, Database(dsn) as db:
        db.run("CREATE EXTENSION madgpu; CREATE SCHEMA elsewhere")
        db.run(
            "CREATE TABLE t AS SELECT i AS id, i % 40 AS a, i % 40 < 15 AS y, i / 7.0 AS z"
            " FROM generate_series(1, 60) i"
        )
        db.fit("m", "t", "y", features="a", epochs=1)
        db.fit("elsewhere.m", "t", "z", features="a", epochs=1)
        db.run("CREATE TABLE elsewhere.only_there (LIKE m)" + db.distributed("REPLICATED"))
        db.run("INSERT INTO elsewhere.only_there TABLE elsewhere.m")
        db.run(OBJECTS)
        db.run(PARTITIONED[db.greenplum])
        db.run("INSERT INTO a_parted SELECT id, a FROM t")
        yield db


@pytest.mark.parametrize(
    ("dumping", "restoring"),
    [
        ([], ["psql", "--set=ON_ERROR_STOP=1", "--quiet", "--file"]),
        (["--inserts"], ["psql", "--set=ON_ERROR_STOP=1", "--single-transaction", "--file"]),
        (["--format=custom"], ["pg_restore", "--exit-on-error", "--jobs=2", "--verbose"]),
    ],
    ids=["plain", "inserts", "parallel"],
)
def test_a_dump_restores_whole(original, programs, scratch_database, tmp_path, dumping, restoring):
    dump = tmp_path / "dump"
    subprocess.run([programs / "pg_dump", *dumping, "--file", dump, original.dsn], check=True)
    with scratch_database() as dsn:
        command = [programs / restoring[0], "--dbname", dsn, *restoring[1:], dump]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "several schemas have, and elsewhere.m is used" in done.stderr
        with Database(dsn) as restored:
            rows, constraints = contents(restored)
            rows_before, constraints_before = contents(original)
            if original.greenplum and "--inserts" in dumping:
                # Greenplum 6's pg_dump writes no INSERT for any partitioned table.
                assert "INSERT INTO public.a_parted" not in dump.read_text()
                rows_before.update({name: [] for name in rows_before if "a_parted" in name})
            assert rows == rows_before
            assert constraints == constraints_before
            assert len(rows["a_checked"]) == 62 and len(rows["a_bare"]) == 60
            for table in ("a_checked", "a_child", "a_parted"):
                with pytest.raises(psycopg.errors.CheckViolation):
                    restored.run(f"INSERT INTO {table} (id, a) VALUES (7, NULL)")


@pytest.mark.parametrize("model", ["m", "public.m", "unloaded", "public.unloaded"])
def test_a_restores_rows_pass_a_constraint_that_is_there_already(original, model):
    """A parallel restore can add a parent's constraint before it loads the child."""
    db, check = original, f"madgpu.predict_probability('{model}', {ROW}, 'true') >= 0"

    def load():
        with db.connection.cursor().copy("COPY public.checked_early (a) FROM stdin;") as copy:
            copy.write_row([1])

    with db.connection.transaction(force_rollback=True):
        db.run("CREATE TABLE unloaded (LIKE m)" + db.distributed("REPLICATED"))
        db.run(f"CREATE TABLE checked_early (a int CHECK ({check}))")
        db.run("SET LOCAL search_path = ''; SET LOCAL check_function_bodies = off")
        load()
        assert db.column("TABLE public.checked_early") == [1]
        db.run("SET LOCAL check_function_bodies = on")
        if model != "public.m":
            with pytest.raises(psycopg.Error, match=r"does not exist|is empty|cannot read model"):
                load()


def test_a_parallel_restore_loads_a_small_model_before_a_large_tables_constraint(
    postgresql, programs, scratch_database, tmp_path
):
    """pg_restore goes by size, so here it would load the model last."""
    padded = "SELECT i % 40, md5(i::text) FROM generate_series(1, {}) i".format
    with scratch_database() as dsn, Database(dsn) as db:
        db.run("CREATE EXTENSION madgpu; CREATE TABLE parent (a int, padding text)")
        db.run("CREATE TABLE t AS SELECT i AS a, i < 15 AS y FROM generate_series(1, 40) i")
        db.fit("m", "t", "y", epochs=1)
        for name in "abcdef":
            db.run(f"CREATE TABLE {name} () INHERITS (parent); INSERT INTO {name} {padded(30_000)}")
        db.run(f"INSERT INTO parent {padded(40_000)}")
        db.run(f"ALTER TABLE parent ADD CHECK (madgpu.predict_class('m', {ROW}) NOTNULL) NOT VALID")
        subprocess.run([programs / "pg_dump", "-Fc", "-f", tmp_path / "dump", dsn], check=True)
    with scratch_database() as dsn:
        command = [programs / "pg_restore", "--jobs=2", "--dbname", dsn, tmp_path / "dump"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        with Database(dsn) as restored:
            assert restored.value("SELECT count(*) FROM parent") == 220_000


def test_only_constraints_that_score_are_marked(original):
    marked = {row[1]: row[2].endswith("NOT VALID") for row in original.run(CONSTRAINTS)}
    assert marked["answered"] and marked["a_wrapped_a_check"] and not marked["a_wrapped_id_check"]
    assert "It's kept." in [row[3] for row in original.run(CONSTRAINTS)]
    original.notices.clear()
    with original.connection.transaction(force_rollback=True):
        original.run("SET LOCAL standard_conforming_strings = off")
        original.run("CREATE TABLE unrelated (n int)")
        assert not original.said("NOT VALID")
        original.run("ALTER TABLE unrelated ADD CHECK (has_guess(n))")
        assert original.said("NOT VALID") and not original.said("nonstandard")
    with pytest.raises(psycopg.errors.CheckViolation):
        original.run(f"ALTER TABLE t ADD CHECK (madgpu.predict_class('m', {ROW}) = 'neither')")


def test_a_role_that_is_no_member_can_still_make_tables(original):
    stranger = f"madgpu_test_{uuid.uuid4().hex[:8]}"
    original.run(f"CREATE ROLE {stranger}")
    with original.connection.transaction(force_rollback=True):
        original.run(f"SET LOCAL ROLE {stranger}")
        original.run("CREATE TEMPORARY TABLE theirs (n int CHECK (n > 0))")
        assert original.exists("theirs")
    original.run(f"DROP ROLE {stranger}")


def test_nobody_elses_statement_reads_a_roles_constraint_again(db, new_role):
    """That could run the code of the constraint's author with the other role's rights."""
    own = new_role()
    function = "CREATE OR REPLACE FUNCTION passes(a int) RETURNS bool LANGUAGE sql AS $$SELECT {}$$"
    own.run(function.format("true"))
    own.run("CREATE TABLE guarded (a int CONSTRAINT earlier CHECK (passes(a)))")
    own.run(function.format(f"madgpu.predict_class('m', {ROW}) > ''"))
    valid = f"SELECT conname FROM pg_constraint WHERE conrelid = '{own.role}.guarded'::regclass"
    valid += " AND convalidated"
    db.run("CREATE TABLE of_a_superuser (n int)")
    db.run(f"ALTER TABLE {own.role}.guarded ADD CONSTRAINT later CHECK ({own.role}.passes(a))")
    assert db.column(valid) == ["earlier"]
    own.run("CREATE TABLE another (n int)")
    assert db.column(valid) == []


def test_a_refresh_in_a_block_finds_the_model(original):
    refresh = "REFRESH MATERIALIZED VIEW public.a_bare"
    original.run(f"DO $$ BEGIN PERFORM set_config('search_path', '', true); {refresh}; END $$")
    assert original.value("SELECT count(predict_probability) FROM a_bare") == 60


def test_no_other_statement_looks_beyond_its_search_path(original):
    with pytest.raises(psycopg.errors.UndefinedTable), original.connection.transaction():
        original.run("SET LOCAL search_path = ''; SELECT * FROM public.a_view")


def test_a_name_that_could_mean_several_models_is_refused(original):
    db = original
    with db.connection.transaction(force_rollback=True):
        db.run("CREATE SCHEMA third; CREATE TABLE third.only_there AS TABLE m")
        with pytest.raises(psycopg.Error, match="several schemas"), db.connection.transaction():
            db.run("SET LOCAL search_path = ''; REFRESH MATERIALIZED VIEW public.a_far")


def test_a_view_without_data_needs_no_model_yet(original):
    db, view = original, "CREATE MATERIALIZED VIEW early AS SELECT id,"
    view += " madgpu.predict_class('absent', t) FROM t WITH NO DATA"
    with db.connection.transaction(force_rollback=True):
        db.run(view)
        with pytest.raises(psycopg.errors.UndefinedTable, match="absent"):
            db.run("REFRESH MATERIALIZED VIEW early")
    for query in (
        "SELECT madgpu.predict_class('absent', t) FROM t",
        "SELECT madgpu.predict_class('absent', '{}')",
    ):
        with pytest.raises(psycopg.errors.UndefinedTable, match="absent"):
            db.run(f"{view}; {query}")
