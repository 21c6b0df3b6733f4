"""A reported metric is the figure that anyone would compute from predict's output."""

import numpy as np
import psycopg
import pytest

from madgpu.model.compile import allowed_compile
from tests.helpers import reference_metrics as reference
from tests.helpers.networks import dense, sequential

CLASS_LOSSES = [
    *(name for family in ("sparse", "categorical", "binary")
      for name in allowed_compile.LOSS_FAMILIES[family]),
    "BinaryCrossentropy(from_logits=True)",
    "SparseCategoricalCrossentropy(from_logits=True)",
]  # fmt: skip


def mostly_long(losses, usual):
    """Each loss costs a trace, so `make test` takes those at these positions alone."""
    return [
        pytest.param(loss, marks=() if index in usual else pytest.mark.long)
        for index, loss in enumerate(losses)
    ]


@pytest.fixture(params=[1, 3], ids=["one worker", "three workers"])
def job(request, db, parallel):
    """A connection, its options, and the clause that puts a table on so many workers."""
    if request.param == 3:
        return parallel, parallel.several(), parallel.distributed("BY (id)")
    return db, {}, db.distributed("BY (same)")


def random_table(job, seed, label_type, labels_of):
    db, _, distributed = job
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(int(generator.integers(150, 250)), 2))
    db.run(f"CREATE TABLE drawn (id int, same int, a float8, b real, y {label_type}){distributed}")
    with db.connection.cursor().copy("COPY drawn FROM STDIN") as copy:
        for number, (row, y) in enumerate(zip(x.tolist(), labels_of(x, generator).tolist())):
            copy.write_row([number, 0, *row, y])
    db.run("SET LOCAL extra_float_digits = 3")


def fit_and_predict(job, compile_params, **options):
    db, several, _ = job
    common = {"features": "a, b", "epochs": 2, "batch_size": 8, "hidden_units": [8], **several}
    fitted = db.fit(
        "measured", "drawn", "y", compile_params=compile_params, validation="drawn",
        **common, **options,
    )  # fmt: skip
    evaluated = db.evaluate("measured", "drawn", **several)
    assert evaluated["metrics"] == {
        name: value and pytest.approx(value, rel=1e-5, abs=1e-6)
        for name, value in fitted["val_metrics"].items()
    }
    db.call("predict", "measured", "drawn", "answers", "y", several)
    with db.connection.cursor(binary=True) as cursor:
        columns = zip(*cursor.execute("SELECT * FROM answers").fetchall())
    return evaluated, [np.array(column) for column in columns]


def assert_equal(reported, expected):
    found = {text: reported[f"m{i}"] for i, text in enumerate(expected)}
    assert found == {
        text: None
        if np.isnan(value)
        else pytest.approx(value, rel=2e-5, abs=1e-5 * min(abs(value), 1))
        for text, value in expected.items()
    }


def test_the_reference_covers_every_accepted_metric():
    texts = [*reference.CLASS_METRICS, *reference.MARGIN_METRICS, *reference.VALUE_METRICS]
    assert set(map(reference.class_name, texts)) == set(allowed_compile.METRICS)


@pytest.mark.parametrize("loss", mostly_long(CLASS_LOSSES, usual=[0, 5]))
@pytest.mark.parametrize(("classes", "positive"), [(2, None), (2, 0), (4, None), (4, 2)])
def test_metrics_of_classes(job, loss, classes, positive):
    def labels_of(x, generator):
        noisy = x[:, 0] + generator.normal(size=len(x))
        return np.digitize(noisy, np.quantile(noisy, np.linspace(0, 1, classes + 1)[1:-1] ** 0.7))

    one_unit = (
        classes == 2 and reference.class_name(loss) in allowed_compile.LOSS_FAMILIES["binary"]
    )
    with job[0].connection.transaction(force_rollback=True):
        random_table(job, CLASS_LOSSES.index(loss) + 20 * classes, "int", labels_of)
        params = f"optimizer=Adam(0.02), loss={loss}, {reference.named(reference.CLASS_METRICS)}"
        evaluated, (y, predicted, _, probabilities) = fit_and_predict(
            job, params, positive=positive
        )
    assert 0 <= probabilities.min() <= probabilities.max() <= 1
    described = positive if positive is not None or classes > 2 else 1
    expected = reference.of_classes(y, predicted, probabilities, described, one_unit)
    assert_equal(evaluated["metrics"], expected)


def test_metrics_of_margins(job):
    with job[0].connection.transaction(force_rollback=True):
        random_table(job, 0, "int", lambda x, generator: np.digitize(x[:, 0], [-0.5, 0.5]))
        evaluated, (y, _, _, found) = fit_and_predict(
            job, reference.named(reference.MARGIN_METRICS)
        )
    assert_equal(evaluated["metrics"], reference.of_margins(y, found))


