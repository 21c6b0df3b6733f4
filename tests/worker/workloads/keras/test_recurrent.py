"""LSTM and GRU layers give a GPU's cuDNN only what it computes as the CPU does."""

import pytest

from tests.worker.processes import BACKENDS, run_on


@pytest.mark.parametrize("backend", BACKENDS)
def test_cudnn_runs_only_without_a_mask(backend):
    code = """
        from tests.worker import cudnn
        cudnn.masks_never_reach_cudnn()
        cudnn.cudnn_runs_without_a_mask()
    """
    run_on(backend, code)


def test_jax_gives_backward_sequences_and_mixed_precision_as_on_the_cpu():
    run_on("jax", "from tests.worker import cudnn; cudnn.jax_answers_as_on_the_cpu()")
