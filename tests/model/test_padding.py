"""What madgpu concludes about an input from a network's JSON is what Keras does."""

import keras
import numpy as np
import pytest
from keras import layers

from madgpu.model.architecture.network import parse_architecture
from madgpu.model.architecture.padding import InputUse

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def masked():
    return layers.Embedding(9, 3, mask_zero=True)


# By name: the layers, and whether they ignore padding.
STACKS = {
    "mean": (lambda: [masked(), layers.Dense(2), layers.GlobalAveragePooling1D()], True),
    "recurrent": (lambda: [masked(), layers.Bidirectional(layers.GRU(2)), layers.Dense(1)], True),
    "nested": (lambda: [keras.Sequential([masked(), layers.LSTM(2)]), layers.Dense(1)], True),
    "no mask": (lambda: [layers.Embedding(9, 3), layers.GlobalAveragePooling1D()], False),
    "convolution": (
        lambda: [masked(), layers.Conv1D(2, 2), layers.GlobalAveragePooling1D()],
        False,
    ),
    "every step": (lambda: [masked(), layers.GRU(2, return_sequences=True)], False),
}


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("name", STACKS)
def test_whether_a_network_ignores_padding(name, functional):
    keras.utils.set_random_seed(0)
    stack, ignores = STACKS[name]
    model = keras.Sequential([keras.Input((None,)), *stack()])
    if functional:
        model = keras.Model(model.inputs[0], model.outputs[0])
    use = InputUse(parse_architecture(model.to_json()), 0)
    assert use.is_ids and use.ignores_padding == ignores
    plain, padded = (np.asarray(model(np.array([[1, 2, 3] + [0] * n]))) for n in (0, 4))
    assert (plain.shape == padded.shape and np.allclose(plain, padded, atol=1e-6)) == ignores


def test_only_an_input_that_an_embedding_takes_whole_is_ids():
    whole, mixed, plain = (keras.Input((4,)) for _ in range(3))
    parts = [layers.Flatten()(layers.Embedding(9, 2)(ids)) for ids in (whole, mixed[:, :2])]
    model = keras.Model([whole, mixed, plain], layers.Concatenate()([*parts, plain]))
    architecture = parse_architecture(model.to_json())
    assert [InputUse(architecture, n).is_ids for n in range(3)] == [True, False, False]
