"""The wiring of a Functional model: which layer is called on which tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.model.allow_lists.signatures import choice, is_integer, mapping, sequence, shown
from madgpu.model.architecture import allowed_layers as allowed
from madgpu.model.architecture.layer_arguments import layer_name, numbers, tensor_dtype

TENSOR = "__keras_tensor__"


def endpoints(value: Any, what: str) -> list[list[Any]]:
    """Flattens `input_layers` or `output_layers` to `[layer, call, output]`, in Keras's order."""
    if isinstance(value, dict):
        value = [item for _, item in sorted(mapping(value, what).items())]
    items = sequence(value, what)
    if items and isinstance(items[0], str):
        if len(items) != 3 or not all(is_integer(index) and index >= 0 for index in items[1:]):
            raise MadgpuError(f"{what} must look like [layer name, 0, 0], not {shown(items)}")
        return [items]
    return [endpoint for item in items for endpoint in endpoints(item, what)]


def outputs(config: dict[str, Any]) -> list[tuple[str, int, int]]:
    """Returns a checked model's outputs as (layer, call, output), with calls counted from 0.

    In `output_layers` alone, Keras counts the calls of a nested Functional model from 1.
    """
    nested = {layer["name"] for layer in config["layers"] if layer["class_name"] == "Functional"}
    return [
        (name, max(call - 1, 0) if name in nested else call, index)
        for name, call, index in endpoints(config["output_layers"], "output_layers")
    ]


def in_input_order(call: Any, nested: dict[str, Any]) -> Any:
    """Rewrites a call that passes a dictionary so that it passes a list, in the inputs' order.

    Keras lets a nested model that has a list of inputs be called with a dictionary of their names.
    Any other call is returned as it is.
    """
    arguments = call.get("args") if isinstance(call, dict) else None
    if not (isinstance(arguments, list) and arguments and isinstance(arguments[0], dict)):
        return call
    names = [name for name, _, _ in endpoints(nested["input_layers"], "input_layers")]
    if isinstance(nested["input_layers"], dict) or set(arguments[0]) != set(names):
        return call
    return {**call, "args": [[arguments[0][name] for name in names], *arguments[1:]]}


def check_call(call: Any, where: str) -> dict[str, Any]:
    what = f"a call of {where}"
    call = mapping(call, what)
    keywords = mapping(call.get("kwargs", {}), what)
    return {
        "args": [_operand(item, what) for item in sequence(call.get("args"), what)],
        "kwargs": {
            choice(key, allowed.CALL_ARGUMENTS, f"a keyword in {what}"): _operand(item, what)
            for key, item in keywords.items()
        },
    }


def _operand(value: Any, what: str) -> Any:
    if isinstance(value, (list, tuple)):
        return [_operand(item, what) for item in value]
    if not isinstance(value, dict):
        return numbers(value, f"an argument in {what}")
    if "class_name" not in value:
        # This dictionary holds a nested model's named inputs. They are sorted by key, as
        # `endpoints` sorts that model's own inputs.
        return [_operand(item, what) for _, item in sorted(mapping(value, what).items())]
    kind = value["class_name"]
    if kind == "__tuple__":
        content = value.get("config")
        return _operand(content.get("value") if isinstance(content, dict) else content, what)
    config = mapping(value.get("config"), f"an argument in {what}")
    if kind == TENSOR:
        sources = endpoints(config.get("keras_history"), f"keras_history in {what}")
        if len(sources) != 1:
            raise MadgpuError(f"keras_history in {what} must look like [layer name, 0, 0]")
        name, call, index = sources[0]
        # Keras requires a shape and a dtype here, then infers both afresh.
        history = [layer_name(name), call, index]
        config = {"shape": [], "dtype": "float32", "keras_history": history}
    elif kind in ("__tensor__", "__numpy__"):
        dtype = tensor_dtype(config.get("dtype"), f"the dtype of a constant in {what}")
        config = {"value": numbers(config.get("value"), f"a constant in {what}"), "dtype": dtype}
    elif kind == "__slice__":
        config = {key: numbers(config.get(key), what) for key in ("start", "stop", "step")}
    elif kind == "__ellipsis__":
        config = {}
    else:
        raise MadgpuError(f"{what} may take tensors, numbers and slices, not {shown(kind)}")
    return {"class_name": kind, "config": config}


def sources(value: Any) -> Iterator[list[Any]]:
    """Each `[layer, call, output]` that a checked call reads."""
    if isinstance(value, dict) and value.get("class_name") == TENSOR:
        yield value["config"]["keras_history"]
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from sources(item)


def call_order(config: dict[str, Any]) -> list[tuple[str, int]]:
    """Returns every (layer, call) in an order in which each follows the calls that it reads.

    Loops and references to calls that do not exist are refused.
    """
    needs: dict[tuple[str, int], set[tuple[str, int]]] = {}
    for layer in config["layers"]:
        name = layer["name"]
        if layer["class_name"] == "InputLayer":
            needs[name, 0] = set()
        for number, call in enumerate(layer["inbound_nodes"]):
            needs[name, number] = {(source[0], source[1]) for source in sources(call)}
            if not needs[name, number]:
                raise MadgpuError(f'layer "{name}" is called on no tensor; connect it to an input')
            if number:
                needs[name, number].add((name, number - 1))

    readers: dict[tuple[str, int], list[tuple[str, int]]] = {call: [] for call in needs}
    wanted = [output[:2] for output in outputs(config)]
    for name, number in wanted + [source for call in needs for source in sorted(needs[call])]:
        if (name, number) not in needs:
            raise MadgpuError(
                f'the architecture refers to call {number} of layer "{name}", which does not'
                " exist; export it again with model.to_json()"
            )
    for call, needed in needs.items():
        for source in needed:
            readers[source].append(call)

    order = [call for call, needed in needs.items() if not needed]
    for done in order:
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                order.append(reader)
    if len(order) < len(needs):
        name = next(call[0] for call, needed in needs.items() if needed)
        raise MadgpuError(f'the layers that feed "{name}" form a loop; remove it')
    return order
