"""Everything about a trained model but its weights: the `info` column of its table."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, fields
from typing import Any

from madgpu.model.architecture.network import check_architecture
from madgpu.model.compile.params import check_compile_params, default_learning_rate, loss_family
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.packages import needed_by

Json = dict[str, Any]


@dataclass
class Model:
    encoding: Encoding
    architecture: Json
    # With a list of losses, one for each output, and a learning rate only if the user gave one.
    compile: Json
    seed: int = 0
    # The options that shaped it, which a warm start may repeat but not change.
    fixed: Json = field(default_factory=dict)
    # The state is the weights, then the optimizer's state if there is any.
    weights_bytes: int = 0
    history: list[Json] = field(default_factory=list)
    devices: list[Json] = field(default_factory=list)
    trials: list[Json] = field(default_factory=list)
    # Which rows validation_split held out: see `holdout.py`.
    holdout: Json | None = None
    tag: str | None = None
    # Of the last fit: its source, its column of row weights, and the epoch whose weights are kept.
    source: str | None = None
    weight: str | None = None
    best_epoch: int | None = None
    # Rows of madgpu.features, for the source's other columns.
    left_out: list[Json] = field(default_factory=list)
    # The columns that gave the label away.
    leaks: list[str] = field(default_factory=list)
    created_at: float = field(default_factory=time.time)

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
        """What a worker needs to build it. `rate_factor` scales only a default learning rate."""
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
        return {**values, "encoding": self.encoding.to_json()}

    @classmethod
    def from_json(cls, data: Any) -> Model:
        """Checks it as if it came from a stranger: its table can be edited by hand."""
        model = cls(
            **{
                **data,
                "encoding": Encoding.from_json(data["encoding"]),
                "architecture": check_architecture(data["architecture"]),
                "compile": check_compile_params(data["compile"]),
            }
        )
        losses = model.compile["loss"]
        if not isinstance(losses, list) or len(losses) != len(model.encoding.labels):
            raise ValueError("the losses do not match the labels")
        return model
