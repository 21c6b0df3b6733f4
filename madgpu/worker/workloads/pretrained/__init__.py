"""The workload that runs Hugging Face models, through sentence-transformers and transformers."""

from __future__ import annotations

from madgpu.protocol.workload import Packages, Program, Workload

ENVIRONMENT = {
    # The server never downloads anything.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # The next two keep the imports from starting CUDA or a thread in the fork server.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


class HuggingFace(Workload):
    def environment(
        self, backend: str | None, real_gpu: bool, packages: Packages
    ) -> dict[str, str]:
        return dict(ENVIRONMENT)


WORKLOAD = HuggingFace()
PROGRAM = Program("pretrained")
