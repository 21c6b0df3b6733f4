"""The client's create_function and apply, and the command apply."""

from __future__ import annotations

import datetime
import json
import math
import runpy
from decimal import Decimal

import pandas as pd
import pytest

import madgpu
from madgpu import MadgpuError
from madgpu.cli.main import main
from madgpu.client.function_source import body_of

# A worker provides these.
task = SD = None
LIMIT = 3
NUMBERS = pd.DataFrame({"id": range(6), "Shop": list("aabbcc")})


def scaled(batches, factor=2.0):
    import pyarrow.compute as pc

    # The device is the worker's.
    assert task.device == "cpu" and isinstance(SD, dict)
    for batch in batches:
        yield {"id": batch["id"], "Scaled, too": pc.multiply(batch["id"], factor)}


@pytest.fixture(scope="module", autouse=True)
def created(shared_db):
    client = madgpu.connect(shared_db.connection)
    assert client.create_function(scaled, 'id bigint, "Scaled, too" numeric(5, 1)') == "scaled"
    client.load(NUMBERS, "numbers")


def only_value(client, function, **arguments):
    client.create_function(function, {"value": str}, replace=True)
    (row,) = client.apply(function.__name__, {"x": [1]}, arguments=arguments)
    return row["value"]


def test_a_dataframe_goes_in_and_comes_out(db):
    result = madgpu.connect(db.connection).apply("scaled", NUMBERS, arguments={"factor": 0.5})
    assert result.sort_values("id")["Scaled, too"].tolist() == [n / 2 for n in range(6)]


def test_an_output_table_takes_the_options(db, client, table):
    assert client.apply("scaled", "numbers", table, columns=["id"], batch_rows=2) == 6
    assert client.apply("scaled", "numbers", table, append=True) == 6
    assert db.value(f'SELECT sum("Scaled, too") FROM {table}') == 60


def test_groups_show_their_progress(client, capsys):
    def counted(rows):
        return {"shop": [task.group["Shop"]], "n": [len(rows.to_pandas())]}

    name = client.create_function(counted, {"shop": "text", "n": int}, name='public."Counted"')
    rows = client.apply(name, NUMBERS, group_by=["Shop"])
    assert sorted((row["shop"], row["n"]) for row in rows) == [("a", 2), ("b", 2), ("c", 2)]
    assert "\n3 of 3 groups done\n" in capsys.readouterr().err
    madgpu.connect(client.connection, progress=False).apply(name, NUMBERS, group_by=["Shop"])
    assert "groups done" not in capsys.readouterr().err


def test_parameters_keep_their_types_and_defaults(client):
    def echo(
        batches,
        anything,
        count: int = -3,
        rate: float = 1,
        tiny=1e-300,
        flag=True,
        text="it's 100% \\ {x} %s",
        nothing: str | None = None,
        sizes: list[int] = (1, 2),
        params={"depth": [4, None]},  # noqa: B006
        price=Decimal("0.10"),
        day=datetime.date(2024, 2, 29),
        data=b"\0\xff",
        *,
        small: "smallint",  # noqa: F821, UP037
    ):
        given = [anything, count, rate, tiny, flag, text, nothing, sizes, params, price, day, data]
        yield {"value": [repr([*given, small])]}

    rest = [1.0, 1e-300, True, "it's 100% \\ {x} %s", None, [1, 2], {"depth": [4, None]}]
    last = [Decimal("0.10"), datetime.date(2024, 2, 29), b"\0\xff"]
    assert only_value(client, echo, anything="a", small=7) == repr(["a", -3, *rest, *last, 7])
    price, day = Decimal("0.12345678901234567890123"), datetime.date(1999, 1, 2)
    changed = {"anything": [{}], "count": 2**62, "price": price, "day": day, "data": b"'"}
    expected = [[{}], 2**62, *rest, price, day, b"'", 1]
    assert only_value(client, echo, small=1, **changed) == repr(expected)


def awkward(batches):
    """A docstring
    of two lines."""

    class Holder:
        size: int = 2
        twice = size * 2

    text = """$$; DROP TABLE numbers; -- $body$ ' \\ %s {} é
  indented
    as the body
"""
    joined = (
        f"""{Holder.twice}
    {text!r:.4}"""
        "a\
    b"
    )
    yield {"value": [text + joined]}


def test_the_source_arrives_unchanged_whatever_it_contains(db, client):
    (expected,) = next(awkward(None))["value"]
    with db.connection.transaction(force_rollback=True):
        db.run("SET LOCAL standard_conforming_strings = off")
        client.create_function(awkward, "TABLE (value text)")
        assert db.value("SHOW check_function_bodies") == "on"
        source = db.value("SELECT prosrc FROM pg_proc WHERE proname = 'awkward'")
    assert source == body_of(awkward) and only_value(client, awkward) == expected


