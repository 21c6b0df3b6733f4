"""`make gpu-check`: tries this machine's GPU through real workers, with no database."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import madgpu
from madgpu.errors import OUT_OF_MEMORY, MadgpuError
from madgpu.host import workers
from madgpu.host.installation import Installation
from madgpu.host.inventory import take_inventory
from madgpu.host.settings import HostSettings
from madgpu.model.architecture.perceptron import Head, default_architecture
from madgpu.model.compile.params import parse_compile_params
from madgpu.model.description import Model
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.numbers import Numbers
from madgpu.placement import shares
from madgpu.placement.cluster import Gpu, Host
from madgpu.protocol import Header, Launch, requests
from madgpu.protocol.row_buffer import RowBuffer
from madgpu.protocol.typed import Answer, Request

_ROWS, _WIDTH, _CLASSES, _BATCH, _EPOCHS = 60_000, 784, 10, 128, 3
_HIDDEN = [256, 128]
_FRACTION = 0.25
_SETTLED_MB = 64

_PLAIN_KERAS = f"""
import time, keras, numpy as np
x, y = np.random.rand({_ROWS}, {_WIDTH}).astype("f4"), np.arange({_ROWS}) % {_CLASSES}
hidden = [keras.layers.Dense(units, "relu") for units in {_HIDDEN}]
last = keras.layers.Dense({_CLASSES}, "softmax")
model = keras.Sequential([keras.Input([{_WIDTH}]), *hidden, last])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, {_BATCH}, verbose=0)
started = time.monotonic()
model.fit(x, y, {_BATCH}, {_EPOCHS}, verbose=0)
print({_ROWS * _EPOCHS} / (time.monotonic() - started))
"""


def _no_pause() -> None:
    """There is no database whose cancels would need delivering."""


class _FromHere(Installation):
    """Runs this copy of the package, which on a borrowed machine may not be installed."""

    def command(self, module: str, *arguments: str) -> list[str]:
        run = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1));"
        run += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
        return [self.python, "-c", run, os.path.dirname(self.package_dir), module, *arguments]


class _Check:
    def __init__(self, backend: str, simulated: bool) -> None:
        self._backend = backend
        self._installation = _FromHere(sys.executable, str(Path(madgpu.__file__).parent))
        self._settings = HostSettings(simulated_gpus=1 if simulated else None)
        self._address = f"madgpu-{secrets.token_hex(16)}"
        self._encoding = Encoding(
            [Numbers("x", [_WIDTH])],
            [Categories("y", [], values=[str(i) for i in range(_CLASSES)])],
        )
        self.failures = 0

    def _say(self, name: str, ok: bool, detail: str) -> bool:
        print(f"{'ok  ' if ok else 'FAIL'} {name}: {detail}", flush=True)
        self.failures += not ok
        return ok

    def _host(self) -> Host:
        return take_inventory(self._installation, "here", self._settings, {}, _no_pause)

    def _growth(self, before: Host) -> dict[str, int]:
        used = {gpu.uuid: gpu.memory_used_mb for gpu in before.gpus}
        return {gpu.uuid: gpu.memory_used_mb - used[gpu.uuid] for gpu in self._host().gpus}

    def _ask(self, request: Request[Answer]) -> Answer:
        return asyncio.run(workers.ask(self._address, request, lambda: asyncio.sleep(0)))

    def _load(self) -> None:
        layout = [("x", "singles", _WIDTH), ("y", "codes", 1)]
        self._ask(requests.Open("train", "train", "error", self._encoding.to_json(), layout))
        rows = np.random.default_rng(0).random((_ROWS, _WIDTH + 1), np.float32)
        rows[:, -1] = np.arange(_ROWS) % _CLASSES
        channel = self._ask(requests.Stream())
        buffer = RowBuffer(channel.descriptors[0], _WIDTH + 1)
        os.close(channel.descriptors[0])
        for start in range(0, _ROWS, buffer.capacity):
            buffer.fill(rows[start : start + buffer.capacity].tobytes())
            self._ask(requests.Drain())
        self._ask(requests.Seal(shuffle=True))

    def _recipe(self, architecture: Header) -> Header:
        compiled = parse_compile_params("loss='sparse_categorical_crossentropy'")
        return Model(self._encoding, architecture, compiled).recipe()

    def _train(self, epoch: int) -> float:
        return self._ask(requests.Train(epoch, seed=0, batch_size=_BATCH)).seconds

    def _exceeds_the_cap(self, limit_mb: int) -> bool:
        """Asks for one activation that the card could hold and the worker's share could not."""
        units = 1024
        copies = 2 * limit_mb * 2**20 // (4 * units * _BATCH)
        architecture = default_architecture(_WIDTH, [units], [Head(_CLASSES, "softmax")])
        architecture["config"]["layers"][-1:-1] = [
            {"class_name": "RepeatVector", "config": {"n": copies}},
            # Noise and a matrix product, so that no compiler can avoid storing it.
            {"class_name": "GaussianNoise", "config": {"stddev": 1.0}},
            {"class_name": "Dense", "config": {"units": 16}},
            {"class_name": "GlobalMaxPooling1D", "config": {}},
        ]
        try:
            self._ask(requests.Build(self._recipe(architecture)))
            self._train(1)
        except MadgpuError as error:
            if error.sqlstate != OUT_OF_MEMORY:
                raise
            return True
        return False

    def _plain_keras(self, gpu: Gpu) -> float:
        visible = "" if gpu.simulated else gpu.uuid
        environment = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": visible,
            "KERAS_BACKEND": self._backend,
        }
        command = [sys.executable, "-c", _PLAIN_KERAS]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise MadgpuError(f"plain Keras failed: {done.stderr[-500:]}")
        return float(done.stdout.split()[-1])

    def _with_worker(self, before: Host, gpu: Gpu, limit_mb: int) -> float | None:
        opened = self._ask(requests.Device())
        detail = opened.problem or f"{opened.versions} on {opened.gpu_uuid}"
        if not self._say("pinning", opened.gpu_uuid == gpu.uuid, detail):
            return None
        self._load()
        network = default_architecture(_WIDTH, _HIDDEN, [Head(_CLASSES, "softmax")])
        self._ask(requests.Build(self._recipe(network)))
        seconds = [self._train(epoch) for epoch in range(_EPOCHS + 1)][1:]
        if not gpu.simulated:
            growth = self._growth(before)
            own, share = growth.pop(gpu.uuid), limit_mb + shares.CONTEXT_MB
            untouched = all(mb < _SETTLED_MB for mb in growth.values())
            self._say("other GPUs", untouched, f"grew by {json.dumps(growth)} MB")
            self._say("memory", 0 < own <= share, f"{own} MB used of a share of {share} MB")
            capped = self._exceeds_the_cap(limit_mb)
            self._say(
                "cap", capped, f"{2 * limit_mb} MB {'is refused' if capped else 'was granted'}"
            )
        return _ROWS * _EPOCHS / sum(seconds)

    def run(self) -> None:
        before = self._host()
        usable = [gpu for gpu in before.gpus if not shares.obstacle(gpu, _FRACTION)]
        listed = ", ".join(f"{gpu.name} ({gpu.uuid}, {gpu.memory_mb} MB)" for gpu in before.gpus)
        if not self._say("discovery", bool(usable), listed or before.reason):
            return
        # The last one, since a framework that ignored the pinning would take the first.
        gpu = usable[-1]
        limit_mb = shares.memory_limit(gpu, _FRACTION, 0.0) or 0
        launch = Launch(
            self._backend,
            threads=before.cores,
            gpu_uuid=gpu.uuid,
            simulated=gpu.simulated,
            memory_mb=gpu.memory_mb,
            memory_limit_mb=limit_mb,
            cache_dir=tempfile.gettempdir(),
            cache_mb=1024,
        )
        workers.start(self._installation, self._address, launch)
        try:
            rate = self._with_worker(before, gpu, limit_mb)
        finally:
            workers.stop([self._address])
        if rate is None:
            return
        if not gpu.simulated:
            time.sleep(1)
            left = self._growth(before)[gpu.uuid]
            self._say("exit", left < _SETTLED_MB, f"{left} MB more in use than before")
        plain = self._plain_keras(gpu)
        print(
            f"     throughput: {rate:,.0f} rows/s, plain Keras {plain:,.0f} ({rate / plain:.2f}x)"
        )


def main() -> int:
    installed = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(prog="python -m madgpu.gpu_check", description=__doc__)
    parser.add_argument("--backend", choices=installed, help="default: each one that is installed")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the CPU")
    arguments = parser.parse_args()
    missing = [name for name in ("keras", "pynvml") if not importlib.util.find_spec(name)]
    if missing or not installed:
        parser.error("needs a Keras backend, and: pip install keras nvidia-ml-py")
    failures = 0
    for backend in [arguments.backend] if arguments.backend else installed:
        print(backend)
        check = _Check(backend, arguments.simulated)
        try:
            check.run()
        except MadgpuError as error:
            print(f"FAIL {error}")
            failures += 1
        failures += check.failures
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
