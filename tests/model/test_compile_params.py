import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from madgpu.common.errors import MadgpuError
from madgpu.model.compile import allowed_compile as allowed
from madgpu.model.compile.params import (
    check_compile_params,
    loss_family,
    override,
    parse_compile_params,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def obj(class_name, **config):
    return {"class_name": class_name, "config": config}


@pytest.mark.parametrize("text", [None, "", "  ", "{}", "sample_weight_mode=None"])
def test_defaults(text):
    assert parse_compile_params(text) == {
        "optimizer": obj("Adam"),
        "loss": None,
        "metrics": None,
        "loss_weights": None,
    }


@pytest.mark.parametrize(
    "text",
    [
        "optimizer=SGD(lr=0.01, decay=1e-6, nesterov=False)",
        "optimizer='sgd(lr=0.01, decay=1e-6, nesterov=False)'",
        "optimizer=\"Sgd(lr=0.01, decay=1e-6, nesterov='False')\",",
        "optimizer=tf.keras.optimizers.SGD(0.01,\n decay=1e-6, nesterov=false, clipnorm=None)",
        "optimizer=SGD(lr=5, decay=1e-6, nesterov=False), learning_rate=0.01",
        '{"optimizer": "SGD(decay=1e-6, nesterov=False)", "lr": 0.01}',
        json.dumps({"optimizer": obj("SGD", name="SGD", lr=0.01, decay=1e-6, nesterov=False)}),
    ],
)
def test_spellings_of_one_optimizer(text):
    optimizer = parse_compile_params(text)["optimizer"]
    assert optimizer == obj("SGD", learning_rate=0.01, decay=1e-6, nesterov=False)
    assert optimizer["config"]["nesterov"] is False


def test_metrics_keep_the_users_spelling():
    text = """metrics=['acc', 'mae', auc, AUC(name='pr', curve='PR'),
                       'top_k_categorical_accuracy(k=2)']"""
    assert parse_compile_params(text)["metrics"] == [
        obj("accuracy", name="accuracy"),
        obj("MeanAbsoluteError", name="mae"),
        obj("AUC", name="auc"),
        obj("AUC", name="pr", curve="PR"),
        obj("TopKCategoricalAccuracy", name="top_k_categorical_accuracy", k=2),
    ]
    assert parse_compile_params("metrics=[]")["metrics"] == []


def test_several_outputs_and_a_schedule():
    parsed = parse_compile_params(
        "loss=['MSE', BinaryCrossentropy(from_logits=True)], loss_weights=[1, 0.5],"
        " optimizer=Adam(ExponentialDecay(0.1, 100, 0.9))"
    )
    assert parsed["loss"] == [obj("MeanSquaredError"), obj("BinaryCrossentropy", from_logits=True)]
    assert parsed["loss_weights"] == [1.0, 0.5]
    assert parsed["optimizer"]["config"]["learning_rate"] == obj(
        "ExponentialDecay", initial_learning_rate=0.1, decay_steps=100, decay_rate=0.9
    )


@pytest.mark.parametrize(
    ("loss", "family"),
    [
        ("sparse_categorical_crossentropy", "sparse"),
        ("categorical_crossentropy", "categorical"),
        ("kld", "categorical"),
        ("binary_focal_crossentropy", "binary"),
        ("hinge", "binary"),
        ("huber", "regression"),
        ("logcosh", "regression"),
    ],
)
def test_loss_family(loss, family):
    assert loss_family(check_compile_params({"loss": loss})["loss"][0]) == family


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimiser='adam'", 'did you mean "optimizer"'),
        ("optimizer='adamm'", 'did you mean "Adam"'),
        ("optimizer=SGD(momentun=0.9)", 'did you mean "momentum"'),
        ("loss='mean_square_error'", 'did you mean "MeanSquaredError"'),
        ("metrics=['acuracy']", 'did you mean "accuracy"'),
        ("metrics=[AUC(curve='RO')]", 'did you mean "ROC"'),
        ("metrics=['pearson_correlation']", "not supported"),
        ("metrics=['acc', 'accuracy']", 'two metrics are named "accuracy"'),
        ("metrics=[['mae'], ['mse']]", "one flat list"),
        ("metrics=[AUC(num_thresholds=1000000000)]", "integer from 2 to"),
        ("metrics=[AUC(name='a/b')]", "letters, digits"),
        ("metrics=[PrecisionAtRecall()]", 'needs the argument "recall"'),
        ("loss='ctc'", "not supported"),
        ("loss=Huber(reduction='none')", 'does not support reduction="none"'),
        ("loss={'a': 5}", "must be a name or a call"),
        ("loss=['mse', 'mae'], loss_weights=[1]", "2 losses but 1 loss_weights"),
        ("loss='mse', loss='mae'", "twice|repeated"),
        ("optimizer=Adam(lr=-1)", "must be a number from 0"),
        ("optimizer=Adam(lr=1e999)", "must be a number from 0"),
        ("optimizer=Adam(lr='fast')", "a number or a schedule"),
        ("optimizer=Adam(lr=1, learning_rate=2)", "give only one"),
        ("optimizer=Adam(0.1, 0.9)", "name the arguments"),
        ("optimizer=Adam(clipnorm=1, clipvalue=1)", "only one of"),
        ("optimizer=Adam(use_ema=True)", "does not support use_ema"),
        ("optimizer=SGD(nesterov='no')", "True or False"),
        ("optimizer=SGD(CosineDecay(1, 5), decay=0.1)", "one or the other"),
        ("learning_rate=PiecewiseConstantDecay([1], [1])", "one more value"),
        ("optimizer=__import__('os').getcwd()", "never evaluated"),
        ("optimizer=Adam(lr=2**-3)", "never evaluated"),
        ("loss=lambda a, b: a", "never evaluated"),
        ("**settings", r"cannot use \*\*"),
        ("loss='mse')(metrics=[]", "name=value pairs"),
        ("adam", "name=value pairs"),
        ("loss='mse", "cannot read"),
        ("loss='\0'", "cannot read"),
        ('{"loss": ', "invalid JSON"),
        ('{"loss": {"module": "mine", "class_name": "Huber"}}', "custom class"),
        pytest.param("lr=" + "-" * 7000 + "1", "cannot read|too deeply", id="signs"),
        pytest.param("lr=" + "1+" * 30000 + "1", "written as JSON", id="sum"),
        pytest.param("lr=0x" + "f" * 7000, "must be a number", id="digits"),
        pytest.param("x" * 10**5, "larger than 64 kB", id="size"),
    ],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(MadgpuError, match=message):
        parse_compile_params(text)


