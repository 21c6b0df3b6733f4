"""Models that a release stored with each kind of encoder still do what they did then."""

import json

import numpy as np
import psycopg
import pytest

from madgpu.model.encoders.registry import KINDS
from tests.helpers import paths
from tests.helpers.database import Database
from tests.helpers.onnx_files import assert_file_as_predict, exported

FIXTURES = [paths.CASES / f"encoders_format_{n}.sql" for n in (2, 3)]
SCHEMA = "released_encoders"
MODELS = [
    "autoencoder",
    "branches",
    "divided",
    "ensemble",
    "from_format_1",
    "from_madlib",
    "icons",
    "imported",
    "imported_any_size",
    "imported_ids",
    "imported_pictures",
    "imputing",
    "own_network",
    "regressing_ensemble",
    "reimported",
    "robust",
    "robust_without_gaps",
    "standard",
    "trending",
    "tuned",
    "unscaled",
    "without_gaps",
]
# The kinds, each with the stored fields that change what it computes.
_OF_A_COLUMN = ("imputes", "flag", "key")
RELEASED_KINDS = {
    "numbers": (*_OF_A_COLUMN, "shape", "mean", "divisor", "stand_in", "rounded"),
    "quantities": (*_OF_A_COLUMN, "shape", "edges", "tail", "parents"),
    "times": ("flag", "edges", "parents"),
    "trending_times": (),
    "presence": (),
    "categories": ("imputes", "flag", "constant", "positive", "rounded"),
    "frequent_categories": ("flag", "key", "rare"),
    "embedded_categories": ("rare",),
    "tags": ("rare",),
    "pictures": ("divisor",),
    "pixels": (),
    "tokens": (),
    "terms": (),
    "sequences": ("mean", "divisor", "padding", "masked", "marks_steps"),
}
# Greenplum prints a real with six digits.
CLOSE = {"rtol": 2e-5, "atol": 1e-5}


@pytest.fixture(scope="module")
def cases(dsn):
    """By model: the table of its rows, its loss on them, and its stored description."""
    with Database(dsn) as db:
        for fixture in FIXTURES:
            db.run(fixture.read_text(encoding="utf-8"))
        found = {row["model"]: row for row in db.rows(f"SELECT * FROM {SCHEMA}.cases")}
        for name, case in found.items():
            info = db.value(f"SELECT info FROM {SCHEMA}.{name} WHERE piece = 0")
            case.update(info["model"], source=f"{SCHEMA}.{case['source']}")
        yield found
        db.run(f"DROP SCHEMA {SCHEMA} CASCADE")


def released_predictions(db, model):
    return db.rows(f"SELECT * FROM {SCHEMA}.{model}_predicted ORDER BY id")


def assert_predicts_as_released(db, model, source, rows=None):
    predicted = db.predict(f"{SCHEMA}.{model}", source, keep="id")[:rows]
    expected = released_predictions(db, model)[:rows]
    assert list(predicted[0]) == list(expected[0])
    for column in expected[0]:
        now, then = ([row[column] for row in rows] for rows in (predicted, expected))
        assert [each is None for each in now] == [each is None for each in then]
        now, then = ([each for each in values if each is not None] for values in (now, then))
        if isinstance(then[0], (float, list)):
            np.testing.assert_allclose(now, then, **CLOSE)
        else:
            assert now == then


def test_the_fixture_has_every_released_kind_and_variant(cases):
    assert sorted(cases) == MODELS
    assert set(RELEASED_KINDS) == set(KINDS), "each kind needs a stored model in a fixture"
    encodings = [case["encoding"] for case in cases.values()]
    encoders = [each for own in encodings for each in own["features"] + own["labels"]]
    assert {each["kind"] for each in encoders} == set(RELEASED_KINDS)
    missing = [
        (kind, field)
        for kind, fields in RELEASED_KINDS.items()
        for field in fields
        if {bool(each.get(field)) for each in encoders if each["kind"] == kind} != {False, True}
    ]
    assert not missing


@pytest.mark.parametrize("model", MODELS)
def test_predict_and_evaluate_give_what_the_release_gave(db, cases, model):
    source = cases[model]["source"]
    assert_predicts_as_released(db, model, source)
    loss = db.evaluate(f"{SCHEMA}.{model}", source)["loss"]
    assert loss == pytest.approx(cases[model]["loss"], rel=1e-4)


# Each network takes seconds to convert to ONNX. `make long` converts those that are not listed.
_ALWAYS_CONVERTED = ("branches", "ensemble", "from_format_1", "imputing", "trending")


@pytest.mark.parametrize(
    "model",
    [m if m in _ALWAYS_CONVERTED else pytest.param(m, marks=pytest.mark.long) for m in MODELS],
)
def test_expressions_give_what_the_release_predicted(db, cases, model):
    expected, labels = released_predictions(db, model), cases[model]["encoding"]["labels"]
    for label in labels:
        ending = f"_{label['name']}" if len(labels) > 1 else ""
        column = ("probabilities" if label["kind"] == "categories" else "prediction") + ending
        for given in ("s", "to_json(s)"):
            call = f"madgpu.predict_vector('{SCHEMA}.{model}', {given}, '{label['name']}')"
            vectors = db.column(f"SELECT {call} FROM {cases[model]['source']} s ORDER BY id")
            assert [each is None for each in vectors] == [row[column] is None for row in expected]
            for vector, row in zip(vectors, expected):
                if vector is not None:
                    np.testing.assert_allclose(np.ravel(vector), np.ravel(row[column]), **CLOSE)


_WITH_PICTURES = ("autoencoder", "branches", "icons", "imported_any_size", "own_network")
_ALWAYS_EXPORTED = ("from_format_1", "icons", "trending")


@pytest.mark.parametrize(
    "model",
    [m if m in _ALWAYS_EXPORTED else pytest.param(m, marks=pytest.mark.long) for m in MODELS],
)
def test_an_onnx_file_of_columns_gives_what_predict_gives(db, cases, model):
    # The model "imported" does not say how its two columns share its one input.
    if model in (*_WITH_PICTURES, "imported"):
        with pytest.raises(psycopg.errors.FeatureNotSupported, match="cannot be an input of"):
            exported(db, f"{SCHEMA}.{model}")
    elif model == "imported_pictures":
        # It takes files or arrays, and its ONNX file takes the arrays.
        (declared,) = exported(db, f"{SCHEMA}.{model}").get_inputs()
        assert (declared.name, len(declared.shape)) == ("photo", 4)
    else:
        assert_file_as_predict(db, f"{SCHEMA}.{model}", cases[model]["source"])


@pytest.mark.parametrize("model", MODELS)
def test_a_warm_start_goes_on_from_the_released_state(db, cases, model):
    """At a rate of 0, an epoch must leave the predictions as they were."""
    case = cases[model]
    labels = ", ".join(each["name"] for each in case["encoding"]["labels"])
    still = json.dumps({"optimizer": case["compile"]["optimizer"], "learning_rate": 0})
    with db.connection.transaction(force_rollback=True):
        result = db.fit(
            f"{SCHEMA}.{model}",
            case["source"],
            labels,
            compile_params=still,
            epochs=1,
            warm_start=True,
        )
        assert result["epochs"] == len(case["history"]) + 1
        assert not db.said("afresh")
        # The trend is measured anew beyond the 60 rows that this model was trained on.
        assert_predicts_as_released(db, model, case["source"], 60 if model == "trending" else None)
