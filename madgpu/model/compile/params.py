"""Turns untrusted compile parameters, in any accepted spelling, into one canonical JSON form."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, cast

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, NOT_SUPPORTED, MadgpuError, suggestion
from madgpu.common.options import load_json
from madgpu.model.allow_lists import packages, unsupported
from madgpu.model.allow_lists.signatures import (
    Signature,
    check_depth,
    choice,
    find_name,
    is_integer,
    is_number,
    mapping,
    sequence,
    shown,
)
from madgpu.model.architecture.layer_arguments import class_of
from madgpu.model.compile import allowed_compile as allowed
from madgpu.model.compile.call_syntax import Call, parse_keywords, parse_value

LossFamily = Literal["sparse", "categorical", "binary", "regression"]

_KEYS = ("optimizer", "learning_rate", "loss", "metrics", "loss_weights")
# MADlib accepted these keys. Here they are accepted only with their default, which is None.
_UNSET_KEYS = ("sample_weight_mode", "weighted_metrics", "target_tensors")
_DEPTH = 16
_LONGEST_LIST = 1000
_METRIC_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")


def parse_compile_params(text: str | None) -> dict[str, Any]:
    """Reads JSON, or the form `optimizer='adam', loss='mse', metrics=['mae']`."""
    text = (text or "").strip()
    if len(text.encode(errors="replace")) > limits.COMPILE_PARAMS_BYTES:
        raise MadgpuError(
            f"compile_params is larger than {limits.COMPILE_PARAMS_BYTES // 2**10} kB; shorten it",
            LIMIT_EXCEEDED,
        )
    is_json = text.startswith("{")
    given = load_json(text, "compile_params") if is_json else parse_keywords(text)
    return check_compile_params(given)


def check_compile_params(value: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the canonical form, which passes this check unchanged."""
    given = _without_lr(mapping(value, "compile_params"))
    check_depth(given, _DEPTH, "compile_params")
    for key, item in given.items():
        if key not in _KEYS and not (key in _UNSET_KEYS and item is None):
            raise MadgpuError(f"unknown compile parameter {shown(key)}{suggestion(key, _KEYS)}")
    losses, weights = _losses(given.get("loss")), _loss_weights(given.get("loss_weights"))
    if isinstance(losses, list) and weights and len(losses) not in (1, len(weights)):
        raise MadgpuError(
            f"there are {len(losses)} losses but {len(weights)} loss_weights;"
            " give one of each for every output"
        )
    return {
        "optimizer": _optimizer(given.get("optimizer"), given.get("learning_rate")),
        "loss": losses,
        "metrics": _metrics_by_output(given.get("metrics")),
        "loss_weights": weights,
    }


