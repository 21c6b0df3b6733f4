"""What autofit chooses, and that the result is an ordinary model."""

import numpy as np
import psycopg
import pytest

from tests.helpers.messy import hashed


def rows(columns, count=300):
    return hashed(f"AS SELECT {columns} FROM generate_series(1, {count}) i")


def test_it_keeps_the_best_epoch_and_reports_what_predictions_score(db, table):
    columns = "r(1) AS x, r(2) AS noise, r(1) + r(3) > 1000 AS y"
    table("noisy", rows(columns, 400))
    table("noisy_test", rows(columns.replace("r(1)", "r(4)").replace("r(3)", "r(5)"), 400))
    fitted = db.autofit("chosen", "noisy", "y", validation="noisy_test")
    history = db.call("history", "chosen")
    best = min(history, key=lambda epoch: epoch["val_loss"])
    assert best["epoch"] < len(history) == fitted["epochs"] and fitted["rows"] == 400
    listed = db.row("SELECT * FROM madgpu.models WHERE model = 'public.chosen'")
    assert (listed["source"], listed["best_epoch"]) == ("public.noisy", best["epoch"])
    assert listed["val_metrics"] == fitted["val_metrics"] == best["val_metrics"]
    own = [row["probabilities"][row["y"]] for row in db.predict("chosen", "noisy_test", "y")]
    assert listed["val_loss"] == fitted["val_loss"] == pytest.approx(-np.log(own).mean(), rel=1e-4)
    assert db.said('classification of "y" into 2 classes') and not db.said("gives the label away")


@pytest.mark.parametrize(
    ("label", "options", "task"),
    [
        ("i % 3", {}, "classification"),
        ("(i % 2)::float8", {}, "classification"),
        ("i % 15", {}, "classification"),
        ("i % 15 * 100", {}, "regression"),
        ("i % 4 / 2.0", {}, "regression"),
        ("i % 50", {}, "regression"),
        ("i % 3", {"task": "regression"}, "regression"),
    ],
)
def test_the_task_follows_the_labels_values(db, table, label, options, task):
    table("labelled", rows(f"r(1) AS x, {label} AS y"))
    db.autofit("chosen", "labelled", "y", max_seconds=0.01, **options)
    assert db.value("SELECT task FROM madgpu.models WHERE model = 'public.chosen'") == task
    assert db.said("max_seconds is up after epoch 1")
    if task == "regression":
        assert any(row["prediction"] % 1 for row in db.predict("chosen", "labelled"))


def test_it_leaves_out_what_cannot_help_and_warns_of_a_leak(db, table):
    table(
        "orders",
        rows(
            "i * 9 AS serial_number, md5(i::text)::uuid AS token, 'note ' || i AS note, 7 AS seven,"
            " 'same'::text AS same, NULL::float8 AS nothing, NULL::real[] AS no_arrays,"
            " '{}'::jsonb AS no_keys, r(1) AS secret, i * 7919 % 100003 AS amount, i % 5 AS region,"
            " CASE WHEN r(2) > 600 THEN r(3) END AS refund, 'was ' || (r(2) > 600) AS status,"
            " CASE WHEN i > 10 THEN r(2) > 600 END AS y"
        ),
    )
    db.run("ALTER TABLE orders ADD COLUMN n serial")
    fitted = db.autofit("chosen", "orders", "y", exclude=["secret"], max_seconds=0.01)
    found = db.features("chosen")
    reasons = {name: row["detail"] for name, row in found.items() if row["encoding"] == "left out"}
    expected = {
        **dict.fromkeys(["serial_number", "token", "note", "n"], "identifier"),
        **dict.fromkeys(["seven", "same"], "constant"),
        **dict.fromkeys(["nothing", "no_arrays"], "only NULL"),
        **{"no_keys": "key", "secret": "exclude"},
    }
    assert reasons.keys() == expected.keys() and all(expected[n] in reasons[n] for n in expected)
    assert db.said('column "refund", "status" gives the label away')
    assert db.said("skipped 10 rows") and fitted["rows"] == 290
    db.autofit(
        "chosen", "orders", "y", features="serial_number, seven, nothing, note", max_seconds=0.01
    )
    assert [row["encoding"] for row in db.features("chosen").values()] == ["number"] * 3 + [
        "category"
    ]


