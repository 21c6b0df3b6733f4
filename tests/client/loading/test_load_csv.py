import bz2
import csv
import gzip
import io
import lzma
import struct
from datetime import date, datetime, timezone
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from madgpu import MadgpuError

CLEAN = "Id,City,Price\n1,Köln,1234.5\n2,New York,-0.25\n3,Rome,\n"
ROWS = [
    {"Id": 1, "City": "Köln", "Price": 1234.5},
    {"Id": 2, "City": "New York", "Price": -0.25},
    {"Id": 3, "City": "Rome", "Price": None},
]
SEMICOLONS = CLEAN.replace(",", ";")
GERMAN = SEMICOLONS.replace(".", ",")


@pytest.fixture
def load(client, table, tmp_path):
    def load(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        client.load(path, table, replace=True, **options)
        return client.query(f"SELECT * FROM {table} ORDER BY 1")

    return load


@pytest.fixture
def column(load):
    """Loads cells as the second column of a file, and returns their values."""

    def column(cells, separator=",", **options):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows([("n", "value"), *enumerate(cells)])
        return [row["value"] for row in load(text.getvalue(), **options)]

    return column


FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234,5", "1.234,5"),
    "thousands spaces": GERMAN.replace("1234,5", "1\u202f234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands apostrophes": CLEAN.replace("1234.5", "1'234.5"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "accounting negative": CLEAN.replace("-0.25", "(0.25)"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "german excel": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("ö", "o\u0308"),
    "no-break space": CLEAN.replace("New York", "New\xa0York"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2 at level 1": bz2.compress(CLEAN.encode(), 1),
    "bzip2 at level 9": bz2.compress(CLEAN.encode(), 9),
    "xz of utf-16": lzma.compress(CLEAN.encode("utf-16")),
    "sep line": "sep=;\n" + SEMICOLONS,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n  \n",
    "title": "Prices 2024\n" + CLEAN,
    "padded title": "Prices, by city;;\n;;\n" + GERMAN,
    "export details": "Exported,2024-01-31\nBy,Ann\n\n" + CLEAN,
    "comments": "# made by a script, version 2\n" + CLEAN,
    "group names": ",Place,\n" + CLEAN,
    "footnote": CLEAN + "\nSource: a survey,,\n",
    "repeated header": CLEAN.replace("3,", "Id,City,Price\n3,"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "code fence": f"```csv\n{CLEAN}```\n",
    "missing word": CLEAN.replace("Rome,", "Rome,#N/A"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_loads_like_a_clean_one(load, form):
    assert load(FORMS[form]) == ROWS


QUESTIONS = {
    "totals": (CLEAN + "Total,,1234.25\n", 'line 5 .* totals="skip"', {"totals": "skip"}),
    "spreadsheet error": (
        CLEAN.replace("Rome,", "Rome,#DIV/0!"),
        '"Price" holds numbers, except "#DIV/0!" on line 4.* null="#DIV/0!"',
        {"null": "#DIV/0!"},
    ),
    "row of units": (
        CLEAN.replace("Price\n", "Price\n,,EUR\n"),
        "skip_line=2",
        {"skip_line": 2},
    ),
    "currency": (CLEAN.replace("1234", "$1234").replace("-0", "-$0"), r'unit="\$"', {"unit": "$"}),
    "long row": (CLEAN + "4,Paris, Texas,1\n", "line 5 has 4 fields", {"skip_line": [5]}),
    "short row": (CLEAN + "4,Paris\n", "line 5 has 2 fields", {"skip_line": [5]}),
    "unclosed quote": (CLEAN + '4,"Paris,1\n', "line 5 .* quote", {"skip_line": [5]}),
    "mac encoding": (CLEAN.encode("mac_roman").replace(b"\x9a", b"\x8d"), "encoding=", None),
    "empty": ("\n\n", "is empty", None),
    "header only": ("a,b\n", "no rows", None),
    "workbook": (b"\xd0\xcf\x11\xe0\xa1\xb1", "Excel workbook; save it as CSV", None),
    "json lines": ('{"a": 1}\n{"a": 2}\n', "line 1 is JSON", None),
    "web page": ("<!DOCTYPE html>\n<p>Sign in</p>\n", "web page", None),
    "sqlite": (b"SQLite format 3\0" + bytes(100), "sqlite3; save it as CSV", None),
    "spaces": ("a b\n1 2\n3 4\n", 'separated by spaces.* delimiter=" "', None),
    "garbled gzip": (gzip.compress(CLEAN.encode())[:10] + b"\xff" * 40, "damaged", None),
    "cut-off gzip": (gzip.compress(CLEAN.encode())[:-12], "damaged", None),
}


@pytest.mark.parametrize("case", QUESTIONS)
def test_a_doubt_is_a_message_that_its_option_settles(load, client, table, case):
    content, message, answer = QUESTIONS[case]
    with pytest.raises(MadgpuError, match=message):
        load(content)
    assert client.query("SELECT 1 FROM pg_class WHERE relname = %s", table) == []
    if answer:
        assert load(content, **answer) == ROWS


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "2.5", "1e3", "NaN", "inf"], [1.0, 2.5, 1000.0, None, float("inf")]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1,234,567", "1,234", "12"], [1234567, 1234, 12]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1,23,456"], [123456]),
        (["9007199254740993"], [9007199254740993]),
        (["12345678901234567890123"], [Decimal("12345678901234567890123")]),
        (["01234", "98765"], ["01234", "98765"]),
        (["+4915112345678"], ["+4915112345678"]),
        (["008.45", "038.11", "401.9"], ["008.45", "038.11", "401.9"]),
        (["007", "1.5"], ["007", "1.5"]),
        (["0.50", "1.10", "12.00"], [0.5, 1.1, 12.0]),
        (["-1.5", "1.1", "1.10"], [-1.5, 1.1, 1.1]),
        (["9007199254740993", "0.5"], [Decimal("9007199254740993"), Decimal("0.5")]),
        (["0.12345678901234567890123"], [Decimal("0.12345678901234567890123")]),
        (["1e-400"], [Decimal("1e-400")]),
        (["1.000000000000000056e-01", "0.10000000000000001"], [0.1, 0.1]),
        (["2024-02-01 10:00:00.1234560"], [datetime(2024, 2, 1, 10, 0, 0, 123456)]),
        (["1.2.3", "1.10.12"], ["1.2.3", "1.10.12"]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["DE", "NA", "US"], ["DE", "NA", "US"]),
        (["1st", "2nd", "3rd"], ["1st", "2nd", "3rd"]),
        (['say "hi",\nthen go'], ['say "hi",\nthen go']),
        (["2024-02-01"], [date(2024, 2, 1)]),
        (["01/02/2024", "13/02/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
        (["1/2/2024", "2/13/2024"], [date(2024, 1, 2), date(2024, 2, 13)]),
        (["01.02.2024"], [date(2024, 2, 1)]),
        (["1-Feb-24", "March 3, 1999"], [date(2024, 2, 1), date(1999, 3, 3)]),
        (["2/13/2024 12:05 AM"], [datetime(2024, 2, 13, 0, 5)]),
        (["2024-02-01T10:00:00.5+02:00"], [datetime(2024, 2, 1, 8, 0, 0, 500000, timezone.utc)]),
    ],
)
def test_values_keep_their_meaning_and_type(column, cells, values):
    loaded = column(cells)
    assert loaded == values
    assert list(map(type, loaded)) == list(map(type, values))


@pytest.mark.parametrize(
    ("cell", "separator", "option", "readings"),
    [
        ("1,234", ",", "decimal", {".": 1234, ",": 1.234}),
        ("1.234", ";", "decimal", {".": 1.234, ",": 1234}),
        ("01/02/2024", ",", "date_order", {"dmy": date(2024, 2, 1), "mdy": date(2024, 1, 2)}),
    ],
)
def test_a_value_with_two_readings_is_never_guessed(column, cell, separator, option, readings):
    with pytest.raises(MadgpuError, match=f'"{cell}" on line 2, which may mean .* {option}='):
        column([cell], separator)
    for answer, value in readings.items():
        assert column([cell], separator, **{option: answer}) == [value]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2,5"], "mixes decimal marks"),
        (["13/01/2024", "01/13/2024"], "no date"),
        (["2024-02-30"], "no date"),
        (["2024-02-01 10:00Z", "2024-02-01 10:00"], "time zone"),
        (["2024-02-01 10:00:00.1234567"], "only microseconds"),
        (["1", "2", "3+"], 'except "3\\+" on line 4'),
    ],
)
def test_a_column_that_contradicts_itself_loads_only_as_text(column, cells, message):
    with pytest.raises(MadgpuError, match=message):
        column(cells)
    assert column(cells, text="value") == cells


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("version", ["1.1", "1.10", "1.9"], '"1.1" and "1.10"'),
        ("value", ["250.0", "250.00", "401.9"], '"250.0" and "250.00"'),
        ("value", ["1.1"] + ["2.5"] * 300 + ["1.10"], '"1.1" and "1.10"'),
        ("appVersion", ["3.9", "3.10", "3.11"], '"3.10", which may be a code'),
        ("dial_code", ["+44", "+1"], r'"\+44", which may be a code'),
        ("well", ["1E10", "2E11"], '"1E10", which may be a code'),
    ],
)
def test_numbers_that_may_be_codes_are_asked_about(load, name, cells, message):
    content = f"n,{name}\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))
    with pytest.raises(MadgpuError, match=f'{message}.* number="{name}".* text="{name}"'):
        load(content)
    assert [row[name] for row in load(content, text=name)] == cells
    assert [row[name] for row in load(content, number=name)] == list(map(float, cells))


