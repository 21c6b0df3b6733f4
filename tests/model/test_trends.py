"""Which trends go on after training, and how far."""

import numpy as np
import pytest

from madgpu.model.encoders.trends import Course, amount_at

TIMES = np.arange(48.0)
NOISE = np.random.default_rng(0).normal(0, 0.3, 48)


def course(levels, **more):
    return Course(TIMES.tolist(), (levels + NOISE).tolist(), 0, 47, **more)


def change(line, start, end):
    return amount_at(line, end) - amount_at(line, start)


@pytest.mark.parametrize(
    ("levels", "slope"),
    [
        (2 * TIMES, 2),
        (-TIMES, -1),
        (np.maximum(TIMES - 24, 0), 1),
        (np.abs(TIMES - 20), 1),
        (0 * TIMES, 0),
        (np.minimum(TIMES, 24), 0),
        (10.0 * (TIMES > 40), 0),
        (10.0 * (TIMES > 23), 0),
        (-np.abs(TIMES - 36), 0),
    ],
)
def test_only_a_clear_trend_goes_on(levels, slope):
    line = course(levels).line()
    assert change(line, 47, 57) == pytest.approx(10 * slope, abs=0.3)
    assert change(line, 94, 1000) == 0


def test_a_falling_trend_ends_at_zero():
    assert change(course(-TIMES, room_below=5).line(), 47, 1000) == pytest.approx(-5)


def test_a_warm_start_changes_only_what_follows_the_earlier_training():
    earlier = [[0, 0], [60, 180]]
    line = course(TIMES).line_after(earlier, 30)
    assert [amount_at(line, time) for time in (0, 15, 30)] == [0, 45, 90]
    assert change(line, 30, 70) == pytest.approx(40, rel=0.03)
    assert course(TIMES).line_after(earlier, 47) == earlier


def test_a_jump_is_a_surprise_and_a_steady_trend_is_none():
    assert course(2 * TIMES).largest_surprise(0.2) < 1
    assert course(10.0 * (TIMES > 30)).largest_surprise(0.2) == pytest.approx(9.5, abs=1)
