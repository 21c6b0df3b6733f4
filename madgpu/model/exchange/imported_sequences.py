"""The features of an imported model that take arrays of varying length.

An imported model has never read a table, so such a feature becomes a sequence only when the model
is used on one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.architecture import readers
from madgpu.model.architecture.padding import InputUse
from madgpu.model.description import Json
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.sequences import Sequences, as_sequences
from madgpu.model.encoding import Encoding


@dataclass(frozen=True)
class SequenceInput:
    """An input of the network, with the one feature that it takes."""

    feature: Encoder
    # The input's shape. None stands for an axis of unspecified length.
    declared: list[int | None]
    use: InputUse

    @property
    def steps(self) -> int | None:
        return self.declared[0]

    @property
    def is_asked_for(self) -> bool:
        """Whether the option "encode" made the feature a sequence.

        If it did not, the feature is a sequence only because its input takes one axis of ids.
        """
        return self.feature.choice == "sequence"

    def encoder(self, steps: int | None) -> Sequences:
        """Returns the feature as a sequence. If `steps` is None, the rows decide its shape."""
        shape = None if steps is None else [steps, *(axis or 1 for axis in self.declared[1:])]
        return as_sequences(self.feature, shape)

    def padding_notice(self, steps: int) -> str | None:
        """Returns the notice for rows with fewer steps, or None if a mask hides the padding."""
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
    has_scaling = found.feature.scaling not in (None, ([0.0], [1.0]))
    is_scaled = encoding.conventions.scales_ids and has_scaling
    return found.use.is_ids and len(found.declared) == 1 and found.steps != 1 and not is_scaled


def open_inputs(encoding: Encoding, architecture: Json) -> dict[str, SequenceInput]:
    """Returns the inputs whose feature has no shape yet, and may be given arrays of any length.

    The keys are the features' names.
    """
    shapeless = [each for each in encoding.features if each.shape is None]
    inputs = filter(None, (_input_of(each, encoding, architecture) for each in shapeless))
    return {
        each.feature.name: each
        for each in inputs
        if each.is_asked_for or _takes_token_ids(each, encoding)
    }


def take_sequences(encoding: Encoding, architecture: Json, steps: Mapping[str, int]) -> None:
    """Turns each feature that `steps` names into a sequence with that number of steps."""
    inputs = open_inputs(encoding, architecture) if steps else {}
    encoding.features = [
        inputs[each.name].encoder(steps[each.name]) if each.name in steps else each
        for each in encoding.features
    ]


def as_sequence(feature: Encoder, encoding: Encoding, architecture: Json) -> Sequences:
    """Returns the encoder of a feature that an import's option "encode" calls a "sequence"."""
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
    """Returns the encoder of a feature that an import's option "encode" calls a "number".

    An array of another length than the input's is then an error, even if it is an array of ids.
    """
    found = open_inputs(encoding, architecture).get(feature.name)
    if not found:
        return feature
    if found.steps is None:
        raise MadgpuError(
            f"the model's input takes any number of ids in column {quote(feature.column_name)}; "
            'leave that column out of "encode", or give the input a fixed length'
        )
    return replace(feature, shape=[found.steps])