def test_the_table_says_whether_appended_cells_are_codes(client, table, tmp_path):
    client.query(f"CREATE TABLE {table} (version text, price float8)")
    (tmp_path / "a.csv").write_text("version,price\n1.1,01.5\n1.10,1.50\n")
    client.load(tmp_path / "a.csv", table, append=True)
    rows = client.query(f"SELECT * FROM {table} ORDER BY 1")
    assert rows == [{"version": "1.1", "price": 1.5}, {"version": "1.10", "price": 1.5}]


@pytest.mark.parametrize(
    ("name", "cells", "years"),
    [
        ("born", ["25/03/55", "14/07/62", "30/01/85"], [1955, 1962, 1985]),
        ("joined", ["25-Mar-68", "30-Jan-05"], [1968, 2005]),
        ("Date of Birth", ["25/03/24", "30/01/85"], [1924, 1985]),
    ],
)
def test_a_year_that_may_lie_in_either_century_is_asked_about(load, name, cells, years):
    content = f"n,{name}\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))
    with pytest.raises(
        MadgpuError, match=f"may be {years[0]} or {years[0] + 100}.* earliest_year="
    ):
        load(content, date_order="dmy")
    assert [row[name].year for row in load(content, earliest_year=1920, date_order="dmy")] == years


@pytest.mark.parametrize(
    "content",
    [
        "ham,see you at noon\nspam,win a prize now\nham,call me back\nspam,cheap watches\n",
        "ham\nspam\nham\neggs\n",
        "cat_01.jpg,cat\ndog_02.jpg,dog\nowl_03.jpg,owl\n",
        "ann@example.org,Rome\nbo@example.org,Oslo\n",
        "AB-12,open\nCD-345,closed\n",
        "good,it does what it says\nbad,it broke on the first day\n",
        "ann,3\nbo,\ncy,5\n",
    ],
)
def test_a_first_row_of_words_like_those_below_is_asked_about(load, content):
    with pytest.raises(MadgpuError, match=r"line 1 looks like data.* no_header=True"):
        load(content)
    assert len(load(content, no_header=True)) == content.count("\n")
    assert len(load(content, header_line=1)) == content.count("\n") - 1


