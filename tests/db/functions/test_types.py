"""Values cross to a function and back exactly, and what does not fit is named."""

import datetime
import json
import re
from decimal import Decimal

import psycopg
import pytest

from tests.helpers.functions import apply, create, results

NASTY = r"""'', 'NULL', ' a "quoted", (odd) {one} \ ', 'zażółć 🙂', E'line\nbreak\t'"""
VALUES = {
    "boolean": "true, false",
    "smallint": "-32768, 32767",
    "integer": "-2147483648, 2147483647",
    "bigint": "'-9223372036854775808', '9223372036854775807', '9007199254740993'",
    "real": "'0.1', '-0', 'NaN', '-Infinity', '3.4028235e38', '1.17549435e-38', '7.0385307e-26'",
    "float8": "'0.30000000000000004', 'NaN', 'Infinity', '1.7976931348623157e308'",
    "numeric": "'1.10', '-0.000000001', 'NaN', '1e90', '12345678901234567890.1234567890123456789'",
    "numeric(10,2)": "'0', '-12345678.90', '0.05'",
    "numeric(60,30)": "'0', '1e29', '-1e-30'",
    "text": NASTY,
    "varchar(40)": NASTY,
    "bytea": r"'', '\x00ff5c22'",
    "date": "'2024-02-29', '1969-12-31', '0044-03-15 BC', '12345-01-01', 'infinity', '-infinity'",
    "time": "'00:00', '23:59:59.999999', '24:00'",
    "timestamp": "'2024-03-31 02:30:00.000001', '0044-03-15 12:00 BC', 'infinity', '-infinity'",
    "timestamptz": "'2024-10-27 01:30+02', '1883-11-18 12:00:00.5-07', 'infinity'",
    "interval": "'1 year -2 days 00:00:00.000001', '-100000:59:59.999999', '0'",
    "uuid": "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'",
    "json": """'{"a" : 1.10, "a": "\\""}', 'null'""",
    "jsonb": """'{"n": 123456789012345678901234567890.10}', '"text"', '[]'""",
    "mood": "'sad', 'so so'",
    "positive": "1, 7",
    "inet": "'10.0.0.1', '::1/64'",
    "timetz": "'12:00+05:30'",
    "int4range": "'[1,5)', 'empty'",
    "point": "'(0.1,0.30000000000000004)'",
    "pair": """'(1,"a b")', '(,)'""",
    "box[]": "'{(1,1),(0,0);(2,2),(1,1)}'",
    "int[]": "'{}', '{1,NULL,3}'",
    "real[]": "'{0.1,NaN}', '{}', '{3}'",
    "float8[][]": "'{{1,2,3},{4,5,6}}', '{}', '{{7}}'",
    "bigint[][]": "'{{{1,NULL}},{{9007199254740993,4}}}'",
    "boolean[]": "'{t,f,NULL}'",
    "text[]": f"ARRAY[{NASTY}, NULL], '{{}}'",
    "varchar[][]": "'{{a,NULL},{c,d}}'",
    "numeric[]": "'{1.10,NULL,NaN}', '{2}'",
    "bytea[]": r"""ARRAY['\x00'::bytea, '', NULL]""",
    "date[]": "'{2024-02-29,infinity}'",
    "timestamptz[]": "'{2024-10-27 01:30+02,NULL}'",
    "interval[]": "'{1 mon,-1 sec}'",
    "jsonb[]": """ARRAY['{"a": [1, "b"]}'::jsonb, '[1]', NULL]""",
    "mood[]": "'{sad,so so}'",
    "inet[]": "'{10.0.0.1}'",
}
# Python has fewer times than SQL, and pandas has one mark for both NaN and NULL.
BEYOND_PYTHON = ("date", "time", "timestamp", "timestamptz", "date[]")
BEYOND_PANDAS = ("real", "float8", "numeric", *BEYOND_PYTHON)
NAMES = {kind: f"c{number}" for number, kind in enumerate(VALUES)}


@pytest.fixture(scope="module")
def every_type(shared_db):
    """Each row has one value, and NULL in all other columns."""
    db = shared_db
    db.run("CREATE TYPE mood AS ENUM ('sad', 'so so'); CREATE TYPE pair AS (a int, b text)")
    db.run("CREATE DOMAIN positive AS int CHECK (VALUE > 0)")
    columns = ", ".join(f"{name} {kind}" for kind, name in NAMES.items())
    db.run(f"CREATE TABLE every_type (id serial, {columns})")
    for kind, values in VALUES.items():
        each = re.findall(r"ARRAY\[(?:'[^']*'|[^]'])*]|E?'[^']*'|[-\w]+", values)
        rows = ", ".join(f"(({value})::{kind})" for value in each)
        db.run(f"INSERT INTO every_type ({NAMES[kind]}) VALUES {rows}")
    return "every_type"


def texts(db, table, names):
    listed = ", ".join(f"madgpu._exact_text({name}) AS {name}" for name in names)
    return db.rows(f"SELECT {listed} FROM {table} ORDER BY {table}.id")


