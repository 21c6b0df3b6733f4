"""`make graphs`: writes the graphs that `madgpu/scorer/perceptrons.py` finds."""

from madgpu.scorer import perceptrons
from madgpu.worker.keras import building, onnx_graph

for activation in perceptrons.ACTIVATIONS:
    architecture = perceptrons.architecture_for(activation)
    model = building.build_model(architecture, [])
    converted = onnx_graph.with_weights_as_inputs(model, [list(model.input_shape[1:])])
    del converted.graph.value_info[:]
    for end in (*converted.graph.input, *converted.graph.output):
        for axis in end.type.tensor_type.shape.dim:
            axis.Clear()
    perceptrons.DIRECTORY.mkdir(exist_ok=True)
    (perceptrons.DIRECTORY / f"{activation}.onnx").write_bytes(converted.SerializeToString())
