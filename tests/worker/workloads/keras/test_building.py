import inspect
import json
import re
from importlib import import_module

import keras
import numpy as np
import pytest
from keras import layers, ops

from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.model.architecture import allowed_layers
from madgpu.model.architecture.network import check_architecture
from madgpu.model.compile import allowed_compile
from madgpu.model.compile.params import (
    default_learning_rate,
    parse_compile_params,
)
from madgpu.worker.workloads.keras.framework.building import (
    assign_keras2_weights,
    build_model,
    make_loss,
    make_optimizer,
    refresh_normalization,
)
from tests.helpers import paths

CASES = paths.CASES
KERAS2 = json.loads((CASES / "keras2_models.json").read_text())


def layer(class_name, **config):
    return {"class_name": class_name, "config": config}


def sequential(*items):
    return layer("Sequential", layers=list(items))


def run(model, *inputs):
    arrays = [np.asarray(rows, "float32") for rows in inputs]
    if isinstance(getattr(model, "input", None), dict):
        arrays = [dict(zip(sorted(model.input), arrays))]
    outputs = model(arrays if len(arrays) > 1 else arrays[0])
    return [ops.convert_to_numpy(output) for output in keras.tree.flatten(outputs)]


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected):
        np.testing.assert_allclose(one, other, atol=1e-5)


