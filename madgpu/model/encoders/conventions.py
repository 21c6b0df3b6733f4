"""Rules that hold for all of a model's columns, and that differ between models."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """The defaults are those of a new model. A warm start keeps the model's own."""

    # Whether a feature goes to the input that has its name. If not, only its position counts.
    matches_inputs_by_name: bool = True
    # Whether the ids that an Embedding looks up are scaled like any other number.
    scales_ids: bool = False
    # Whether an id with a fraction is an error. If not, the network drops the fraction.
    requires_whole_ids: bool = True
    # Whether a classifier's outputs must be probabilities. The logits of an array label are then
    # converted. If not, the network's outputs are returned as they are.
    gives_probabilities: bool = True


# The conventions of a model that was trained in MADlib, or was first stored in format 1.
OF_MADLIB = Conventions(
    matches_inputs_by_name=False,
    scales_ids=True,
    requires_whole_ids=False,
    gives_probabilities=False,
)
