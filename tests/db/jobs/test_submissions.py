"""submit, wait, cancel and the runner."""

import json
import signal
import subprocess
import sys
from decimal import Decimal

import psycopg
import pytest

from tests.helpers.background import FOR_EVER, Submitted, statement
from tests.helpers.database import eventually


def runner_check(db):
    (check,) = (row for row in db.call("doctor") if row["check_name"] == "runner")
    return check


def test_a_fit_outlives_its_connection(db, connect, iris, runner):
    own = connect()
    own.run("CREATE SCHEMA outliving; SET search_path = outliving, public")
    job = Submitted(own, statement("fit", "outlived", iris, "species", epochs=3))
    assert not own.said("no runner")
    own.connection.close()
    job.db = db
    (result,) = job.finishes()
    assert (result["model"], result["epochs"], result["rows"]) == ("outlived", 3, 150)
    assert len(db.call("history", "outliving.outlived")) == 3
    assert (job["attempts"], job["epoch"], job["epochs"], job["error"]) == (1, 3, 3, None)
    assert job["submitted_at"] <= job["started_at"] < job["finished_at"]
    assert job.cancel() is False and job["state"] == "done"


def test_without_a_runner_it_waits_and_says_so(db, start_runner):
    assert runner_check(db)["ok"] is True
    job = Submitted(db, "SELECT 1 AS one;")
    assert "madgpu runner" in db.said("no runner")[0]
    assert db.value("SELECT madgpu.wait(%s, 0.1)", job.id) == "queued"
    check = runner_check(db)
    assert check["ok"] is False and "madgpu runner" in check["hint"]
    start_runner()
    assert job.finishes() == [{"one": 1}]


def test_it_is_transactional(db, connect, runner, table):
    table("marks", "(n int)")
    own = connect()
    with own.connection.transaction(force_rollback=True):
        lost = Submitted(own, "INSERT INTO marks VALUES (1)")
    with own.connection.transaction():
        kept = Submitted(own, "INSERT INTO marks VALUES (2)")
        # Another's runs meanwhile, so the open transaction holds up nobody.
        Submitted(db, "INSERT INTO marks VALUES (3)").finishes()
        assert db.column("SELECT n FROM marks") == [3]
        with pytest.raises(psycopg.Error, match="commit"), own.connection.transaction():
            kept.wait()
    assert kept.finishes() == []
    assert db.column("SELECT n FROM marks ORDER BY 1") == [2, 3]
    with pytest.raises(psycopg.Error, match="there is no submission"):
        lost.wait()


def test_each_effect_commits_once_among_runners_that_are_killed(db, start_runner, table):
    table("effects", "(n int)")
    runners = [start_runner(), start_runner()]
    insert = "INSERT INTO effects SELECT {} FROM pg_sleep(0.6)"
    jobs = [Submitted(db, insert.format(n), retries=9) for n in range(12)]
    for job in jobs[1], jobs[5], jobs[9]:
        eventually(lambda job=job: job["state"] != "queued")
        runners.pop(0).end(signal.SIGKILL)
        runners.append(start_runner())
    assert [job.wait() for job in jobs] == ["done"] * 12
    assert db.column("SELECT n FROM effects ORDER BY 1") == list(range(12))
    assert max(job["attempts"] for job in jobs) > 1


def test_a_runner_that_is_stopped_costs_no_retry(db, start_runner):
    first, job = start_runner(), Submitted(db, "SELECT pg_sleep(600)", retries=0)
    eventually(lambda: job["pid"])
    first.end()
    eventually(lambda: job["state"] == "queued")
    start_runner()
    eventually(lambda: job["pid"])
    job.terminate()
    assert (job.wait(), job["attempts"]) == ("failed", 2)
    assert "administrator command" in job["error"] and "retries is 0" in job["error"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (statement("fit", "mistaken", "flowers", "specis"), 'did you mean "species"'),
        ("SELEC 1", "syntax error"),
        ("SELECT 1; SELECT 2", "multiple commands"),
        ("COPY (SELECT 1) TO STDOUT", "COPY"),
    ],
)
def test_a_mistake_is_not_tried_again(db, iris, runner, text, cause):
    job = Submitted(db, text)
    assert (job.wait(), job["attempts"]) == ("failed", 1)
    assert cause in job["error"]


def test_any_value_can_be_a_result(db, runner):
    values = "'NaN'::float8 AS a, 'infinity'::date AS b, 1.5 AS c, ARRAY['100%', '%s'] AS d"
    result = Submitted(db, f"SELECT {values}").finishes()
    assert result == [{"a": "NaN", "b": "infinity", "c": 1.5, "d": ["100%", "%s"]}]
    large = Submitted(db, "SELECT repeat('x', 1000000) FROM generate_series(1, 20)")
    assert large.wait() == "done" and large.said("first 16 rows")


