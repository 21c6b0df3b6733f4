import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.model.architecture.heads import output_heads
from madgpu.model.architecture.network import (
    check_architecture,
    input_shapes,
    parse_architecture,
)
from madgpu.model.architecture.perceptron import Head, default_architecture
from tests.helpers import paths

KERAS2 = {
    name: case["architecture"]
    for name, case in json.loads((paths.CASES / "keras2_models.json").read_text()).items()
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def layer(class_name, **config):
    return {"class_name": class_name, "config": config}


def sequential(*layers):
    return layer("Sequential", layers=list(layers))


def dense(**config):
    return layer("Dense", **{"units": 2, **config})


def tensor(name, call=0):
    return layer("__keras_tensor__", keras_history=[name, call, 0])


def node(name, serialized, *calls):
    return {**serialized, "name": name, "inbound_nodes": [{"args": [call]} for call in calls]}


def functional(*nodes, output=None):
    return layer(
        "Functional",
        layers=[node("x", layer("InputLayer", shape=[2])), *nodes],
        input_layers=["x", 0, 0],
        output_layers=output or [nodes[-1]["name"], 0, 0],
    )


SYSTEM = {"module": "os", "class_name": "function", "config": "system"}
LSTM = layer("LSTM", units=2)
LAMBDA = layer("Lambda", function=layer("__lambda__", value="4wEAAAA="))


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (sequential(LAMBDA), '"Lambda" is not allowed because it can run code'),
        (sequential(layer("TFSMLayer", filepath="model")), "TFSMLayer"),
        (sequential(layer("TorchModuleWrapper", module="gASV")), "TorchModuleWrapper"),
        (sequential(layer("StringLookup", vocabulary="words.txt")), "StringLookup"),
        (sequential(layer("TimeDistributed", layer=sequential(LAMBDA))), "Lambda"),
        (sequential(layer("Bidirectional", layer=LSTM, backward_layer=LAMBDA)), "Lambda"),
        (sequential(layer("Bidirectional", layer=dense())), 'cannot be "Dense"'),
        (sequential(dense(activation=LSTM)), 'cannot be "LSTM"'),
        (sequential(layer("Pipeline", layers=[sequential(LSTM)])), 'cannot be "Sequential"'),
        (sequential(layer("RNN", cell=layer("StackedRNNCells", cells=[LAMBDA]))), "Lambda"),
        (sequential(dense(activation=LAMBDA)), "Lambda"),
        (sequential(dense(activation=SYSTEM)), "custom class"),
        (sequential(dense(activation={**SYSTEM, "module": "builtins"})), 'cannot be "system"'),
        (sequential(dense(activation="deserialize")), 'cannot be "deserialize"'),
        (sequential(dense(kernel_initializer="get")), 'cannot be "get"'),
        (sequential(dense(bias_regularizer=LAMBDA)), 'cannot be "Lambda"'),
        (sequential(dense(bias_constraint="uniform")), 'cannot be "uniform"'),
        (sequential(dense(bias_initializer=layer("Constant", value=LAMBDA))), "finite number"),
        (sequential(layer("Rescaling", scale=layer("__numpy__", value="a"))), "finite number"),
        (sequential(layer("Dropout", rate=float("nan"))), "finite number"),
        (sequential({**dense(), "module": "mine"}), 'custom class "Dense"'),
        (sequential({**dense(), "registered_name": "Mine>Dense"}), 'custom class "Dense"'),
        (sequential(dense(dtype="float64")), "use one of float32, mixed_float16"),
        (sequential(dense(dtype=layer("QuantizedDTypePolicy", mode="int8"))), "Quantized"),
        (sequential(dense(lora_rank=2)), 'does not accept the argument "lora_rank"'),
        (sequential(layer("InputLayer", shape=[1], dtype="string"), dense()), '"string"'),
        (sequential(layer("LSTM", units=2, stateful=True)), "stateful=False"),
        (sequential(layer("LSTM", units=2, time_major=True)), "time_major"),
        (sequential(layer("Dence", units=2)), 'did you mean "Dense"'),
        (sequential(dense(activation="rellu")), 'did you mean "relu"'),
        (sequential(dense(use_bais=True)), 'did you mean "use_bias"'),
        (sequential(layer("Dense")), 'needs the argument "units"'),
        (sequential(dense(units=0)), "positive integer, not 0"),
        (sequential(dense(name="a"), dense(name="a")), '2 layers are named "a"'),
        (sequential(dense(), layer("InputLayer", shape=[1])), "can only start a model"),
        (sequential(layer("InputLayer", shape=[1])), "only an input"),
        (sequential(), "no layers"),
        (layer("MyModel"), "subclassed"),
        ("Sequential", "must be a JSON object"),
        (functional(node("a", dense(), LAMBDA)), 'not "Lambda"'),
        (functional(node("a", dense(), tensor("b")), node("b", dense(), tensor("a"))), "loop"),
        (functional(node("a", dense(), tensor("y"))), 'layer "y", which does not exist'),
        (functional(node("a", dense(), tensor("x", 1))), 'call 1 of layer "x"'),
        (functional(node("a", dense(), 1.0)), "called on no tensor"),
        (functional(node("a", layer("InputLayer", shape=[1]))), "each InputLayer"),
        (
            functional(node("a", {**layer("Map"), "module": "keras.src.ops.core"}, tensor("x"))),
            'operation "Map"',
        ),
        (
            functional(node("a", layer("TFOpLambda", function="io.read_file"))),
            'function "io.read_file" is not allowed',
        ),
    ],
)
def test_refusals_name_the_cause(architecture, message):
    with pytest.raises(MadgpuError, match=message):
        check_architecture(architecture)


def nested(depth):
    return sequential(nested(depth - 1)) if depth else dense()


