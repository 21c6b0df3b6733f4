"""What a worker does for a real GPU, as far as a machine without one can tell."""

import os
import sys
from pathlib import Path

import pytest

from madgpu.worker import compile_cache, cuda_libraries, failures
from madgpu.worker.workloads.keras.framework.errors import explained
from tests.helpers import cuda_stand_in
from tests.helpers.processes import run_on


@pytest.mark.parametrize(
    "message",
    [
        "Failed copying input tensor: Dst tensor is not initialized.",
        "CUDA error: out of memory",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "failed to launch: CUDA_ERROR_OUT_OF_MEMORY",
        "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "INTERNAL: Error dispatching computation: Out of memory allocating 8 bytes.",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate",
    ],
)
def test_each_spelling_of_out_of_memory(message):
    error = RuntimeError(f"{'context ' * 200}{message}{' frame' * 200}")
    assert failures.explain(error).sqlstate == "53200"
    with pytest.raises(Exception, match="building: out of memory"), explained("building"):
        raise error


def test_packages_that_install_over_each_other(tmp_path, monkeypatch):
    def install(name, library):
        record = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
        record.mkdir()
        (tmp_path / library).touch()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (record / "RECORD").write_text(f"{library},,\nnvidia/__init__.py,,\n")

    monkeypatch.setattr(
        sys, "path", [str(tmp_path), *(e for e in sys.path if "-packages" not in e)]
    )
    install("nvidia-cudnn-cu12", "libcudnn.so.9")
    install("nvidia-cublas-cu12", "libcublas.so.12")
    assert cuda_libraries.installed_clash() is None
    install("nvidia-cudnn-cu13", "libcudnn.so.9")
    os.utime(tmp_path, (0, 0))
    assert "packages nvidia-cudnn-cu12, nvidia-cudnn-cu13 have" in cuda_libraries.installed_clash()


def test_parts_of_cudnn_from_two_places():
    line = "7f00-7f01 r-xp 00000000 08:01 42       {}\n".format
    own = line("/venv/cudnn/lib/libcudnn.so.9") + line("/venv/cudnn/lib/libcudnn_ops.so.9")
    assert cuda_libraries.loaded_clash(own + line("/usr/lib/libcuda.so.550")) is None
    mixed = own + line("/usr/lib/libcudnn_cnn.so.9.1.0")
    assert "/usr/lib and /venv/cudnn/lib" in cuda_libraries.loaded_clash(mixed)


def test_the_compile_cache_is_private_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(compile_cache, "LARGEST_BYTES", 250)
    root = compile_cache.prepare(str(tmp_path))
    assert Path(os.environ["CUDA_CACHE_PATH"]).parent == root and root.parent == tmp_path
    directory = Path(compile_cache.for_framework(root, "jax", "1.0", "GPU-a"))
    for age in range(4):
        (directory / str(age)).write_bytes(bytes(100))
        os.utime(directory / str(age), (1000 - age, 1000 - age))
    compile_cache.prepare(str(tmp_path))
    assert sorted(os.listdir(directory)) == ["0", "1"]
    root.chmod(0o777)
    assert compile_cache.prepare(str(tmp_path)) is None


BROKEN_PLUG_IN = """
import os
from jax._src import xla_bridge
from madgpu.protocol import Launch
from madgpu.worker import device

def broken():
    raise RuntimeError("cuDNN was not found")

xla_bridge.register_backend_factory("cuda", broken, priority=200, fail_quietly=False)
xla_bridge.hardware_utils.has_visible_nvidia_gpu = lambda: True
device._driver_problem = lambda uuid: None
launch = Launch("keras", "jax", gpu_uuid="GPU-a", memory_mb=1000, memory_limit_mb=250)
opened = device.open_device(launch)
assert opened.gpu_uuid is None and "cuDNN was not found" in opened.problem
print(*(f"{name}={value}" for name, value in sorted(os.environ.items()) if "CLIENT" in name))
"""


def test_jax_takes_memory_as_it_needs_it_and_reports_its_plug_in():
    assert run_on("jax", BROKEN_PLUG_IN, XLA_CLIENT_MEM_FRACTION="0.9").split() == [
        "XLA_PYTHON_CLIENT_MEM_FRACTION=0.2500",
        "XLA_PYTHON_CLIENT_PREALLOCATE=false",
    ]


NO_KERNEL = """
from unittest import mock
import tensorflow as tf
from madgpu.protocol import Launch
from madgpu.worker import device

device._driver_problem = lambda uuid: None
tf.config.list_physical_devices = lambda kind: ["a GPU"]
tf.config.set_logical_device_configuration = mock.Mock()
tf.ones = mock.Mock(side_effect=tf.errors.InternalError(None, None, "no kernel image"))
launch = Launch("keras", "tensorflow", gpu_uuid="GPU-a", memory_mb=1000, memory_limit_mb=250)
print(device.self_test(launch, device.open_device(launch)).problem)
"""


def test_an_error_of_tensorflows_own_class_is_a_problem_of_the_gpu():
    assert "cannot open it (InternalError: no kernel image)" in run_on("tensorflow", NO_KERNEL)


INHERITED = """
import os
from madgpu.protocol import Launch
from madgpu.worker import device, fork_server

assert fork_server._can_be_copied()
if os.fork() == 0:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu = os.environ["GPU"]
    print(device.inherited_driver_fails(Launch("keras", "jax", gpu_uuid=gpu)))
else:
    os.wait()
"""


@pytest.mark.parametrize("started", [False, True])
def test_a_fork_keeps_a_driver_that_is_loaded_but_not_started(tmp_path, started):
    variables = {"LD_PRELOAD": str(cuda_stand_in.build(tmp_path)), "OPENBLAS_NUM_THREADS": "1"}
    if started:
        variables["CUDA_STAND_IN_STARTS_ON_LOAD"] = "1"
    assert run_on("jax", INHERITED, GPU=cuda_stand_in.GPU, **variables).split() == [str(started)]
