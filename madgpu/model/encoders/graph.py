"""Writes ONNX graphs as Python expressions, with the standard library alone.

`described` gives the fields of ONNX's GraphProto, which a worker or a scorer turns into bytes. ONNX
Runtime has few operators for float64, so some functions here are written in terms of others.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Union

ElementType = Literal["float", "double", "int64", "bool", "string"]
Json = dict[str, Any]
# A number or a text is a scalar. A sequence is a vector, which broadcasts along the last axis.
Operand = Union["Tensor", float, str, Sequence[float], Sequence[str]]

# ONNX's number for each type, and its code for `array`.
_NUMBERS = {"float": 1, "int64": 7, "string": 8, "bool": 9, "double": 11}
_CODES = {"float": "f", "int64": "q", "bool": "B", "double": "d"}
# ONNX's numbers for the types of attributes.
_INTEGER, _TEXT, _TENSOR = 2, 3, 4
_INPUT, _CONSTANT = "input", "constant"
# The operators that are not in ONNX's default domain, and those that have several outputs.
_DOMAINS, _OUTPUTS = {"LabelEncoder": "ai.onnx.ml"}, {"StringSplit": 2}


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input, a constant, or an operator's first output."""

    type: ElementType
    operator: str
    inputs: Sequence[Tensor] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def apply(
        self, operator: str, *others: Operand, gives: ElementType | None = None, **attributes: Any
    ) -> Tensor:
        """Applies an operator. Constants, and by default the result, have this tensor's type."""
        inputs = [self, *(as_tensor(each, self.type) for each in others)]
        return Tensor(gives or self.type, operator, inputs, attributes)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("StringConcat" if self.type == "string" else "Add", other)

    def __radd__(self, other: Operand) -> Tensor:
        return as_tensor(other, self.type) + self

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("Sub", other)

    def __rsub__(self, other: Operand) -> Tensor:
        return as_tensor(other, self.type) - self

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("Div", other)

    def __floordiv__(self, other: Operand) -> Tensor:
        return (self / other).apply("Floor")

    def __mod__(self, other: Operand) -> Tensor:
        """As in Python, the result has the divisor's sign."""
        return self - self // other * other

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __lt__(self, other: Operand) -> Tensor:
        return self.apply("Less", other, gives="bool")

    def __gt__(self, other: Operand) -> Tensor:
        return self.apply("Greater", other, gives="bool")

    def __and__(self, other: Operand) -> Tensor:
        return self.apply("And", other)

    def __or__(self, other: Operand) -> Tensor:
        return self.apply("Or", other)

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def equals(self, other: Operand) -> Tensor:
        return self.apply("Equal", other, gives="bool")

    def cast(self, to: ElementType) -> Tensor:
        return self if to == self.type else self.apply("Cast", gives=to, to=_NUMBERS[to])

    def as_single(self) -> Tensor:
        """Rounds float64 values to the nearest float32, and keeps their type."""
        return self.cast("float").cast("double")

    def clip(self, low: Operand, high: Operand) -> Tensor:
        return self.apply("Max", low).apply("Min", high)

    def where(self, condition: Tensor, otherwise: Operand) -> Tensor:
        """Keeps the values for which the condition holds, and replaces the others."""
        return Tensor(self.type, "Where", [condition, self, as_tensor(otherwise, self.type)])

    def take(self, indexes: Tensor | int | Sequence[int], axis: int = 1) -> Tensor:
        return self.apply("Gather", as_tensor(indexes, "int64"), axis=axis)

    def reshape(self, *shape: int) -> Tensor:
        """Gives each row this shape."""
        return self.apply("Reshape", constant([0, *shape], "int64"))

    def reduce(self, operator: str, axis: int = 1) -> Tensor:
        """Applies an operator such as ReduceSum. The axis stays, with a length of 1."""
        return self.apply(operator, constant([axis], "int64"))

    def all(self) -> Tensor:
        """Whether all of a row's booleans are true."""
        return (~self).cast("float").reduce("ReduceSum").equals(0)


def input_of(name: str, element: ElementType, shape: Sequence[int | str]) -> Tensor:
    """A text in `shape` names an axis whose length may vary."""
    return Tensor(element, _INPUT, (), declaration(name, element, shape))


def declaration(name: str, element: ElementType, shape: Sequence[int | str] | None) -> Json:
    """The fields of a ValueInfoProto."""
    tensor: Json = {"elem_type": _NUMBERS[element]}
    if shape is not None:
        axes = [{"dim_param" if isinstance(each, str) else "dim_value": each} for each in shape]
        tensor["shape"] = {"dim": axes}
    return {"name": name, "type": {"tensor_type": tensor}}


def constant(value: Any, element: ElementType) -> Tensor:
    is_scalar = isinstance(value, (str, int, float))
    values = [value] if is_scalar else value
    fields: Json = {"data_type": _NUMBERS[element], "dims": [] if is_scalar else [len(values)]}
    if element == "string":
        fields["string_data"] = [each.encode() for each in values]
    else:
        fields["raw_data"] = array.array(_CODES[element], values).tobytes()
    return Tensor(element, _CONSTANT, (), fields)


def as_tensor(value: Operand, element: ElementType) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value, element)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Puts tensors side by side."""
    return parts[0] if len(parts) == 1 else parts[0].apply("Concat", *parts[1:], axis=1)


def _attribute(name: str, value: int | str | Tensor) -> Json:
    if isinstance(value, Tensor):
        return {"name": name, "type": _TENSOR, "t": value.attributes}
    if isinstance(value, str):
        return {"name": name, "type": _TEXT, "s": value.encode()}
    return {"name": name, "type": _INTEGER, "i": value}


def _in_order(results: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields each tensor that the results depend on, after its own inputs."""
    seen: set[Tensor] = set()
    stack = [(each, False) for each in results]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            yield tensor
        elif tensor not in seen:
            seen.add(tensor)
            stack += [(tensor, True), *((each, False) for each in tensor.inputs)]


def described(inputs: Sequence[Tensor], outputs: Mapping[str, Tensor]) -> Json:
    """Returns the fields of a GraphProto. It has only the operators that the outputs need."""
    names = {each: each.attributes["name"] for each in inputs}
    taken = {*names.values(), *outputs}
    unused = (name for n in itertools.count() if (name := f"madgpu/{n}") not in taken)
    nodes, constants = [], []
    for tensor in _in_order(list(outputs.values())):
        if tensor.operator == _CONSTANT:
            names[tensor] = next(unused)
            constants.append({"name": names[tensor], **tensor.attributes})
        elif tensor.operator != _INPUT:
            own = list(itertools.islice(unused, _OUTPUTS.get(tensor.operator, 1)))
            names[tensor] = own[0]
            node = {
                "op_type": tensor.operator,
                "domain": _DOMAINS.get(tensor.operator, ""),
                "input": [names[each] for each in tensor.inputs],
                "output": own,
                "attribute": list(itertools.starmap(_attribute, tensor.attributes.items())),
            }
            nodes.append(node)
    for name, tensor in outputs.items():
        nodes.append({"op_type": "Identity", "input": [names[tensor]], "output": [name]})
    return {
        "name": "madgpu",
        "node": nodes,
        "initializer": constants,
        "input": [each.attributes for each in inputs],
        "output": [declaration(name, tensor.type, None) for name, tensor in outputs.items()],
    }