def test_the_syntax_may_be_newer_than_the_servers_python(client, tmp_path):
    path = tmp_path / "newer.py"
    path.write_text("def newer(batches):\n match 1:\n  case 1:\n   yield {'value': ['one']}")
    assert only_value(client, runpy.run_path(str(path))["newer"]) == "one"


def test_a_body_keeps_its_comments_and_may_stand_on_the_line_of_its_def():
    def short(batches): yield {"é": [1]}  # fmt: skip

    def commented(batches):
        # First.
        @staticmethod
        def inner():
            return 1

    assert body_of(short) == 'yield {"é": [1]}  # fmt: skip\n'
    assert body_of(commented) == "# First.\n@staticmethod\ndef inner():\n    return 1\n"


def test_what_a_worker_would_lack_is_named(client):
    offset = 1

    def uses_globals(batches):
        return [lambda: math.pi + LIMIT, len(batches)]

    def uses_a_closure(batches):
        return offset

    @pytest.mark.skip
    def decorated(batches):
        pass

    def takes_anything(batches, **options):
        pass

    def takes_a_frame(batches, frame: pd.DataFrame):
        pass

    exec("def typed_in(batches): pass", scope := {})
    for function, message in [
        (uses_globals, "uses LIMIT, math from outside its body"),
        (uses_a_closure, "uses offset from outside"),
        (decorated, "without a decorator"),
        (takes_anything, r"without \*args"),
        (takes_a_frame, '"frame" has the type DataFrame'),
        (lambda batches: None, "made with def"),
        (scope["typed_in"], "has not kept the source"),
    ]:
        with pytest.raises(MadgpuError, match=message):
            client.create_function(function, "id int")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"returns": "id"}, "must list columns with their types"),
        ({"returns": "id bigin"}, '"id" needs a SQL type'),
        ({"returns": {"id": "int) AS ''; DROP TABLE numbers; --"}}, '"id" needs a SQL type'),
        ({"returns": "id int", "name": "f(); DROP TABLE numbers"}, "is not a function name"),
        ({"returns": "id int", "name": "scaled"}, "exists already; pass replace=True"),
    ],
)
def test_bad_arguments_are_named(client, given, message):
    with pytest.raises(MadgpuError, match=message):
        client.create_function(scaled, **{"name": "fresh", **given})


def test_a_replacement_may_differ_and_keeps_the_grants(db, client):
    def with_argument(batches, more=1):
        pass

    def without(batches):
        pass

    client.create_function(without, "a int", name="changing")
    db.run("REVOKE ALL ON FUNCTION changing(madgpu.batches) FROM PUBLIC")
    db.run("GRANT EXECUTE ON FUNCTION changing(madgpu.batches) TO madgpu_user")
    sql = (
        "SELECT pronargs, pg_get_function_result(oid),"
        " ARRAY(SELECT unnest(proacl)::text ORDER BY 1) FROM pg_proc WHERE proname = 'changing'"
    )
    [(_, _, grants)] = db.run(sql)
    for function, returns in [(without, "a"), (without, "b"), (with_argument, "b")]:
        client.create_function(function, {returns: str}, name="changing", replace=True)
        count = function.__code__.co_argcount
        assert db.run(sql).fetchall() == [(count, f"TABLE({returns} text)", grants)]


def test_only_a_superuser_creates_a_function_but_a_member_applies_it(db, connect):
    member = connect()
    db.run("GRANT SELECT ON numbers TO madgpu_user")
    member.run("SET ROLE madgpu_user")
    client = madgpu.connect(member.connection)
    with pytest.raises(MadgpuError, match="only a superuser may create") as raised:
        client.create_function(scaled, "id int", name="mine")
    assert raised.value.sqlstate == "42501" and len(client.apply("scaled", "numbers")) == 6


def test_a_background_apply_is_a_submission(db, client):
    number = client.apply("scaled", "numbers", "later", arguments={"factor": 3}, background=True)
    statement = client.submission(number)["statement"]
    client.cancel(number)
    assert db.value(statement) == 6 and db.value('SELECT max("Scaled, too") FROM later') == 15


def test_the_command(db, dsn, table, capsys):
    words = ["--dsn", dsn, "apply", "scaled", "numbers", "--columns", "id"]
    assert main([*words, "--argument", "factor=10", "--json"]) == 0
    assert {row["Scaled, too"] for row in json.loads(capsys.readouterr().out)} == {
        *range(0, 60, 10)
    }
    assert main([*words, "--output", table, "--arguments", '{"factor": 1}']) == 0
    assert capsys.readouterr().out == f"Wrote 6 rows to {table}.\n"
    assert db.value(f'SELECT sum("Scaled, too") FROM {table}') == 15
