"""A search space, and what one point of it means for a trial."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.common.options import bad_value, boolean, check_options, load_json, number
from madgpu.model.architecture.network import check_architecture, parse_architecture
from madgpu.model.compile.params import override
from madgpu.model.training.training_options import check_batch_size, hidden_units

Json = dict[str, Any]

_WHOLE_NUMBERS = ("batch_size", "hidden_units")
_ANY_NUMBER = number(-1e30, 1e30)


@dataclass(frozen=True)
class Choices:
    """What a point of the space sets. None leaves the call's own argument in force."""

    compile: Json
    architecture: Json | None
    hidden_units: list[int] | None
    batch_size: int | None

    @classmethod
    def of(cls, point: Mapping[str, Any], compiled: Json) -> Choices:
        rest = dict(point)
        architecture, units, size = (
            rest.pop(key, None) for key in ("architecture", *reversed(_WHOLE_NUMBERS))
        )
        check = parse_architecture if isinstance(architecture, str) else check_architecture
        return cls(
            override(compiled, rest),
            None if architecture is None else check(architecture),
            None if units is None else hidden_units("hidden_units", units),
            None if size is None else check_batch_size("batch_size", size),
        )


class Space:
    """The space that `tune` searches.

    Each dimension is a list of choices, or a range with the keys low, high, log and whole.
    """

    def __init__(self, text: str | None) -> None:
        if text is not None and len(text) > limits.ARCHITECTURE_BYTES:
            raise MadgpuError(
                f"space may have at most {limits.ARCHITECTURE_BYTES} bytes", LIMIT_EXCEEDED
            )
        given = load_json(text or "null", "space")
        if not isinstance(given, dict) or not given:
            raise bad_value("space", 'an object such as {"learning_rate": [0.01, 0.001]}', given)
        self.dimensions = {key: _dimension(key, given[key]) for key in sorted(given)}

    @property
    def grid_size(self) -> int | None:
        if any(isinstance(each, dict) for each in self.dimensions.values()):
            return None
        return math.prod(map(len, self.dimensions.values()))

    def for_sampler(self) -> Json:
        """Replaces each list of choices by its length, so that the sampler picks an index."""
        return {k: len(v) if isinstance(v, list) else v for k, v in self.dimensions.items()}

    def point(self, sample: Mapping[str, Any]) -> Json:
        return {
            key: each[sample[key]] if isinstance(each, list) else sample[key]
            for key, each in self.dimensions.items()
        }

    def probes(self) -> Iterator[Json]:
        """Yields points that together have every choice, and both ends of every range."""
        values = {
            key: each if isinstance(each, list) else [each["low"], each["high"]]
            for key, each in self.dimensions.items()
        }
        first = {key: each[0] for key, each in values.items()}
        for key, each in values.items():
            yield from ({**first, key: value} for value in each)


def _dimension(key: str, value: Any) -> list[Any] | Json:
    if isinstance(value, list) and 0 < len(value) <= limits.TRIALS:
        return value
    if not isinstance(value, dict):
        expected = 'a list of one or more choices, or a range such as {"low": 0.001, "high": 0.1}'
        raise bad_value(key, expected, value)
    rules = {"low": _ANY_NUMBER, "high": _ANY_NUMBER, "log": boolean}
    bounds = {"log": False, **check_options(value, rules, f"part of the range of {key}:")}
    if not {"low", "high"} <= bounds.keys() or bounds["low"] >= bounds["high"]:
        raise bad_value(key, 'a range whose "low" is below its "high"', value)
    if bounds["log"] and bounds["low"] <= 0:
        raise bad_value(key, 'a range above 0, since "log" is true', value)
    return {**bounds, "whole": key in _WHOLE_NUMBERS}
