"""Regenerates keras2_models.json. Needs TensorFlow and the tf-keras package, which is Keras 2.

Each case has a model's JSON, its flattened get_weights(), some rows and Keras 2's outputs for them.
"""

import json
from pathlib import Path

import numpy as np
import tf_keras as keras
from tf_keras import layers


def convolution():
    return keras.Sequential(
        [
            layers.Conv2D(2, 3, padding="same", input_shape=(6, 6, 1), kernel_regularizer="l2"),
            layers.BatchNormalization(name="block/norm"),
            layers.LeakyReLU(0.1),
            layers.SeparableConv2D(2, 2),
            layers.DepthwiseConv2D(2, trainable=False),
            layers.Conv2DTranspose(2, 2),
            layers.SpatialDropout2D(0.5),
            layers.MaxPooling2D(),
            layers.ThresholdedReLU(0.01),
            layers.Flatten(),
            layers.Dense(3, activation="softmax", kernel_constraint="max_norm"),
        ]
    )


def recurrent():
    return keras.Sequential(
        [
            layers.Embedding(5, 3, input_length=4),
            layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
            layers.GRU(2, return_sequences=True),
            layers.TimeDistributed(layers.Dense(2)),
            layers.SimpleRNN(2),
        ]
    )


def masked():
    embedding = layers.Embedding(5, 2, input_length=4, mask_zero=True)
    return keras.Sequential([embedding, layers.Bidirectional(layers.GRU(2))])


def masked_stack():
    embedding = layers.Embedding(5, 2, input_length=4, mask_zero=True)
    return keras.Sequential([embedding, layers.GRU(2, return_sequences=True), layers.GRU(2)])


def hard_sigmoid():
    """With the defaults of Keras 2.2 and earlier."""
    gate = {"recurrent_activation": "hard_sigmoid"}
    return keras.Sequential(
        [
            layers.LSTM(2, return_sequences=True, input_shape=(4, 2), **gate),
            layers.GRU(2, reset_after=False, **gate),
            layers.Dense(2, activation="hard_sigmoid"),
        ]
    )


def several_inputs_and_outputs():
    left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right")
    shared = layers.Dense(2, activation="tanh")
    joined = layers.Concatenate()([shared(right), shared(left), layers.Dense(2)(left)])
    joined = (2.0 * joined + layers.Dense(6)(right)) / 3.0
    amount, kind = layers.Dense(1)(joined), layers.Dense(3, activation="softmax")(joined)
    return keras.Model([right, left], [kind, amount])


def attention():
    rows = keras.Input((4, 2))
    sequence, *state = layers.LSTM(2, return_sequences=True, return_state=True)(rows)
    decoded = layers.LSTM(2, return_sequences=True)(rows, initial_state=state)
    attended = layers.MultiHeadAttention(2, 2)(decoded, sequence)
    attended = layers.Attention(use_scale=True)([attended, sequence])
    attended = layers.AdditiveAttention()([attended, sequence])
    return keras.Model(rows, layers.GlobalAveragePooling1D()(layers.LayerNormalization()(attended)))


def nested():
    def block(**first):
        return [layers.Dense(2, **first), layers.BatchNormalization(), layers.Dense(2)]

    inner = keras.Input((2,))
    normalized = layers.BatchNormalization()(inner)
    functional = keras.Model(inner, layers.Dense(2)(normalized))
    rows = keras.Input((3, 2))
    steps = layers.TimeDistributed(keras.Sequential(block(input_shape=(2,))))(rows)
    pooled = keras.Sequential(block())(layers.GlobalMaxPooling1D()(steps))
    once = functional(keras.Sequential(block(input_shape=(2,)))(pooled))
    return keras.Model(rows, [functional(once), once])


def case(model, random):
    def sample(low, high, shape):
        return random.uniform(low, high, shape).round(2)

    weights = [sample(0.2 if "variance" in w.name else -1, 1, w.shape) for w in model.weights]
    model.set_weights(weights)
    inputs = [sample(-2, 2, (3, *tensor.shape[1:])) for tensor in model.inputs]
    if isinstance(model.layers[0], layers.Embedding):
        inputs = [np.array([[1, 2, 3, 4], [4, 2, 0, 0], [0, 3, 0, 1]])]
    outputs = model(inputs if len(inputs) > 1 else inputs[0])
    flat = np.concatenate([weight.ravel() for weight in model.get_weights()])
    return {
        "architecture": json.loads(model.to_json()),
        "weights": flat.astype(float).round(2).tolist(),
        "inputs": [rows.tolist() for rows in inputs],
        "outputs": [o.numpy().tolist() for o in (outputs if type(outputs) is list else [outputs])],
    }


if __name__ == "__main__":
    random = np.random.default_rng(0)
    makers = [convolution, recurrent, hard_sigmoid, several_inputs_and_outputs, attention, nested]
    makers += [masked, masked_stack]
    lines = [f'"{make.__name__}": {json.dumps(case(make(), random))}' for make in makers]
    Path(__file__).with_name("keras2_models.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
