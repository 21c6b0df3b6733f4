"""Each backend's loops, compiled or not, with rows that stay on the device or that stream."""

import pytest

from tests.worker.processes import BACKENDS, run_on

CHECKS = """
from madgpu.worker.keras.self_test import first_problem
from tests.worker import loops

loops.every_loop_equals_keras()
loops.float16_keeps_small_gradients()
print(first_problem())
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_loops(backend):
    assert run_on(backend, CHECKS).split() == ["None"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gpu_predicts_and_evaluates_in_full_float32(backend):
    run_on(backend, "from tests.worker import loops; loops.only_training_may_use_tf32()")


def test_jax_trains_in_the_memory_of_its_state():
    run_on("jax", "from tests.worker import loops; loops.jax_donates_only_its_own_state()")


def test_jax_on_the_cpu_makes_a_call_for_each_step_of_a_large_model():
    run_on("jax", "from tests.worker import loops; loops.jax_runs_a_large_model_without_a_loop()")