def sample(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("name", KERAS2)
def test_keras_2_models_give_keras_2_outputs(name):
    case = KERAS2[name]
    model = build_model(case["architecture"], [])
    if name == "masked_stack" and not layers.GRU(1).supports_masking:
        with pytest.raises(MadgpuError, match="drops the mask after layer"):
            assign_keras2_weights(model, np.array(case["weights"], "float32"))
        return
    assign_keras2_weights(model, np.array(case["weights"], "float32"))
    assert_close(run(model, *case["inputs"]), case["outputs"])


def test_the_list_form_of_keras_2_1():
    case = KERAS2["hard_sigmoid"]
    _, *listed = (
        layer(item["class_name"], **item["config"])
        for item in case["architecture"]["config"]["layers"]
    )
    del listed[1]["config"]["reset_after"]
    listed[2]["config"]["kernel_initializer"] = layer(
        "VarianceScaling", scale=1.0, mode="fan_avg", distribution="normal", dtype="float32"
    )
    model = build_model({"class_name": "Sequential", "config": listed}, [])
    assign_keras2_weights(model, np.array(case["weights"], "float32"))
    assert_close(run(model, *case["inputs"]), case["outputs"])
    model.compile("sgd", "mse")
    assert np.isfinite(model.train_on_batch(sample(2, 4, 2), sample(2, 2)))


def test_a_model_that_madlib_trained():
    sql = (CASES / "madlib_iris.sql").read_text()
    weights, text = re.search(r"\.model VALUES \(E'\\\\x(\w+)', '(.*)'\)", sql).groups()
    model = build_model(json.loads(text), [[4]])
    flat = np.frombuffer(bytes.fromhex(weights), "float32")
    assign_keras2_weights(model, flat)
    first_iris = np.array([[5.1, 3.5, 1.4, 0.2]]) / 8
    assert_close(run(model, first_iris), [[[0.99358845, 0.00641159, 0]]])
    with pytest.raises(MadgpuError, match="has 131 weights, but 130 are stored"):
        assign_keras2_weights(model, flat[1:])


def with_operations():
    left, right = keras.Input((4, 2), name="left"), keras.Input((4, 2), name="right")
    value = -((left + right) * 2.0)[:, 1:3, ...] / np.array([1, 2], "float32")
    value = ops.mean(ops.concatenate([value, value**2], axis=-1), axis=1)
    value = ops.softmax(keras.activations.relu(layers.Add()([value, ops.square(value)])))
    value = layers.Dense(2, activation=layers.LeakyReLU(0.1))(value)
    return keras.Model({"right": right, "left": left}, layers.Dense(2, activation=ops.tanh)(value))


def with_masks_and_attention():
    words = keras.Input((4,), dtype="int32")
    embedded = layers.Embedding(3, 2, mask_zero=True)(ops.abs(words))
    attended = layers.MultiHeadAttention(2, 2)(embedded, embedded, use_causal_mask=True)
    cells = [layers.LSTMCell(2), layers.GRUCell(2)]
    return keras.Model(words, [layers.RNN(cells)(attended), layers.Flatten()(attended * 1.0)])


def with_nested_models():
    inner = keras.Input((2,))
    frozen = layers.Dense(2, trainable=False)
    two_outputs = keras.Model(inner, [frozen(inner), layers.Dense(3)(inner)])
    rows = keras.Input((2,))
    first, _ = two_outputs(keras.Sequential([layers.Dense(2), layers.BatchNormalization()])(rows))
    return keras.Model(rows, two_outputs(first)[::-1])


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("make", [with_operations, with_masks_and_attention, with_nested_models])
def test_keras_3_models_are_rebuilt_exactly(make):
    original = make()
    inputs = [sample(3, *tensor.shape[1:]) + index for index, tensor in enumerate(original.inputs)]
    expected = run(original, *inputs)
    checked = check_architecture(json.loads(original.to_json()))
    built = build_model(checked, [])
    assert [w.trainable for w in built.weights] == [w.trainable for w in original.weights]
    for model in (built, keras.models.model_from_json(json.dumps(checked))):
        model.set_weights(original.get_weights())
        assert_close(run(model, *inputs), expected)


def test_every_allowed_layer_passes_as_keras_writes_it():
    required = {
        "equation": "ab,bc->ac",
        "activation": "relu",
        "target_shape": (2,),
        "dims": (1,),
        "layer": layers.LSTM(2),
        "cell": layers.LSTMCell(2),
        "cells": [layers.LSTMCell(2)],
        "layers": [layers.ReLU()],
        **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor"], 0.1),
    }
    for name, signature in allowed_layers.LAYERS.items():
        module = import_module(allowed_layers.MODULES.get(name, "keras.layers"))
        if name == "GroupedQueryAttention" and not hasattr(layers, name):
            continue  # Older releases export it only under its other name.
        arguments = {argument: required.get(argument, 2) for argument in signature.required}
        original = getattr(module, name)(**arguments)
        written = json.loads(json.dumps(keras.saving.serialize_keras_object(original)))
        (checked,) = check_architecture(sequential(written))["config"]["layers"]
        assert type(keras.saving.deserialize_keras_object(checked)) is type(original)


def test_every_other_allowed_name_is_keras_s():
    for name in allowed_layers.ACTIVATIONS:
        keras.activations.get(name)
    for module, classes in [
        (keras.initializers, allowed_layers.INITIALIZERS),
        (keras.regularizers, allowed_layers.REGULARIZERS),
        (keras.constraints, allowed_layers.CONSTRAINTS),
        (keras.optimizers.schedules, allowed_compile.SCHEDULES),
        *((import_module(path), table) for path, table in allowed_layers.OPERATIONS.items()),
    ]:
        for name, signature in classes.items():
            parameters = inspect.signature(getattr(module, name).__init__).parameters
            assert set(signature.accepted) <= {*parameters, *allowed_layers.OFF_BY_DEFAULT}, name


def test_open_inputs_come_from_the_data():
    assert build_model(sequential(layer("Dense", units=2)), [[5]]).inputs[0].shape == (None, 5)
    variable = sequential(layer("InputLayer", shape=[None, 3]), layer("Flatten"))
    assert build_model(variable, [[4, 3]]).outputs[0].shape == (None, 12)
    with pytest.raises(MadgpuError, match=r"shape \[None, 3\], but the features have shape \[12\]"):
        build_model(variable, [[12]])
    with pytest.raises(MadgpuError, match=r"1 input.*features give 2"):
        build_model(variable, [[4, 3], [1]])


def test_a_seed_gives_the_weights_that_it_gives_plain_keras():
    keras.utils.set_random_seed(1)
    plain = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    keras.utils.set_random_seed(1)
    built = build_model(sequential(layer("Dense", units=2)), [[3]])
    assert_close(built.get_weights(), plain.get_weights())


def test_normalization_follows_assigned_weights():
    model = build_model(sequential(layer("Normalization")), [[1]])
    model.set_weights([np.array([3.0]), np.array([4.0]), np.array(0)])
    refresh_normalization(model)
    assert_close(run(model, [[7]]), [[[2]]])


@pytest.mark.parametrize(
    "items",
    [
        [layer("Dense", units=10**6)] * 2,
        [layer("Embedding", input_dim=10**12, output_dim=8)],
        [layer("RepeatVector", n=10**12)],
    ],
)
def test_huge_models_are_refused_without_being_allocated(items):
    with pytest.raises(MadgpuError, match="the limit is") as refusal:
        build_model(sequential(*items), [[4]])
    assert refusal.value.sqlstate == LIMIT_EXCEEDED
    # Leaving a stateless scope allocates any variable that is still waiting.
    with keras.StatelessScope():
        pass


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (layer("Conv2D", name="c", filters=1, kernel_size=3), 'layer "c" does not fit.*ndim'),
        (layer("Dropout", rate=2), 'cannot make Dropout layer "dropout": .*rate'),
        (layer("Reshape", target_shape=[3]), 'Reshape layer "reshape" does not fit'),
        (layer("Lambda"), "not allowed"),
    ],
)
def test_keras_s_errors_are_short_and_name_the_layer(item, message):
    with pytest.raises(MadgpuError, match=message) as refusal:
        build_model(sequential(item), [[4]])
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize("name", allowed_compile.OPTIMIZERS)
def test_optimizers_default_as_in_keras(name):
    stock = getattr(keras.optimizers, name)()
    assert float(stock.learning_rate) == pytest.approx(default_learning_rate(name))
    assert set(allowed_compile.OPTIMIZERS[name].accepted) <= {*stock.get_config(), "decay"}
    made = make_optimizer(json.loads(json.dumps(keras.optimizers.serialize(stock))))
    assert {**made.get_config(), "name": ""} == {**stock.get_config(), "name": ""}


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("optimizer=SGD(lr=0.1, decay=0.5)", [0.1, 0.1 / 1.5, 0.1 / 2]),
        ("optimizer=SGD(decay=1)", [0.01, 0.01 / 2, 0.01 / 3]),
        ("optimizer=SGD(PiecewiseConstantDecay([1], [1, 0.5]))", [1, 1, 0.5]),
    ],
)
def test_learning_rates_by_step(text, rates):
    optimizer = make_optimizer(parse_compile_params(text)["optimizer"])
    position = keras.Variable(0.0)
    for travelled in np.cumsum(rates):
        optimizer.apply([ops.convert_to_tensor(-1.0)], [position])
        assert float(position) == pytest.approx(travelled)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Adam", {}),
        ("Adam", {"beta_1": 0, "beta_2": 0.9, "epsilon": 0.1, "clipnorm": 1}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5}),
        ("Adam", {"gradient_accumulation_steps": 2}),
        ("AdamW", {"weight_decay": 0.5}),
    ],
)
def test_fused_adam_steps_as_keras_s_does(name, config):
    config = {"learning_rate": 0.1, **config}
    gradients = np.random.default_rng(0).normal(size=(8, 5)).astype("float32")
    states = []
    for optimizer in (
        getattr(keras.optimizers, name)(**config),
        make_optimizer({"class_name": name, "config": config}),
    ):
        position = keras.Variable(np.ones(5, "float32"))
        for gradient in gradients:
            optimizer.apply([ops.convert_to_tensor(gradient)], [position])
        states.append([variable.numpy() for variable in (position, *optimizer.variables)])
    for stock, ours in zip(*states):
        np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", allowed_compile.LOSSES)
def test_losses_pass_as_keras_writes_them(name):
    stock = getattr(keras.losses, name)()
    assert make_loss(keras.losses.serialize(stock)).get_config() == stock.get_config()