def test_a_name_that_is_also_a_value_is_a_name_beside_a_column_of_numbers(load):
    assert load("word,count\nword,3\n") == [{"word": "word", "count": 3}]


@pytest.mark.parametrize(
    "notes", [["fine", "good;very", "bad;rather", "slow;quite"], ["a|b", "c", "d|e|f", "g|h"]]
)
def test_one_column_stays_whole_when_some_values_hold_a_delimiter(load, notes):
    assert load("\n".join(["note", *notes, ""])) == [{"note": note} for note in sorted(notes)]


def test_a_first_line_that_may_be_a_title_or_a_name_is_asked_about(load):
    content = "note\ngood;very\nbad;rather\n"
    with pytest.raises(MadgpuError, match=r'header_line=2, or .* delimiter=","'):
        load(content)
    assert load(content, header_line=2) == [{"good": "bad", "very": "rather"}]
    assert load(content, delimiter=",") == [{"note": "bad;rather"}, {"note": "good;very"}]


def test_a_row_of_units_that_passes_for_missing_values_is_asked_about(load):
    content = "label,score\n,-\ngood,4.5\nbad,1.25\n"
    rows = [{"label": "bad", "score": 1.25}, {"label": "good", "score": 4.5}]
    with pytest.raises(MadgpuError, match=r'row of units.* skip_line=2.* null="-"'):
        load(content)
    assert load(content, skip_line=2) == rows
    assert load(content, null="-") == [*rows, {"label": None, "score": None}]