@pytest.mark.parametrize(
    ("changes", "optimizer"),
    [
        ({"learning_rate": 0.5}, obj("SGD", learning_rate=0.5, momentum=0.9)),
        ({"momentum": 0.5}, obj("SGD", learning_rate=0.1, momentum=0.5)),
        ({"optimizer": "sgd"}, obj("SGD", learning_rate=0.1, momentum=0.9)),
        ({"optimizer": "adam"}, obj("Adam", learning_rate=0.1)),
        ({"optimizer": "Adam(lr=0.2)"}, obj("Adam", learning_rate=0.2)),
        ({"beta_1": 0.5, "optimizer": obj("Adam")}, obj("Adam", learning_rate=0.1, beta_1=0.5)),
        ({"lr": 0.3, "optimizer": "Adam(lr=0.2)"}, obj("Adam", learning_rate=0.3)),
    ],
)
def test_override_the_optimizer(changes, optimizer):
    text = "optimizer=SGD(lr=0.1, momentum=0.9), loss='mse'"
    base = parse_compile_params(text)
    assert override(base, changes) == {**base, "optimizer": optimizer}
    assert base == parse_compile_params(text)


def test_override_the_rest():
    changed = override(parse_compile_params("loss='mse'"), {"loss": "mae", "metrics": ["rmse"]})
    assert changed == parse_compile_params("loss='mae', metrics=['rmse']")
    with pytest.raises(MadgpuError, match='did you mean "weight_decay"'):
        override(changed, {"weight_decai": 0.1})


CLASSES = {**allowed.OPTIMIZERS, **allowed.SCHEDULES, **allowed.LOSSES, **allowed.METRICS}
KEYS = st.sampled_from(["optimizer", "learning_rate", "loss", "metrics", "loss_weights"])
NAMES = st.sampled_from(sorted(CLASSES))
PLAIN = (
    st.floats(0, 1) | st.integers() | st.floats() | st.booleans() | st.none() | st.text(max_size=4)
)


def objects(values):
    def of_class(name):
        arguments = st.sampled_from([*CLASSES[name].accepted, "lr", "reduction", "name"])
        configs = st.dictionaries(arguments, values, max_size=2)
        return configs.map(lambda config: obj(name, **config))

    return NAMES.flatmap(of_class)


VALUES = st.recursive(
    NAMES | PLAIN, lambda inner: objects(inner) | st.lists(inner, max_size=2), max_leaves=4
)


def as_python(value):
    if isinstance(value, dict):
        return f"{value['class_name']}({as_keywords(value['config'])})"
    return f"[{', '.join(map(as_python, value))}]" if isinstance(value, list) else repr(value)


def as_keywords(arguments):
    return ", ".join(f"{key}={as_python(value)}" for key, value in arguments.items())


def result_or_refusal(function, *arguments):
    try:
        canonical = function(*arguments)
    except MadgpuError as error:
        assert len(str(error)) < 500
        return None
    assert parse_compile_params(json.dumps(canonical, allow_nan=False)) == canonical
    return canonical


@seeded
@given(st.dictionaries(KEYS, VALUES | objects(PLAIN), max_size=2))
def test_any_value_is_refused_or_means_the_same_in_both_notations(value):
    canonical = result_or_refusal(check_compile_params, value)
    from_text = result_or_refusal(parse_compile_params, as_keywords(value))
    assert canonical is None or from_text in (canonical, None)
    result_or_refusal(override, parse_compile_params(None), value)


@seeded
@given(st.integers(0, 100), st.integers(0, 5), st.text("()[]{}'\",=.-*:#\\\n\0e1 é", max_size=4))
def test_any_edit_of_valid_text_is_accepted_or_refused(start, length, inserted):
    text = "optimizer='SGD(lr=0.01, nesterov=True)', loss=Huber(delta=2), metrics=['mae', AUC()]"
    result_or_refusal(parse_compile_params, text[:start] + inserted + text[start + length :])
