"""Compile parameters for each of a model's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.model.compile.params import check_compile_params, loss_family

Json = dict[str, Any]


def _position(index: int) -> str:
    return f"#{index}"


def _in_order(value: Mapping[str, Any], names: Sequence[Sequence[str]], what: str) -> list[Any]:
    index_of = {name: index for index, own in reversed(list(enumerate(names))) for name in own}
    known = list(index_of)
    index_of.update({_position(index): index for index in range(len(names))})
    ordered: list[Any] = [None] * len(names)
    for name, item in value.items():
        if name not in index_of:
            raise MadgpuError(
                f'{what} names "{name[:60]}", which is no output or label{suggestion(name, known)}'
            )
        if ordered[index_of[name]] is not None:
            raise MadgpuError(f'{what} names the output "{name}" twice; remove one')
        ordered[index_of[name]] = item
    return ordered


def by_position(compiled: Json, names: Sequence[Sequence[str]]) -> Json:
    """Returns compile parameters that refer to outputs by position, and no longer by name.

    The result has a loss for every output, or none at all. `names` lists, for each output, all the
    names by which it can be referred to.
    """
    losses, weights, metrics = compiled["loss"], compiled["loss_weights"], compiled["metrics"]
    if isinstance(losses, dict):
        losses = _in_order(losses, names, "loss")
        if None in losses:
            raise MadgpuError(f'loss leaves out "{names[losses.index(None)][-1]}"; give it one')
    if isinstance(weights, dict):
        weights = [1.0 if w is None else w for w in _in_order(weights, names, "loss_weights")]
    if isinstance(metrics, dict):
        listed = _in_order(metrics, names, "metrics")
        metrics = {_position(index): own or [] for index, own in enumerate(listed)}
    if losses is not None and len(losses) not in (1, len(names)):
        raise MadgpuError(
            f"there are {len(losses)} losses for {len(names)} labels; give one loss, or one for "
            "each"
        )
    if weights is not None and len(weights) != len(names):
        raise MadgpuError(f"there are {len(weights)} loss_weights for {len(names)} labels")
    losses = losses and losses * (len(names) // len(losses))
    return {**compiled, "loss": losses, "loss_weights": weights, "metrics": metrics}


def metrics_for(compiled: Json, output: int) -> list[Json]:
    """Returns one output's metrics. `compiled` must come from `by_position`, and have losses."""
    metrics = compiled["metrics"]
    if metrics is None:
        default = "mae" if loss_family(compiled["loss"][output]) == "regression" else "accuracy"
        metrics = check_compile_params({"metrics": [default]})["metrics"]
    return list(metrics.get(_position(output), []) if isinstance(metrics, dict) else metrics)


def with_metrics(compiled: Json, listed: Sequence[list[Json]]) -> Json:
    return {**compiled, "metrics": {_position(index): own for index, own in enumerate(listed)}}


def from_keras(config: Mapping[str, Any]) -> Json:
    """Turns the result of Keras's `get_compile_config` into unchecked compile parameters."""
    wanted = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")
    given = {key: config[key] for key in wanted if config.get(key) is not None}
    optimizer, metrics = given.get("optimizer"), given.get("metrics")
    if isinstance(optimizer, dict) and optimizer.get("class_name") == "LossScaleOptimizer":
        wrapper = optimizer.get("config")
        given["optimizer"] = wrapper.get("inner_optimizer") if isinstance(wrapper, dict) else None
    if isinstance(metrics, list) and any(isinstance(own, list) for own in metrics):
        return with_metrics(given, metrics)
    return given
