"""How autofit takes each column, key and label of a real table."""

import json

import psycopg
import pytest

from tests.helpers.expressions import assert_as_predict
from tests.helpers.messy import hashed, keras_answers
from tests.helpers.onnx_files import assert_file_as_predict

QUICK = {"max_seconds": 0.01}
BOILERPLATE = "repeat('This message is confidential. ', 9)"
MOMENT = "timestamp '2024-01-01' + i * interval '7 hours'"
# By name: the column, and its encoding. The rows are in the order of i.
COLUMNS = {
    "plain": ("i", "left out"),
    "with_a_null": ("NULLIF(i, 7)", "left out"),
    "as_numeric": ("i::numeric(10, 2)", "left out"),
    "as_float": ("i::float8", "left out"),
    "as_text": ("i::text", "left out"),
    "with_gaps": ("(5000 + i * 2 + r(1) % 2)::real", "left out"),
    "order_no": ("i::int8 * i * 1009", "left out"),
    "year": ("1700 + i", "number"),
    "dose": ("i::float8", "number"),
    "customerID": ("(r(2) % 30)::float8", "category"),
    "paid": ("r(2) % 30", "number"),
    "zip": ("(10000 + r(3) % 40)::text", "category"),
    "padded": ("lpad((r(4) % 40)::text, 3, '0')", "category"),
    "area": ("CASE WHEN i % 5 = 0 THEN 'N/A' ELSE (r(5) / 7.0)::numeric(9, 1)::text END", "number"),
    "listed": (f"CASE WHEN i % 9 = 0 THEN '' ELSE ({MOMENT})::text END", "time"),
    "opens": ("to_char(time '00:00' + r(6) * interval '86 s', 'HH24:MI')", "time"),
    "fee": ("to_char(r(17) * 7.25 - 900, 'FM\"$\"9,990.00')", "number"),
    "share": ("replace((r(18) / 10.0)::numeric(4, 1)::text, '.', ',') || ' %'", "number"),
    "sold": (f"to_char({MOMENT}, 'FMMM/FMDD/YYYY HH24:MI')", "time"),
    "due": ("to_char(date '2024-01-01' + r(19), 'DD.MM.YYYY')", "time"),
    "coupon": ("CASE WHEN r(7) < 300 THEN md5(i::text) END", "presence"),
    "voucher": ("CASE WHEN r(8) < 300 THEN md5(i::text) ELSE '' END", "presence"),
    "referrer": ("CASE WHEN r(9) < 300 THEN md5(i::text) ELSE 'none' END", "category"),
    "ticked": ("CASE WHEN r(10) < 300 THEN 1 END", "presence"),
    "same": ("'same'::text", "left out"),
}
KEYS = (
    "json_build_object('cart', json_build_object('total', r(11), 'id', i, 'gift',"
    " json_build_object('wrap', 'w' || r(12) % 3), 'extras', '{}'::json),"
    f" 'tags', ARRAY['t' || r(13) % 5], 'store_id', i % 40, 'order_no', i, 'at', {MOMENT},"
    " 'weight', r(14)::text, 'items', json_build_array(json_build_object('n', i)),"
    " 'none', NULL, 'empty', '[]'::json, 'version', 2, 'only' || LEAST(i, 2), r(15),"
    " 'code', CASE WHEN r(16) < 300 THEN md5(i::text) END)"
)


def rows(columns, count=300):
    return hashed(f"AS SELECT {columns} FROM generate_series(1, {count}) i")


def encodings(db, model):
    return {name: row["encoding"] for name, row in db.features(model).items()}


@pytest.fixture(scope="module")
def assorted(shared_db):
    listed = ", ".join(f'{value} AS "{name}"' for name, (value, _) in COLUMNS.items())
    columns = f"i AS id, {listed}, {KEYS} AS doc, r(11) > 500 AS y"
    shared_db.run(f"CREATE TABLE assorted {rows(columns)}")
    shared_db.autofit("assorted_model", "assorted", "y", **QUICK)
    return "assorted_model"


def test_each_column_is_taken_for_what_its_name_and_values_say(db, assorted):
    found = {name: kind for name, kind in encodings(db, assorted).items() if "." not in name}
    expected = {name: kind for name, (_, kind) in COLUMNS.items()}
    assert found == {**expected, "id": "left out", "doc": "keys"}