def test_a_result_is_exact_and_has_every_column(db, runner):
    job = Submitted(
        db,
        "SELECT sum(9007199254740993::bigint) AS total, 12345678901234567890.12 AS amount,"
        " count(*), count(NULL), 7 AS count_2, 1 / 3::float8 AS third, 1234567.9::real AS single,"
        " 0.1::real AS tenth, ARRAY[1e-30, NULL, 'NaN'] AS numbers, numrange(1.10, 2) AS span,"
        """ '{"n": 0.12345678901234567890}'::jsonb AS document, '1 day'::interval AS gap""",
    )
    job.finishes()
    text = db.value("SELECT result::text FROM madgpu.submissions WHERE id = %s", job.id)
    assert json.loads(text, parse_float=Decimal) == [
        {
            "total": 9007199254740993,
            "amount": Decimal("12345678901234567890.12"),
            "count": 1,
            "count_3": 0,
            "count_2": 7,
            "third": Decimal(repr(1 / 3)),
            "single": Decimal("1234567.9"),
            "tenth": Decimal("0.1"),
            "numbers": [Decimal("1e-30"), None, "NaN"],
            "span": "[1.10,2)",
            "document": {"n": Decimal("0.12345678901234567890")},
            "gap": "1 day",
        }
    ]


def test_a_statement_has_its_callers_settings(db, connect, runner, table):
    table("timed_sales", "AS SELECT timestamptz '2024-06-01 20:00Z' AS at")
    own = connect()
    own.run(
        "SET TimeZone = 'Pacific/Auckland'; SET DateStyle = 'SQL, DMY'; SET app.tenant = 'é''s';"
        " SET IntervalStyle = iso_8601; SET bytea_output = escape; SET array_nulls = off;"
        " SET standard_conforming_strings = off; SET default_text_search_config = german;"
        " SET transform_null_equals = on; SET statement_timeout = '1h'; SET work_mem = '5MB'"
    )
    query = (
        "SELECT at::date::text AS day, '01/02/2024'::date::text AS read, 'a\\tb' AS escaped,"
        " interval '1 day'::text AS gap, 'abc'::bytea::text AS bytes, at = NULL AS is_null,"
        " ('{NULL}'::text[])[1] AS element, to_tsvector('Häuser')::text AS stem,"
        " (SELECT current_setting('app.tenant')) AS tenant, current_setting('work_mem') AS memory"
        " FROM timed_sales"
    )
    here, job = own.rows(query), Submitted(own, query)
    timeout = Submitted(own, "SELECT current_setting('statement_timeout') AS timeout")
    job.db = timeout.db = db
    assert job.finishes() == here and here[0]["day"] == "02/06/2024"
    assert timeout.finishes() == [{"timeout": "0"}]


def test_a_temporary_table_is_not_swapped_for_the_one_that_it_hides(connect, iris, runner):
    own = connect()
    own.run(f"CREATE TEMPORARY TABLE {iris} AS SELECT 1 AS n")
    with pytest.raises(psycopg.Error, match="is a temporary table here"):
        Submitted(own, statement("fit", "hidden", iris, "species"))
    assert Submitted(own, f"SELECT count(*) FROM public.{iris}").finishes() == [{"count": 150}]


def test_a_cancel_frees_the_gpu_and_stores_nothing(db, iris, configure, runner):
    configure(simulated_gpus=1)
    job = Submitted(db, statement("fit", "never", iris, "species", device="gpu", **FOR_EVER))
    job.reaches(2)
    with db.connection.transaction(force_rollback=True):
        assert job.cancel() is True
    job.reaches(job["epoch"] + 1)
    assert (job.cancel(), job.cancel(), job.wait()) == (True, False, "cancelled")
    eventually(lambda: db.value("SELECT sum(load) FROM madgpu.gpus") == 0, 10)
    assert not db.exists("never") and db.value("SELECT madgpu.cancel(-1)") is False


def test_a_statement_that_ignores_a_cancel_is_terminated(db, runner):
    sleep = "BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END"
    job = Submitted(db, f"DO 'BEGIN LOOP {sleep}; END LOOP; END'")
    pid = eventually(lambda: job["pid"])
    assert job.cancel()
    eventually(lambda: not db.rows("SELECT 1 FROM pg_stat_activity WHERE pid = %s", pid))


