"""Who may run what, and what a function that misbehaves costs."""

import json
import re

import psycopg
import pytest

from madgpu.common.version import VERSION
from tests.helpers.database import eventually
from tests.helpers.functions import apply, create, results

# Starts a child that inherits the lease, and a daemon that has left the worker's session.
LEAVES_CHILDREN = """
    import os, subprocess, time
    if not os.fork():
        time.sleep(600)
    subprocess.run("setsid sleep 600.25 > /dev/null &", shell=True, close_fds=False)
"""
SLEEPERS = (
    "result = [p for p in os.listdir('/proc') if read(p, 'cmdline') == 'sleep\\0' '600.25\\0']"
)


def is_clean(db):
    has_lease = db.value("SELECT sum(load) FROM madgpu.gpus")
    return not (
        has_lease or any(db.probe(SLEEPERS).values()) or db.rows("SELECT 1 FROM madgpu.jobs")
    )


def test_an_exception_gives_its_line_in_the_body(db, one_row):
    body = """
        def ratio(a, b):
            return a / b

        yield {"n": ratio(1, 0)}
    """
    with pytest.raises(psycopg.errors.ExternalRoutineException) as raised:
        results(db, "n int", body, one_row)
    expected = "raised ZeroDivisionError: division by zero\n  line 3: return a / b"
    assert raised.value.diag.message_primary.endswith(expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import no_such_package", "install it on every host"),
        ("plpy.execute('SELECT 1')", "a worker has no plpy.execute"),
        ("import sys; sys.exit(3)", "raised SystemExit: 3"),
        ("raise ValueError('a' + chr(0) + chr(0xD800) + 'b' * 10**6)", "raised ValueError: a"),
        ("import os; os._exit(7)", "exited with status 7"),
        ("import ctypes; ctypes.string_at(0)", "crashed (Segmentation fault)"),
    ],
)
def test_a_failure_costs_only_its_statement(db, configure, one_row, body, message):
    configure(simulated_gpus=1)
    backends = db.backend_pids()
    with pytest.raises(psycopg.Error, match=re.escape(message)):
        results(db, "n int", f"{LEAVES_CHILDREN}    {body}", one_row)
    eventually(lambda: is_clean(db), 5)
    assert db.backend_pids()[-1] == backends[-1] and not db.exists("applied")


def test_children_end_with_a_statement_that_succeeds(db, configure, one_row):
    configure(simulated_gpus=1)
    body = f"""{LEAVES_CHILDREN}
    if not (child := os.fork()):
        raise SystemExit(4)
    return {{"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}}
    """
    assert results(db, "status int", body, one_row) == [{"status": 4}]
    eventually(lambda: is_clean(db), 5)


@pytest.mark.parametrize("ending", ["pg_cancel_backend", "pg_terminate_backend"])
@pytest.mark.parametrize("loop", ["while True: print('x' * 999)", "sum(range(10**15))"])
def test_an_endless_loop_can_be_ended(db, connect, configure, one_row, loop, ending):
    configure(simulated_gpus=1)
    other = connect()
    job = other.later(
        "call", "apply", create(db, "n int", f"{LEAVES_CHILDREN}    {loop}"), one_row, "x"
    )
    eventually(lambda: any(db.probe(SLEEPERS).values()))
    db.run(f"SELECT {ending}({other.pid})")
    assert isinstance(job.exception(30), psycopg.OperationalError)
    eventually(lambda: is_clean(db), 5)


def test_memory_stays_bounded_when_one_side_outruns_the_other(db, configure, table):
    configure(cache_mb=16)
    source = table(
        "bulky",
        "AS SELECT id, repeat('x', 100000) AS filler FROM generate_series(1, 3000) id",
        "VIEW",
    )
    body = """
        import resource
        def peak_mb():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        for batch in batches:
            yield {"filler": batch["filler"], "peak": peak_mb()}
    """
    function = create(db, "filler text, peak int", body)
    apply(db, function, table("slim", "AS SELECT 'x'::text AS filler"))
    base = db.value("SELECT peak FROM applied")
    # One worker takes in 300 MB, and gives as much back.
    configure(cache_mb=16, simulated_gpus=1)
    assert apply(db, function, source, device="gpu", max_gpus=1) == 3000
    assert db.value("SELECT max(peak) FROM applied") - base < 200


