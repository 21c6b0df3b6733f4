import pytest

from madgpu.model.architecture.network import check_architecture
from madgpu.model.architecture.step_size import is_small_step, training_threads
from tests.helpers.networks import dense, layer, sequential


@pytest.mark.parametrize(
    ("network", "inputs", "batch_size", "small"),
    [
        (sequential([28], dense(128), layer("Dropout", rate=0.1), dense(64)), 28, 256, True),
        (sequential([28], dense(128), dense(64)), 28, 4096, False),
        (sequential(None, dense(256), dense(10)), 784, 128, False),
        (sequential([50, 2], dense(4)), 100, 32, False),
        (sequential([3], layer("Embedding", input_dim=9, output_dim=2)), 3, 1, False),
    ],
    ids=["narrow", "large batch", "wide input", "sequence", "not a perceptron"],
)
def test_small_steps(network, inputs, batch_size, small):
    assert is_small_step(check_architecture(network), inputs, batch_size) is small


@pytest.mark.parametrize(("units", "threads"), [(16, [1, 1]), (256, [1, 8]), (4096, [2, 8])])
def test_a_middling_step_takes_many_threads_or_one(units, threads):
    network = check_architecture(sequential(None, dense(units), dense(10)))
    assert [training_threads(network, 784, 128, cores) for cores in (2, 8)] == threads
