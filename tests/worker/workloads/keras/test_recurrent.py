"""LSTM and GRU layers give a GPU's cuDNN only what it computes as the CPU does."""

import pytest

from tests.helpers.processes import BACKENDS_WITH_LONG_JAX, run_on


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS_WITH_LONG_JAX)
def test_cudnn_runs_only_without_a_mask(backend):
    code = """
        from tests.helpers import cudnn_checks
        cudnn_checks.masks_never_reach_cudnn()
        cudnn_checks.cudnn_runs_without_a_mask()
    """
    run_on(backend, code)


@pytest.mark.long
def test_jax_gives_backward_sequences_and_mixed_precision_as_on_the_cpu():
    run_on("jax", "from tests.helpers.cudnn_checks import *; jax_answers_as_on_the_cpu()")