@pytest.fixture
def marker_function(db):
    """A function that gives a row if a worker runs it, and fails if the server does."""
    return create(db, "n int", "return {'n': task.rank}")


def test_the_server_never_runs_the_body(db, marker_function):
    for argument in ("NULL", "''", "'\\x00'::bytea"):
        with pytest.raises(psycopg.errors.IntegrityError):
            db.rows(f"SELECT * FROM {marker_function}({argument})")
    db.run("CREATE TABLE no_batches (id int, b madgpu.batches)")
    db.run(f"ALTER FUNCTION {marker_function}(madgpu.batches) CALLED ON NULL INPUT")
    for query in (
        f"SELECT {marker_function}((SELECT b FROM no_batches))",
        f"SELECT {marker_function}(b) FROM (SELECT 1 AS id) t LEFT JOIN no_batches USING (id)",
    ):
        assert db.rows(query) == []


def test_a_member_needs_execute_and_cannot_create_a_function(
    db, one_row, marker_function, new_role
):
    member, signature = new_role(), f"{marker_function}(madgpu.batches)"
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        create(member, "n int", "pass")
    member.run(
        "CREATE FUNCTION own(madgpu.batches) RETURNS TABLE (n int) LANGUAGE sql AS 'SELECT 1'"
    )
    with pytest.raises(psycopg.errors.WrongObjectType):
        member.call("apply", "own", one_row, "refused")
    db.run(f"REVOKE EXECUTE ON FUNCTION {signature} FROM PUBLIC")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match=marker_function):
        member.call("apply", marker_function, one_row, "refused")
    db.run(f"GRANT EXECUTE ON FUNCTION {signature} TO {member.role}")
    assert member.call("apply", marker_function, one_row, "allowed") == [{"apply": 1}]


def test_a_member_reads_only_what_sql_lets_it(db, marker_function, new_role, table):
    member = new_role()
    source = table("salaries", "AS SELECT 1 AS id, 9 AS salary")
    db.run(f"GRANT SELECT (id) ON salaries TO {member.role}")
    for arguments in ([{}, None, {}], [{}, "salary", {"columns": ["id"]}]):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            member.call("apply", marker_function, source, "refused", *arguments)
    assert member.call("apply", marker_function, source, "allowed", {}, None, {"columns": ["id"]})


def test_hand_made_calls_bring_no_code_to_a_worker(db, marker_function, new_role):
    member = new_role()
    where = "FROM gp_dist_random('gp_id')" if db.greenplum else ""
    definition = {"name": "f", "body": "pass", "parameters": ["batches"], "address": None}
    everyone = {str(worker): {} for worker in range(-1, 9)}
    request = {"version": VERSION, "secret": "s", "op": "define_function", "to": everyone}
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="cannot be sent to a worker"):
        sent = json.dumps({**request, "arguments": definition})
        member.rows(f"SELECT madgpu._segment(%s, NULL) {where}", sent)

    db.run(f"REVOKE EXECUTE ON FUNCTION {marker_function}(madgpu.batches) FROM PUBLIC")
    member.run("CREATE FUNCTION own(madgpu.batches) RETURNS int LANGUAGE sql AS 'SELECT 1'")
    # The member's own operator would make every comparison true.
    member.run("CREATE FUNCTION yes(oid, oid) RETURNS boolean LANGUAGE sql AS 'SELECT true'")
    member.run("CREATE OPERATOR = (LEFTARG = oid, RIGHTARG = oid, PROCEDURE = yes)")
    member.run(f"SET search_path = {member.role}, public, pg_catalog")
    for function in (marker_function, "own"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="may not be run"):
            member.rows(f"SELECT madgpu._define_function('s', 0, %s::regproc) {where}", function)