def test_old_submissions_expire(db, start_runner):
    old, recent = Submitted(db, "SELECT 1"), Submitted(db, "SELECT 2")
    assert old.cancel() and recent.cancel()
    db.run("UPDATE madgpu._outcomes SET finished_at = '2001-01-01' WHERE id = %s", old.id)
    start_runner()
    eventually(lambda: not db.rows("SELECT 1 FROM madgpu.submissions WHERE id = %s", old.id))
    assert recent["state"] == "cancelled"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("submit(' ; ')", "statement is empty"),
        ("""submit('SELECT 1', '{"retry": 1}')""", "choose from retries"),
        ("""submit('SELECT 1', '{"retries": -1}')""", "from 0 to 100"),
        ("""submit('SELECT 1', '{"priority": 1}')""", "configure_role"),
        ("wait(1, 'NaN')", "0 or more"),
        ("""configure_role('nobody at all', '{"priority": 1}')""", "there is no role"),
        ("""configure_role('*', '{"max_gpu": 1}')""", 'did you mean "max_gpus"'),
    ],
)
def test_bad_arguments(db, call, message):
    with pytest.raises(psycopg.Error, match=message):
        db.run(f"SELECT madgpu.{call}")


def test_a_statement_has_its_submitters_rights_and_no_more(db, runner, new_role, table):
    ann, admin = new_role(), db.value("SELECT current_user")
    table("not_for_ann", "AS SELECT 1 AS n")
    ann.run(
        "CREATE FUNCTION after(command text) RETURNS text LANGUAGE plpgsql AS"
        " 'BEGIN EXECUTE command; RETURN current_user; END'"
    )
    for command in ("RESET ROLE", "RESET SESSION AUTHORIZATION", "RESET ALL"):
        assert Submitted(ann, f"SELECT after('{command}')").finishes() == [{"after": ann.role}]
    for text in (
        f"SELECT after('SET ROLE {admin}')",
        f"SELECT after('SET SESSION AUTHORIZATION {admin}')",
        "SELECT after('RESET ROLE'), after('SELECT * FROM not_for_ann')",
    ):
        job = Submitted(ann, text)
        assert job.wait() == "failed" and "permission denied" in job["error"]


def test_other_roles_see_only_that_it_exists(db, runner, new_role):
    ann, bob = new_role(), new_role()
    done, endless = (Submitted(ann, f"SELECT 'secret', pg_sleep({n})") for n in (0, 600))
    done.finishes()
    eventually(lambda: endless["state"] == "running")
    both = "madgpu.submissions JOIN madgpu.submission_details USING (id)"
    seen = bob.rows(f"SELECT * FROM {both} WHERE username = %s ORDER BY id", ann.role)
    assert [row["state"] for row in seen] == ["done", "running"] and "secret" not in str(seen)
    assert not bob.rows("SELECT * FROM madgpu.submissions WHERE statement LIKE '%secret%'")
    ann_id = seen[0]["role_id"]
    for refused in (
        f"SELECT madgpu.cancel({endless.id})",
        f"SELECT madgpu._conclude({endless.id}, {ann_id}, 'cancelled', NULL)",
        f"SELECT madgpu._enqueue({ann_id}, 'SELECT 1', '', 0, 0)",
        "SELECT statement FROM madgpu._submissions",
        "SELECT result FROM madgpu._outcomes",
        "SELECT notices FROM madgpu._progress",
        "UPDATE madgpu._submissions SET statement = ''",
        "SELECT madgpu._sweep('{}')",
        "SELECT madgpu.configure_role('*', '{}')",
        "DELETE FROM madgpu.role_settings",
    ):
        with pytest.raises((psycopg.errors.InsufficientPrivilege, psycopg.errors.CheckViolation)):
            bob.run(refused)
    own_id = bob.value("SELECT oid FROM pg_roles WHERE rolname = current_user")
    bob.run(f"SELECT madgpu._conclude({endless.id}, {own_id}, 'cancelled', NULL)")
    assert endless["state"] == "running" and endless.cancel()


def test_a_role_must_be_able_to_log_in(db, start_runner, new_role):
    ann = new_role()
    command = [sys.executable, "-m", "madgpu", "runner", "--dsn", ann.dsn]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1 and "must connect as a superuser" in refused.stderr
    job = Submitted(ann, "SELECT 1")
    db.run(f"ALTER ROLE {ann.role} NOLOGIN")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="cannot log in"):
        Submitted(ann, "SELECT 1")
    start_runner()
    job.db = db
    assert job.wait() == "failed" and "log in" in job["error"]