def test_another_column_settles_the_decimal_mark(load, capsys):
    assert load("a;b\n1.234;0,5\n") == [{"a": 1234, "b": 0.5}]
    assert '"1.234" on line 2 as thousands' in capsys.readouterr().err


def test_one_column_of_decimal_commas_is_not_two_columns(load):
    assert load("weight\n1,5\n2,25\n") == [{"weight": 1.5}, {"weight": 2.25}]


@pytest.mark.parametrize(
    ("last", "value"), [("0.5", 0.5), ("007", "007"), ("1" * 20, int("1" * 20))]
)
def test_the_last_row_counts_as_much_as_the_first(column, last, value):
    assert column(["1"] * 500 + [last])[-1] == value


@pytest.mark.parametrize(
    "cells", [["1"] * 300 + ["9007199254740993"], ["0.5"] * 300 + ["0." + "1" * 25]]
)
def test_a_long_number_far_down_keeps_its_digits(column, cells):
    assert column([*cells, "0.5"])[300] == Decimal(cells[300])


def test_a_first_row_of_data_is_not_taken_for_names(load):
    content = "5.1,3,setosa\n6.2,4,virginica\n"
    with pytest.raises(MadgpuError, match="no_header=True"):
        load(content)
    assert load(content, no_header=True)[0] == {
        "column_1": 5.1,
        "column_2": 3,
        "column_3": "setosa",
    }
    assert load("land,2023,2024\nx,1,2\n", header_line=1) == [{"land": "x", "2023": 1, "2024": 2}]


def test_a_row_of_sums_is_noticed_whatever_its_label(load):
    content = "name,a,b\np,1,10\nq,2,20\nr,4,40\nyhteensä,7,70\n"
    with pytest.raises(MadgpuError, match="line 5 are the sums"):
        load(content)
    assert len(load(content, skip_line=5)) == 3
    assert len(load(content, totals="keep")) == 4


@pytest.mark.parametrize(("word", "encoding"), [("Москва", "cp1251"), ("東京都", "cp932")])
def test_other_code_pages_are_asked_about(load, word, encoding):
    content = f"n,city\n1,{word}\n".encode(encoding)
    with pytest.raises(MadgpuError, match=f'not UTF-8.* encoding="{encoding}"'):
        load(content)
    assert load(content, encoding=encoding) == [{"n": 1, "city": word}]


