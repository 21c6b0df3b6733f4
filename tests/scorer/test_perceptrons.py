import fcntl
import io
import os
import subprocess
import sys

import numpy as np
import pytest

from madgpu.model.architecture.perceptron import default_architecture
from madgpu.model.architecture.wiring import Head
from madgpu.scorer import networks, perceptrons
from madgpu.scorer.model_cache import ModelCache

LOAD_IN_A_NEW_PROCESS = """
import io, sys
from madgpu.model.architecture.perceptron import default_architecture
from madgpu.model.architecture.wiring import Head
from madgpu.scorer import networks, service
from madgpu.scorer.model_cache import ModelCache

architecture = default_architecture(1, [1, 1], [Head(1, "linear")])
try:
    networks.load(ModelCache(sys.argv[1]), architecture, [[1]], io.BytesIO(bytes(24)))
except networks.Converted:
    print("converted")
print(*sorted({"keras", "onnx", "tensorflow"} & sys.modules.keys()))
"""


@pytest.mark.parametrize("activation", perceptrons.ACTIVATIONS)
def test_the_graph_gives_the_answers_of_keras(tmp_path, activation):
    from madgpu.worker.workloads.keras.framework import building

    cache, generator = ModelCache(str(tmp_path)), np.random.default_rng(0)
    with pytest.raises(networks.Converted):
        smallest = default_architecture(1, [1, 1], [Head(1, activation)])
        networks.load(cache, smallest, [[1]], io.BytesIO())
    for inputs, hidden_units, outputs in ((5, [128, 64], 3), (1, [7, 9], 2)):
        architecture = default_architecture(inputs, hidden_units, [Head(outputs, activation)])
        model = building.build_model(architecture, [[inputs]])
        # Keras starts biases at 0, which would hide a bias that the graph leaves out.
        weights = [generator.normal(0, 0.3, w.shape).astype("<f4") for w in model.weights]
        model.set_weights(weights)
        file = io.BytesIO(b"".join(each.tobytes() for each in weights))
        network = networks.load(cache, architecture, [[inputs]], file)
        # The largest rows would overflow a naive exponential.
        for scale in (0, 1, 1, 300):
            row = generator.normal(0, scale, (1, inputs)).astype(np.float32)
            expected = model.predict_on_batch(row)
            assert network.forward([row])[0] == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_other_networks_are_left_to_keras():
    def network(hidden_units=(4, 4), activation="linear"):
        return default_architecture(6, hidden_units, [Head(2, activation)])

    assert perceptrons.recognize(network(), [[6]])
    assert not perceptrons.recognize(network(), [[3, 6]])
    assert not perceptrons.recognize(network(hidden_units=[4]), [[6]])
    assert not perceptrons.recognize(network(activation="tanh"), [[6]])
    for change in ({"activation": "tanh"}, {"use_bias": False}):
        changed = network()
        changed["config"]["layers"][1]["config"].update(change)
        assert not perceptrons.recognize(changed, [[6]])


def test_the_default_network_never_waits_for_keras_and_its_scorer_stays_small(tmp_path):
    def load():
        command = [sys.executable, "-c", LOAD_IN_A_NEW_PROCESS, tmp_path]
        return subprocess.check_output(command, text=True, timeout=60).split()

    # A process that converts another network holds this lock.
    directory = os.open(ModelCache(str(tmp_path)).directory, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        assert load() == ["converted"]
        assert load() == []
    finally:
        os.close(directory)
