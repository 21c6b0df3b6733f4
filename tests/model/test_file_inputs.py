"""An ONNX file reads a column's values as expressions do."""

import math
import random

import numpy as np
import pytest

from madgpu.common.columns import BOOLEAN, DOUBLE, JSONB, NUMERIC, TEXT, TEXTS, Column, Type
from madgpu.common.errors import MadgpuError
from madgpu.model.encoders import graph, parsing
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoders.notations import OF_DATES, OF_NUMBERS
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.presence import Presence
from madgpu.model.encoders.tags import Tags
from madgpu.model.encoders.texts import Terms
from madgpu.model.encoders.times import Times
from madgpu.model.encoding import Encoding
from madgpu.model.exchange import column_inputs
from madgpu.worker.workloads.keras import onnx_runtime
from tests.helpers.networks import dense, sequential

NAN = math.nan
NUMBERS = [
    *(
        "1",
        "-1.5",
        "+.5",
        "5.",
        "1e5",
        "1E-250",
        "007",
        "-0",
        "N/A",
        "",
        "1 2",
        "0x10",
        "inf",
        "9" * 39,
    ),
    *(
        "1,234.5",
        "1.234,5",
        "1 234",
        "1,234,567",
        "12,34",
        "1.234",
        "$-1,200",
        "-$ 5",
        "€ 1.000,25",
    ),
    *("12,5 %", "3.5€", "1" + ",000" * 12, "1" + ",000" * 20, "$" + "9" * 400),
]
TIMES = [
    *(
        "2024-01-31",
        "2024/02/29",
        "2023-02-29",
        "1900-02-29",
        "2024-01",
        "2024-13",
        "1969-12-31 9:05",
    ),
    *("2024-01-31T14:30:15.25Z", "2024-12-31 23:59:59.9999996 UTC", "2024/03/01 00:30 +05:30"),
    *("2024-03-01T00:30-0800", "2024-03-01 00:30:00-03", "2024-01-31 24:00", "2024-01-31 24:01"),
    *(
        "0044-03-15 BC",
        "0001-01-01 12:00:00+00:53:28 BC",
        "12024-06-01",
        "2024-00-10",
        "2024-04-31",
    ),
    *(
        "12/31/2024",
        "31.12.2024",
        "1/2/2024 9:30:01.5",
        "5-6-2024",
        "13/13/2024",
        "infinity",
        "soon",
    ),
    *(
        "14:30",
        "9:05:07.125",
        "24:00:00",
        "00:30+05",
        "23:30:00-02:30",
        "12:00Z",
        "12:00 UTC",
        "25:00",
    ),
]


def builtin(name):
    return Type(0, "pg_catalog", name)


def read(encoder, kind, values):
    """Returns the values of the worker's rows, and which rows are readable."""
    declared, found, is_readable = encoder.file_input(Column(encoder.name, kind, kind.name))
    outputs = {"values": found, **({"readable": is_readable} if is_readable else {})}
    file = onnx_runtime.file_of(graph.described([declared], outputs))
    given = np.array(values, object if declared.type == "string" else float)
    found, *readable = onnx_runtime.session_of(file).run(None, {encoder.input_name: given})
    return found, list(readable[0]) if readable else [True] * len(values)


def varied(texts):
    """Adds blanks around the texts, and texts in which one character is lost or changed."""
    chance, found = random.Random(0), list(texts)
    for text in texts:
        found += [f" \t{text}\r\n ", f"{text} "]
        for at in chance.choices(range(len(text) + 1), k=12):
            found.append(text[:at] + chance.choice(["", *"0139 -+:./,TZ"]) + text[at + 1 :])
    return found


def assert_as_parsed(encoder, kind, texts):
    parse = encoder.with_notation(encoder.parser(Column(encoder.name, kind, kind.name), False))
    found, readable = read(encoder, kind, texts)
    for text, values, is_readable in zip(texts, found, readable):
        try:
            expected = parse(text)
        except parsing.NeedsZone as time:
            expected = [time.seconds]
        except parsing.WrongType:
            expected = None
        assert is_readable == (expected is not None), text
        if is_readable:
            np.testing.assert_allclose(values, expected, rtol=1e-15, err_msg=repr(text))
    assert np.isfinite(found).any()


@pytest.mark.parametrize("notation", [None, *OF_NUMBERS])
def test_numbers_in_text(notation):
    encoder = Numbers("x", [], "text", imputes=True, notation=notation)
    assert_as_parsed(encoder, TEXT, varied(NUMBERS))


@pytest.mark.parametrize(
    ("written_as", "notation"),
    [("timetz", None), ("timestamptz", None), *(("timestamp", each) for each in OF_DATES)],
)
def test_times_in_text(written_as, notation):
    encoder = Times("x", [], "text", notation=notation, written_as=written_as)
    assert_as_parsed(encoder, TEXT, varied(TIMES))


