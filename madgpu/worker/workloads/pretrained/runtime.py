"""Answers the messages of a job that runs a pretrained model."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.model.pretrained.description import Pretrained
from madgpu.protocol import Launch
from madgpu.protocol.replies import Done
from madgpu.worker import failures
from madgpu.worker.handlers import Handler, at_once, in_turn
from madgpu.worker.job import Job
from madgpu.worker.runtime import Framework, Runtime
from madgpu.worker.workloads.pretrained import libraries, messages
from madgpu.worker.workloads.pretrained.model_files import ModelFiles
from madgpu.worker.workloads.pretrained.results import Inputs, Results

if TYPE_CHECKING:
    from madgpu.worker.workloads.pretrained.networks import Network

Part = TypeVar("Part")


def _given(part: Part | None, what: str) -> Part:
    if part is None:
        raise MadgpuError(f"the worker has not been given {what}", NOT_READY)
    return part


def _gpu_problem(launch: Launch) -> str | None:
    import torch

    try:
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, launch.memory_limit_mb / launch.memory_mb)
        )
        torch.ones(2, device="cuda").sum().item()
    except Exception as error:  # A build without CUDA raises an AssertionError.
        return (
            f"the driver lists it, but PyTorch cannot open it ({failures.summary(error)}); "
            "install a build of PyTorch for CUDA"
        )
    # Convolutions would otherwise round to TF32, which moves a probability by about 1e-3.
    torch.backends.cudnn.allow_tf32 = False
    return None


class PretrainedRuntime(Runtime):
    @classmethod
    def preload(cls, backend: str | None) -> None:
        importlib.import_module("madgpu.worker.workloads.pretrained.networks")

    @classmethod
    def open_device(cls, launch: Launch, use_gpu: bool, cache_root: Path | None) -> Framework:
        versions = libraries.import_all()
        libraries.use_threads(launch.threads)
        return Framework(versions, _gpu_problem(launch) if use_gpu else None)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._files: ModelFiles | None = None
        self._network: Network | None = None
        self._inputs: Inputs | None = None
        self._results: Results | None = None

    def handlers(self) -> Sequence[Handler]:
        return [
            at_once(messages.ExpectFiles, self.expect_files),
            at_once(messages.WriteFiles, self.write_files),
            in_turn(messages.LoadPretrained, self.load),
            at_once(messages.OpenInputs, self.open_inputs),
            in_turn(messages.AnswerInputs, self.answer),
            in_turn(messages.CountInputProblems, self.count_problems),
        ]

    def expect_files(self, request: messages.ExpectFiles) -> Done:
        model = Pretrained.from_json(request.description)
        self._files = ModelFiles(model, self.job.cache.directory)
        return Done()

    def write_files(self, request: messages.WriteFiles) -> Done:
        _given(self._files, "a model").write(request.payload)
        return Done()

    def load(self, request: messages.LoadPretrained) -> messages.LoadedPretrained:
        from madgpu.worker.workloads.pretrained import networks

        device = "cuda" if self.job.on_gpu and not self.job.launch.simulated else "cpu"
        self._network = network = networks.load(_given(self._files, "a model"), device)
        return messages.LoadedPretrained(network.size, network.most_tokens)

    def open_inputs(self, request: messages.OpenInputs) -> Done:
        fields = 1 + len(_given(self._network, "a model").model.inputs)
        self._inputs = Inputs(self.job.cache, bytes.fromhex(request.marker), fields)
        self.job.input.open(self._inputs.add)
        return Done()

    def answer(self, request: messages.AnswerInputs) -> Done:
        self.job.input.finish()
        self._results = Results(_given(self._network, "a model"), request)
        self.job.output.open(self._results.literals(_given(self._inputs, "any rows")))
        return Done()

    def count_problems(self, request: messages.CountInputProblems) -> messages.InputProblems:
        return _given(self._results, "any rows").problems()


RUNTIME = PretrainedRuntime