@pytest.mark.parametrize("rows", [3, 2000])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *(
            ("東京", "cp932"),
            ("テスト", "cp932"),
            ("男", "gbk"),
            ("서울", "cp949"),
            ("Да", "cp1251"),
        ),
        *(("中文", "big5"), ("台北", "big5"), ("台中", "big5"), ("新竹", "big5")),
    ],
)
def test_a_single_word_of_another_script_is_not_taken_for_western(load, word, encoding, rows):
    text = "".join(f"{n},{word if n % 2 else 'other'},{n * 3.7:.1f}\n" for n in range(rows))
    with pytest.raises(MadgpuError, match="encoding"):
        load(f"id,city,amount\n{text}".encode(encoding))


def test_names_stay_as_written_where_the_database_allows_it(load, capsys):
    [row] = load(',"a ""b"" %s; --",xmin,v,v\n0,1,2,3,4\n')
    assert row == {"column_1": 0, 'a "b" %s; --': 1, "xmin_": 2, "v": 3, "v_5": 4}
    notes = capsys.readouterr().err
    assert all(name in notes for name in ("column_1", "xmin_", "v_5"))


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("a,a_3,a", ["a", "a_3", "a_4"]),
        ("a,a,a_2", ["a", "a_3", "a_2"]),
        (",column_1,b", ["column_2", "column_1", "b"]),
        ("xmin_,xmin__3,xmin", ["xmin_", "xmin__3", "xmin__4"]),
    ],
)
def test_a_new_name_never_takes_the_place_of_another_column(load, header, names):
    assert load(f"{header}\n1,2,3\n") == [dict(zip(names, [1, 2, 3]))]


@pytest.mark.parametrize("word", ["café", "España", "€5", "Größe", "€€€", "ação"])
def test_one_western_word_far_down_is_read(load, word):
    rows = load(("n,v\n" + "1,x\n" * 60_000 + f"2,{word}\n").encode("cp1252"))
    assert rows[-1] == {"n": 2, "v": word}


def test_a_file_that_a_browser_unpacked_loads_under_its_old_name(client, table, tmp_path):
    (tmp_path / "data.csv.gz").write_text(CLEAN, encoding="utf-8")
    assert client.load(tmp_path / "data.csv.gz", table)["rows"] == 3


def test_two_possible_delimiters_are_asked_about(load):
    with pytest.raises(MadgpuError, match="delimiter="):
        load("a;b,c\n1;2,3\n4;5,6\n")


def test_choices_made_for_the_user_are_reported(load, capsys):
    load("Report\nzip,city,size\n01234,Köln,NA\n98765,Bonn,3\n".encode("cp1252"))
    notes = capsys.readouterr().err
    assert all(part in notes for part in ("Windows-1252", "line 2 as the header", "01234", '"NA"'))


def test_a_misspelt_option_names_the_right_one(load):
    with pytest.raises(MadgpuError, match='did you mean "delimiter"'):
        load(CLEAN, delimeter=";")


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    # Greenplum's automatic ANALYZE overflows on the very largest doubles.
    numbers=st.lists(st.floats(-1e308, 1e308), min_size=1, max_size=8),
    mark=st.sampled_from(".,"),
    separator=st.sampled_from(",;\t"),
)
def test_any_numbers_arrive_exactly(db, table, column, numbers, mark, separator):
    numbers = [0.5, *numbers]
    cells = [repr(number).replace(".", mark) for number in numbers]
    column(cells, separator, totals="keep")
    # As bytes, because Greenplum 6 prints only 15 digits.
    stored = db.rows(f"SELECT float8send(value) AS bytes FROM {table} ORDER BY n")
    assert [struct.unpack(">d", row["bytes"])[0] for row in stored] == numbers