@pytest.mark.parametrize(
    ("body", "left_out"),
    [
        ("yield from batches", ()),
        ("return batches.to_arrow()", ()),
        ("return [batch.to_pydict() for batch in batches]", BEYOND_PYTHON),
        ("return batches.to_pandas()", BEYOND_PANDAS),
    ],
    ids=["batches", "table", "python", "pandas"],
)
def test_every_type_comes_back_as_it_was(db, every_type, body, left_out):
    kept = {"id": "int", **{name: kind for kind, name in NAMES.items() if kind not in left_out}}
    function = create(db, ", ".join(f"{name} {kind}" for name, kind in kept.items()), body)
    apply(db, function, every_type, columns=list(kept), batch_rows=7, **db.several(2))
    assert texts(db, "applied", kept) == texts(db, every_type, kept)


def test_no_setting_of_the_caller_changes_a_value(db, connect, every_type):
    other = connect()
    for setting in (
        *("TimeZone = 'Asia/Kathmandu'", "DateStyle = 'SQL, DMY'", "IntervalStyle = sql_standard"),
        *("extra_float_digits = -3", "bytea_output = escape", "client_encoding = LATIN1"),
    ):
        other.run(f"SET {setting}")
    db.run(
        "CREATE FUNCTION same(madgpu.batches) RETURNS SETOF every_type LANGUAGE plpython3u"
        " AS 'yield from batches'"
    )
    apply(other, "same", every_type)
    names = ["id", *NAMES.values()]
    assert texts(db, "applied", names) == texts(db, every_type, names)


def test_the_function_sees_the_documented_types(db, every_type):
    body = "return {'name': batches.schema.names, 'type': [str(f.type) for f in batches.schema]}"
    rows = results(db, "name text, type text", body, every_type, **db.several(2))
    # Most columns have values on one worker only, and yet all workers agree on each type.
    assert db.value("SELECT count(DISTINCT name || type) FROM applied") == len(NAMES) + 1
    seen = {row["name"]: row["type"] for row in rows}
    expected = {
        "smallint": "int16",
        "real": "float",
        "numeric(10,2)": "decimal128(10, 2)",
        "numeric(60,30)": "decimal256(60, 30)",
        "numeric": "extension<madgpu.numeric<NumericText>>",
        "timestamptz": "timestamp[us, tz=UTC]",
        "jsonb": "string",
        "positive": "int32",
        "float8[][]": "list<item: list<item: double>>",
        "text[]": "list<item: string>",
    }
    assert {kind: seen[NAMES[kind]] for kind in expected} == expected


def test_values_mean_in_python_what_they_mean_in_sql(db, table):
    source = table(
        "meanings",
        "AS SELECT date '2024-02-29' AS d, timestamptz '2024-01-01 12:00+02' AS t, 0.5 AS n,"
        " interval '1 mon 2 days 3 sec' AS i, '{{1,2},{3,4}}'::int[] AS a, 'ab'::char(4) AS c",
    )
    (row,) = results(
        db, "seen text", "return {'seen': repr(batches.to_arrow().to_pylist())}", source
    )
    for part in (
        "'d': datetime.date(2024, 2, 29)",
        "'t': datetime.datetime(2024, 1, 1, 10, 0, tzinfo=",
        "'n': Decimal('0.5')",
        "months=1, days=2, nanoseconds=3000000000",
        "'a': [[1, 2], [3, 4]], 'c': 'ab'",
    ):
        assert part in row["seen"]


def test_results_may_be_what_python_programs_have_at_hand(db, one_row):
    body = """
        import datetime, decimal, uuid
        import numpy as np, pandas as pd
        yield {
            "a": np.array([[1.0], [2.0]]), "b": np.eye(2), "c": [{"k": np.float32(0.5)}, [1]],
            "d": datetime.date(2020, 1, 2), "e": [decimal.Decimal("1.50"), 10**30],
            "f": uuid.UUID(int=1), "g": pd.to_timedelta(["-25h", None]), "h": np.array([1e-60, 1]),
            "i": np.array([0, 1]), "j": pd.Categorical(["x", "y"]), "k": np.arange(3),
        }
    """
    declared = (
        "a int, b real[], c jsonb, d date, e numeric, f uuid, g interval, h real, i boolean,"
        " j text, k int[]"
    )
    first, second = results(db, declared, body, one_row)
    assert (first["a"], first["b"], first["c"], second["c"]) == (1, [1, 0], {"k": 0.5}, [1])
    assert (first["d"], str(first["e"]), second["e"]) == (datetime.date(2020, 1, 2), "1.50", 10**30)
    assert (first["f"].int, first["g"], second["g"]) == (1, datetime.timedelta(hours=-25), None)
    assert (first["h"], second["i"], second["j"], second["k"]) == (0, True, "y", [0, 1, 2])


