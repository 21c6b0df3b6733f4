"""Recurrent networks on a pretended GPU. `test_recurrent.py` runs each in a process of its own."""

import contextlib
import importlib
import json
from unittest import mock

import keras
import numpy as np
from keras import layers

from madgpu.model.compile.params import parse_compile_params
from madgpu.model.encoders.numbers import Numbers
from madgpu.worker.workloads.keras.data.batches import Examples
from madgpu.worker.workloads.keras.framework.network import Network

# A full row, an empty one, padding on the right, padding on the left, and a hole.
IDS = np.array([[1, 2, 3], [0, 0, 0], [4, 5, 0], [0, 6, 7], [8, 0, 9]], "float32")
TARGETS = np.ones((len(IDS), 1), "float32")
KERAS_RNN = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")


def network(on_gpu, masked, *hidden):
    first = [keras.Input([3]), layers.Embedding(10, 4, mask_zero=masked)]
    model = keras.Sequential([*first, *hidden, layers.Flatten(), layers.Dense(1)])
    compiled, labels = parse_compile_params("loss='mse'"), [Numbers("y", [1])]
    return Network(json.loads(model.to_json()), [[3]], compiled, labels, 0, on_gpu)


def trained_answers(network):
    steps = network.steps
    staged = Examples([IDS], [TARGETS]).map(steps.stage)
    steps.read(steps.run(staged, np.arange(len(IDS), dtype="int32"), len(IDS), training=True))
    return steps.predict([IDS], len(IDS))[0]


def masks_never_reach_cudnn():
    def nested():
        x = keras.Input([3, 4])
        return keras.Model(x, layers.GRU(2)(layers.Masking()(x)))

    cases = [
        (True, lambda: layers.LSTM(2)),
        (True, lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True))),
        (False, nested),
    ]
    for masked, hidden in cases:
        expected = trained_answers(network(False, masked, hidden()))
        with pretended_gpu() as cudnn:
            on_gpu = network(True, masked, hidden())
            np.testing.assert_allclose(trained_answers(on_gpu), expected, atol=1e-5)
        assert not cudnn.called
        assert on_gpu.steps.compiled == (keras.backend.backend() != "torch")


def cudnn_runs_without_a_mask():
    with pretended_gpu() as cudnn:
        network(True, False, layers.LSTM(2))
    assert cudnn.called


def pretended_gpu():
    """Keras finds a GPU. The kernel records its calls, and then declines as it does on a CPU."""
    if keras.backend.backend() == "torch":
        # Keras looks at the tensors' device, so its whole path to cuDNN is replaced.
        return mock.patch.object(KERAS_RNN, "lstm", side_effect=NotImplementedError)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        refusal = tf.errors.NotFoundError(None, None, "no kernel")
        return _patched(tf.raw_ops, "CudnnRNNV3", refusal)
    return _patched(importlib.import_module("jax.experimental.rnn"), "lstm", RuntimeError())


@contextlib.contextmanager
def _patched(module, name, side_effect):
    with (
        mock.patch.object(KERAS_RNN, "_is_gpu_available", lambda: True),
        mock.patch.object(module, name, side_effect=side_effect) as kernel,
    ):
        yield kernel


def jax_answers_as_on_the_cpu():
    from jax.experimental import rnn

    def reference(x, h, c, weights, lengths, **settings):
        assert x.dtype == weights.dtype == "float32"
        sizes = [settings[k] for k in ("input_size", "hidden_size", "num_layers", "bidirectional")]
        return rnn.lstm_ref(x, h, c, *rnn.unpack_lstm_weights(weights, *sizes), lengths, **settings)

    for hidden in (
        lambda: layers.LSTM(2, return_sequences=True, go_backwards=True),
        lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True, dropout=0.1)),
        lambda: layers.LSTM(2, dtype="mixed_float16"),
    ):
        expected = network(False, False, hidden()).steps.predict([IDS], len(IDS))
        with _patched(rnn, "lstm", reference):
            found = network(True, False, hidden()).steps.predict([IDS], len(IDS))
        np.testing.assert_allclose(found, expected, atol=1e-6)
