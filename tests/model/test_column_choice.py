"""What autofit makes of a name and of values."""

import random
from collections import Counter

import pytest

from madgpu.model.autofit import column_choice, column_names, task_choice
from madgpu.model.autofit.profile import Profile

ROWS = range(1, 401)


def drawn(low, high, count=400):
    rng = random.Random(0)
    return [rng.randint(low, high) for _ in range(count)]


def profile_of(values):
    counts = Counter(str(each) for each in values if each is not None)
    shared = sum(rows for rows in counts.values() if rows > 1)
    return Profile(
        len(values), sum(counts.values()), distinct=len(counts), shared=shared, sample=counts
    )


def outcome(verdict):
    return "left out" if verdict.fault else verdict.kind


def test_names_of_codes():
    codes = "id ID order_no customerID customerid CustomerId user_id2 id_shop zip5 phone_number"
    others = "paid valid grid humid lipid n_id lines_of_code week_no num_rooms price_index phones"
    assert [name for name in codes.split() if not column_names.is_code(name)] == []
    assert list(filter(column_names.is_code, others.split())) == []


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("a", ROWS, "left out"),
        ("a", range(12), "left out"),
        ("X", ROWS, "left out"),
        ("a", [10**9 + i for i in ROWS], "left out"),
        ("a", [i * 1013 for i in ROWS], "left out"),
        ("a", [i for i in ROWS if i % 3], "left out"),
        ("a", [None, *ROWS, 7], "left out"),
        ("a", [float(i) for i in ROWS], "left out"),
        ("a", [i if i % 3 else None for i in ROWS], "presence"),
        ("a", [i if i % 3 else -1 for i in ROWS], "category"),
        ("id", drawn(1, 10**9), "left out"),
        ("id", drawn(1, 30), "category"),
        ("region", drawn(1, 30), "category"),
        ("a", drawn(1, 10**6), "number"),
        ("a", drawn(1, 400), "number"),
        ("a", [each if each % 3 else 0 for each in drawn(1, 10**5)], "number"),
        ("a", range(1950, 2020), "number"),
        ("a", range(-50, 50), "number"),
        ("a", range(0, 500, 10), "number"),
        ("a", [i / 10 for i in ROWS], "number"),
        ("a", [*range(1, 86), 7], "number"),
        ("x", ROWS, "number"),
        ("dose_mg", ROWS, "number"),
        ("a", [1] * 50, "left out"),
    ],
)
def test_numbers_are_taken_alike_in_text(name, values, expected):
    assert outcome(column_choice.of_numbers(name, profile_of(values))) == expected
    assert outcome(column_choice.of_texts(name, profile_of(values), True)) == expected
    assert outcome(column_choice.of_texts(name, profile_of(values))) == expected


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("a", [*drawn(1, 99), *["NA", "", "not measured"] * 200], "number"),
        ("a", ["0", "1", "2", "3+"] * 50, "category"),
        ("a", [f"{each:03}" for each in drawn(1, 150)], "category"),
        ("a", [*drawn(1, 99), "12A", "13B"], "category"),
        ("phone", drawn(5550100, 5550140), "category"),
        ("a", drawn(10**9, 9 * 10**9), "left out"),
        ("a", [f"2024-01-{1 + i % 28:02}" for i in ROWS] + ["unknown"] * 500, "time"),
        ("a", [f"k{i}" for i in ROWS] + ["not yet given to anyone"] * 15, "category"),
        ("a", [f"it was fine {i}" for i in range(40)] + ["no comment"] * 900, "text"),
        ("a", [f"it was fine\nin order {i % 150}" for i in range(900)], "text"),
        ("a", [f"the same few words {i % 7}" for i in ROWS], "category"),
        ("a", ["=" * 200 + "ab"[i % 2] for i in ROWS], "text"),
        ("a", [f'{{"n":{i}}}' for i in ROWS], "text"),
        ("a", ["yes", None] * 50, "category"),
    ],
)
def test_texts(name, values, expected):
    assert outcome(column_choice.of_texts(name, profile_of(values))) == expected


@pytest.mark.parametrize(
    ("values", "notation"),
    [
        ([f"{each:,}" for each in drawn(1, 9999)], "1,234.5"),
        ([f"{each // 100},{each % 100:02} €" for each in drawn(1, 9999)], "1.234,5"),
        ([f"{each}%" for each in drawn(1, 9)], "1,234.5"),
        ([f"{each / 1000:.3f}" for each in drawn(1000, 9999)], None),
        ([f"{'$€'[each % 2]}{each}" for each in drawn(1, 99)], None),
        ([f"{each}号" for each in drawn(1, 99)], None),
        (["1,2", "1,3", *range(30)] * 9, None),
        ([f"3/{day}/2024" for day in range(1, 29)], "12/31/2024"),
        ([f"{day}.3.2024" for day in range(1, 29)], "31/12/2024"),
        ([f"{day}/3/2024" for day in range(1, 13)], None),
    ],
)
def test_notations(values, notation):
    assert column_choice.of_texts("a", profile_of(values)).notation == notation


def test_a_form_that_cannot_be_read_is_named():
    dates = [f"{1 + i % 12}/{1 + i % 11}/{i % 97:02}" for i in ROWS]
    assert "to_date" in column_choice.of_texts("a", profile_of(dates)).fault
    assert "a unit" in column_choice.of_texts("a", profile_of([f"{i} kg" for i in ROWS])).fault


def test_times_with_an_offset_have_a_zone():
    texts = [f"2024-01-01T10:{minute:02}:00Z" for minute in range(60)]
    assert column_choice.of_texts("a", profile_of(texts)).written_as == "timestamptz"


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("y", drawn(0, 4), False),
        ("y", drawn(0, 49), True),
        ("y", [n for n in range(8) for _ in range(2 ** (8 - n))], True),
        ("label", [n for n in range(8) for _ in range(2 ** (8 - n))], False),
        ("y", ["1", "1.0", "2"] * 20, False),
        ("class", drawn(0, 49), False),
        ("product_code", [100 * each for each in drawn(1, 40)], False),
        ("day_of_week", drawn(1, 7), False),
        ("status", drawn(0, 4), False),
        ("n_claims", drawn(0, 4), True),
        ("children", drawn(0, 4), True),
        ("visits", drawn(0, 4), True),
        ("visits", drawn(0, 1), False),
    ],
)
def test_labels(name, values, expected):
    assert task_choice.is_quantity(name, profile_of(values)) == expected
