"""Turns frozen dataclasses into messages, and back.

The fields `payload` and `descriptors` travel as the message's bytes and open files, and all others
as JSON.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, TypeVar

from madgpu.common.errors import MadgpuError
from madgpu.protocol.framing import Message

_BESIDE_THE_HEADER = ("payload", "descriptors")
_classes: dict[str, type[Typed]] = {}

Kind = TypeVar("Kind", bound="Typed")


@dataclass(frozen=True)
class Typed:
    op: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.op = re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower()
        if _classes.setdefault(cls.op, cls) is not cls:
            raise TypeError(f"two messages are called {cls.op}")

    def to_message(self) -> Message:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        payload, descriptors = values.pop("payload", b""), values.pop("descriptors", ())
        return Message({**values, "op": self.op}, payload, descriptors)


@dataclass(frozen=True)
class Reply(Typed):
    pass


Answer = TypeVar("Answer", bound=Reply, covariant=True)


@dataclass(frozen=True)
class Request(Typed, Generic[Answer]):
    """`Answer` is the class of its reply."""


def class_named(op: object) -> type[Typed]:
    if not isinstance(op, str) or op not in _classes:
        raise MadgpuError(f"there is no operation {op!r}")
    return _classes[op]


def parse(message: Message, expected: type[Kind]) -> Kind:
    """Returns the message as its class. If the message is an error, that error is raised."""
    header = message.raise_if_error().header
    kind = class_named(header.get("op"))
    if not issubclass(kind, expected):
        raise MadgpuError(f"{kind.op} is not a {expected.op}")
    given: dict[str, Any] = {**header, **{n: getattr(message, n) for n in _BESIDE_THE_HEADER}}
    try:
        return kind(**{f.name: given[f.name] for f in fields(kind) if f.name in given})
    except TypeError as error:
        raise MadgpuError(f"the message {kind.op} is incomplete: {error}") from None
