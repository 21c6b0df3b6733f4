"""`--allow-package`: asks the workers' interpreter what the packages register with Keras."""

from __future__ import annotations

import json
from collections.abc import Sequence

from madgpu.common.errors import MadgpuError
from madgpu.devices.host.installation import Installation, child_environment
from madgpu.install.programs import run
from madgpu.model.allow_lists.packages import NAME


def record_of(installation: Installation, names: Sequence[str]) -> dict[str, dict[str, str]]:
    if not names:
        return {}
    for name in names:
        if not NAME.fullmatch(name):
            raise MadgpuError(f"cannot allow {name!r}; give the name that Python imports it by")
    output = run(
        *installation.command("madgpu.worker.workloads.keras.framework.custom", *names),
        failure="cannot allow the packages",
        env={
            **child_environment(),
            "KERAS_BACKEND": "tensorflow",
            "CUDA_VISIBLE_DEVICES": "",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        },
    )
    record: dict[str, dict[str, str]] = json.loads(output.splitlines()[-1])
    for name in names:
        if not record[name]:
            raise MadgpuError(
                f'importing "{name}" registers no layer, loss, metric or schedule with Keras; '
                "decorate them with keras.saving.register_keras_serializable, and import them in "
                "its __init__.py"
            )
    return record
