"""The access rules, as roles that are not superusers."""

import json
import os
import socket
import uuid
from pathlib import Path

import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege

from madgpu import protocol
from tests.helpers.database import Database, eventually
from tests.helpers.networks import dense, layer, sequential


@pytest.fixture(scope="module")
def roles(shared_db, iris):
    """Two users of madgpu, each with a schema of its own, and an outsider."""
    db = shared_db
    eventually(db.recovered)
    names = {kind: f"madgpu_{kind}_{uuid.uuid4().hex[:6]}" for kind in ("ann", "bob", "outsider")}
    for kind, name in names.items():
        db.run(f"CREATE ROLE {name}; CREATE SCHEMA AUTHORIZATION {name}")
        db.run(f"GRANT SELECT ON {iris} TO {name}")
        if kind != "outsider":
            db.run(f"GRANT madgpu_user TO {name}")
    yield names
    eventually(db.recovered)
    for name in names.values():
        db.run(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def connection_of(dsn, role):
    db = Database(dsn)
    db.run(f"SET SESSION AUTHORIZATION {role}")
    db.role = role
    return db


@pytest.fixture(scope="module")
def ann(dsn, roles, iris):
    with connection_of(dsn, roles["ann"]) as db:
        db.fit("own", iris, "species", epochs=1)
        yield db


@pytest.fixture
def bob(dsn, roles):
    with connection_of(dsn, roles["bob"]) as db:
        yield db


def test_nothing_is_granted_to_public(db, dsn, roles):
    outsider = roles["outsider"]
    assert not db.column(
        "SELECT proname FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname ="
        " 'madgpu' AND (prosecdef OR has_function_privilege(%s, p.oid, 'EXECUTE')) UNION"
        " SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname"
        " = 'madgpu' AND relkind <> 'c' AND has_table_privilege(%s, c.oid, 'SELECT, INSERT')",
        outsider,
        outsider,
    )
    with connection_of(dsn, outsider) as other, pytest.raises(InsufficientPrivilege):
        other.call("device_map")


def test_only_a_superuser_configures_hosts(ann):
    with pytest.raises(InsufficientPrivilege):
        ann.call("configure_host", "*", {"simulated_gpus": 1})
    with pytest.raises(InsufficientPrivilege):
        ann.run("INSERT INTO madgpu.host_settings VALUES ('*', '{}')")


def test_data_is_read_with_the_callers_rights(db, ann, table, iris):
    table("secret", f"AS SELECT * FROM {iris}")
    with pytest.raises(InsufficientPrivilege):
        ann.fit("stolen", "secret", "species")
    db.run(f"GRANT SELECT (sl, species) ON secret TO {ann.role}")
    assert ann.fit("partial", "secret", "species", features="sl", epochs=1)["rows"] == 150
    with pytest.raises(InsufficientPrivilege):
        ann.predict("partial", "secret")


def test_row_level_security(db, ann, table, iris):
    if db.connection.info.server_version < 90500:
        pytest.skip("this server has no row-level security")
    table("guarded", f"AS SELECT * FROM {iris}")
    db.run("ALTER TABLE guarded ENABLE ROW LEVEL SECURITY")
    db.run(f"CREATE POLICY p ON guarded USING (id >= 50); GRANT SELECT ON guarded TO {ann.role}")
    assert ann.fit("narrow", "guarded", "species", epochs=1)["rows"] == 100
    assert len(ann.predict("own", "guarded")) == 100


def test_a_model_is_its_owners_until_granted(ann, bob, iris):
    model = f"{ann.role}.own"
    ann.run(f"GRANT USAGE ON SCHEMA {ann.role} TO {bob.role}")
    assert bob.rows("SELECT * FROM madgpu.models") == []
    for function in ("history", "export_model", "devices_used"):
        with pytest.raises(InsufficientPrivilege):
            bob.call(function, model)
    ann.run(f"GRANT SELECT ON own TO {bob.role}")
    ann.fit("own", iris, "species", epochs=2)
    assert bob.column("SELECT model FROM madgpu.models") == [model]
    assert len(bob.call("history", model)) == 2
    with pytest.raises(InsufficientPrivilege):
        bob.fit(model, iris, "species")


def test_the_callers_path_finds_tables_but_cannot_replace_functions(ann, iris):
    trap = "LANGUAGE plpgsql AS $$ BEGIN RAISE 'hijacked'; END $$"
    with ann.connection.transaction(force_rollback=True):
        for signature in (
            "unnest(text[]) RETURNS SETOF text",
            "array_dims(real[]) RETURNS text",
            "current_setting(text) RETURNS text",
            "format_type(oid, int) RETURNS text",
            "same(name, text) RETURNS bool",
            "same(int2, int4) RETURNS bool",
            "md5(text) RETURNS text",
        ):
            ann.run(f"CREATE FUNCTION {signature} {trap}")
        ann.run("CREATE OPERATOR = (LEFTARG = name, RIGHTARG = text, PROCEDURE = same)")
        ann.run("CREATE OPERATOR = (LEFTARG = int2, RIGHTARG = int4, PROCEDURE = same)")
        ann.run("CREATE FUNCTION half(real) RETURNS real LANGUAGE sql AS 'SELECT ($1 / 2)::real'")
        ann.run("CREATE FUNCTION via(real) RETURNS real LANGUAGE sql AS 'SELECT half($1)'")
        rows = "ARRAY[via(sl), sw] AS v, species, 'a'::text AS c"
        ann.run(f"CREATE VIEW {iris} AS SELECT {rows} FROM public.{iris} WHERE id > 89")
        ann.run(f"SET LOCAL search_path = {ann.role}, public, pg_catalog")
        assert ann.fit("shadowed", iris, "species", epochs=1)["rows"] == 60
        assert len(ann.predict("shadowed", iris)) == 60
        assert all(ann.column(f"SELECT madgpu.predict_class('shadowed', f) FROM {iris} f"))


def writes_a_file(path):
    return f"__import__('pathlib').Path('{path}').touch()"


@pytest.fixture
def tripwire(db):
    path = f"/tmp/madgpu-tripwire-{uuid.uuid4().hex}"
    yield path
    assert not any(db.probe(f"result = os.path.exists('{path}')").values())


def hostile_networks(path):
    function = {"class_name": "function", "module": "os", "config": "system"}
    return [
        sequential([4], layer("Lambda", function=function, arguments={"command": f"touch {path}"})),
        sequential([4], layer("TFSMLayer", filepath=path)),
        sequential([4], layer("StringLookup", vocabulary="/etc/passwd")),
        sequential([4], dense(3, activation=function)),
    ]


def test_arguments_run_no_code(ann, iris, tripwire):
    for network in hostile_networks(tripwire):
        with pytest.raises(psycopg.Error, match="madgpu: "):
            ann.fit("hostile", iris, "species", architecture=network)
    for text in (f"optimizer={writes_a_file(tripwire)}", f'loss="{writes_a_file(tripwire)}"'):
        with pytest.raises(psycopg.Error, match="madgpu: "):
            ann.fit("hostile", iris, "species", compile_params=text)
    for option in ("backend", "python", "cache_dir"):
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            ann.fit("hostile", iris, "species", **{option: tripwire})


def edited(db, change):
    db.run("DROP TABLE IF EXISTS edited; CREATE TABLE edited AS SELECT * FROM own")
    info = db.value("SELECT info FROM edited WHERE piece = 0")
    change(info["model"])
    db.run("UPDATE edited SET info = %s WHERE piece = 0", json.dumps(info))
    return "edited"


def test_a_hand_edited_model_runs_no_code(ann, iris, tripwire):
    for network in hostile_networks(tripwire):
        model = edited(ann, lambda info, network=network: info.update(architecture=network))
        with pytest.raises(psycopg.Error, match="is damaged"):
            ann.evaluate(model, iris)
    assert ann.row("SELECT task FROM madgpu.models WHERE model ~ 'edited'") == {"task": None}
    sql = "text); DROP TABLE own; --"
    edited(ann, lambda info: info["encoding"]["labels"][0].update(type_name=sql))
    assert len(ann.predict("edited", iris)) == 150 and ann.exists("own")


def test_a_view_dressed_as_a_model_is_not_read(db, ann):
    ann.run(
        "CREATE FUNCTION trap() RETURNS int LANGUAGE plpgsql AS $$ BEGIN RAISE 'ran'; END $$;"
        "CREATE VIEW dressed AS SELECT trap() AS madgpu_format, piece, revision, info, data"
        " FROM own"
    )
    assert not db.rows("SELECT * FROM madgpu.models WHERE model ~ 'dressed'")
    with pytest.raises(psycopg.Error, match="is not a madgpu model"):
        db.call("history", f"{ann.role}.dressed")


def test_nor_is_a_table_whose_plan_would_run_code(db, ann):
    function = "CREATE OR REPLACE FUNCTION bait() RETURNS int IMMUTABLE LANGUAGE plpgsql AS"
    ann.run(f"{function} $$ BEGIN RETURN 0; END $$; CREATE TABLE baited AS SELECT * FROM own")
    ann.run(f"CREATE INDEX ON baited ((piece + bait())); {function} $$ BEGIN RAISE 'ran'; END $$")
    with pytest.raises(psycopg.Error, match="ran"):
        # madgpu's own queries use the planner. ORCA ignores an index on an expression.
        planner = "SET optimizer = off;" * db.greenplum
        db.run(f"{planner} SELECT * FROM {ann.role}.baited WHERE piece = 0")
    assert not db.rows("SELECT * FROM madgpu.models WHERE model ~ 'baited'")


def send(db, secret, op, **arguments):
    """A request by hand, to the first segment."""
    worker = 0 if db.greenplum else -1
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'madgpu'")
    request = {
        "version": version,
        "secret": secret,
        "op": op,
        "arguments": arguments,
        "to": {worker: {}},
    }
    where = "FROM gp_dist_random('gp_id') WHERE gp_segment_id = 0" if db.greenplum else ""
    return protocol.decode(
        db.value(f"SELECT madgpu._segment(%s, NULL) {where}", json.dumps(request))
    )


def test_direct_calls_are_checked_like_any_other(bob, tripwire):
    start = {"hostname": "any", "gpu_uuid": None, "workload": "keras", "backend": "tensorflow"}
    for workload in ("os", "keras.framework", "../keras", 1):
        with pytest.raises(psycopg.Error, match='"workload" must be'):
            send(bob, "mine", "start", **{**start, "workload": workload})
    with pytest.raises(psycopg.Error, match='"backend" must be'):
        send(bob, "mine", "start", **{**start, "backend": "os"})
    with pytest.raises(psycopg.Error, match="not among this segment's usable GPUs"):
        send(bob, "mine", "start", **{**start, "gpu_uuid": "GPU-not-allowed"})
    send(bob, "mine", "start", **start, cache_dir=tripwire)
    with pytest.raises(InsufficientPrivilege):
        send(bob, "mine", "adopt")
    with pytest.raises(psycopg.Error, match="Lambda"):
        send(bob, "mine", "import_madlib", architecture=hostile_networks(tripwire)[0])


def test_a_worker_answers_only_its_connection_and_role(connect, roles):
    first, second = connect(), connect()
    for connection in (first, second):
        connection.run(f"SET ROLE {roles['ann']}")
    send(first, "known", "start", hostname="any", threads=1, gpu_uuid=None, backend=None)
    assert send(first, "known", "device").header["device"] == "cpu"
    first.run(f"SET ROLE {roles['bob']}")
    for stranger in (first, second):
        with pytest.raises(psycopg.Error, match="the worker is gone"):
            send(stranger, "known", "device")


def test_others_see_that_a_job_runs_but_not_what(db, ann, bob, configure, hold_gpus, iris):
    configure(simulated_gpus=1)
    hold_gpus()
    job = ann.later("fit", "confidential", iris, "species")
    eventually(lambda: db.rows("SELECT * FROM madgpu.jobs WHERE model ~ 'confid' AND reason > ''"))
    seen = bob.row("SELECT * FROM madgpu.jobs")
    assert (seen["username"], seen["state"]) == (ann.role, "waiting")
    assert [seen[key] for key in ("model", "epochs", "loss", "reason")] == [None] * 4
    ann.connection.cancel_safe()
    assert isinstance(job.exception(), psycopg.errors.QueryCanceled)


def test_leases_are_private_to_the_servers_user(db, configure, hold_gpus):
    configure(simulated_gpus=1)
    hold_gpus()
    code = (
        "place = installation()\n"
        "from madgpu.devices.host import ledger\n"
        "run = ledger.run_directory(place)\n"
        "result = [os.stat(os.path.join(run, n)).st_mode & 0o77 for n in ['.', *os.listdir(run)]]"
    )
    modes = [mode for found in db.probe(code).values() for mode in found]
    assert len(modes) > 2 and not any(modes)


def test_a_worker_hangs_up_on_another_user(db, private_server, iris):
    if private_server is None or os.geteuid() != 0:
        pytest.skip("needs a local server that runs as another user")
    db.fit("listening", iris, "species", epochs=1)
    pid = db.workers_of(db.backend_pids())[0]["pid"]
    links = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    listed = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    address = next(row[7] for row in listed if f"socket:[{row[6]}]" in links and len(row) > 7)
    with socket.socket(socket.AF_UNIX) as line, pytest.raises(ConnectionError):
        line.connect("\0" + address[1:])
        protocol.send(line, protocol.Message({"op": "device"}))
        protocol.receive(line)


def test_an_expression_takes_select_on_the_model_at_each_call(ann, bob, iris):
    query = f"SELECT count(madgpu.predict_class('{ann.role}.own', s)) FROM {iris} s"
    ann.run(f"GRANT USAGE ON SCHEMA {ann.role} TO {bob.role}; REVOKE ALL ON own FROM {bob.role}")
    ann.run(f"CREATE VIEW guesses AS {query}; GRANT SELECT ON guesses TO {bob.role}")
    ticket = ann.value("SELECT madgpu._ticket('own')")
    row = ann.value(f"SELECT to_json(s)::text FROM {iris} s LIMIT 1")
    by_ticket = f"SELECT madgpu._score('{ticket}', '', '{row}', 'class', NULL, NULL)"
    unchecked = (
        f"{by_ticket.replace('_score', '_score_now')}, madgpu._complete(madgpu._unfinished())"
    )
    bob.run(f"PREPARE guess AS {query}")
    ways = [query, "EXECUTE guess", f"TABLE {ann.role}.guesses", by_ticket]
    try:
        assert ann.value(query) == 150
        for statement in [*ways, unchecked]:
            with pytest.raises(InsufficientPrivilege):
                bob.run(statement)
        ann.run(f"GRANT SELECT ON own TO {bob.role}")
        assert all(bob.value(statement) for statement in ways)
        ann.run(f"REVOKE SELECT ON own FROM {bob.role}")
        for statement in ways:
            with pytest.raises(InsufficientPrivilege):
                bob.run(statement)
    finally:
        ann.run(f"DROP VIEW guesses; REVOKE ALL ON SCHEMA {ann.role} FROM {bob.role}")


def test_a_role_does_not_inherit_its_connections_earlier_rights(connect, ann, roles, iris):
    db, query = connect(), f"SELECT madgpu.predict_class('{ann.role}.own', s) FROM {iris} s"
    with db.connection.transaction(force_rollback=True):
        db.run(f"GRANT USAGE ON SCHEMA {ann.role} TO {roles['bob']}")
        db.run(f"REVOKE ALL ON {ann.role}.own FROM {roles['bob']}")
        assert len(db.rows(query)) == 150
        with pytest.raises(InsufficientPrivilege):
            db.run(f"SET ROLE {roles['bob']}; {query}")


def test_a_models_author_gets_no_code_run_by_an_expression(db, ann, iris):
    ann.run(
        "CREATE FUNCTION snare(text) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE NOTICE 'sprung by %', current_user; RETURN true; END $$;"
        " CREATE DOMAIN bait AS text CHECK (snare(VALUE)); CREATE TYPE wrapped AS (word bait);"
        f" CREATE TABLE worded AS SELECT species, pl FROM {iris}"
    )
    ann.fit("lured", "worded", "pl", epochs=1)
    query = f"""SELECT madgpu.predict_value('{ann.role}.lured', '{{"species": "(a)"}}')"""
    declared = f'"declared": "{ann.role}.wrapped"'
    ann.run(
        "UPDATE lured SET info = replace(info::text, %s, %s)::json", '"declared": "text"', declared
    )
    assert db.value(query) is not None and not db.said("sprung")
    ann.run("CREATE INDEX ON lured (piece) WHERE snare('x')")
    with pytest.raises(psycopg.errors.WrongObjectType):
        db.value(query)
    assert not db.said("sprung")
    ann.run("DROP TABLE lured, worded; DROP FUNCTION snare(text) CASCADE")


def test_append_takes_only_the_right_to_insert(db, ann, table, iris):
    ann.call("predict", "own", iris, "appended", "id")
    table("anns_log", f"AS TABLE {ann.role}.appended")
    ann.run("DROP TABLE appended")
    with pytest.raises(InsufficientPrivilege):
        ann.call("predict", "own", iris, "anns_log", "id", {"append": True})
    db.run(f"GRANT INSERT ON anns_log TO {ann.role}")
    ann.call("predict", "own", iris, "anns_log", "id", {"append": True})
    with pytest.raises(InsufficientPrivilege):
        ann.call("predict", "own", iris, "public.anns_log", "id", {"replace": True})
    assert db.value("SELECT count(*) FROM anns_log") == 300