def override(canonical: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies one trial's values: compile parameters, or arguments of the optimizer."""
    changes = _without_lr(mapping(changes, "the search space"))
    check_depth(changes, _DEPTH, "the search space")
    result = check_compile_params(canonical)
    optimizer = result["optimizer"]
    if "optimizer" in changes:
        chosen = _optimizer(changes.pop("optimizer"), None)
        kept = optimizer["config"]
        if chosen["class_name"] != optimizer["class_name"]:
            kept = {key: kept[key] for key in kept if key == "learning_rate"}
        optimizer = {**chosen, "config": {**kept, **chosen["config"]}}
    arguments = allowed.OPTIMIZERS[optimizer["class_name"]].accepted
    for key, value in changes.items():
        if key in arguments:
            optimizer["config"][key] = value
        elif key in _KEYS:
            result[key] = value
        else:
            raise MadgpuError(
                f"{shown(key)} is neither a compile parameter nor an argument of"
                f" {optimizer['class_name']}{suggestion(key, (*_KEYS, *arguments))}"
            )
    return check_compile_params({**result, "optimizer": optimizer})


def default_learning_rate(optimizer_class_name: str) -> float:
    return 0.01 if optimizer_class_name == "SGD" else 0.001


def loss_family(loss_obj: Mapping[str, Any]) -> LossFamily:
    """How labels must be encoded: class numbers, one-hot rows, 0 or 1, or as they are."""
    if "package" in loss_obj:
        # `pairing.fitted_loss` gives a package's loss its family.
        return cast(LossFamily, loss_obj.get("family", "regression"))
    name = choice(loss_obj["class_name"], allowed.LOSSES, "the loss")
    family = next(family for family, names in allowed.LOSS_FAMILIES.items() if name in names)
    return cast(LossFamily, family)


def expects_logits(loss_obj: Mapping[str, Any]) -> bool:
    """Whether a classifier with this loss puts out scores around 0 rather than probabilities."""
    margin = loss_obj["class_name"] in ("Hinge", "SquaredHinge")
    return margin or bool(loss_obj["config"].get("from_logits") or loss_obj.get("takes_scores"))


def _without_lr(arguments: dict[str, Any]) -> dict[str, Any]:
    if "lr" in arguments:
        if arguments.get("learning_rate") is not None:
            raise MadgpuError("lr and learning_rate are the same setting; give only one")
        arguments["learning_rate"] = arguments.pop("lr")
    return arguments


def _as_call(value: Any, kind: str) -> Call:
    """Reads a name, a call, a quoted call or a serialized Keras object."""
    if isinstance(value, str) and ("(" in value or "." in value):
        value = parse_value(value)
    if isinstance(value, Call):
        return value
    if isinstance(value, str):
        return Call(value.strip(), [], {})
    if not isinstance(value, Mapping):
        raise MadgpuError(f"the {kind} must be a name or a call, not {shown(value)}")
    serialized = mapping(value, f"the {kind}")
    if "class_name" not in serialized:
        raise MadgpuError(f'the {kind} needs a "class_name"')
    for key in serialized.keys() - {"module", "registered_name", "shared_object_id"}:
        choice(key, ("class_name", "config"), f"a key of the {kind}")
    class_name, config = class_of(serialized, f"the {kind}"), serialized.get("config", {})
    if class_name == "function" and isinstance(config, str):
        class_of({"class_name": config}, f"the {kind}")
        return Call(config, [], {})
    return Call(class_name, [], mapping(config, f"the config of the {kind}"))


def _custom(value: Any, kind: str, own: Iterable[str]) -> dict[str, Any] | None:
    """Returns the allowed package's object that `value` names, or None if it names none.

    `own` lists Keras's own names, which take precedence.
    """
    kinds = [kind] if kind == "schedule" else [kind, "function"]
    if isinstance(value, str) and ">" in value and "(" not in value:
        value = {"class_name": value}
    found = packages.find_serialized(dict(value), kinds) if isinstance(value, Mapping) else None
    if found:
        config = value.get("config", {})
        found["config"] = {} if isinstance(config, str) else mapping(config, f"the {kind}'s config")
        if kind == "loss" and "family" in value:
            found["family"] = choice(value["family"], allowed.LOSS_FAMILIES, "a loss's family")
            found["takes_scores"] = value.get("takes_scores") is True
    else:
        call = _as_call(value, kind)
        if find_name(call.name, own, {}) or not (found := packages.find(call.name, kinds)):
            return None
        if call.positional:
            raise MadgpuError(f"name the arguments of {call.name}, as in name=value")
        found["config"] = call.keywords
    # "dtype" is dropped. It only says how precisely Keras computes, and is not plain JSON.
    config = {key: item for key, item in found["config"].items() if key != "dtype"}
    return {**found, "config": packages.plain(config, f"an argument of {found['class_name']}")}


def _object(
    call: Call, kind: str, classes: Mapping[str, Signature], aliases: Mapping[str, str]
) -> dict[str, Any]:
    class_name = find_name(call.name, classes, aliases)
    if class_name is None:
        known = unsupported.COMPILED.get(kind, {})
        nearest = unsupported.remedy(call.name, known, (*classes, *aliases))
        raise MadgpuError(f"the {kind} {shown(call.name)} is not supported{nearest}")
    signature = classes[class_name]
    given = _without_lr(dict(call.keywords))
    by_position = ("learning_rate",) if kind == "optimizer" else signature.required
    for index, value in enumerate(call.positional):
        if index >= len(by_position) or by_position[index] in given:
            raise MadgpuError(f"name the arguments of {class_name}, as in name=value")
        given[by_position[index]] = value
    config = {key: value for key, value in given.items() if value is not None}
    for key in [key for key in config if key not in signature.accepted]:
        if key in allowed.DEFAULT_ONLY and config[key] not in allowed.DEFAULT_ONLY[key]:
            raise MadgpuError(
                f"{class_name} does not support {key}={shown(config[key])} here; remove it",
                NOT_SUPPORTED,
            )
        if key in allowed.DEFAULT_ONLY or key in allowed.IGNORED_ARGUMENTS:
            del config[key]
    signature.check(config, class_name)
    checked = {key: _argument(key, value, class_name) for key, value in config.items()}
    return {"class_name": class_name, "config": checked}


def _argument(key: str, value: Any, class_name: str) -> Any:
    what = f"{key} of {class_name}"
    if key == "name":
        if not isinstance(value, str) or not _METRIC_NAME.fullmatch(value):
            raise MadgpuError(f"{what} must be up to 63 letters, digits, _ or -: {shown(value)}")
        return value
    if key == "learning_rate" and isinstance(value, (str, Call, Mapping)):
        return _schedule(value)
    if key in allowed.FLAGS:
        # MADlib's grids quote their values, and bool("False") would be true.
        flag = value.lower() if isinstance(value, str) else value
        if flag not in (True, False, "true", "false"):
            raise MadgpuError(f"{what} must be True or False, not {shown(value)}")
        return flag in (True, "true")
    if key in allowed.CHOICES:
        spelled = find_name(value, allowed.CHOICES[key], {}) if isinstance(value, str) else None
        return choice(spelled or value, allowed.CHOICES[key], what)
    if key in allowed.INTEGER_RANGES:
        low, high = allowed.INTEGER_RANGES[key]
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        if not is_integer(whole) or not low <= whole <= high:
            raise MadgpuError(f"{what} must be an integer from {low} to {high}, not {shown(value)}")
        return whole
    if key == "boundaries":
        return [_argument("warmup_steps", item, what) for item in _short_list(value, what)]
    if key == "values" or (key == "alpha" and isinstance(value, list) and "Categ" in class_name):
        return [_number(item, what, *allowed.NUMBER_RANGE) for item in _short_list(value, what)]
    return _number(value, what, *allowed.NUMBER_RANGES.get(key, allowed.NUMBER_RANGE))


def _number(value: Any, what: str, low: float, high: float) -> float:
    if not is_number(value) or not low <= value <= high:
        raise MadgpuError(f"{what} must be a number from {low:g} to {high:g}, not {shown(value)}")
    return float(value)


def _short_list(value: Any, what: str) -> list[Any]:
    items = sequence(value, what)
    if not 0 < len(items) <= _LONGEST_LIST:
        raise MadgpuError(f"{what} must have between 1 and {_LONGEST_LIST} items")
    return items


def _schedule(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and "(" not in value:
        raise MadgpuError(f"learning_rate must be a number or a schedule, not {shown(value)}")
    if custom := _custom(value, "schedule", allowed.SCHEDULES):
        return custom
    kind = "learning-rate schedule"
    schedule = _object(_as_call(value, kind), kind, allowed.SCHEDULES, {})
    config = schedule["config"]
    if "values" in config and len(config["values"]) != len(config["boundaries"]) + 1:
        raise MadgpuError("PiecewiseConstantDecay needs one more value than it has boundaries")
    return schedule


def _optimizer(value: Any, learning_rate: Any) -> dict[str, Any]:
    call = _as_call("Adam" if value is None else value, "optimizer")
    optimizer = _object(call, "optimizer", allowed.OPTIMIZERS, {})
    config = optimizer["config"]
    if learning_rate is not None:
        config["learning_rate"] = _argument("learning_rate", learning_rate, "the optimizer")
    # `decay` stays an argument, and is not turned into a schedule here, so that a search can still
    # vary the learning rate that the decay starts from.
    if config.get("decay") == 0:
        del config["decay"]
    if "decay" in config and isinstance(config.get("learning_rate"), dict):
        raise MadgpuError("decay is itself a learning-rate schedule; give one or the other")
    if len(config.keys() & {"clipnorm", "clipvalue", "global_clipnorm"}) > 1:
        raise MadgpuError("give only one of clipnorm, clipvalue and global_clipnorm")
    return optimizer


def is_by_output(value: Any) -> bool:
    """Whether it maps outputs' names to their settings, rather than being a serialized object."""
    return isinstance(value, Mapping) and bool(value) and "class_name" not in value


def _by_output(value: Any, what: str, check: Callable[[Any], Any]) -> dict[str, Any]:
    named = mapping(value, what)
    _short_list(list(named), what)
    return {name: check(item) for name, item in named.items()}


def _losses(value: Any) -> list[dict[str, Any]] | dict[str, Any] | None:
    def loss(item: Any) -> dict[str, Any]:
        custom = _custom(item, "loss", (*allowed.LOSSES, *allowed.LOSS_ALIASES))
        return custom or _object(
            _as_call(item, "loss"), "loss", allowed.LOSSES, allowed.LOSS_ALIASES
        )

    if value is None:
        return None
    if is_by_output(value):
        return _by_output(value, "loss", loss)
    items = _short_list(value, "loss") if isinstance(value, (list, tuple)) else [value]
    return list(map(loss, items))


def _loss_weights(value: Any) -> list[float] | dict[str, float] | None:
    def weight(item: Any) -> float:
        return _number(item, "each of loss_weights", *allowed.NUMBER_RANGE)

    if value is None:
        return None
    if is_by_output(value):
        return _by_output(value, "loss_weights", weight)
    return list(map(weight, _short_list(value, "loss_weights")))


def _metrics_by_output(value: Any) -> list[dict[str, Any]] | dict[str, Any] | None:
    if is_by_output(value):
        return _by_output(value, "metrics", lambda metrics: _metrics(metrics) or [])
    return _metrics(value)


def _metrics(value: Any) -> list[dict[str, Any]] | None:
    if value is None:
        return None
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    metrics: dict[str, dict[str, Any]] = {}
    for item in items and _short_list(items, "metrics"):
        if isinstance(item, (list, tuple)):
            raise MadgpuError(
                "metrics must be one flat list, which applies to every output, or an object from "
                "outputs' names to their lists"
            )
        if metric := _custom(item, "metric", (*allowed.METRICS, *allowed.METRIC_ALIASES)):
            spelling = metric["config"].pop("name", None) or metric["class_name"].rpartition(">")[2]
        else:
            call = _as_call(item, "metric")
            metric = _object(call, "metric", allowed.METRICS, allowed.METRIC_ALIASES)
            spelling = "accuracy" if metric["class_name"] == "accuracy" else call.name
        name = metric["config"].setdefault("name", _argument("name", spelling, "a metric"))
        if name in metrics:
            raise MadgpuError(f"two metrics are named {shown(name)}; give one another name='...'")
        metrics[name] = metric
    return list(metrics.values())
