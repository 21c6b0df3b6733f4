"""The frameworks are capped as they are imported. These are their CPU builds, so no cap bites."""

import pytest

from tests.helpers.processes import run_on

CAPPED = """
    from madgpu.protocol import Launch
    from madgpu.worker.workloads.function import memory_caps
    memory_caps.apply(Launch(memory_mb=16000, memory_limit_mb=4000))
"""


def test_pytorch_is_capped_once_cuda_starts():
    code = """
    import torch
    torch.cuda.set_per_process_memory_fraction = print
    torch.cuda._queued_calls[-1][0]()
    """
    assert run_on("torch", CAPPED + code).strip() == "0.25 0"


def test_tensorflow_is_capped_after_its_import(tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "import types\nconfig = types.SimpleNamespace(list_physical_devices=lambda kind: [kind],"
        " LogicalDeviceConfiguration=dict, set_logical_device_configuration=print)"
    )
    printed = run_on("tensorflow", f"{CAPPED}    import tensorflow", PYTHONPATH=str(tmp_path))
    assert printed.strip() == "GPU [{'memory_limit': 4000}]"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.25), ("CUPY_GPU_MEMORY_LIMIT", 4000 * 2**20)],
)
def test_other_frameworks_find_their_cap_in_the_environment(variable, value):
    assert float(run_on("os", f"{CAPPED}    import os; print(os.environ['{variable}'])")) == value
