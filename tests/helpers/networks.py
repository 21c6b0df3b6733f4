"""Small architectures as JSON, and real Keras models to and from files."""

import tempfile
from pathlib import Path

# The server allows it: see CONTRIBUTING.md.
PACKAGE = "madgpu_test_objects"


def layer(class_name, **config):
    return {"class_name": class_name, "config": config}


def sequential(shape, *layers):
    first = [layer("InputLayer", batch_shape=[None, *shape])] if shape else []
    return {"class_name": "Sequential", "config": {"layers": [*first, *layers]}}


def dense(units, activation="linear", **config):
    return layer("Dense", units=units, activation=activation, **config)


# Its activations would take 4 GB a row, though it has few weights.
def too_hungry(inputs, classes):
    return sequential(
        [inputs],
        dense(1000),
        layer("RepeatVector", n=999_000),
        layer("GlobalMaxPooling1D"),
        dense(classes, "softmax"),
    )


def to_file(model):
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model.keras"))
        return Path(directory, "model.keras").read_bytes()


def from_file(data):
    import keras

    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.keras").write_bytes(data)
        return keras.saving.load_model(Path(directory, "model.keras"))
