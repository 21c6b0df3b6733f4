"""The workload that trains and applies Keras models."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from madgpu.common.options import choice
from madgpu.common.placement_options import PLACEMENT_RULES
from madgpu.model.allow_lists.packages import VARIABLE
from madgpu.protocol.workload import Packages, Program, Workload

_FRAMEWORKS = ("tensorflow", "jax", "torch")
# A reader is a worker that has no framework, and so starts at once. It can only take rows in.
READER = Program("keras", "none")


class Keras(Workload):
    backends = (*_FRAMEWORKS, str(READER.backend))

    def environment(
        self, backend: str | None, real_gpu: bool, packages: Packages
    ) -> dict[str, str]:
        environment = {
            VARIABLE: json.dumps(packages),
            "KERAS_BACKEND": str(backend),
            # A keras.json in the server user's home must not change what a stored model computes.
            "KERAS_HOME": os.devnull,
            "TF_CPP_MIN_LOG_LEVEL": "2",
            # ONNX Runtime would otherwise send telemetry over the network.
            "ORT_DISABLE_TELEMETRY": "1",
        }
        if backend == "torch":
            environment["KERAS_TORCH_DEVICE"] = "cuda" if real_gpu else "cpu"
            environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        return environment


WORKLOAD = Keras()
BACKEND_RULE = {"backend": choice(*_FRAMEWORKS)}
# The options of every call that runs a Keras job.
JOB_RULES = {**PLACEMENT_RULES, **BACKEND_RULE}


def program_for(options: Mapping[str, Any]) -> Program:
    return Program("keras", options.get("backend", "tensorflow"))
