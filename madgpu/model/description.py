"""Everything about a trained model but its weights: the `info` column of its table."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, fields
from typing import Any

from madgpu.model.allow_lists.packages import needed_by
from madgpu.model.architecture.network import check_architecture
from madgpu.model.compile.params import check_compile_params, default_learning_rate, loss_family
from madgpu.model.encoders import stored_formats
from madgpu.model.encoding import Encoding

Json = dict[str, Any]


@dataclass
class Model:
    encoding: Encoding
    architecture: Json
    # The compile parameters. They have a list of losses, one for each output. They have a learning
    # rate only if the user gave one.
    compile: Json
    seed: int = 0
    # The options that shaped the model. A warm start may repeat them, but not change them.
    fixed: Json = field(default_factory=dict)
    # The size of the weights in the stored state. The optimizer's state, if any, follows them.
    weights_bytes: int = 0
    history: list[Json] = field(default_factory=list)
    devices: list[Json] = field(default_factory=list)
    trials: list[Json] = field(default_factory=list)
    # Which rows the last fit held out: see `db/coordinator/training/holding_out.py`.
    holdout: Json | None = None
    tag: str | None = None
    # The last fit's source, its column of row weights, and the epoch whose weights were kept.
    source: str | None = None
    weight: str | None = None
    best_epoch: int | None = None
    # The rows that madgpu.features shows for the source's columns that the model does not use.
    left_out: list[Json] = field(default_factory=list)
    # The columns that gave the label away.
    leaks: list[str] = field(default_factory=list)
    created_at: float = field(default_factory=time.time)
    # When the last fit ended. Releases before 0.3.0 did not record it.
    trained_at: float | None = None

    @property
    def validation_by(self) -> str | Json | None:
        return self.holdout.get("by", "random") if self.holdout else None

    @property
    def task(self) -> str:
        regressions = {loss_family(loss) == "regression" for loss in self.compile["loss"]}
        if len(regressions) > 1:
            return "mixed"
        return "regression" if regressions.pop() else "classification"

    @property
    def packages(self) -> list[str]:
        return needed_by(self.architecture, self.compile)

    @property
    def has_learning_rate(self) -> bool:
        return "learning_rate" in self.compile["optimizer"]["config"]

    def recipe(self, restart: bool = False, rate_factor: float = 1) -> Json:
        """Returns what a worker needs to build the model.

        `rate_factor` scales the default learning rate, but not a rate that the user gave.
        """
        optimizer = self.compile["optimizer"]
        rate = rate_factor * default_learning_rate(optimizer["class_name"])
        optimizer = {**optimizer, "config": {"learning_rate": rate, **optimizer["config"]}}
        return {
            "encoding": self.encoding.to_json(),
            "architecture": self.architecture,
            "compile": {**self.compile, "optimizer": optimizer},
            "seed": self.seed,
            "restart": restart,
        }

    def to_json(self) -> Json:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {**values, "encoding": stored_formats.to_stored(self.encoding.to_json())}

    @classmethod
    def from_json(cls, data: Any) -> Model:
        """Loads and checks a stored description, since a model's table can be edited by hand."""
        model = cls(
            **{
                **data,
                "encoding": Encoding.from_json(stored_formats.from_stored(data["encoding"])),
                "architecture": check_architecture(data["architecture"]),
                "compile": check_compile_params(data["compile"]),
            }
        )
        losses = model.compile["loss"]
        if not isinstance(losses, list) or len(losses) != len(model.encoding.labels):
            raise ValueError("the losses do not match the labels")
        return model
