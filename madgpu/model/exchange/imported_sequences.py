"""The features of an imported model that take arrays of varying length.

An imported model has never seen a table, so such a feature becomes a sequence when it meets one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from madgpu.errors import MadgpuError
from madgpu.model.architecture import readers
from madgpu.model.architecture.padding import InputUse
from madgpu.model.description import Json
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.names import quote


@dataclass(frozen=True)
class SequenceInput:
    """An input of the network, with the one feature that it takes."""

    feature: Encoder
    # The input's shape. None is an axis that it leaves open.
    declared: list[int | None]
    use: InputUse

    @property
    def steps(self) -> int | None:
        return self.declared[0]

    @property
    def is_asked_for(self) -> bool:
        """Whether the option "encode" made it a sequence. If not, it takes one axis of ids."""
        return isinstance(self.feature, Sequences)

    def encoder(self, steps: int | None) -> Sequences:
        """Without a number of steps, it gets its shape when it meets rows."""
        shape = None if steps is None else [steps, *(axis or 1 for axis in self.declared[1:])]
        if isinstance(self.feature, Sequences):
            return replace(self.feature, shape=shape)
        return Sequences(self.feature.name, shape, column=self.feature.column)

    def padding_notice(self, steps: int) -> str | None:
        """For rows that have fewer steps. There is none if a mask hides the padding."""
        if self.use.ignores_padding:
            return None
        text = f"short arrays in column {quote(self.feature.column_name)} are padded to "
        text += f"{steps} steps, which may change the network's answers"
        if self.steps is None:
            text += "; for answers that do not depend on other rows, give its input a fixed length"
        return text


def _input_of(feature: Encoder, encoding: Encoding, architecture: Json) -> SequenceInput | None:
    position = encoding.input_of(feature, architecture)
    declared = encoding.declared_for(feature, architecture)
    if position is None or declared is None:
        return None
    return SequenceInput(feature, declared, InputUse(architecture, position))


def _takes_token_ids(found: SequenceInput, encoding: Encoding) -> bool:
    # MADlib divides ids by its normalizing constant, like any other number.
    is_scaled = encoding.first_format == 1 and found.feature.scaling not in (None, ([0.0], [1.0]))
    return found.use.is_ids and len(found.declared) == 1 and found.steps != 1 and not is_scaled


def open_inputs(encoding: Encoding, architecture: Json) -> dict[str, SequenceInput]:
    """By feature: those that have no shape yet, and may be given arrays of any length."""
    shapeless = [each for each in encoding.features if each.shape is None]
    inputs = filter(None, (_input_of(each, encoding, architecture) for each in shapeless))
    return {
        each.feature.name: each
        for each in inputs
        if each.is_asked_for or _takes_token_ids(each, encoding)
    }


def take_sequences(encoding: Encoding, architecture: Json, steps: Mapping[str, int]) -> None:
    """Makes sequences of these features, each with its number of steps."""
    inputs = open_inputs(encoding, architecture) if steps else {}
    encoding.features = [
        inputs[each.name].encoder(steps[each.name]) if each.name in steps else each
        for each in encoding.features
    ]


def as_sequence(feature: Encoder, encoding: Encoding, architecture: Json) -> Sequences:
    """For the kind "sequence" in the option "encode" of an import."""
    found = _input_of(feature, encoding, architecture)
    if not found or len(found.declared) not in (1, 2) or None in found.declared[1:]:
        raise MadgpuError(
            f"column {quote(feature.column_name)} cannot be a sequence, because the model has no "
            "input of its own for it, of the shape (steps,) or (steps, values) with a fixed number "
            'of values; leave it out of "encode"'
        )
    encoder, position = found.encoder(found.steps), encoding.input_of(feature, architecture)
    if not found.use.is_ids:
        encoder.divisor = feature.scaling[1] if feature.scaling else None
        if masks := readers.of_input(architecture, position, "Masking"):
            encoder.masked, encoder.padding = True, masks[0].get("mask_value", 0.0)
    return encoder


def as_fixed_numbers(feature: Encoder, encoding: Encoding, architecture: Json) -> Encoder:
    """For the kind "number", with which an array of another length is an error, also of ids."""
    found = open_inputs(encoding, architecture).get(feature.name)
    if not found:
        return feature
    if found.steps is None:
        raise MadgpuError(
            f"the model's input takes any number of ids in column {quote(feature.column_name)}; "
            'leave that column out of "encode", or give the input a fixed length'
        )
    return replace(feature, shape=[found.steps])