def test_a_regression_follows_a_long_tail_but_not_beyond_the_training_rows(db, table):
    table(
        "long_tail",
        rows(
            "exp(power(r(1) / 500.0, 2)) AS x, (3 * exp(power(r(1) / 500.0, 2)))::float8 AS y", 1000
        ),
    )
    db.autofit("chosen", "long_tail", "y")
    table("asked", "AS SELECT unnest(ARRAY[30, 45, 1e9, 1e30]::float8[]) AS x")
    low, high, *beyond = (row["prediction"] for row in db.predict("chosen", "asked", "x"))
    assert [low, high] == pytest.approx([90, 135], rel=0.05)
    assert beyond == pytest.approx([3 * np.exp(4)] * 2, rel=0.1)


def test_a_leak_of_a_quantity_is_found_in_any_form(db, table):
    table("prices", rows("exp(r(1) / 100.0) AS y, -r(1) AS rank, r(1) + r(2) AS related"))
    db.autofit("chosen", "prices", "y", max_seconds=0.01)
    assert db.said('column "rank" gives the label away')


@pytest.mark.parametrize(
    ("columns", "count", "message"),
    [
        (
            "point(i, i) AS p, r(1) AS x, ''::bytea AS b, i > 9 AS y",
            99,
            '"p" is point, column "b" is bytea.*"exclude"',
        ),
        ("1 AS one, md5(i::text) AS code, i > 9 AS y", 99, "no column .* can be learnt from"),
        ("r(1) AS x, i > 2 AS y", 5, "needs 10"),
        ("r(1) AS x, md5(i::text) AS y", 99, "too many for classes"),
        ("array_fill(i, ARRAY[100001]) AS x, i > 9 AS y", 20, "limit is 100000"),
        ("array_fill(i, ARRAY[2, 1 + i % 3]) AS x, i > 9 AS y", 99, "one shape"),
    ],
)
def test_a_table_that_it_cannot_take_is_refused(db, table, columns, count, message):
    table("unfit", rows(columns, count))
    with pytest.raises(psycopg.Error, match=message):
        db.autofit("refused", "unfit", "y")
    assert not db.exists("refused")


@pytest.mark.long
def test_every_backend_trains_it_and_scores_it_alike(db, table, backends):
    table(
        "mixed",
        rows(
            "i AS id, r(1) AS x, 'c' || i % 150 AS c, r(1) * 2 + 5000.0 AS y, 'k' || r(1) / 334 "
            "AS k",
            450,
        ),
    )
    answers = []
    for backend in backends:
        fitted = db.autofit(f"on_{backend}", "mixed", "y, k", backend=backend)
        assert fitted["val_metrics"]["y_rmse"] < 100 and fitted["val_metrics"]["k_accuracy"] > 0.85
        predicted = db.predict("on_tensorflow", "mixed", "id", backend=backend)
        answers.append([float(row["prediction_y"]) for row in predicted])
    assert db.features("on_tensorflow")["c"]["encoding"] == "id"
    assert answers == [pytest.approx(answers[0], rel=1e-5)] * len(backends)


@pytest.mark.long
def test_a_seed_gives_one_model_on_a_simulated_gpu_too(db, table, configure):
    table("small", rows("r(1) AS x, 'c' || i % 3 AS c, r(1) > 500 AS y, 1 + i % 2 AS w", 100))
    first = db.autofit("once", "small", "y", weight="w", class_weight="balanced")
    db.autofit("twice", "small", "y", weight="w", class_weight="balanced")
    assert db.state("once") == db.state("twice")
    configure(simulated_gpus=1)
    on_gpu = db.autofit("twice", "small", "y", weight="w", class_weight="balanced", device="gpu")
    assert on_gpu["gpu_workers"] == 1 and on_gpu["val_loss"] == pytest.approx(
        first["val_loss"], abs=0.05
    )


def test_a_warm_start_goes_on_from_it_with_the_same_rows_held_out(db, messy_model):
    db.run(f"CREATE TEMP TABLE further AS SELECT * FROM {messy_model}")
    before = db.row("SELECT * FROM madgpu.models WHERE model = 'public.messy_model'")
    still = {"compile_params": "optimizer=Adam(0)", "validation_split": 0.1, "seed": None}
    same = db.fit("further", "messy", "y", epochs=1, warm_start=True, **still)
    assert same["val_loss"] == pytest.approx(before["val_loss"], rel=1e-4)
    db.run(f"DELETE FROM further; INSERT INTO further SELECT * FROM {messy_model}")
    db.fit("further", "messy_test", "y", epochs=2, warm_start=True)
    assert (
        db.evaluate("further", "messy_test")["loss"]
        < db.evaluate(messy_model, "messy_test")["loss"]
    )
    db.run("DROP TABLE further")


