"""A scorer's graphs compute what predict's NumPy code computes, for every kind of column."""

from dataclasses import replace

import numpy as np
import pytest

from madgpu.model.architecture.heads import OutputHead
from madgpu.model.architecture.perceptron import default_architecture
from madgpu.model.architecture.wiring import Head
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.conventions import OF_MADLIB, Conventions
from madgpu.model.encoders.frequent import EmbeddedCategories, FrequentCategories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.presence import Presence
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.registry import ENCODERS
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.tags import Tags
from madgpu.model.encoders.times import Times
from madgpu.model.encoders.trends import TrendingTimes
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import RowLayout
from madgpu.scorer.networks import Network
from madgpu.scorer.row_format import Status
from madgpu.scorer.row_graphs import RowGraphs
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.data.batches import Batcher, Ids
from madgpu.worker.workloads.keras.data.input_graph import InputGraph
from madgpu.worker.workloads.keras.data.shard import values_of
from madgpu.worker.workloads.keras.predictor import Predictor

ROWS = 400
_chance = np.random.default_rng(0)
NUMBERS = [*_chance.normal(1, 3, 200), 0, 1, 2, 1e30, -1e30]
MISSING = [np.nan, np.inf, -np.inf, 3.4e38, float(np.finfo("f4").max)]
LARGE = 1e6 + _chance.normal(0, 1, 100)
# These include the days around the leap days of 1900, 2000 and 2100, and times long before 1970.
_DAYS = [day + n for day in (-25508, 11016, 47541, 0) for n in range(-2, 3)]
TIMES = [
    *_chance.uniform(-2e11, 2e11, 20),
    *_chance.uniform(1.6e9, 1.8e9, 60),
    *(day * 86400 - early for day in _DAYS for early in (0, 1e-6)),
]
CODES, LETTERS = [-1, 0, 1, 2, 3], list("abcd")
CALENDAR = {"median": [1.7e9], "spread": [3e7], "calendar": list(range(48))}
LINES = [[[1.6e9, -1], [1.7e9, 0], [1.7e9, 0.5], [1.75e9, 2]], [[0.0, 0.0]]]
SCALED = {"mean": [1e6 + 0.03], "divisor": [1.1]}

# Each feature, with its wire and the values to try.
FEATURES = [
    (Numbers("single", [], **SCALED), "singles", LARGE),
    (Categories("one-hot", [], values=LETTERS), "codes", CODES),
    (Numbers("double", [], **SCALED), "doubles", LARGE),
    (Numbers("format 1", [], rounded=True, **SCALED), "doubles", LARGE),
    (Numbers("array", [2, 2], mean=[1, 2, 3, 4], divisor=[2, 0, 1, 3]), "singles", NUMBERS),
    (Categories("constant", [], values=["a"], constant=True), "codes", [-1, 0]),
    (Quantities("plain", [], median=[1], spread=[0]), "singles", NUMBERS),
    (Quantities("pair", [2], median=[1, 2], spread=[2, 3], bound=1), "doubles", NUMBERS),
    (
        Quantities("bins", [], median=[1.5], spread=[2], edges=[0, 1, 2, 5], tail=[-2, 9]),
        "doubles",
        NUMBERS,
    ),
    (
        Quantities("later", [], median=[1], spread=[2], edges=[0, 1, 3], later_bins=1),
        "singles",
        NUMBERS,
    ),
    (Times("time", [], edges=[1.6e9, 1.7e9, 1.8e9], **CALENDAR), "doubles", TIMES),
    (TrendingTimes("trend", [], lines=LINES, labels=[0, 1], **CALENDAR), "doubles", TIMES),
    (FrequentCategories("frequent", [], values=LETTERS, rare=[1]), "codes", CODES),
    (FrequentCategories("all rare", [], values=["a"], rare=[0]), "codes", [-1, 0]),
    (EmbeddedCategories("id", [], values=LETTERS, rare=[2]), "codes", CODES),
    (Tags("tags", [], values=LETTERS, rare=[0]), "codes", [0, 1]),
    (Presence("presence", []), "singles", [0, 1]),
]


def imputing(feature):
    own = {"stand_in": [1e6 + 0.27]} if isinstance(feature, Numbers) else {}
    return replace(feature, imputes=True, flag=not isinstance(feature, Presence), **own)


def no_ids():
    return Ids(np.array([], np.intp), np.array([]), np.array([]))


