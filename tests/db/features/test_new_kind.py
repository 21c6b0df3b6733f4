"""A kind of column that one class and one line in the registry add to a copy of madgpu."""

import psycopg
import pytest

import madgpu
from tests.helpers.database import Database
from tests.helpers.expressions import assert_as_predict
from tests.helpers.second_installation import changed_package, installed

VERSION = f"{madgpu.__version__}.points"
LIST = "ENCODERS: tuple[type[Encoder], ...] = (\n"
REGISTRATION = f"from madgpu.model.encoders.points import Points\n{LIST}    Points,\n"

# About half of the homes lie inside the circle. The office says nothing about that.
PLACES = """
CREATE TABLE {} AS
SELECT id, point(x, y) AS home, point(sin(id * 3.1), cos(id * 5.3)) AS office,
       x * x + y * y < 0.64 AS is_near
FROM (SELECT id, id * 37 % 101 / 50.0 - 1 AS x, id * 53 % 97 / 48.0 - 1 AS y
      FROM generate_series({}, {}) id) AS t
"""


def package_with_points():
    def register(text):
        assert text.count(LIST) == 1
        return text.replace(LIST, REGISTRATION)

    added = {"madgpu/model/encoders/points.py": "tests/helpers/toy_kind.py"}
    return changed_package("madgpu/model/encoders/registry.py", register, added)


@pytest.fixture(scope="module")
def extended(dsn, private_server, scratch_database):
    """A database whose madgpu takes points, with a model that was trained on two of them."""
    with (
        Database(dsn) as db,
        installed(db, private_server, package_with_points(), VERSION),
        scratch_database() as own_dsn,
        Database(own_dsn) as own,
    ):
        own.run(f"CREATE EXTENSION madgpu VERSION '{VERSION}'")
        own.run(PLACES.format("places", 1, 3000))
        own.run(PLACES.format("other_places", 3001, 3200))
        # One column gets the kind by its type, and the other by the option.
        given = {"features": "home, office", "encode": {"office": "point"}}
        own.fit("nearness", "places", "is_near", epochs=10, seed=1, device="cpu", **given)
        yield own


def test_the_model_describes_both_columns_by_the_new_kind(extended):
    features = extended.features("nearness")
    assert [features[name]["encoding"] for name in ("home", "office")] == ["point", "point"]
    assert "distance from the origin" in features["home"]["detail"]


def test_the_model_has_learnt_from_the_points(extended):
    predicted = extended.predict("nearness", "other_places", keep="id, is_near")
    assert 0.4 < sum(row["is_near"] for row in predicted) / len(predicted) < 0.6
    assert sum(row["prediction"] == row["is_near"] for row in predicted) > 0.9 * len(predicted)


def test_expressions_agree_with_predict_also_for_a_null(extended):
    extended.run("CREATE TABLE with_a_null AS SELECT * FROM other_places")
    extended.run("UPDATE with_a_null SET home = NULL WHERE id = 3001")
    assert_as_predict(extended, "nearness", "with_a_null")


def test_the_kind_is_refused_for_another_type(extended):
    with pytest.raises(psycopg.Error, match='cannot be encoded as "point"'):
        extended.fit("other", "places", "is_near", features="id", encode={"id": "point"})
