"""How a worker sets its framework up."""

import pytest

from tests.helpers.processes import BACKENDS, run_on

FORKED = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from madgpu.protocol import Launch
from madgpu.worker import device
from madgpu.worker.workloads.keras.framework import imports

backend = os.environ["KERAS_BACKEND"]
with imports.only(backend):
    import keras
    import madgpu.worker.workloads.keras.framework.learner
if backend == "jax":
    from jax._src import xla_bridge
    assert not xla_bridge.backends_are_initialized()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

# TensorFlow refuses a number of threads once it has started.
opened = device.open_device(Launch("keras", backend, threads=1))
with ThreadPoolExecutor(1) as thread:
    print(opened.device, thread.submit(lambda: float(keras.ops.sum(keras.ops.ones(3)))).result())
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_worker_forked_after_the_import_chooses_its_own_device(backend):
    printed = run_on(backend, FORKED, KERAS_TORCH_DEVICE="cuda", JAX_PLATFORMS="cuda")
    assert printed.split() == ["cpu", "3.0"]
