"""A change of units is noticed, and other rows of the kind that training had are not."""

import numpy as np
import pytest

from madgpu.model.encoders import changes
from madgpu.model.encoders.distribution import PARTS
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.times import Times

ROWS, DAY = 1000, 86_400
DRAWS = {
    "narrow": lambda random: random.normal(3500, 500, ROWS),
    "from zero": lambda random: random.uniform(0, 5000, ROWS),
    "both signs": lambda random: random.normal(0, 500, ROWS),
    "long tail": lambda random: random.lognormal(5, 2, ROWS),
    "half zeros": lambda random: random.lognormal(5, 1, ROWS) * random.integers(2, size=ROWS),
    "one wild value": lambda random: np.append(random.normal(70, 9, ROWS - 1), 1e9),
}


def taught(encoder, values):
    quantiles = np.quantile(values, np.linspace(0, 1, PARTS + 1), method="nearest").tolist()
    element = {"filled": len(values), "quantiles": quantiles}
    encoder.learn([{"missing": 0, "elements": [element], "indicators": []}])
    return encoder


def notice(encoder, values):
    return changes.of_range(encoder, int(encoder.is_far_outside(values).sum()), len(values))


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_change_of_units_in_either_direction(draw):
    random = np.random.default_rng(0)
    encoder, later = taught(Quantities("weight", []), draw(random)), draw(random)
    assert notice(encoder, later) is notice(encoder, later * 1.1) is None
    for factor in (1000, 1 / 1000):
        assert 'column "weight" that is far outside the range' in notice(encoder, later * factor)


def test_missing_values_constants_and_a_few_outliers_are_not_reported():
    encoder = taught(Quantities("x", []), np.arange(100.0))
    assert notice(encoder, np.array([np.nan, np.inf, -np.inf, 1e39] * 5)) is None
    assert notice(encoder, np.array([1e6, 1e6])) is None
    assert notice(encoder, np.append(np.arange(90.0), [1e6] * 10)) is None
    assert notice(taught(Quantities("x", []), np.ones(100)), np.arange(100.0)) is None


def test_a_time_is_far_outside_beyond_the_length_of_training():
    days = np.arange(19_000.0, 19_100) * DAY
    encoder = taught(Times("day", [], "date"), days)
    assert notice(encoder, days + 99 * DAY) is None
    assert "far outside the period" in notice(encoder, days + 200 * DAY)
    assert taught(Times("at", [], "time"), np.arange(100.0)).usual_range is None


def test_an_earlier_models_range_comes_from_its_scaling():
    assert Numbers("x", [], mean=[10.0], divisor=[2.0]).usual_range == (-2, 22)
    assert Quantities("x", [], edges=[1.0, 2.0, 4.0]).usual_range == (-2, 7)
    assert Numbers("x", [], divisor=[255.0]).usual_range is None


def test_one_unseen_category_is_reported_only_if_training_had_no_rare_ones():
    for counts, is_reported in ([50, 50], True), ([98, 2], False):
        encoder = FrequentCategories("shop", [], values=["a", "b"])
        encoder.learn([{"missing": 0, "counts": counts}])
        assert bool(changes.of_categories(encoder, 1, 100)) == is_reported
        assert changes.of_categories(encoder, 3, changes.rows_to_judge_by(3))
    assert not changes.of_categories(encoder, 1, changes.rows_to_judge_by(1))