@pytest.mark.parametrize("name", ["time", "timestamptz"])
def test_a_time_column_refuses_other_texts_but_takes_null(name):
    assert_as_parsed(Times("x", [], name), builtin(name), varied([t for t in TIMES if t[0] != "i"]))
    found, readable = read(Times("x", [], name), builtin(name), [None, "\\N", "-infinity"])
    assert np.isnan(found).all() and all(readable)


@pytest.mark.parametrize("key", [None, "k"])
def test_texts_find_their_categories(key):
    long = "é.*\\E" * 40
    encoder = FrequentCategories("x", [], values=["a", "b ", "", "3", long], key=key)
    texts = ["a", "A", " a", "a" + " " * 77, "b", "b ", "b  ", "", "  ", "3.00", "3.5", "3.0 "]
    assert_as_parsed(encoder, JSONB if key else TEXT, [*texts, long, long + "\nmore", long[:-1]])


@pytest.mark.parametrize(
    ("kind", "values", "given", "codes"),
    [
        (TEXT, ["a", "None"], ["\\N", NAN, "None", ""], [NAN, NAN, 1, -1]),
        (TEXT, [None, "a"], [None, "a"], [0, 1]),
        (TEXT, [], [None, "a"], [NAN, -1]),
        (BOOLEAN, ["false", "true"], [True, False, None], [1, 0, NAN]),
        (NUMERIC, ["0", "1.5"], [-0.0, 1.5, 2, math.inf], [0, 1, -1, NAN]),
        (builtin("float4"), ["0.1"], [0.1, np.float32(0.1)], [0, 0]),
        (builtin("int8"), [str(2**53), str(2**53 + 1)], [2**53 + 1, 5, None], [1, -1, NAN]),
        (builtin("inet"), ["10.0.0.1/32", "::1/32"], ["10.0.0.1", "::1/32", "::1"], [0, 1, -1]),
        (builtin("time"), ["08:00:00.5"], ["08:00:00.500000", "08:00"], [0, -1]),
        (
            builtin("timestamptz"),
            ["2024-01-01 08:00:00+00", "infinity"],
            ["2024-01-01T10:00+02:00", "infinity", "-infinity", None],
            [0, 1, -1, NAN],
        ),
    ],
)
def test_categories_of_each_type(kind, values, given, codes):
    found, readable = read(Categories("x", [], values=values), kind, given)
    np.testing.assert_array_equal(found[:, 0], codes)
    assert all(readable)


def test_an_array_of_texts_may_be_short_empty_or_null():
    rows = [["b", "b", "z"], [None, "a", "\\."], ["\\."] * 3, [None, None, "\\."], [None] * 3]
    found, _ = read(Tags("x", [], values=["a", "b"]), TEXTS, rows)
    np.testing.assert_array_equal(found, [[0, 1, 3], [1, 0, 2], [0, 0, 0], [0, 0, 2], [NAN] * 3])
    assert read(Tags("x", []), TEXTS, rows[:1])[0].tolist() == [[3]]
    assert read(Tags("x", [], values=["a"]), TEXTS, [[]])[0].tolist() == [[0, 0]]


def test_presence_of_each_type():
    for kind, absent, present in [
        (TEXT, [None, "", " \n"], "0"),
        (JSONB, [None, "null", '" "'], "{}"),
        (DOUBLE, [None, NAN, -math.inf], 0),
    ]:
        assert read(Presence("x", []), kind, [*absent, present])[0].tolist() == [[0]] * 3 + [[1]]


@pytest.mark.parametrize(
    ("encoder", "kind", "remedy"),
    [
        (Terms("x", [2]), TEXT, "exclude"),
        (Categories("x", [], values=["1 day"]), builtin("interval"), "cast it to text"),
        (Categories("x", [], values=["a"]), Type(0, "public", "citext", is_text=True), "cast it"),
        (Categories("x", [], values=["0.1", "0.1" + "0" * 20 + "1"]), NUMERIC, "cast it"),
    ],
)
def test_a_refusal_names_the_column_and_the_remedy(encoder, kind, remedy):
    with pytest.raises(MadgpuError, match=f'column "x" cannot be an input .*; .*{remedy}'):
        encoder.file_input(Column("x", kind, kind.name))


def test_an_imported_models_columns_take_their_shapes_from_its_input():
    def shapes(declared, count):
        encoding = Encoding([Numbers(f"x{n}") for n in range(count)], [])
        column_inputs.take_shapes_from(sequential(declared, dense(1)), encoding)
        return [each.shape for each in encoding.features]

    assert shapes([2, 3], 1) == [[2, 3]]
    assert shapes([3], 3) == [[], [], []]
    for declared, count in ([4], 2), ([None, 3], 1):
        with pytest.raises(MadgpuError, match=r'"x0" .* does not say how many values'):
            shapes(declared, count)


def test_a_category_that_looks_like_null_gets_a_notice():
    (notice,) = column_inputs.notices_for(Encoding([Categories("pool", values=["None"])], []))
    assert '"pool" has the category None' in notice and notice.endswith("write NULL as \\N")