def compare(features, ids=None, conventions=None, answer=None, missing=0.0):
    """The network returns its inputs, so the answers show all of them. Returns the statuses."""
    encoding = Encoding([each for each, _, _ in features], [], conventions or Conventions())
    size, ids = encoding.input_size, [ids or no_ids()]
    answer = answer or answer_for(Numbers("y", [size], type_name="_float4"), [size])
    layout = RowLayout((each.name, wire, each.wire_size) for each, wire, _ in features)
    rows, chance = np.zeros([ROWS, layout.width], np.float32), np.random.default_rng(1)
    for each, wire, values in features:
        own = values_of(rows, layout, each.name)
        own[:] = chance.choice(values, own.shape)
        if not isinstance(each, Presence):
            gaps = chance.choice(MISSING[:1] if wire == "codes" else MISSING, own.shape)
            own[:] = np.where(chance.random([ROWS, 1]) < missing, gaps, own)

    def forward(inputs):
        return [inputs[0].reshape(-1, *answer.shape)]

    batcher = Batcher(encoding, default_architecture(size, [1], [Head(1, "linear")]), ids, [answer])
    written = InputGraph(batcher, [[size]], ids, layout)
    graphs = RowGraphs(layout, written, Network(forward, ids, "keras"), [answer])
    with np.errstate(all="ignore"):
        (outputs,), answered = Predictor(forward, batcher).outputs(rows.copy(), layout)
        expected = answer.by_class(outputs) if answer.label.has_classes else answer.values(outputs)
    statuses = []
    for row, is_answered, numbers in zip(rows, answered, expected):
        graphs.received[:] = row.tobytes()[: len(graphs.received)]
        statuses.append(graphs.score() or Status.ANSWERED)
        assert (statuses[-1] == Status.ANSWERED) == is_answered
        if is_answered:
            np.testing.assert_allclose(np.ravel(graphs.numbers), numbers, rtol=1e-6, atol=1e-6)
    return set(statuses)


def answer_for(label, shape, loss="MeanSquaredError", **config):
    head = OutputHead(activation="linear")
    return Answer(label, head, {"class_name": loss, "config": config}, shape)


def test_every_kind_with_formulas_is_compared():
    compared = {type(each) for each, _, _ in FEATURES}
    assert compared == {each for each in ENCODERS if not each.is_decoded}
    assert Sequences("steps", [3]).formulas() is None


def test_rows_with_a_missing_value_get_no_answer():
    assert compare(FEATURES, missing=0.03) == {Status.ANSWERED, Status.INCOMPLETE}


def test_missing_values_are_imputed_and_flagged():
    features = [(imputing(each), *rest) for each, *rest in FEATURES]
    assert compare(features, missing=0.2) == {Status.ANSWERED}
    assert compare([FEATURES[0], *features[1:]], missing=0.2) == {
        Status.ANSWERED,
        Status.INCOMPLETE,
    }


def test_an_output_that_is_not_finite_is_no_answer():
    tiny = Numbers("x", [], divisor=[1e-20])
    assert compare([(tiny, "doubles", [1, 1e30])]) == {Status.ANSWERED, Status.NOT_FINITE}


@pytest.mark.parametrize("conventions", [Conventions(), OF_MADLIB])
def test_ids_outside_their_embedding_get_no_answer(conventions):
    ids = Ids(np.array([0, 2]), np.array([0, -np.inf]), np.array([9, np.inf]))
    feature = Numbers("ids", [3], divisor=[2]), "doubles", [-2, -1, -0.5, 0, 1, 2.5, 9, 10, 19, 20]
    assert compare([feature], ids, conventions) == {Status.ANSWERED, Status.BAD_ID}


@pytest.mark.parametrize(
    ("label", "shape", "loss"),
    [
        (Categories("y", [], values=LETTERS), [4], "CategoricalCrossentropy"),
        (Categories("y", [], values=LETTERS[:2]), [1], "BinaryCrossentropy"),
        (Numbers("y", [4], type_name="_float8"), [4], "BinaryCrossentropy"),
        (Numbers("y", [2, 2], type_name="_float8"), [2, 2], "CategoricalCrossentropy"),
        (Numbers("y", [2], type_name="_int4"), [2, 2], "SparseCategoricalCrossentropy"),
        (Numbers("y", [], type_name="int4"), [4], "SparseCategoricalCrossentropy"),
        (Numbers("y", [], type_name="int2", mean=[0.5], divisor=[3]), [1], "MeanSquaredError"),
        (Numbers("y", [], type_name="float8", **SCALED), [1], "MeanSquaredError"),
        (Numbers("y", [], type_name="float4", mean=[0], divisor=[1e20]), [1], "MeanSquaredError"),
    ],
)
def test_outputs_become_predictions(label, shape, loss):
    feature = Numbers("x", [int(np.prod(shape))]), "singles", NUMBERS
    answer = answer_for(label, shape, loss, **({} if "Mean" in loss else {"from_logits": True}))
    assert compare([feature], answer=answer) == {Status.ANSWERED}