def test_json_keeps_a_decimal_as_an_exact_number(db, one_row):
    body = """
        import datetime, decimal
        import numpy as np, pandas as pd
        exact = decimal.Decimal("0.12345678901234567890123")
        day = datetime.date(2020, 1, 2)
        yield {"j": [{"n": exact, 1: [np.arange(2), pd.NA, day]}, exact]}
    """
    results(db, "j jsonb", body, one_row)
    assert db.column("SELECT j::text FROM applied ORDER BY j") == [
        "0.12345678901234567890123",
        '{"1": [[0, 1], null, "2020-01-02"], "n": 0.12345678901234567890123}',
    ]


@pytest.mark.parametrize(
    ("declared", "value", "cause"),
    [
        ("int", "['abc']", "abc"),
        ("int", "[1.5]", "truncated"),
        ("int", "[2**31]", "not in range"),
        ("bigint", "[2**70]", "too large"),
        ("int", "[[1, 2]]", "list"),
        ("real", "[1e300]", "too large"),
        ("boolean", "[2]", "0 and 1"),
        ("text", "['a' + chr(0)]", "zero character"),
        ("text", "[b'x']", "binary"),
        ("date", "[datetime.datetime(2020, 1, 1, 5)]", "time of day"),
        ("date", "[5]", "int64"),
        ("timestamptz", "[datetime.datetime(2020, 1, 1)]", "no time zone"),
        ("uuid", "['abc']", "abc"),
        ("jsonb", "['not json']", "json"),
        ("jsonb", "[{'tags': {1, 2}}]", "no form for a value of type set"),
        ("json", "[{'x': [object()]}]", "no form for a value of type object"),
        ("int[]", "[[[1], [2, 3]]]", "array"),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_its_column(db, one_row, declared, value, cause):
    body = f"import datetime\nyield {{'fine': [1], 'odd': {value}}}"
    with pytest.raises(psycopg.Error, match=rf'its column "odd".*{cause}'):
        results(db, f"fine int, odd {declared}", body, one_row)
    assert not db.exists("applied")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            "{'id': [1], 'scor': [1]}",
            'a column "scor" that it does not declare; did you mean "score"',
        ),
        ("{'id': [1]}", 'no column "score"'),
        ("{'id': [1], 'score': [1, 2]}", '1 in "id" and 2 in "score"'),
        ("(1, 2)", "a value of type tuple"),
    ],
)
def test_a_wrong_result_is_named(db, one_row, result, message):
    with pytest.raises(psycopg.errors.DatatypeMismatch, match=message):
        results(db, "id int, score real", f"yield {result}", one_row)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("('{1}'::int[]), ('{{1}}')", "arrays of 1 and of 2 dimensions"),
        ("(interval '3000000 hours')", "an interval that"),
        ("(timestamp '294276-01-01')", "a time after"),
    ],
)
def test_a_value_that_arrow_cannot_hold_is_refused(db, table, values, message):
    source = table("odd", f"AS SELECT 1 AS id, v FROM (VALUES {values}) t(v)")
    with pytest.raises(psycopg.Error, match=f'column "v" has {message}'):
        results(db, "id int", "pass", source)


def test_arguments_arrive_as_exact_values_of_their_types(db, one_row):
    parameters = (
        "n numeric, big bigint, t text, grid int[], settings jsonb, day date, nothing real,"
        " words text[] DEFAULT ARRAY['a' || 'b']"
    )
    function = create(db, "seen text", "return {'seen': repr(args[1:])}", parameters)
    hostile = "'); DROP TABLE one_row; -- $$ \\ {0} %s"
    arguments = (
        '{"n": 0.12345678901234567890123, "big": 9007199254740993, "grid": [[1, null], [3, 4]],'
        ' "settings": {"a": 1}, "day": "2020-01-02", "nothing": null, "t": TEXT}'
    ).replace("TEXT", json.dumps(hostile))
    apply(db, function, one_row, arguments)
    expected = [
        Decimal("0.12345678901234567890123"),
        9007199254740993,
        hostile,
        [[1, None], [3, 4]],
    ]
    expected += ['{"a": 1}', datetime.date(2020, 1, 2), None, ["ab"]]
    assert db.value("SELECT seen FROM applied") == repr(expected)


def test_pgvector_crosses_in_both_directions(db, table):
    if not db.rows("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("needs a server with pgvector: run make pgvector")
    db.run("CREATE SCHEMA IF NOT EXISTS apart; CREATE EXTENSION IF NOT EXISTS vector SCHEMA apart")
    source = table("vectors", "(id int, v apart.vector(3), h apart.halfvec, m apart.vector[])")
    db.run("""INSERT INTO vectors VALUES (1, '[0.1,-2,3e38]', '[0.5]', '{"[1]"}')""")
    db.run("INSERT INTO vectors (id) VALUES (2)")
    body = """
        assert str(batches.schema.field("v").type) == "list<item: float>"
        yield from batches
    """
    declared = "id int, v apart.vector, h apart.halfvec, m apart.vector[]"
    assert results(db, declared, body, source) == db.rows("SELECT * FROM vectors ORDER BY 1")
    body = "import numpy\nreturn {'v': numpy.eye(2)}"
    assert results(db, "v apart.vector", body, source) == [{"v": "[0,1]"}, {"v": "[1,0]"}]
