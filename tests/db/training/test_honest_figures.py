"""autofit's figures describe the rows to come, and a warm start keeps up with them."""

import io
import json
import zipfile

import pytest

from tests.helpers.messy import hashed

QUICK = {"max_seconds": 0.01}


def rows(columns, last, first=1):
    return hashed(f"SELECT {columns} FROM generate_series({first}, {last}) i")


def listed(db, model):
    return db.row("SELECT * FROM madgpu.models WHERE model = %s", f"public.{model}")


def days(first, last, shop="'a'::text"):
    sales = "(100 + i * 0.5 + 20 * (i % 7 = 6)::int + r(1) / 250.0)::float8 AS sales"
    return rows(f"date '2023-01-01' + i AS day, {shop} AS shop, {sales}", last, first)


@pytest.fixture(scope="module")
def sales_model(shared_db):
    shop = "(ARRAY['a', 'b'])[1 + i % 2]"
    shared_db.run(f"CREATE TABLE past AS {days(0, 730, shop)}")
    shared_db.run(f"CREATE TABLE coming AS {days(731, 819, shop)}")
    shared_db.notices.clear()
    fitted = shared_db.autofit("sales_model", "past", "sales")
    return fitted, "\n".join(shared_db.notices)


def test_the_figure_of_dated_rows_holds_later_and_the_trend_goes_on(db, sales_model):
    fitted, notices = sales_model
    assert 'the latest rows by "day"' in notices and "gives the label away" not in notices
    assert "may be well above" not in notices
    model = listed(db, "sales_model")
    assert model["validation_by"] == {"time": "day"} and fitted["rows"] == 731
    assert model["val_metrics"] == fitted["val_metrics"]
    # Last week's mean would be off by 25.
    assert (
        db.evaluate("sales_model", "coming")["metrics"]["mae"] < 2 * model["val_metrics"]["mae"] < 5
    )
    assert not db.said("far outside")


def test_a_notice_says_if_the_level_has_drifted_before(db, table):
    columns = "date '2023-01-01' + i AS day, 100.0 * (i BETWEEN 150 AND 200)::int + sin(i) AS y"
    table("drifting", "AS " + rows(columns, 400))
    db.autofit("drifted", "drifting", "y", **QUICK)
    assert db.said('the level of "y" has drifted by up to')


def test_a_trend_goes_on_for_as_long_as_training_lasted(db, table, sales_model):
    table("far", f"AS {days(2000, 2009)}")
    predicted = [row["prediction"] for row in db.predict("sales_model", "far", "day")]
    assert min(predicted) == pytest.approx(100 + 1460 * 0.5, rel=0.03)
    assert db.said('have a time in column "day" that is far outside')[0].startswith("10 rows")
    by_expression = db.column(
        "SELECT madgpu.predict_value('sales_model', f) FROM far f ORDER BY day"
    )
    assert by_expression == pytest.approx(predicted, rel=1e-5)


def test_a_model_with_a_trend_can_be_exported_and_built_upon(db, sales_model):
    exported = db.export("sales_model")
    with zipfile.ZipFile(io.BytesIO(exported)) as file:
        assert json.loads(file.read("madgpu.json"))["features"][0]["labels"] == [0]
    db.call("import_model", "sales_again", exported, "day, shop", "sales")
    again, own = (db.evaluate(name, "coming")["loss"] for name in ("sales_again", "sales_model"))
    assert again == pytest.approx(own, rel=1e-2)
    db.call("embed", "sales_model", "coming", "sales_embedded")
    assert db.value("SELECT max(cardinality(embedding)) FROM sales_embedded") == 8 * 128


def test_a_warm_start_validates_on_the_new_period_and_then_learns_it(db, table, sales_model):
    db.run("CREATE TABLE monthly AS TABLE sales_model")
    table("grown", "AS TABLE past")
    # In the new quarter sales jump, and a shop opens that sells more.
    db.run("INSERT INTO grown SELECT day, shop, sales + 50 FROM coming")
    db.run("INSERT INTO grown SELECT day, 'new', sales + 250 FROM coming")
    fitted = db.fit("monthly", "grown", "sales", epochs=15, warm_start=True)
    assert fitted["val_metrics"]["mae"] > 100 and fitted["rows"] == 909 and not db.said("flatter")
    table("latest", "AS SELECT * FROM grown WHERE day > '2025-01-15'")
    assert db.evaluate("monthly", "latest")["metrics"]["mae"] < 10
    db.fit("monthly", "grown", "sales", epochs=1, warm_start=True)
    assert db.said("flatter it; add later rows")
    table("one_day", f"AS {days(820, 820)}")
    assert db.fit("monthly", "one_day", "sales", epochs=1, warm_start=True)["val_loss"] is None
    assert db.said("too few rows to hold any out")
    assert listed(db, "monthly")["validation_by"] == {"time": "day"}


