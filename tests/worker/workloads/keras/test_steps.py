"""Each backend's loops, compiled or not, with rows that stay on the device or that stream."""

import pytest

from tests.helpers.processes import BACKENDS_WITH_LONG_JAX, run_on

CHECKS = """
from madgpu.worker.workloads.keras.framework.self_test import first_problem
from tests.helpers import loop_checks

loop_checks.every_loop_equals_keras()
loop_checks.float16_keeps_small_gradients()
print(first_problem())
"""


@pytest.mark.parametrize("backend", BACKENDS_WITH_LONG_JAX)
def test_the_loops(backend):
    assert run_on(backend, CHECKS).split() == ["None"]


@pytest.mark.parametrize("backend", BACKENDS_WITH_LONG_JAX)
def test_a_gpu_predicts_and_evaluates_in_full_float32(backend):
    run_on(backend, "from tests.helpers.loop_checks import *; only_training_may_use_tf32()")


@pytest.mark.long
def test_jax_trains_in_the_memory_of_its_state():
    run_on("jax", "from tests.helpers.loop_checks import *; jax_donates_only_its_own_state()")


@pytest.mark.long
def test_jax_on_the_cpu_makes_a_call_for_each_step_of_a_large_model():
    run_on(
        "jax",
        "from tests.helpers.loop_checks import *; jax_runs_a_large_model_without_a_loop()",
    )
