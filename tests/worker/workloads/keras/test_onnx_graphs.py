"""The allowed activations and layers run on ONNX Runtime, and give Keras's answers there."""

import json

import keras
import numpy as np
import pytest
from keras import layers, ops

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture.allowed_layers import ACTIVATIONS
from madgpu.worker.workloads.keras import onnx_runtime
from madgpu.worker.workloads.keras.framework import building, ids, onnx_graph

SHAPES = [[6, 4]]


def built(body):
    x = keras.Input(*SHAPES)
    return building.build_model(json.loads(keras.Model(x, body(x)).to_json()), SHAPES)


BODIES = {
    "activations": lambda x: ops.concatenate([layers.Activation(a)(x) for a in ACTIVATIONS], -1),
    "exact gelu": lambda x: ops.gelu(x, approximate=False),
    "log1p": lambda x: ops.log1p(ops.abs(x)),
    "floor division": lambda x: ops.floor_divide(x, 0.3),
    "grouped convolution": lambda x: layers.Conv1D(4, 2, groups=2)(x),
    "masked average": lambda x: layers.GlobalAveragePooling1D()(layers.Masking()(x)),
    "learnt normalization": lambda x: layers.Normalization()(x),
    "given normalization": lambda x: layers.Normalization(mean=[1, 2, 3, 4], variance=[2] * 4)(x),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_scorers_graph_and_a_file_answer_as_keras_does(body):
    model = built(body)
    traced = ids.trace(model, SHAPES)
    graph = onnx_graph.without_weights(model, SHAPES, traced)
    file = onnx_graph.write_onnx_file(model, SHAPES, traced, {})
    row = np.random.default_rng(1).normal(0, 3, [1, *SHAPES[0]]).astype("float32")
    weights = [np.asarray(each.numpy()) for each in model.weights]
    for forward in onnx_runtime.forward_of(graph, weights), onnx_runtime.forward_of(file):
        np.testing.assert_allclose(forward([row])[0], model(row), rtol=1e-5, atol=1e-5)


def test_a_refusal_names_the_operation():
    model = built(lambda x: layers.Resizing(8, 8, "lanczos3")(layers.Reshape([6, 4, 1])(x)))
    with pytest.raises(MadgpuError, match="lacks TensorFlow's ScaleAndTranslate"):
        onnx_graph.without_weights(model, SHAPES, ids.trace(model, SHAPES))
