"""Describes a model that was trained elsewhere, so that it predicts here as it did there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Optional

from madgpu.common import limits
from madgpu.common.columns import Type
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError, suggestion
from madgpu.common.sql_names import parse_name, quote
from madgpu.model.assembly import assembler, pairing
from madgpu.model.compile.metric_rules import check_metric
from madgpu.model.compile.outputs import by_position, metrics_for, with_metrics
from madgpu.model.compile.params import loss_family, parse_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.exchange.imported_sequences import as_fixed_numbers, as_sequence

Classes = Optional[list[Optional[str]]]
Shape = Sequence[Optional[int]]

_INTEGER = Type(0, "pg_catalog", "int4")


def noted(notes: Any, kind: str, key: str, count: int) -> list[Classes]:
    """Returns the categories or classes that a file exported by madgpu lists for each column.

    Each is None if the file has no such notes, or has them for another number of columns.
    """
    with contextlib.suppress(KeyError, TypeError):
        found = [
            each[key] and [v if v is None else str(v) for v in each[key]] for each in notes[kind]
        ]
        if len(found) == count:
            return found
    return [None] * count


def compile_params(given: Json | None, architecture: Json, labels: Sequence[str]) -> Json:
    names = assembler.output_names(architecture, labels)
    return by_position(given or parse_compile_params(None), names)


def require_distinct(classes: Sequence[str | None]) -> None:
    named = [each for each in classes if each is not None]
    if len(set(named)) < len(named):
        raise MadgpuError("classes lists a class twice; give each output's class once, in order")


def label_for(
    name: str, classes: Classes, kind: Type | None, shape: Shape, loss: Json | None
) -> Encoder:
    if classes is None:
        sparse = loss is not None and loss_family(loss) == "sparse"
        array = list(shape[:-1] if sparse else shape)
        if array in ([], [1]):
            return Numbers(name, [], type_name="float4")
        # If an axis of the output has no fixed length, the features' shape decides the label's.
        known = None if None in array else [axis or 1 for axis in array]
        return Numbers(name, known, type_name="_int4" if sparse else "_float4")
    if len(classes) > limits.CLASSES:
        raise MadgpuError(f"a label may have {limits.CLASSES} classes", LIMIT_EXCEEDED)
    require_distinct(classes)
    label = Categories(name, [], values=classes)
    if kind:
        label.type_schema, label.type_name = kind.schema, kind.name
    return label


def labels_for(
    names: Sequence[str],
    classes: Sequence[Classes],
    kind: Type | None,
    architecture: Json,
    compiled: Json,
    shapes: Sequence[Shape],
) -> list[Encoder]:
    """Returns the labels' encoders. A classifier's unnamed classes are the integers from 0."""
    labels, heads = [], pairing.heads_of(architecture, len(names))
    losses = compiled["loss"] or [None] * len(names)
    for name, values, head, shape, loss in zip(names, classes, heads, shapes, losses):
        classifies = head.activation in ("softmax", "sigmoid")
        if loss and not pairing.leaves_task_to_label(loss):
            classifies = loss_family(loss) != "regression"
        if values is None and classifies and len(shape) == 1 and shape[0]:
            numbers: Classes = [str(number) for number in range(max(2, shape[0]))]
            labels.append(label_for(name, numbers, kind or _INTEGER, shape, loss))
        else:
            labels.append(label_for(name, values, kind, shape, loss))
    return labels


def size_pictures(model: Model, size: Sequence[int]) -> None:
    """Applies the option "image_size" of an import.

    Every input that has a height, a width and channels then takes picture files.
    """
    encoding, architecture = model.encoding, model.architecture
    declared = {f.column_name: encoding.declared_for(f, architecture) for f in encoding.features}
    columns = [name for name, shape in declared.items() if len(shape or []) == 3]
    if not columns:
        raise MadgpuError("image_size is for a model with an input for pictures; leave it out")
    encoding.take_pictures(columns, architecture, size)
    for each in encoding.features:
        if each.column_name in columns and any(
            side not in (None, own) for side, own in zip(declared[each.column_name] or [], size)
        ):
            raise MadgpuError(
                f"the model's input has shape {declared[each.column_name]}; leave image_size out"
            )


def encode_as(model: Model, kinds: Mapping[str, str]) -> None:
    """Applies the option "encode" of an import."""
    encoding, architecture = model.encoding, model.architecture
    for text, kind in kinds.items():
        columns = encoding.by_column()
        name = text if text in columns else parse_name(text) or text
        if name not in columns:
            raise MadgpuError(
                f'"encode" names {quote(name)}, which is no feature'
                + (suggestion(name, columns) or "; list it in features")
            )
        feature = columns[name][0]
        if feature.shape is not None:
            if feature.choice != kind:
                raise MadgpuError(
                    f'the model already reads column {quote(name)} as "{feature.choice}"; leave '
                    'it out of "encode"'
                )
        elif kind == "image":
            encoding.take_pictures([name], architecture)
        else:
            convert = as_sequence if kind == "sequence" else as_fixed_numbers
            converted = convert(feature, encoding, architecture)
            encoding.features = [converted if f is feature else f for f in encoding.features]


def reconcile(model: Model, shapes: Sequence[Shape], notify: Callable[[str], None]) -> None:
    """Gives each output a loss and metrics that suit it, and says what that has changed."""
    encoding = model.encoding
    for each in encoding.labels:
        if each.name in encoding.by_column() and each.shape == []:
            raise MadgpuError(f'"{each.name}" is the label; leave it out of features')
    encoding.name_apart()
    encoding.features_by_input(model.architecture)
    heads = pairing.heads_of(model.architecture, len(encoding.labels))
    given, losses = model.compile["loss"] or [None] * len(heads), []
    for label, head, shape, loss in zip(encoding.labels, heads, shapes, given):
        classes = label.has_classes
        regression = not classes and head.activation not in ("softmax", "sigmoid")
        usual = pairing.default_loss(label, regression, head._replace(units=[1, *shape][-1]))
        loss = loss and pairing.fitted_loss(
            loss, label, regression, head._replace(units=[1, *shape][-1])
        )
        if loss and classes and loss_family(loss) == "regression":
            notify(f"the file's loss {loss['class_name']} is not for classes, so it is replaced")
            loss = None
        fault = loss and pairing.activation_fault(label, head, loss)
        if fault and not pairing.activation_fault(label, head, usual):
            notify(f"the file's loss is replaced by {usual['class_name']}, because {fault}")
            loss = None
        losses.append(loss or usual)
        if None not in shape or classes:
            pairing.check_output(label, [axis or 1 for axis in shape], loss_family(losses[-1]))
    model.compile = {**model.compile, "loss": losses}

    def suits(metric: Json, output: int) -> bool:
        try:
            check_metric(metric, encoding.labels[output], losses[output])
        except MadgpuError as error:
            notify(f"not kept from the file: a metric: {error}")
            return False
        return True

    listed = [metrics_for(model.compile, output) for output in range(len(losses))]
    kept = [[metric for metric in own if suits(metric, i)] for i, own in enumerate(listed)]
    if kept != listed:
        model.compile = with_metrics(model.compile, kept)
