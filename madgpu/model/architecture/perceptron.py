"""The default network, which fit uses when it is given no architecture."""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.model.architecture.network import check_architecture
from madgpu.model.architecture.wiring import Branch, Head, Json, Wiring, layer, named

HIDDEN_UNITS = [128, 64]


def default_architecture(
    inputs: int,
    hidden_units: Sequence[int],
    outputs: Sequence[Head],
    branches: Sequence[Branch] = (),
) -> Json:
    """A multilayer perceptron. It is Sequential unless it has branches or several outputs."""
    hidden = [
        layer("Dense", f"hidden_{number}", units=units, activation="relu")
        for number, units in enumerate(hidden_units, 1)
    ]
    heads = [
        layer(
            "Dense",
            f"output_{n}" if len(outputs) > 1 else "output",
            units=head.units,
            **head.config,
        )
        for n, head in enumerate(outputs, 1)
    ]
    if len(outputs) == 1 and not branches:
        layers = [layer("InputLayer", "features", shape=[inputs]), *hidden, *heads]
        return check_architecture(named("Sequential", name="perceptron", layers=layers))
    wiring = Wiring(inputs, branches)
    last = wiring.chain(wiring.joined(), *hidden)
    return wiring.finish("perceptron", [wiring.add(head, last) for head in heads])
