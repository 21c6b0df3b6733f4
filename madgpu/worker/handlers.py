"""Which method answers each request, and in which thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from madgpu.protocol import requests
from madgpu.protocol.typed import Reply, Request

if TYPE_CHECKING:
    from madgpu.worker.server import Server

Asked = TypeVar("Asked", bound=Request[Reply])


class Handler(NamedTuple):
    method: Callable[[Server], Callable[[Any], Reply]]
    # Whether it waits for the main thread, which first imports the framework.
    in_turn: bool


def _at_once(
    kind: type[Asked], method: Callable[[Server], Callable[[Asked], Reply]]
) -> tuple[type, Handler]:
    return kind, Handler(method, in_turn=False)


def _in_turn(
    kind: type[Asked], method: Callable[[Server], Callable[[Asked], Reply]]
) -> tuple[type, Handler]:
    return kind, Handler(method, in_turn=True)


HANDLERS = dict(
    [
        _at_once(requests.Claim, lambda server: server.claim),
        _at_once(requests.Release, lambda server: server.release),
        _at_once(requests.Quit, lambda server: server.quit),
        _at_once(requests.Device, lambda server: server.device),
        _at_once(requests.Post, lambda server: server.post),
        _at_once(requests.Collect, lambda server: server.collect),
        _at_once(requests.Drain, lambda server: server.drain),
        _at_once(requests.Put, lambda server: server.job.buffers.put),
        _at_once(requests.Get, lambda server: server.job.buffers.get),
        _at_once(requests.Keep, lambda server: server.job.buffers.keep),
        _at_once(requests.Forget, lambda server: server.job.buffers.forget),
        _at_once(requests.LendBuffer, lambda server: server.job.buffers.lend),
        _at_once(requests.AdoptBuffer, lambda server: server.job.buffers.adopt),
        _at_once(requests.SendBuffer, lambda server: server.job.buffers.send),
        _at_once(requests.Deliver, lambda server: server.job.buffers.deliver),
        _at_once(requests.Scatter, lambda server: server.job.merger.scatter),
        _at_once(requests.Reduce, lambda server: server.job.merger.reduce),
        _at_once(requests.Adapt, lambda server: server.job.adapt),
        _at_once(requests.Open, lambda server: server.job.datasets.open),
        _at_once(requests.Stream, lambda server: server.job.datasets.stream),
        _at_once(requests.Seal, lambda server: server.job.datasets.seal),
        _at_once(requests.CountBelow, lambda server: server.job.datasets.count_below),
        _at_once(requests.Describe, lambda server: server.job.datasets.describe),
        _at_once(requests.FindLeaks, lambda server: server.job.datasets.find_leaks),
        _at_once(requests.Lend, lambda server: server.job.datasets.lend),
        _at_once(requests.Adopt, lambda server: server.job.datasets.adopt),
        _in_turn(requests.SelfTest, lambda server: server.self_test),
        _in_turn(requests.Build, lambda server: server.job.learner.build),
        _in_turn(requests.Donate, lambda server: server.job.learner.donate),
        _in_turn(requests.Train, lambda server: server.job.learner.train),
        _in_turn(requests.Evaluate, lambda server: server.job.learner.evaluate),
        _in_turn(requests.Score, lambda server: server.job.learner.score),
        _in_turn(requests.KeepScores, lambda server: server.job.curves.keep_scores),
        _in_turn(requests.PlanCurves, lambda server: server.job.curves.plan),
        _in_turn(requests.CutCurve, lambda server: server.job.curves.cut),
        _in_turn(requests.FollowCurve, lambda server: server.job.curves.follow),
        _in_turn(requests.Remember, lambda server: server.job.learner.remember),
        _in_turn(requests.Recall, lambda server: server.job.learner.recall),
        _in_turn(requests.Embed, lambda server: server.job.learner.embed),
        _in_turn(requests.Predict, lambda server: server.job.learner.predict),
        _in_turn(requests.CountUnanswered, lambda server: server.job.learner.count_unanswered),
        _in_turn(requests.Classify, lambda server: server.job.reports.classify),
        _in_turn(requests.Rank, lambda server: server.job.reports.rank),
        _in_turn(requests.CountFlagged, lambda server: server.job.reports.count_flagged),
        _in_turn(requests.Export, lambda server: server.job.exchange.export),
        _in_turn(requests.ExportOnnx, lambda server: server.job.exchange.export_onnx),
        _in_turn(requests.ImportKeras, lambda server: server.job.exchange.import_keras),
        _in_turn(requests.ImportMadlib, lambda server: server.job.exchange.import_madlib),
        _in_turn(requests.Study, lambda server: server.job.sampler.study),
        _in_turn(requests.Suggest, lambda server: server.job.sampler.suggest),
        _in_turn(requests.Prune, lambda server: server.job.sampler.prune),
        _in_turn(requests.Conclude, lambda server: server.job.sampler.conclude),
    ]
)
