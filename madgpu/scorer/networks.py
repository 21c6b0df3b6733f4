"""Gives a model's network to ONNX Runtime or, if that cannot take it, to Keras."""

from __future__ import annotations

import fcntl
import importlib.metadata
import importlib.util
import json
import math
import os
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import NOT_READY, WRONG_OBJECT, MadgpuError, package_not_allowed
from madgpu.common.version import VERSION
from madgpu.model.allow_lists import packages
from madgpu.protocol import Header, Launch
from madgpu.scorer import perceptrons
from madgpu.scorer.model_cache import ModelCache, name_for
from madgpu.worker.workloads.keras import onnx_runtime
from madgpu.worker.workloads.keras.data.batches import Ids
from madgpu.worker.workloads.keras.predictor import Forward


class Network(NamedTuple):
    forward: Forward
    ids: list[Ids]
    runtime: str
    # The reason why Keras runs the network, or None if ONNX Runtime runs it.
    refusal: str | None = None
    # For the default network, which can be written into a larger graph: its form and its weights.
    perceptron: tuple[perceptrons.Perceptron, list[NDArray[Any]]] | None = None


class Converted(Exception):
    """The network's graph is now in the cache, and a new process should load it from there.

    This process may have imported TensorFlow for that, and cannot free its memory.
    """


def _misfit() -> MadgpuError:
    return MadgpuError(
        "the stored weights do not fit the architecture; restore the model, or train it again",
        WRONG_OBJECT,
    )


def _weights(file: IO[bytes], variables: list[tuple[list[int], str]]) -> list[NDArray[Any]]:
    """Reads the weights in the format of `worker/workloads/keras/framework/state.py`."""
    weights = []
    for shape, dtype in variables:
        stored = np.dtype("<f4" if "float" in dtype else "<i8")
        data = file.read(size := math.prod(shape) * stored.itemsize)
        if len(data) < size:
            raise _misfit()
        weights.append(np.frombuffer(data, stored).astype(dtype, copy=False).reshape(shape))
    if file.read(1):
        raise _misfit()
    return weights


def _build(architecture: Header, shapes: list[list[int]]) -> Any:
    from madgpu.worker import device

    device.open_device(Launch("keras", "tensorflow"))
    from madgpu.worker.workloads.keras.framework import building

    return building.build_model(architecture, shapes)


def _convert(model: Any, shapes: list[list[int]]) -> tuple[Header, bytes]:
    """If ONNX cannot take the network, the graph is empty and the header says why."""
    from madgpu.worker.workloads.keras.framework import ids, onnx_graph

    traced = ids.trace(model, shapes)
    header = {
        "ids": [[each.tolist() for each in own] for own in traced],
        "variables": [(list(each.shape), each.dtype) for each in model.weights],
    }
    try:
        return header, onnx_graph.without_weights(model, shapes, traced)
    except MadgpuError as error:
        return {**header, "refusal": str(error)}, b""


def _on_keras(model: Any, shapes: list[list[int]], file: IO[bytes]) -> Forward:
    from madgpu.worker.workloads.keras.framework import building, onnx_graph, state

    if len(data := file.read()) != state.size_of(model.weights):
        raise _misfit()
    state.write(model.weights, memoryview(data))
    building.refresh_normalization(model)
    return onnx_graph.keras_forward(model, shapes)


def _ids(positions: list[int], low: list[float], high: list[float]) -> Ids:
    return Ids(np.array(positions, np.intp), np.array(low), np.array(high))


def _installed_at(package: str) -> str:
    if package not in json.loads(os.environ.get(packages.VARIABLE, "{}")):
        raise MadgpuError(package_not_allowed(package), NOT_READY)
    # Finding a submodule would import its parents, and with them Keras.
    spec = importlib.util.find_spec(package.partition(".")[0])
    return str(os.stat(spec.origin).st_mtime_ns) if spec and spec.origin else ""


def _load_perceptron(
    cache: ModelCache, perceptron: perceptrons.Perceptron, file: IO[bytes]
) -> Network:
    name = name_for("perceptron", perceptron.last_activation, VERSION)
    if not (found := cache.graph(name)):
        # This takes no lock, so that it does not wait while Keras converts another network.
        cache.add_graph(name, {}, perceptrons.build_graph(perceptron.last_activation))
        raise Converted
    weights = _weights(file, [(shape, "float32") for shape in perceptron.weight_shapes])
    forward = onnx_runtime.forward_of(found[1], weights, fed=True)
    return Network(forward, [_ids([], [], [])], "onnx", perceptron=(perceptron, weights))


def load(
    cache: ModelCache, architecture: Header, shapes: list[list[int]], file: IO[bytes]
) -> Network:
    """Reads the weights from `file`. Raises `Converted` if it had to make the graph first."""
    if perceptron := perceptrons.recognize(architecture, shapes):
        return _load_perceptron(cache, perceptron, file)
    versions = [importlib.metadata.version(each) for each in ("keras", "onnxruntime")]
    # Reinstalling a package may change its layers, so the graph must then be made again.
    versions += [_installed_at(each) for each in packages.needed_by(architecture)]
    name, model = name_for(architecture, shapes, VERSION, versions), None
    if not (found := cache.graph(name)):
        # Conversions run one at a time, because each takes as much memory as dozens of scorers.
        turn = os.open(cache.directory, os.O_RDONLY)
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not (found := cache.graph(name)):
            found = _convert(model := _build(architecture, shapes), shapes)
            cache.add_graph(name, *found)
            if found[1]:
                raise Converted
        os.close(turn)
    header, graph = found
    ids = [_ids(*each) for each in header["ids"]]
    if graph:
        weights = _weights(file, header["variables"])
        return Network(onnx_runtime.forward_of(graph, weights), ids, "onnx")
    forward = _on_keras(model or _build(architecture, shapes), shapes, file)
    return Network(forward, ids, "keras", header.get("refusal"))