@pytest.mark.parametrize("loss", mostly_long(allowed_compile.LOSS_FAMILIES["regression"], [0, 6]))
@pytest.mark.parametrize(
    ("label_type", "offset", "spread"),
    [("float8", 1e9, 20), ("real", 5, 1), ("bigint", 1e12, 3), ("float8[]", 8, 1)],
)
def test_metrics_of_values(job, loss, label_type, offset, spread):
    def labels_of(x, generator):
        y = offset + spread * np.tanh(x + generator.normal(size=x.shape)) * 3
        return y if "[" in label_type else y[:, 0].astype(int if "int" in label_type else float)

    if loss == "CosineSimilarity" and "[" not in label_type:
        pytest.skip("is refused: see test_pairing")
    with job[0].connection.transaction(force_rollback=True):
        random_table(job, int(offset) % 97, label_type, labels_of)
        params = f"loss={loss}, {reference.named(reference.VALUE_METRICS)}"
        evaluated, columns = fit_and_predict(job, params)
    y, predicted = (column.astype(float).reshape(len(column), -1) for column in columns)
    expected = reference.of_values(y, predicted)
    # scikit-learn subtracts two logarithms, which at a large offset leaves it few digits.
    if offset > 1e6:
        expected["MeanSquaredLogarithmicError"] = np.mean(((predicted - y) / y) ** 2)
    assert_equal(evaluated["metrics"], expected)
    own = expected.get({"LogCosh": "LogCoshError"}.get(loss, loss))
    if own is not None and "int" not in label_type:
        assert abs(evaluated["loss"]) == pytest.approx(abs(own), rel=1e-4)


def test_an_undefined_metric_is_null(db, table):
    table("sure", "AS SELECT i::real AS x, i > 90 AS y, 0::real AS z FROM generate_series(1, 99) i")
    table("negatives", "AS SELECT * FROM sure WHERE NOT y", "VIEW")
    never = sequential([1], dense(1, "sigmoid", kernel_initializer="zeros"))
    params = "optimizer=SGD(0), metrics=['precision', 'recall', 'auc', 'f1', 'accuracy']"
    db.fit(
        "doubting", "sure", "y", features="x", architecture=never, compile_params=params, epochs=1
    )
    undefined = dict.fromkeys(["precision", "recall", "auc", "f1"])
    assert db.evaluate("doubting", "negatives")["metrics"] == {**undefined, "accuracy": 1}
    fitted = db.fit("flat", "sure", "z", features="x", compile_params="metrics=['r2', 'mape']")
    assert fitted["metrics"] == {"r2": None, "mape": None}


def test_a_class_that_the_model_never_saw_can_be_a_false_alarm(db, table, iris):
    table("two_kinds", f"AS SELECT * FROM {iris} WHERE species <> 'virginica'", "VIEW")
    params = "metrics=['precision', 'accuracy']"
    db.fit("narrow", "two_kinds", "species", compile_params=params, epochs=20)
    found = db.evaluate("narrow", iris)
    assert found["metrics"] == pytest.approx({"precision": 1 / 2, "accuracy": 2 / 3})
    assert found["loss"] == pytest.approx(db.evaluate("narrow", "two_kinds")["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        ("interval '1 day'", "interval '24 hours'", "interval '2 days'"),
        ("'[1.0]'::jsonb", "'[1.00]'::jsonb", "'[2]'::jsonb"),
        ("'Yes'::citext", "'YES'::citext", "'no'::citext"),
        ("12345678901234567.0", "12345678901234567.00", "12345678901234568"),
        ("1234567::real", "1234567::real", "1234568::real"),
        ("timestamptz '2020-01-02 03:00Z'", "timestamptz '2020-01-02 04:00+01'", "now()"),
        ("date '2020-01-02'", "date '2020-01-02'", "date '2020-02-01'"),
    ],
)
def test_classes_are_equal_when_sql_says_so(db, first, same, other):
    with db.connection.transaction(force_rollback=True):
        try:
            with db.connection.transaction():
                db.run("CREATE EXTENSION citext" if "citext" in first else "SELECT 1")
        except psycopg.Error:
            pytest.skip("this server has no citext")
        label = f"CASE i % 4 WHEN 0 THEN {first} WHEN 1 THEN {same} ELSE {other} END"
        rows = f"(i % 4 / 2)::real AS x, {label} AS y FROM generate_series(1, 200) i"
        db.run(f"CREATE TABLE spelled AS SELECT {rows}")
        db.run("CREATE VIEW respelled AS SELECT * FROM spelled")
        db.fit("equal", "spelled", "y", task="classification")
        assert db.value("SELECT cardinality(classes) FROM madgpu.models WHERE model ~ 'equal'") == 2
        db.run("SET LOCAL TimeZone = 'Asia/Tokyo'; SET LOCAL DateStyle = 'SQL, DMY'")
        db.call("predict", "equal", "respelled", "answers")
        assert db.value("SELECT bool_and(prediction = y) FROM answers")
        assert db.evaluate("equal", "respelled")["metrics"] == {"accuracy": 1}
    assert not db.said("never saw")
