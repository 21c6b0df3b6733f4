"""Each backend's own loop takes the steps that Keras's `fit` would take."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import networks


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_an_epoch_equals_that_of_keras(db, backends, table, backend):
    if backend not in backends:
        pytest.skip(f"the workers have no {backend}")
    rows = "0 AS same, ARRAY[sin(i), cos(3 * i)]::real[] AS x, i % 3 AS y"
    table("ordered", f"AS SELECT {rows} FROM generate_series(1, 50) i{db.distributed('BY (same)')}")
    keras.utils.set_random_seed(0)
    penalized = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    model = keras.Sequential(
        [keras.Input((2,)), penalized, layers.BatchNormalization(), layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "sparse_categorical_crossentropy")
    db.call("import_model", "stepped", networks.to_file(model), "x", "y", None, {"replace": True})
    weights = {0: 1.0, 1: 3.0, 2: 0.5}
    common = {"epochs": 1, "batch_size": 16, "shuffle": False, "class_weight": weights}
    fitted = db.fit("stepped", "ordered", "y", warm_start=True, backend=backend, **common)

    i = np.arange(1, 51)
    x = np.stack([np.sin(i), np.cos(3 * i)], axis=1)
    history = model.fit(x, i % 3, verbose=0, **common).history
    expected = np.concatenate([weight.ravel() for weight in model.get_weights()])
    found = np.frombuffer(db.state("stepped"), "float32", len(expected))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert fitted["loss"] == pytest.approx(history["loss"][0], rel=1e-4)
    evaluated = db.evaluate("stepped", "ordered", backend=backend)["loss"]
    assert evaluated == pytest.approx(model.evaluate(x, i % 3, 50, verbose=0), rel=1e-4)
