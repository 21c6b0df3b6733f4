"""Imports the packages that a DBA has allowed, and no other. See `model/allow_lists/packages.py`.

As a program, it prints what the packages that its arguments name register with Keras.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import os
import socket
import sys
from typing import Any

import keras

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.model.allow_lists import packages
from madgpu.protocol import Header
from madgpu.worker.failures import summary
from madgpu.worker.workloads.keras.framework import imports

packages.allow(json.loads(os.environ.get(packages.VARIABLE, "{}")))

_KINDS = {
    "layer": keras.layers.Layer,
    "loss": keras.losses.Loss,
    "metric": keras.metrics.Metric,
    "schedule": keras.optimizers.schedules.LearningRateSchedule,
}


def _kind(found: Any) -> str | None:
    if not isinstance(found, type):
        return "function"
    return next((kind for kind, base in _KINDS.items() if issubclass(found, base)), None)


def registered_by(package: str) -> dict[str, str]:
    imports.reveal_libraries()
    try:
        importlib.import_module(package)
    except Exception as error:  # A package may raise anything.
        raise MadgpuError(
            f"the workers on host {socket.gethostname()} cannot import the Python package "
            f'"{package}" ({summary(error)}); install it for {sys.executable}',
            NOT_READY,
        ) from None
    return {
        name: kind
        for name, found in keras.saving.get_custom_objects().items()
        if f"{getattr(found, '__module__', '')}.".startswith(f"{package}.")
        and (kind := _kind(found))
    }


def resolve(checked: Header, *kinds: str) -> Any:
    """Returns the class or the function that an allowed package has registered."""
    packages.require(checked)
    package, name = checked["package"], checked["class_name"]
    if registered_by(package).get(name) not in kinds:
        raise MadgpuError(
            f'the package "{package}" on host {socket.gethostname()} registers no {kinds[0]} '
            f'"{name}"; check the name, and that every host has the same version',
            NOT_READY,
        )
    return keras.saving.get_registered_object(name)


def for_keras(serialized: Header) -> Header:
    """Returns a copy in which Keras finds custom layers by registered name, and imports nothing."""
    serialized = copy.deepcopy(serialized)
    for each in list(packages.objects_in(serialized)):
        resolve(each, "layer")
        del each["package"]
        each.update(module=None, registered_name=each["class_name"])
    return serialized


def problems() -> dict[str, str | None]:
    """Returns what is wrong with each allowed package, or None for it. doctor() reports this."""
    found: dict[str, str | None] = {}
    for package, recorded in packages.allowed().items():
        try:
            changed = registered_by(package) != recorded
            found[package] = (
                "it has changed since it was allowed; run madgpu install again" if changed else None
            )
        except MadgpuError as error:
            found[package] = str(error)
    return found


if __name__ == "__main__":
    try:
        # A package may print as it is imported.
        with contextlib.redirect_stdout(sys.stderr):
            record = {package: registered_by(package) for package in sys.argv[1:]}
    except MadgpuError as failure:
        sys.exit(str(failure))
    print(json.dumps(record))