def shared_within_shared(depth):
    inner = shared_within_shared(depth - 1) if depth else dense()
    calls = [tensor("x")] + [tensor("inner", call) for call in range(9)]
    return functional(node("inner", inner, *calls))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(sequential(*[dense()] * limits.LAYERS)),
        json.dumps(nested(30)),
        json.dumps(shared_within_shared(8)),
        json.dumps(sequential(layer("InputLayer", shape=[10**5, 10**5]), dense())),
        "[" * 10**6,
        " " * (limits.ARCHITECTURE_BYTES + 1),
    ],
    ids=["layers", "models", "sharing", "input", "brackets", "bytes"],
)
def test_limits(text):
    with pytest.raises(MadgpuError) as refusal:
        parse_architecture(text)
    assert refusal.value.sqlstate == LIMIT_EXCEEDED


def test_only_checked_parts_reach_the_result():
    extra = {
        "module": "keras.marker",
        "registered_name": "marker",
        "compile_config": {"loss": "marker"},
        "build_config": {"input_shape": "marker"},
    }
    checked = check_architecture({**sequential({**dense(), **extra}), **extra})
    assert checked == check_architecture(sequential(dense()))


def test_names_suit_every_backend_and_stay_distinct():
    names = ["a/b.c", "вход", "выход", "_x"]
    checked = check_architecture(sequential(*[dense(name=name) for name in names]))
    cleaned = [item["config"]["name"] for item in checked["config"]["layers"]]
    assert cleaned[0] == "a_b_c"
    assert all(name.isascii() and name[0].isalpha() for name in cleaned)


def test_hard_sigmoid_is_rewritten_only_for_keras_2():
    def activation(version):
        model = {**sequential(dense(activation="hard_sigmoid")), "keras_version": version}
        return check_architecture(model)["config"]["layers"][0]["config"]["activation"]

    assert activation("3.12.0") == "hard_sigmoid"
    assert activation("2.2.4")["class_name"] == "Pipeline"


@pytest.mark.parametrize(
    ("architecture", "shapes", "heads"),
    [
        (sequential(dense()), None, [(2, "linear")]),
        (
            sequential(dense(input_dim=3), layer("Softmax"), layer("Dropout", rate=0.1)),
            [[3]],
            [(2, "softmax")],
        ),
        (
            sequential(
                sequential(dense(batch_input_shape=[8, None, 3])),
                layer("Activation", activation="sigmoid"),
            ),
            [[None, 3]],
            [(2, "sigmoid")],
        ),
        (sequential(dense(), layer("Flatten")), None, [(None, None)]),
        (KERAS2["convolution"], [[6, 6, 1]], [(3, "softmax")]),
        (KERAS2["several_inputs_and_outputs"], [[3], [3]], [(3, "softmax"), (1, "linear")]),
        (KERAS2["nested"], [[3, 2]], [(2, "linear"), (2, "linear")]),
    ],
)
def test_inputs_and_heads(architecture, shapes, heads):
    checked = check_architecture(architecture)
    assert input_shapes(checked) == shapes
    assert output_heads(checked) == heads


@pytest.mark.parametrize("hidden_units", [[], [8, 4]])
@pytest.mark.parametrize(
    ("heads", "class_name"),
    [
        ([Head(3, "softmax")], "Sequential"),
        ([Head(1, "softplus", [2.0]), Head(1, "sigmoid")], "Functional"),
    ],
)
def test_default_architecture(hidden_units, heads, class_name):
    architecture = default_architecture(7, hidden_units, heads)
    assert architecture["class_name"] == class_name
    assert check_architecture(architecture) == architecture
    assert input_shapes(architecture) == [[7]]
    assert output_heads(architecture) == [(head.units, head.activation) for head in heads]


MARKER = "untrusted text"
WORDS = st.sampled_from(
    [
        *(MARKER, "class_name", "config", "layers", "layer", "name", "args", "value", "module"),
        *("Dense", "Sequential", "Model", "InputLayer", "TFOpLambda", "function", "relu"),
        *("__keras_tensor__", "__tensor__", "__tuple__", "__slice__", "keras.src.ops.nn"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(WORDS, inner, max_size=3)
        | st.fixed_dictionaries({"class_name": WORDS, "config": inner})
    ),
    max_leaves=6,
)


def slots(value):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def assert_clean_or_refused(architecture):
    before = json.dumps(architecture)
    try:
        checked = check_architecture(architecture)
    except MadgpuError as error:
        assert len(str(error)) < 500
        return
    finally:
        assert json.dumps(architecture) == before
    text = json.dumps(checked, allow_nan=False)
    assert MARKER not in text
    assert parse_architecture(text) == checked
    assert output_heads(checked)
    assert input_shapes(checked) != []


@seeded
@given(VALUES | st.builds(sequential, VALUES))
def test_any_json_is_cleaned_or_refused(value):
    assert_clean_or_refused(value)


@seeded
@given(st.sampled_from(sorted(KERAS2)), st.booleans(), st.data())
def test_any_mutation_is_cleaned_or_refused(name, converted, data):
    architecture = check_architecture(KERAS2[name]) if converted else copy.deepcopy(KERAS2[name])
    for _ in range(data.draw(st.integers(1, 2))):
        places = list(slots(architecture))
        position = st.integers(0, len(places) - 1)
        parent, key = places[data.draw(position)]
        change = data.draw(st.sampled_from(["replace", "transplant", "delete"]))
        if change == "replace":
            parent[key] = data.draw(VALUES)
        elif change == "transplant":
            donor, donor_key = places[data.draw(position)]
            parent[key] = copy.deepcopy(donor[donor_key])
        else:
            del parent[key]
    assert_clean_or_refused(architecture)
