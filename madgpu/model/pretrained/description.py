"""What the `info` column says about a pretrained model. Its state is its files, end to end."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.common.options import Rule, bad_value, boolean, check_options, choice, integer, number
from madgpu.model.description import Json
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.pretrained.folder import Kind, is_settings, require_allowed_file
from madgpu.model.training.training_options import IMPORT_MADLIB_RULES

_MOST_FILES = 500
_LONGEST_TEXT = 10_000
# Every file but the weights is read into memory.
_SETTINGS_BYTES, _VOCABULARY_BYTES = 16 * 2**20, 256 * 2**20


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT or "\0" in value:
        raise bad_value(key, f"a string of up to {_LONGEST_TEXT} characters", value)
    return value.encode(errors="replace").decode()


def _classes(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or len(value) > limits.CLASSES:
        raise bad_value(key, f"a list of up to {limits.CLASSES} names", value)
    return [_text(key, each) for each in value]


def _prompts(key: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise bad_value(key, 'an object such as {"query": "query: ", "document": ""}', value)
    return {_text(key, name): _text(key, text) for name, text in value.items()}


def require_size(name: str, size: int) -> None:
    most = _SETTINGS_BYTES if is_settings(name) else _VOCABULARY_BYTES
    if size > most and not name.endswith(".safetensors"):
        raise MadgpuError(
            f"the model's {name} may have {most // 2**20} MB, and has {size // 2**20} MB; choose "
            "another model",
            LIMIT_EXCEEDED,
        )


def _files(key: str, value: Any) -> dict[str, int]:
    if not isinstance(value, dict) or len(value) > _MOST_FILES:
        raise bad_value(key, f"the sizes of up to {_MOST_FILES} files", value)
    for name, size in value.items():
        require_allowed_file(name)
        require_size(name, integer(0, 2**50)(f"the size of {name}", size))
    return {name: int(value[name]) for name in sorted(value)}


IMPORT_RULES: dict[str, Rule] = {
    **IMPORT_MADLIB_RULES,
    "task": choice("embedding", "classification", "cross-encoder"),
    "prompts": _prompts,
    "revision": _text,
}
_FIELD_RULES: Mapping[str, Rule] = {
    **{key: IMPORT_RULES[key] for key in ("task", "prompts", "revision", "tag")},
    "reads_pictures": boolean,
    "classes": _classes,
    "multi_label": boolean,
    "files": _files,
    "origin": _text,
    "size": integer(0, limits.ROW_VALUES),
    "created_at": number(0, 2**34),
}


@dataclass
class Pretrained:
    # These four are a `Kind`.
    task: str
    reads_pictures: bool
    classes: list[str]
    multi_label: bool
    # The size of each file. The state has the files in the order of their names.
    files: dict[str, int]
    prompts: dict[str, str]
    # The model's name on the hub and its commit, or its folder and a hash of its files.
    origin: str
    revision: str
    # How many numbers the model gives for a row. A worker finds that out during the import.
    size: int = 0
    tag: str | None = None
    created_at: float = field(default_factory=time.time)

    @property
    def kind(self) -> Kind:
        return Kind(self.task, self.reads_pictures, self.classes, self.multi_label)

    @property
    def embeds(self) -> bool:
        return self.task == "embedding"

    @property
    def inputs(self) -> list[str]:
        if self.task == "cross-encoder":
            return ["query", "document"]
        return ["picture" if self.reads_pictures else "text"]

    @property
    def weights_bytes(self) -> int:
        return sum(self.files.values())

    def label(self, name: str = "label") -> Encoder:
        """The model's output, described as a Keras model's label is."""
        if self.classes:
            return Categories(name, [], values=list(self.classes))
        if self.embeds:
            return Numbers(name, [self.size], type_name="_float4")
        return Numbers(name, [], type_name="float4")

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Any) -> Pretrained:
        """Loads and checks a description, since a model's table can be edited by hand."""
        return cls(**check_options(data, _FIELD_RULES, "field"))
