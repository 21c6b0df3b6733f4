"""The parts from which a job builds its model, or the model of each of its trials."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from madgpu.model.architecture.frozen import frozen_layers, unlearnable_layers
from madgpu.model.architecture.perceptron import HIDDEN_UNITS
from madgpu.model.assembly import assembler
from madgpu.model.description import Json, Model
from madgpu.model.encoders.raw import Raw, decoded_among
from madgpu.model.encoding import Encoding

_NAMED_IN_A_NOTICE = 5
# The options that a model records, so that a warm start cannot change them.
_RECORDED_OPTIONS = ("exclude", "encode", "image_size")


@dataclass
class ModelDesign:
    assembler: assembler.Assembler
    # The user's architecture. It is None if madgpu makes the network, or if each trial has its own.
    architecture: Json | None
    compile: Json
    options: Json
    # How the features are to be scaled. In a warm start it is "none", since they already are.
    scale: str | float
    # Whether a stored model gives some of the layers their weights.
    has_source_models: bool
    # The network that the features must suit. None if madgpu makes one to suit them.
    network: Json | None = None
    # The rows of madgpu.features for the source's columns that the model does not use.
    left_out: list[Json] = field(default_factory=list)
    # The columns whose encoders are those of the model in initial_weights.
    inherited: set[str] = field(default_factory=set)

    @property
    def encoding(self) -> Encoding:
        return self.assembler.encoding

    @property
    def own_encoding(self) -> Encoding:
        """The encoding without the inherited features, which have nothing left to learn."""
        features = [e for e in self.encoding.features if e.column_name not in self.inherited]
        return replace(self.encoding, features=features)

    @property
    def to_adapt(self) -> list[Raw]:
        """The encoders that a worker has to complete from a sample, ahead of the scan."""
        if self.assembler.previous:
            return []
        return decoded_among(self.own_encoding.columns(labelled=True))

    def model(
        self, architecture: Json | None, compiled: Json | None, hidden_units: list[int] | None
    ) -> Model:
        """Builds the model. The arguments are a trial's choices, and None where it makes none."""
        architecture = architecture or self.architecture
        if hidden_units is None:
            hidden_units = self.options.get("hidden_units", HIDDEN_UNITS)
        model = self.assembler.model(architecture, compiled or self.compile, hidden_units)
        if not self.assembler.previous:
            recorded = {key: self.options[key] for key in _RECORDED_OPTIONS if key in self.options}
            model.fixed = {"scale": self.scale, **recorded}
            self._warn_of_lost_state(model.architecture)
            if not (architecture or self.assembler.ensemble or self.assembler.base):
                model.fixed["hidden_units"] = hidden_units
        elif self.has_source_models and not frozen_layers(model.architecture):
            self.assembler.notify(
                "the model has no frozen or adapted layer, so frozen_weights has no effect"
            )
        return replace(model, tag=self.options.get("tag", model.tag), left_out=self.left_out)

    def _warn_of_lost_state(self, architecture: Json) -> None:
        names = [] if self.has_source_models else list(unlearnable_layers(architecture))
        if names:
            more = ", ..." if len(names) > _NAMED_IN_A_NOTICE else ""
            self.assembler.notify(
                f"the architecture has frozen or adapted layers "
                f"({', '.join(names[:_NAMED_IN_A_NOTICE])}{more}), but JSON holds no weights, so "
                "they start afresh and never learn; give the Python client the built model, or "
                'store it with import_model and name it in the option "frozen_weights"'
            )
