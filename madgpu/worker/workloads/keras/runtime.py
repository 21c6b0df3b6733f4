"""What a Keras worker imports, how it opens its device, and which method answers each request.

The parts that need Keras are made on first use, so that rows can arrive while it is imported.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.protocol import Launch, requests
from madgpu.protocol.replies import Done, OpenedDevice, Piece, Tested
from madgpu.worker import compile_cache, failures
from madgpu.worker.handlers import Handler, at_once, in_turn
from madgpu.worker.job import Job
from madgpu.worker.runtime import Framework, Runtime
from madgpu.worker.workloads.keras import READER
from madgpu.worker.workloads.keras.data.decoders import adapted
from madgpu.worker.workloads.keras.data.handover import Handover
from madgpu.worker.workloads.keras.data.loading import Datasets
from madgpu.worker.workloads.keras.framework import imports
from madgpu.worker.workloads.keras.framework.backends import BACKENDS
from madgpu.worker.workloads.keras.merging import Merger
from madgpu.worker.workloads.keras.messages import datasets, exchange, handover, inference, training
from madgpu.worker.workloads.keras.messages.reading_ahead import TakeOver
from madgpu.worker.workloads.keras.metrics.exact_curves import ExactCurves

if TYPE_CHECKING:
    from madgpu.worker.workloads.keras.framework.exchange import Exchange
    from madgpu.worker.workloads.keras.framework.learner import Learner
    from madgpu.worker.workloads.keras.framework.reports import Reports


def _gpu_problem(backend: str, launch: Launch, cache: str | None) -> str | None:
    try:
        if BACKENDS[backend].open_framework(launch, True, cache):
            return None
        why = ""
    except Exception as error:  # Each framework has its own exception classes.
        why = f" ({type(error).__name__}: {failures.summary(error)})"
    return (
        f"the driver lists it, but {backend} cannot open it{why}; install the framework's CUDA "
        "libraries: madgpu's cuda extra for TensorFlow, or its jax-cuda extra for JAX"
    )


class KerasRuntime(Runtime):
    @classmethod
    def preload(cls, backend: str | None) -> None:
        if backend == READER.backend:
            return
        with imports.only(str(backend)):
            importlib.import_module("madgpu.worker.workloads.keras.framework.learner")

    @classmethod
    def open_device(cls, launch: Launch, use_gpu: bool, cache_root: Path | None) -> Framework:
        if launch.program == READER:
            return super().open_device(launch, use_gpu, cache_root)
        backend = str(launch.backend)
        if importlib.util.find_spec(backend) is None:
            raise MadgpuError(
                f"the {backend} backend is not installed for the workers; pip install "
                f"{backend} on every host, or choose another backend",
                NOT_READY,
            )
        with imports.only(backend):
            version = importlib.import_module(backend).__version__
            identity = backend, version, launch.gpu_uuid
            cache = compile_cache.for_framework(cache_root, *identity) if cache_root else None
            if not use_gpu:
                BACKENDS[backend].open_framework(launch, False, cache)
            elif problem := _gpu_problem(backend, launch, cache):
                return Framework(f"{backend} {version}", problem)
            keras = importlib.import_module("keras")
        return Framework(f"keras {keras.__version__}, {backend} {version}")

    @classmethod
    def self_test(cls, opened: OpenedDevice) -> Tested:
        from madgpu.worker.workloads.keras.framework import custom, self_test

        if not opened.gpu_uuid:
            return Tested(opened.versions, None, custom.problems())
        computed = "runs a matrix product, a convolution and a compiled step"
        return Tested(opened.versions, self_test.first_problem(), computed=computed)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.datasets = Datasets(job)
        self.handover = Handover(job, self.datasets.shards)
        self.merger = Merger(job.buffers)

    @functools.cached_property
    def learner(self) -> Learner:
        from madgpu.worker.workloads.keras.framework.learner import Learner
        from madgpu.worker.workloads.keras.framework.staging import Stager

        job, launch = self.job, self.job.launch
        # The rows may take a quarter of the GPU memory cap. Concatenating their chunks briefly
        # takes as much again.
        room = launch.memory_limit_mb * 2**20 // 4 if job.on_gpu else 0
        stager = Stager(job.cache, room, launch.simulated or launch.shares_memory)
        on_real_gpu = job.on_gpu and not launch.simulated
        return Learner(job.buffers, self.datasets.shards, stager, on_real_gpu)

    @functools.cached_property
    def exchange(self) -> Exchange:
        from madgpu.worker.workloads.keras.framework.exchange import Exchange

        return Exchange(self.job.buffers, self.learner, self.job.cache.directory)

    @functools.cached_property
    def reports(self) -> Reports:
        from madgpu.worker.workloads.keras.framework.reports import Reports

        return Reports(self.job.buffers, self.datasets.shards, self.learner)

    @functools.cached_property
    def curves(self) -> ExactCurves:
        return ExactCurves(self.job.buffers, self.job.cache, self.learner.evaluator)

    def adapt(self, request: datasets.Adapt) -> Piece:
        buffers = self.job.buffers
        return buffers.outgoing(adapted(request, buffers.incoming(request.payload)))

    def predict(self, request: inference.Predict) -> Done:
        self.job.output.open(self.learner.predictions(request))
        return Done()

    def handlers(self) -> list[Handler]:
        reading = [
            at_once(datasets.Adapt, self.adapt),
            at_once(datasets.Open, self.datasets.open),
            at_once(datasets.Seal, self.datasets.seal),
            at_once(requests.Lend, self.datasets.lend),
        ]
        if self.job.launch.program == READER:
            return reading
        return [
            *reading,
            at_once(TakeOver, self.datasets.take_over),
            at_once(datasets.CountBelow, self.datasets.count_below),
            at_once(datasets.CountRepeats, self.datasets.count_repeats),
            at_once(datasets.HashValidation, self.datasets.hash_validation),
            at_once(datasets.FindRows, self.datasets.find_rows),
            at_once(datasets.ListTimes, self.datasets.list_times),
            at_once(datasets.MeasureLevels, self.datasets.measure_levels),
            at_once(datasets.Describe, self.datasets.describe),
            at_once(datasets.FindLeaks, self.datasets.find_leaks),
            at_once(requests.Adopt, self.datasets.adopt),
            at_once(handover.PackRows, self.handover.pack),
            at_once(handover.TakeRows, self.handover.take),
            at_once(training.Scatter, self.merger.scatter),
            at_once(training.Reduce, self.merger.reduce),
            in_turn(inference.Predict, self.predict),
            in_turn(training.Build, lambda asked: self.learner.build(asked)),
            in_turn(
                training.SetInitialWeights, lambda asked: self.learner.set_initial_weights(asked)
            ),
            in_turn(training.Train, lambda asked: self.learner.train(asked)),
            in_turn(training.Evaluate, lambda asked: self.learner.evaluate(asked)),
            in_turn(training.Score, lambda asked: self.learner.score(asked)),
            in_turn(training.Remember, lambda asked: self.learner.remember(asked)),
            in_turn(training.Recall, lambda asked: self.learner.recall(asked)),
            in_turn(inference.Embed, lambda asked: self.learner.embed(asked)),
            in_turn(inference.CountUnanswered, lambda asked: self.learner.count_unanswered(asked)),
            in_turn(inference.KeepScores, lambda asked: self.curves.keep_scores(asked)),
            in_turn(inference.PlanCurves, lambda asked: self.curves.plan(asked)),
            in_turn(inference.CutCurve, lambda asked: self.curves.cut(asked)),
            in_turn(inference.FollowCurve, lambda asked: self.curves.follow(asked)),
            in_turn(inference.Classify, lambda asked: self.reports.classify(asked)),
            in_turn(inference.Rank, lambda asked: self.reports.rank(asked)),
            in_turn(inference.CountFlagged, lambda asked: self.reports.count_flagged(asked)),
            in_turn(exchange.Export, lambda asked: self.exchange.export(asked)),
            in_turn(exchange.ExportOnnx, lambda asked: self.exchange.export_onnx(asked)),
            in_turn(
                exchange.ExportOnnxOfColumns,
                lambda asked: self.exchange.export_onnx_of_columns(asked),
            ),
            in_turn(exchange.ImportKeras, lambda asked: self.exchange.import_keras(asked)),
            in_turn(exchange.ImportMadlib, lambda asked: self.exchange.import_madlib(asked)),
        ]


RUNTIME = KerasRuntime
