"""Importing this teaches tf2onnx the operations that Keras uses and that it lacks.

Each is written with the operations that ONNX has. tf2onnx calls the newest `version_N` method that
the chosen opset allows.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from tf2onnx import utils
from tf2onnx.handler import tf_op


def _one(graph: Any, node: Any) -> str:
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
    return str(graph.make_const(utils.make_name("one"), np.ones((), dtype)).output[0])


def _applied(graph: Any, operation: str, *inputs: str) -> str:
    return str(graph.make_node(operation, list(inputs)).output[0])


def _rewrite(graph: Any, node: Any, operation: str, *inputs: str) -> None:
    node.type = operation
    graph.replace_inputs(node, list(inputs))


@tf_op("Erfc")
class _Erfc:
    """The gelu activation needs this."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        _rewrite(graph, node, "Sub", _one(graph, node), _applied(graph, "Erf", *node.input))


@tf_op("Expm1")
class _Expm1:
    """The celu activation needs this."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        _rewrite(graph, node, "Sub", _applied(graph, "Exp", *node.input), _one(graph, node))


@tf_op("Log1p")
class _Log1p:
    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        _rewrite(graph, node, "Log", _applied(graph, "Add", *node.input, _one(graph, node)))


@tf_op("TruncateMod")
class _TruncateMod:
    """Floor division needs this."""

    @classmethod
    def version_10(cls, graph: Any, node: Any, **_: Any) -> None:
        node.type = "Mod"
        node.set_attr("fmod", 1)
