"""The options of the calls that train and score, besides the placement options."""

from __future__ import annotations

import json
from typing import Any

from madgpu.common import limits
from madgpu.common.options import Rule, bad_value, boolean, choice, integer, number, short_text
from madgpu.model.architecture.layer_arguments import layer_name
from madgpu.model.compile.params import check_compile_params
from madgpu.model.encoders.registry import CHOICES

_UNITS = integer(1, limits.PARAMETERS)
_POSITIVE = number(0, 1e30, above_low=True)
_TAG_CHARACTERS = 1000
_MOST_THRESHOLDS = 10_001

# This must match the default in the SQL functions' signatures.
DEFAULT_BATCH_SIZE = 32


def hidden_units(key: str, value: Any) -> list[int]:
    layers = value if isinstance(value, list) else [value]
    if len(layers) >= limits.LAYERS:
        raise bad_value(key, f"a list of fewer than {limits.LAYERS} layer sizes", value)
    return [_UNITS(key, units) for units in layers]


def _scale(key: str, value: Any) -> str | float:
    rule = choice("standard", "robust", "none") if isinstance(value, str) else _POSITIVE
    checked: str | float = rule(key, value)
    return checked


def _class_weight(key: str, value: Any) -> str | dict[str, float]:
    if value == "balanced":
        return "balanced"
    if not isinstance(value, dict):
        raise bad_value(key, '"balanced", or an object from classes to weights', value)
    return {name: number(0, 1e30)(f"{key} of {name}", weight) for name, weight in value.items()}


def _fraction(key: str, value: Any) -> float:
    fraction: float = number(0, 1)(key, value)
    if fraction == 1:
        raise bad_value(key, "below 1, to leave rows for training", value)
    return fraction


def _validation_by(key: str, value: Any) -> str | dict[str, str]:
    if value == "random":
        return "random"
    if not isinstance(value, dict) or list(value) not in (["time"], ["group"]):
        raise bad_value(key, '"random", {"time": "a column"} or {"group": "a column"}', value)
    return {kind: short_text(f"{key}'s {kind}", name) for kind, name in value.items()}


def _tag(key: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > _TAG_CHARACTERS:
        raise bad_value(key, f"a string of up to {_TAG_CHARACTERS} characters", value)
    return value


def _class(key: str, value: Any) -> str:
    if isinstance(value, (list, dict)):
        raise bad_value(key, "one of the label's classes", value)
    return value if isinstance(value, str) else json.dumps(value)


def _models(key: str, value: Any) -> list[str]:
    names = value if isinstance(value, list) else [value]
    if len(names) > limits.TRIALS:
        raise bad_value(key, f"a model's name, or up to {limits.TRIALS} of them", value)
    return [short_text(key, name) for name in names]


def _columns(key: str, value: Any) -> list[str]:
    return [short_text(key, name) for name in (value if isinstance(value, list) else [value])]


def _kinds(example: str, *kinds: str) -> Rule:
    def check(key: str, value: Any) -> dict[str, str]:
        if not isinstance(value, dict):
            raise bad_value(key, f"an object from columns to kinds, such as {example}", value)
        return {name: choice(*kinds)(f"{key} of {name}", kind) for name, kind in value.items()}

    return check


def _image_size(key: str, value: Any) -> list[int]:
    if not isinstance(value, list) or len(value) != 2:
        raise bad_value(key, "[height, width]", value)
    return [integer(1, limits.PICTURE_SIDE)(key, side) for side in value]


def _layers(key: str, value: Any) -> list[str]:
    return [
        layer_name(each) if each != "*" else each
        for each in (value if isinstance(value, list) else [value])
    ]


def _metrics(key: str, value: Any) -> Any:
    return check_compile_params({key: value})[key]


def _thresholds(key: str, value: Any) -> list[float]:
    listed = value if isinstance(value, list) else [value]
    if not 0 < len(listed) <= _MOST_THRESHOLDS:
        raise bad_value(key, f"a list of 1 to {_MOST_THRESHOLDS} probabilities", value)
    return sorted({number(0, 1)(key, each) for each in listed})


_SEED = integer(0, 2**63 - 1)
_NULLS: dict[str, Rule] = {"nulls": choice("error", "skip", "impute")}
PREDICT_RULES: dict[str, Rule] = {**_NULLS, "replace": boolean, "append": boolean}
EMBED_RULES: dict[str, Rule] = {
    **PREDICT_RULES,
    "layer": short_text,
    "type": choice("real[]", "vector"),
}
EVALUATE_RULES: dict[str, Rule] = {
    **_NULLS,
    "positive": _class,
    "weight": short_text,
    "metrics": _metrics,
}
CLASS_REPORT_RULES: dict[str, Rule] = {**_NULLS, "label": short_text}
THRESHOLDS_RULES: dict[str, Rule] = {
    **CLASS_REPORT_RULES,
    "positive": _class,
    "thresholds": _thresholds,
}
IMPORTANCE_RULES: dict[str, Rule] = {
    **_NULLS,
    "weight": short_text,
    "seed": _SEED,
    "repeats": integer(1, 1000),
}
_ANY_TRAINING: dict[str, Rule] = {
    **_NULLS,
    "positive": _class,
    "replace": boolean,
    "task": choice("classification", "regression"),
    "seed": _SEED,
    "class_weight": _class_weight,
    "tag": _tag,
    "exclude": _columns,
    "encode": _kinds('{"zip": "category"}', *CHOICES),
    "image_size": _image_size,
    "weight": short_text,
    "validation_split": _fraction,
    "validation_by": _validation_by,
}
AUTOFIT_RULES: dict[str, Rule] = {**_ANY_TRAINING, "max_seconds": number(0, 1e9, above_low=True)}
_SHARED: dict[str, Rule] = {
    **_ANY_TRAINING,
    "frozen_weights": _models,
    "initial_weights": short_text,
    "freeze": _layers,
    "hidden_units": hidden_units,
    "scale": _scale,
    "patience": integer(0, limits.EPOCHS),
    "shuffle": boolean,
}
FIT_RULES: dict[str, Rule] = {
    **_SHARED,
    "warm_start": boolean,
    "strategy": choice("average", "hop"),
    "syncs_per_epoch": integer(1, 10_000),
}
TUNE_RULES: dict[str, Rule] = {
    **_SHARED,
    "method": choice("grid", "random", "tpe", "hyperband"),
    "trials": integer(1, limits.TRIALS),
    "max_concurrent_trials": integer(1, limits.TRIALS),
    "objective": short_text,
}
IMPORT_MADLIB_RULES: dict[str, Rule] = {"replace": boolean, "tag": _tag}
IMPORT_RULES: dict[str, Rule] = {
    **IMPORT_MADLIB_RULES,
    "scale": _POSITIVE,
    "label_type": short_text,
    # The other kinds need a vocabulary or statistics, which only training gives.
    "encode": _kinds('{"ids": "sequence"}', "number", "image", "sequence"),
    "image_size": _image_size,
}

check_epochs = integer(1, limits.EPOCHS)
check_batch_size = integer(1, limits.BATCH_SIZE)