def test_every_row_is_learnt_and_a_warm_start_keeps_each_member_s_fold(db, table):
    columns = "r(1) AS x, 'c' || i % 3 AS c, r(1) + r(2) > 1000 AS y"
    table("folded", rows(columns))
    fitted = db.autofit("on_folds", "folded", "y")
    assert fitted["rows"] == 300 and db.said("each of the 8 members holds out a different part")
    # Seven of the eight members have trained on each row.
    assert db.evaluate("on_folds", "folded")["loss"] < fitted["val_loss"] < 0.6
    still = {"compile_params": "optimizer=Adam(0)", "seed": None}
    same = db.fit("on_folds", "folded", "y", epochs=1, warm_start=True, **still)
    assert same["val_loss"] == pytest.approx(fitted["val_loss"], rel=1e-4)
    db.run("INSERT INTO folded SELECT x, 'new', true FROM folded")
    db.fit("on_folds", "folded", "y", epochs=3, warm_start=True)
    assert db.said('"c" has new categories') and not db.said("flatter")
    new = [row for row in db.predict("on_folds", "folded", "c") if row["c"] == "new"]
    assert np.mean([row["prediction"] for row in new]) > 0.9


def test_folds_tell_no_member_the_labels_that_it_holds_out(db, table):
    """Members that shared their gates would get nearly all of these coin tosses right."""
    noise = "(SELECT array_agg(hashtext(i || '/' || n)) FROM generate_series(1, 250) n) AS x"
    table("wide_noise", rows(f"{noise}, r(0) > 500 AS y", 60))
    db.autofit("of_noise", "wide_noise", "y")
    history = db.call("history", "of_noise")
    assert history[-1]["loss"] < 0.1 and min(epoch["val_loss"] for epoch in history) > 0.5


def test_a_share_that_was_asked_for_is_never_learnt(db, table):
    table("shared_out", rows("r(1) AS x, r(1) > 500 AS y"))
    fitted = db.autofit("chosen", "shared_out", "y", validation_split=0.2, max_seconds=0.01)
    assert fitted["rows"] == pytest.approx(240, abs=2) and db.said("more to validate on")


def test_several_workers_take_turns_on_a_table_with_folds(postgresql, table):
    db = postgresql
    table("in_parts", rows("r(1) AS x, r(1) > 500 AS y", 800))
    fitted = db.autofit("in_turns", "in_parts", "y", workers=3, max_seconds=0.01)
    assert db.said("3 workers take turns") and fitted["val_metrics"]["auc"] > 0.9
    assert len([each for each in db.call("devices_used", "in_turns") if each["rows"]]) == 3


def test_several_workers_train_different_members_at_once(parallel):
    db, columns = parallel, "r(1) AS a, r(2) AS b, (r(1) > 500) = (r(2) > 300) AS y"
    # On Greenplum, a smaller table goes to fewer segments.
    count = 100_000 if db.greenplum else 1600
    db.run(f"CREATE TEMP TABLE shared {rows(columns, count)}")
    fitted = db.autofit("at_once", "shared", "y", validation_split=0.1, **db.several())
    db.run("DROP TABLE shared")
    assert db.said("3 workers train different members at once")
    assert fitted["val_metrics"]["accuracy"] > 0.93
    used = [each["rows"] for each in db.call("devices_used", "at_once")]
    assert all(used) and sum(used) == fitted["rows"] == pytest.approx(0.9 * count, rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"validation_split": 0.1, "workers": 2}])
def test_every_backend_trains_on_folds_and_in_groups(postgresql, table, backends, options):
    table("crossed", rows("r(1) AS a, r(2) AS b, (r(1) > 500) = (r(2) > 300) AS y", 600))
    for backend in backends:
        fitted = postgresql.autofit("by_backend", "crossed", "y", backend=backend, **options)
        assert fitted["val_metrics"]["accuracy"] > 0.9
