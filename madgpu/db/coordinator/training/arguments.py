"""The arguments and options of a call that trains, checked before any table is read."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture.network import parse_architecture
from madgpu.model.compile.params import parse_compile_params
from madgpu.model.description import Json, Model

# The share of rows that `validation_by` holds out if `validation_split` is not given.
HELD_OUT = 0.2


@dataclass
class Arguments:
    """The arguments that fit, autofit and tune have in common."""

    source: str | None
    label: str | None
    features: str | None
    architecture: str | None
    compile_params: str | None
    epochs: int
    batch_size: int
    validation: str | None


@dataclass
class TrainingRequest:
    arguments: Arguments
    options: Json
    # The parsed arguments. The architecture is None if the user gave none.
    architecture: Json | None
    compile: Json
    # For a warm start: a copy of the stored model, which training may change.
    previous: Model | None

    @classmethod
    def checked(
        cls, arguments: Arguments, options: Json, previous: Model | None
    ) -> TrainingRequest:
        given = arguments.architecture
        architecture = None if given is None else parse_architecture(given)
        compiled = parse_compile_params(arguments.compile_params)
        if architecture and "hidden_units" in options:
            raise MadgpuError("hidden_units shapes the default network; give it or an architecture")
        for option in ("validation_split", "validation_by"):
            if arguments.validation is not None and options.get(option):
                raise MadgpuError(f"give either a validation table or {option}, not both")
        if "validation_by" in options and options.get("validation_split") == 0:
            raise MadgpuError("validation_by needs rows to hold out; leave validation_split out")
        return cls(arguments, dict(options), architecture, compiled, copy.deepcopy(previous))