def test_a_warm_start_keeps_the_holdout_and_learns_new_categories(db, table):
    sales = "100 + 50 * (i % 2) + 10 * sin(i) + 9 * cos(7 * i) AS sales"
    others = "sin(i) AS x, 'c' || i % 200 AS customer, ARRAY['t' || i % 3] AS tags"
    table("months", "AS " + rows(f"{others}, (ARRAY['b', 'd'])[1 + i % 2] AS shop, {sales}", 500))
    first = db.autofit("shops", "months", "sales", encode={"customer": "id"})
    before = listed(db, "shops")
    table("first_month", "AS TABLE months")
    others = "sin(i), 'a' || i % 50, ARRAY['new']"
    new = f"{others}, (ARRAY['a', 'c'])[1 + i % 2], (ARRAY[500, 10])[1 + i % 2]"
    db.run(f"INSERT INTO months {rows(new, 1000)}")
    # Making room for the new categories changes no earlier answer.
    db.run("CREATE TEMP TABLE still AS TABLE shops")
    db.fit("still", "months", "sales", epochs=1, warm_start=True, compile_params="optimizer=SGD(0)")
    old, same = (db.evaluate(name, "first_month")["loss"] for name in ("shops", "still"))
    assert same == pytest.approx(old, rel=1e-4)
    db.run("DROP TABLE still")
    second = db.fit("shops", "months", "sales", epochs=4, warm_start=True)
    assert db.said('"customer", "tags", "shop" has new categories') and not db.said("flatter it")
    assert second["val_loss"] < 200 and 800 < second["rows"] - first["rows"] < 900
    after = listed(db, "shops")
    assert after["created_at"] == before["created_at"] <= before["trained_at"] < after["trained_at"]
    db.predict("shops", "months", "shop")
    means = db.column("SELECT avg(prediction)::float8 FROM predicted GROUP BY shop ORDER BY shop")
    assert means == pytest.approx([500, 100, 10, 150], abs=12)


def test_copies_of_a_coin_toss_are_not_predictable(db, table):
    tosses = rows("r(1) AS a, r(2) AS b, r(3) AS c, r(4) AS d, r(5) AS e, r(6) < 500 AS won", 250)
    table("joined", f"AS SELECT t.* FROM ({tosses}) t, generate_series(1, 4)")
    assert db.autofit("tosses", "joined", "won")["val_metrics"]["accuracy"] < 0.75
    assert not db.said("may flatter")


@pytest.mark.parametrize(
    ("column", "options", "by"),
    [
        ("i AS customer_id,", {"exclude": ["customer_id"]}, {"group": "customer_id"}),
        ("md5(i::text) AS who,", {"features": "income, age, x"}, {"group": "who"}),
        ("i AS customer_id,", {}, "random"),
        ("", {}, "random"),
    ],
)
def test_it_says_whether_the_figure_holds_for_new_customers(db, table, column, options, by):
    customers = rows(f"{column} sin(i) AS income, cos(3 * i) AS age, r(3) < 300 AS bad", 150)
    table(
        "seen",
        f"AS SELECT c.*, sin(income + n) AS x FROM ({customers}) c, generate_series(1, 10) n",
    )
    fitted = db.autofit("customers", "seen", "bad", **options, **QUICK)
    assert listed(db, "customers")["validation_by"] == by
    if by == "random":
        assert db.said("the figures hold for known ones")
    else:
        assert db.said("the figures hold for new ones") and fitted["rows"] == 1500
        assert 0.25 < fitted["val_metrics"]["auc"] < 0.75


@pytest.mark.parametrize(
    ("columns", "options", "by"),
    [
        ("date '1960-01-01' + i * 9 AS birth_date, r(2) > 500 AS y", {}, "random"),
        ("date '2024-01-01' + i / 150 AS day, r(2) > 500 AS y", {}, {"time": "day"}),
        ("date '2024-01-01' + i AS day, r(2) > 500 AS y", {"exclude": "day"}, {"time": "day"}),
        ("date '2024-01-01' + i AS day, r(2) > 500 AS y", {"validation_by": "random"}, "random"),
        (
            "json_build_object('at', date '2024-01-01' + i) AS event, r(2) > 500 AS y",
            {},
            {"time": "event.at"},
        ),
        # The latest rows all have one class.
        ("date '2024-01-01' + i AS day, i > 200 AS y", {}, "random"),
    ],
)
def test_which_rows_count_as_dated(db, table, columns, options, by):
    table("perhaps_dated", "AS " + rows(f"sin(i) AS x, {columns}", 400))
    db.autofit("chosen_split", "perhaps_dated", "y", **options, **QUICK)
    assert listed(db, "chosen_split")["validation_by"] == by
    assert bool(db.said("may not hold for later rows")) == ("i > 200" in columns)
    assert not db.said("gives the label away")


@pytest.mark.long
def test_every_kind_of_row_is_learnt_where_there_are_few(db, table):
    table("lookup", "AS " + rows("'k' || i % 30 AS kind, mod(i, 30) % 4 = 1 AS y", 600))
    assert db.autofit("looked_up", "lookup", "y")["rows"] == 600
    assert db.evaluate("looked_up", "lookup")["metrics"]["accuracy"] == 1


def test_scoring_tells_of_a_change_of_units_until_training_has_seen_it(db, table):
    table("kilograms", "AS " + rows("50 + r(1) / 20.0 AS mass, sin(i) AS y", 200))
    table("grams", "AS SELECT 1000 * mass AS mass, y FROM kilograms")
    db.fit("weighed", "kilograms", "y", epochs=1)
    db.evaluate("weighed", "kilograms")
    assert not db.said("far outside")
    db.predict("weighed", "grams")
    assert db.said('have a value in column "mass" that is far outside')[0].startswith("200 rows")
    db.fit("weighed", "grams", "y", epochs=1, warm_start=True)
    db.notices.clear()
    db.evaluate("weighed", "grams")
    assert not db.said("far outside")
