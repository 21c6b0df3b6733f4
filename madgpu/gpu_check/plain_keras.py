"""Runs Keras with its defaults in a separate process, because Keras never releases its GPU and
cannot change its backend.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from typing import Any

from madgpu.gpu_check import workloads
from madgpu.gpu_check.report import Failed

# The first epoch includes compilation, and is not counted.
EPOCHS = 4


def _run(backend: str, gpu_uuid: str, seconds: float, *arguments: str) -> Any:
    environment = {**os.environ, "KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": gpu_uuid}
    if not gpu_uuid:
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-I", "-m", __name__, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        raise Failed(f"plain Keras failed: {done.stderr[-1000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def architectures(backend: str, simulated: bool, names: list[str]) -> dict[str, str]:
    return dict(_run(backend, "", 120, "describe", json.dumps(simulated), *names))


def epoch_seconds(backend: str, gpu_uuid: str, name: str, seconds: float) -> list[float]:
    """Times each epoch. With an empty UUID, it runs the smaller simulated workload on the CPU."""
    return list(_run(backend, gpu_uuid, seconds, "time", json.dumps(not gpu_uuid), name))


def _time(keras: Any, workload: workloads.Workload) -> list[float]:
    import numpy as np

    y = np.arange(workload.rows) % workloads.CLASSES
    examples = np.random.rand(workloads.CLASSES, *workload.shape) * workload.largest_value
    x = (examples.round() if workload.tokens else examples).astype("float32")[y]
    model, moments = workload.model(keras), []
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: moments.append(time.monotonic()))
    moments.append(time.monotonic())
    model.fit(x, y, workload.batch_size, EPOCHS, verbose=0, callbacks=[clock])
    return list(np.diff(moments).tolist())


def main(action: str, simulated: str, *names: str) -> None:
    import keras

    every = [*workloads.LEARNED, *workloads.timed(json.loads(simulated))]
    chosen = [each for each in every if each.name in names]
    if action == "time":
        print(json.dumps(_time(keras, *chosen)))
    else:
        print(json.dumps({each.name: each.model(keras).to_json() for each in chosen}))


if __name__ == "__main__":
    main(*sys.argv[1:])
