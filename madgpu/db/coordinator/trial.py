"""One trial of a search, as a series of steps that each run on one worker."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

from madgpu.db.coordinator import epochs as progress
from madgpu.db.coordinator.cluster import HELPER
from madgpu.db.coordinator.preparation import Preparation
from madgpu.db.coordinator.strategies import Tally
from madgpu.db.coordinator.worker_group import Crew
from madgpu.errors import MadgpuError, suggestion
from madgpu.model.defaults import metrics_for
from madgpu.model.description import Json, Model
from madgpu.protocol import PIECE_BYTES, Header, Message

_LOWER_IS_BETTER = ("Error", "Crossentropy", "Hinge", "Divergence", "Poisson", "False")


@dataclass
class Step:
    op: str
    arguments: Header
    # It may run on any one of these.
    workers: list[int]


# Is sent each step's worker and reply.
Steps = Generator[Step, tuple[int, Message], None]


@dataclass(frozen=True)
class Objective:
    name: str
    sign: int

    @classmethod
    def of(cls, text: str, model: Model) -> Objective:
        labels, signs = model.encoding.labels, {"val_loss": 1}
        for label, loss in zip(labels, model.compile["loss"]):
            prefix = f"val_{label.name}_" if len(labels) > 1 else "val_"
            for metric in metrics_for(model.compile, loss):
                lower = any(part in metric["class_name"] for part in _LOWER_IS_BETTER)
                signs[prefix + metric["config"]["name"]] = 1 if lower else -1
        name = text if text in signs else f"val_{text}"
        if name not in signs:
            raise MadgpuError(
                f"objective must be the validation loss or one of the metrics, not {text!r}"
                + suggestion(name, signs)
            )
        return cls(name, signs[name])

    def score(self, record: Header) -> float | None:
        value = progress.figures(record).get(self.name)
        return None if value is None else self.sign * value


@dataclass
class Setting:
    """What all the trials of a search share."""

    crew: Crew
    preparation: Preparation
    objective: Objective
    # Whether every worker has all the rows, rather than a shard of them.
    shared: bool
    prunes: bool
    started: float = field(default_factory=time.time)


class Trial:
    """Between steps its state lies with the helper, so that any worker can take it up."""

    def __init__(self, setting: Setting, number: int, params: Json) -> None:
        self._setting, self._crew = setting, setting.crew
        self.number = number
        self.params = params
        self.state = "running"
        self.error: str | None = None
        self.history: list[Header] = []
        self.best = progress.Best(setting.preparation.options.get("patience"))
        self.placements: list[Json] = []
        self.trained: dict[int, int] = {}
        self.seconds: dict[int, float] = {}
        self.started_at = self.finished_at = time.time()
        # Names of the helper's buffers, with the latest state and with the state to be stored.
        self._latest = self._kept = ""

    def steps(self, model: Model, batch_size: int | None) -> Steps:
        self.model = model
        setting, preparation = self._setting, self._setting.preparation
        for epoch in range(1, preparation.epochs + 1):
            started, self.trained = time.monotonic(), {}
            arguments = {**preparation.training_arguments(epoch, batch_size), "part": 0, "parts": 1}
            if setting.shared:
                # The same shuffle on whichever worker, so that placement does not change a result.
                arguments["shard"] = 0
            train = yield from self._visit("train", {**arguments, "send": "all"}, preparation.rows)
            validation = yield from self._visit(
                "evaluate",
                {"dataset": "validation", "unseen": preparation.unseen},
                preparation.validation_rows,
            )
            record = progress.epoch_record(epoch, train, validation, time.monotonic() - started)
            self.history.append(record)
            if not self._goes_on(record):
                return
        self.state = "complete"

    def _visit(
        self, op: str, arguments: Header, rows: dict[int, int]
    ) -> Generator[Step, tuple[int, Message], Header]:
        """Meets every row once, and returns the loss and the metrics over them."""
        shared = self._setting.shared
        left = sorted(self._crew.workers if shared else (w for w in rows if rows[w]))
        tally: Tally = []
        while True:
            recipe = self.model.recipe(restart=not self._latest)
            worker, reply = yield Step(op, {**arguments, "recipe": recipe, "earlier": tally}, left)
            tally = reply.header["total"]
            if op == "train":
                self._keep(worker, reply)
            left = [] if shared else [each for each in left if each != worker]
            if not left:
                report: Header = reply.header["report"]
                return report

    def _keep(self, worker: int, reply: Message) -> None:
        self.trained[worker] = round(reply.header["tally"][1])
        self.seconds[worker] = self.seconds.get(worker, 0) + reply.header["seconds"]
        self.model.weights_bytes = reply.header["weights_bytes"]
        previous, self._latest = self._latest, f"trial {self.number} step {len(self.placements)}"
        for piece in self._crew.download(worker, reply):
            self._crew.ask_one(HELPER, "put", [piece], buffer=self._latest)
        self._forget(previous)

    def _forget(self, buffer: str) -> None:
        if buffer and buffer not in (self._latest, self._kept):
            self._crew.ask_one(HELPER, "forget", buffer=buffer)

    def _goes_on(self, record: Header) -> bool:
        setting = self._setting
        score = setting.objective.score(record)
        if score is None:
            self.error = f"{setting.objective.name} is not one finite number"
            return False
        if "patience" not in setting.preparation.options:
            # Like fit, a trial ends with its last epoch unless told to keep the best.
            self.best = progress.Best(None)
        if self.best.offer(record, score):
            previous, self._kept = self._kept, self._latest
            self._forget(previous)
        if self.best.out_of_patience:
            self.state = "complete"
        elif setting.prunes and record["epoch"] < setting.preparation.epochs:
            arguments = {"trial": self.number, "epoch": record["epoch"], "score": score}
            if self._crew.ask_one(HELPER, "prune", **arguments).header["prune"]:
                self.state = "pruned"
        return self.state == "running"

    def _stored(self, buffer: str) -> Iterator[bytes]:
        if buffer:
            first = self._crew.ask_one(HELPER, "get", buffer=buffer, offset=0, piece=PIECE_BYTES)
            yield from self._crew.download(HELPER, first, buffer)

    def latest_state(self) -> Iterator[bytes]:
        return self._stored(self._latest)

    def kept_state(self) -> Iterator[bytes]:
        return self._stored(self._kept)

    def drop_state(self) -> None:
        buffers, self._latest, self._kept = {self._latest, self._kept}, "", ""
        for buffer in buffers:
            self._forget(buffer)

    def note_step(self, worker: int, start: float) -> None:
        self.finished_at = time.time()
        device = self._crew.devices[worker]["gpu_uuid"] or "cpu"
        start, end = (round(t - self._setting.started, 3) for t in (start, self.finished_at))
        self.placements.append({"segment_id": worker, "device": device, "start": start, "end": end})

    def row(self, best: bool) -> Json:
        record = self.best.record or {}
        return {
            "trial": self.number,
            "params": self.params,
            "state": self.state,
            "epochs": len(self.history),
            **{key: record.get(key) for key in ("loss", "metrics", "val_loss", "val_metrics")},
            "best": best,
            "gpu_uuids": sorted({each["device"] for each in self.placements} - {"cpu"}),
            "started_at": self.started_at,
            "finished_at": self.finished_at,
            "error": self.error,
            "placements": _joined(self.placements),
        }


def _joined(placements: list[Json]) -> list[Json]:
    """Steps that follow one another on one worker, as one stay."""
    stays: list[Json] = []
    for step in placements:
        if stays and stays[-1]["segment_id"] == step["segment_id"]:
            stays[-1]["end"] = step["end"]
        else:
            stays.append(dict(step))
    return stays
