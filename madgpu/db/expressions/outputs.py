"""Turns a scorer's numbers into the text of the value that a SQL function returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from madgpu.common import errors, sql_names
from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.sql_names import some_of
from madgpu.model.encoders.base import Encoder

_LARGEST_REAL, _SMALLEST_REAL = 3.4e38, 1.2e-38
# What embed_text wants, which only a pretrained embedder of texts can give.
EMBEDDING = "embedding"


class Output(NamedTuple):
    """One label's part of a reply: see `scorer/row_format.py`."""

    label: Encoder
    shape: list[int]
    numbers: Sequence[float]

    @property
    def values(self) -> Sequence[float]:
        if self.label.has_classes:
            return list(map(_probability, self.numbers))
        return self.numbers

    @property
    def predicted_class(self) -> str | None:
        return self.label.classes[self.numbers.index(max(self.numbers))]


def _probability(number: float) -> float:
    return max(0.0, min(number, 1.0))


def split(
    labels: Sequence[Encoder], shapes: Sequence[list[int]], numbers: Sequence[float]
) -> list[Output]:
    if len(labels) == 1:
        return [Output(labels[0], shapes[0], numbers)]
    outputs, start = [], 0
    for label, shape in zip(labels, shapes):
        end = start + math.prod(shape)
        outputs.append(Output(label, shape, numbers[start:end]))
        start = end
    return outputs


def _literal(texts: list[str], shape: Sequence[int]) -> str:
    for axis in reversed(shape):
        texts = ["{" + ",".join(texts[n : n + axis]) + "}" for n in range(0, len(texts), axis)]
    return texts[0]


def _reals(values: Sequence[float], shape: Sequence[int] = ()) -> str:
    held = (
        max(-_LARGEST_REAL, min(x, _LARGEST_REAL))
        if abs(x) >= _SMALLEST_REAL
        else math.copysign(0, x)
        for x in values
    )
    return _literal([f"{x:.9g}" for x in held], shape or [len(values)])


def predicted_fields(output: Output) -> list[str | None]:
    """The columns that predict writes for the label."""
    if output.label.has_classes:
        return [output.predicted_class, repr(max(output.values)), _reals(output.values)]
    is_integer = output.label.type_name.lstrip("_").startswith("int")
    return [_literal([repr(int(x) if is_integer else x) for x in output.values], output.shape)]


def _named(labels: Sequence[Encoder], name: str) -> int:
    known = [label.name for label in labels]
    for each in (name, sql_names.parse_name(name)):
        if each in known:
            return known.index(each)
    raise MadgpuError(
        f"the model has no label {sql_names.quote(name)}{suggestion(name, known)}",
        errors.UNDEFINED_COLUMN,
    )


def _only(labels: Sequence[Encoder], among: list[int], wanted: str, class_name: str | None) -> int:
    of_classes = wanted != "value"
    suited = [n for n in among if labels[n].has_classes == of_classes]
    if not suited:
        has, remedy = "classes", "predict_class, predict_probability"
        if of_classes:
            has, remedy = "numbers", "predict_value"
        raise MadgpuError(
            f"the model predicts {has} for {some_of([labels[n].name for n in among])}; use "
            f"{remedy} or predict_vector",
            errors.WRONG_OBJECT,
        )
    if class_name is not None:
        classes = {n: labels[n].codes for n in suited}
        if not (suited := [n for n in suited if class_name in classes[n]]):
            near = suggestion(class_name, [text for own in classes.values() for text in own])
            raise MadgpuError(f"the model has no class {class_name[:80]!r}{near}")
    if len(suited) > 1:
        raise MadgpuError(
            f"the model has the labels {some_of([labels[n].name for n in suited])}; name one "
            "in the last argument, label"
        )
    return suited[0]


def _one_value(output: Output) -> str:
    if len(output.numbers) > 1:
        raise MadgpuError(
            f"the model predicts {len(output.numbers)} numbers for "
            f"{sql_names.quote(output.label.name)}; use predict_vector",
            errors.WRONG_OBJECT,
        )
    return repr(output.numbers[0])


def _vector(outputs: Sequence[Output]) -> str:
    if len(outputs) == 1 and not outputs[0].label.has_classes:
        return _reals(outputs[0].values, outputs[0].shape)
    return _reals([x for output in outputs for x in output.values])


def writer(
    labels: Sequence[Encoder], wanted: str, class_name: str | None, label: str | None
) -> Callable[[list[Output]], str | None]:
    """Returns a function that turns a row's outputs into the text of the wanted result.

    The arguments are checked here, so that wrong ones are refused even for a row that gets no
    prediction.
    """
    if wanted == EMBEDDING:
        raise MadgpuError(
            "the model does not embed texts; import one that does with madgpu import-pretrained, "
            "or use predict_vector",
            errors.WRONG_OBJECT,
        )
    among = list(range(len(labels))) if label is None else [_named(labels, label)]
    if wanted == "vector":
        return lambda outputs: _vector([outputs[n] for n in among])
    if wanted == "probability" and class_name is None:
        return lambda outputs: None
    chosen = _only(labels, among, wanted, class_name)
    if wanted == "value":
        return lambda outputs: _one_value(outputs[chosen])
    if class_name is not None:
        code = labels[chosen].codes[class_name]
        return lambda outputs: repr(_probability(outputs[chosen].numbers[code]))
    return lambda outputs: outputs[chosen].predicted_class