def test_features_accounts_for_every_key(db, assorted):
    found = db.features(assorted)
    for used in (
        '"at" (trend',
        '"cart.gift.wrap" (one-hot over 3 ',
        '"cart.total" (scaled',
        '"code" (only whether',
        '"only2" (scaled',
        '"store_id" (one-hot over 40 ',
        '"tags" (one input for each of 5 ',
        '"weight" (scaled',
    ):
        assert used in found["doc"]["detail"]
    expected = {
        **dict.fromkeys(["doc.cart.id", "doc.order_no"], "an identifier"),
        **{"doc.cart.extras": "empty objects", "doc.empty": "empty arrays", "doc.none": "nulls"},
        **{"doc.items": "array of objects", "doc.version": "constant", "doc.only1": "one row"},
    }
    reasons = {name: row["detail"] for name, row in found.items() if "." in name}
    assert reasons.keys() == expected.keys() and all(expected[n] in reasons[n] for n in expected)


def test_expressions_and_the_manuals_recipe_read_them_as_predict_does(db, assorted, tmp_path):
    assert_as_predict(db, assorted, "assorted")
    expected = [row["probabilities"][1] for row in db.predict(assorted, "assorted", "id")]
    found = keras_answers(db, assorted, "assorted", tmp_path)
    assert found[:, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
def test_an_onnx_file_reads_them_as_predict_does(db, assorted):
    assert_file_as_predict(db, assorted, "assorted")


def test_options_name_keys_as_they_name_columns(db, assorted):
    options = {
        "features": "doc, listed",
        "exclude": ["doc.cart"],
        "encode": {"doc": "keys", "doc.store_id": "id", "doc.at": "time", "listed": "time"},
    }
    db.fit("told", "assorted", "y", nulls="impute", epochs=1, **options)
    found = db.features("told")
    assert '"store_id" (an embedding' in found["doc"]["detail"]
    assert '"at" (trend' in found["doc"]["detail"] and found["listed"]["encoding"] == "time"
    assert "exclude" in found["doc.cart.gift.wrap"]["detail"]
    for wrong, message in (
        ({"exclude": ["doc.wieght"]}, 'did you mean "doc.weight"'),
        ({"encode": {"doc.items": "id"}}, "not among the keys"),
        ({"encode": {"doc.at": "image"}}, "cannot be encoded"),
    ):
        with pytest.raises(psycopg.Error, match=message):
            db.autofit("refused", "assorted", "y", **wrong)


def test_keys_beyond_the_limits_are_named(db, table):
    wide = json.dumps({f"k{n:04}": 0 for n in range(1003)})
    deep = '{"a": ' * 8 + "1" + "}" * 8
    columns = f"'{wide}'::jsonb AS wide, '{deep}'::jsonb AS deep, r(1) AS x, r(1) > 500 AS y"
    db.autofit("limited", table("many_keys", rows(columns, 20)), "y", **QUICK)
    reasons = {name: row["detail"] for name, row in db.features("limited").items()}
    assert reasons["wide.k0199"] == "constant" and "200 most frequent" in reasons["wide.k0200"]
    assert "3 more keys" in reasons["wide.*"] and "too deep" in reasons["deep" + ".a" * 6]


def test_text_is_found_behind_boilerplate_and_after_unlike_first_rows(db, table):
    words = "'the lamp was fine in order ' || i"
    columns = (
        f"{BOILERPLATE} || i % 3 || {BOILERPLATE} AS mail, i % 2 = 0 AS y,"
        f" CASE WHEN i > 2200 THEN {words} ELSE 'none' END AS late_text,"
        f" CASE WHEN i > 2200 THEN 'c' || i % 50 ELSE '1' END AS late_words,"
        " CASE WHEN i > 2200 THEN r(1)::text ELSE '?' END AS late_numbers,"
        f" json_build_object('note', json_build_object('body', {words})) AS doc"
    )
    db.autofit("sorted_model", table("in_order", rows(columns, 2400)), "y", **QUICK)
    assert encodings(db, "sorted_model") == {
        **{"mail": "text", "late_text": "text", "doc": "keys"},
        **{"late_words": "category", "late_numbers": "number"},
    }
    assert "TF-IDF" in db.features("sorted_model")["doc"]["detail"]


def test_a_label_of_numbers_in_text_is_a_quantity_and_its_placeholders_are_skipped(db, table):
    label = "CASE WHEN i <= 10 THEN 'N/A' ELSE to_char(r(1) * 2, 'FM9,990') END"
    table("written", rows(f"i AS id, r(1) AS x, {label} AS y"))
    assert db.autofit("written_model", "written", "y")["val_metrics"]["mae"] < 40
    assert db.said("skipped 10 rows")
    assert db.evaluate("written_model", "written")["metrics"]["mae"] < 40
    assert len(db.predict("written_model", "written", "id")) == 300


def test_the_manuals_recipe_follows_the_trend_of_a_time_in_text(db, table, tmp_path):
    written = "(date '2020-01-01' + i * 3)::text"
    table("rising", rows(f"i AS id, {written} AS written, i + r(1) / 100.0 AS y"))
    db.autofit("rising_model", "rising", "y", **QUICK)
    assert "the trend goes on" in db.features("rising_model")["written"]["detail"]
    table("later", rows(f"i AS id, CASE WHEN i > 1 THEN {written} END AS written", 400))
    expected = [float(row["prediction"]) for row in db.predict("rising_model", "later", "id")]
    found = keras_answers(db, "rising_model", "later", tmp_path)
    assert found[:, 0] == pytest.approx(expected, abs=0.01)


def test_dates_in_a_local_notation_order_the_validation(db, table):
    table("dated", rows("to_char(date '2024-01-01' + i, 'MM/DD/YYYY') AS day, r(1) AS y"))
    db.autofit("dated_model", "dated", "y", **QUICK)
    assert "written like 12/31/2024" in db.features("dated_model")["day"]["detail"]
    held_out = db.value("SELECT info -> 'model' -> 'holdout' FROM dated_model WHERE piece = 0")
    assert held_out["by"] == {"time": "day"}


def test_a_label_of_money_is_a_quantity_and_a_key_of_years_is_a_feature(db, table):
    table("yearly", "(year int PRIMARY KEY, y money)")
    db.run("INSERT INTO yearly SELECT i, (i - 1900)::numeric FROM generate_series(1950, 2020) i")
    assert "mae" in db.autofit("yearly_model", "yearly", "y", **QUICK)["val_metrics"]
    assert encodings(db, "yearly_model") == {"year": "number"}


@pytest.mark.long
def test_whether_a_row_has_a_coupon_is_learnt(db, table):
    columns = "r(1) AS size, CASE WHEN r(2) < 300 THEN md5(i::text) END AS coupon,"
    table("baskets", rows(f"{columns} (r(2) < 300) <> (r(3) < 100) AS bought", 900))
    db.autofit("basket_model", "baskets", "bought")
    assert db.evaluate("basket_model", "baskets")["metrics"]["accuracy"] > 0.88


@pytest.mark.long
def test_a_nested_key_is_learnt(db, table):
    table("events", rows(f"{KEYS}::jsonb AS payload, r(11) > 500 AS large", 600))
    assert db.autofit("event_model", "events", "large")["val_metrics"]["accuracy"] > 0.9


@pytest.mark.long
def test_numbers_in_text_are_learnt(db, table):
    area = "(20 + r(1) * 0.18)::numeric(9, 1)"
    columns = f"{area}::text AS area, ({MOMENT})::text AS listed, 1 + i % 4 AS floor"
    table("flats", rows(f"{columns}, ({area} * 10 + i % 4)::float8 AS rent", 900))
    assert db.autofit("rent_model", "flats", "rent")["val_metrics"]["mae"] < 10
    assert encodings(db, "rent_model") == {"area": "number", "listed": "time", "floor": "number"}


@pytest.mark.long
def test_text_among_placeholders_is_learnt(db, table):
    said = "'the lamp was ' || (ARRAY['good', 'bad'])[1 + i % 2] || ' in order ' || r(2) * 997"
    remark = f"CASE WHEN r(1) < 550 THEN 'no comment' ELSE {said} END"
    table("survey", rows(f"{remark} AS remark, i % 2 = 0 AS pleased", 900))
    db.autofit("mood_model", "survey", "pleased")
    assert db.evaluate("mood_model", "survey")["metrics"]["accuracy"] > 0.69
