"""The Keras objects of the Python packages that `madgpu install --allow-package` has named.

A checked object has the key "package". That form is read without the record, so that a model
opens on any host. It grants nothing: whoever would run it calls `require` first.
"""

from __future__ import annotations

import contextlib
import contextvars
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from madgpu.errors import NOT_READY, NOT_SUPPORTED, MadgpuError
from madgpu.model.signatures import is_number, shown

Json = dict[str, Any]
# By package and by registered name: "layer", "loss", "metric", "schedule" or "function".
Record = Mapping[str, Mapping[str, str]]

# Hands the record to workers and scorers.
VARIABLE = "MADGPU_PACKAGES"
NAME = re.compile(r"[A-Za-z_]\w{0,99}(\.[A-Za-z_]\w{0,99}){0,9}", re.ASCII)
REMEDY = (
    "use Keras's built-in classes, or register it with Keras in a package, and have a DBA run "
    "madgpu install --allow-package"
)

_record: dict[str, Mapping[str, str]] = {}
_on_trust = contextvars.ContextVar("on_trust", default=False)


def allow(record: Record) -> None:
    """For this process."""
    _record.clear()
    _record.update(record)


def allowed() -> Record:
    return _record


@contextlib.contextmanager
def on_trust() -> Iterator[None]:
    """For a client, which cannot know what the server allows, and only looks at the JSON."""
    token = _on_trust.set(True)
    try:
        yield
    finally:
        _on_trust.reset(token)


def _checked(package: str, name: str) -> Json:
    return {"module": package, "class_name": name, "package": package}


def find(spelling: str, kinds: Iterable[str]) -> Json | None:
    """By its registered name, or by the end of that. The result has yet to get its config."""
    found = [
        _checked(package, name)
        for package, objects in _record.items()
        for name, kind in objects.items()
        if kind in kinds and spelling in (name, name.rpartition(">")[2])
    ]
    if len({each["class_name"] for each in found}) > 1:
        names = " or ".join(each["class_name"] for each in found)
        raise MadgpuError(f"{shown(spelling)} may be {names}; give that name in full")
    return found[0] if found else None


def find_serialized(serialized: Json, kinds: Iterable[str]) -> Json | None:
    """None for one of Keras's own, and for one that no allowed package has."""
    name, package = serialized.get("class_name"), serialized.get("package")
    if isinstance(package, str) and NAME.fullmatch(package) and isinstance(name, str):
        return _checked(package, name[:300])
    names = serialized.get("registered_name"), name, name == "function" and serialized.get("config")
    for registered in names:
        if isinstance(registered, str) and ">" in registered:
            return _checked("unknown", registered) if _on_trust.get() else find(registered, kinds)
    return None


def plain(value: Any, what: str, nested: Callable[[Json], Any] | None = None) -> Any:
    """A copy of an argument. A `nested` object may reach Keras, which imports by name."""
    if value is None or isinstance(value, (bool, str)) or is_number(value):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item, what, nested) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        if "class_name" not in value:
            return {key: plain(item, what, nested) for key, item in value.items()}
        if value["class_name"] == "__tuple__" and isinstance(value.get("config"), dict):
            return plain(value["config"].get("value"), what, nested)
        if nested:
            return nested(value)
    raise MadgpuError(f"{what} must be plain JSON, not {shown(value)}", NOT_SUPPORTED)


def objects_in(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and "package" in value and "class_name" in value:
        yield value
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def needed_by(*values: Any) -> list[str]:
    return sorted({each["package"] for each in objects_in(list(values))})


def lacking(package: str) -> str:
    return (
        f'host {socket.gethostname()} has not allowed the Python package "{package}"; have a DBA '
        f"install it on every host, and run madgpu install --allow-package {package}"
    )


def require(*values: Any) -> None:
    """That this host allows every object in them."""
    for each in objects_in(list(values)):
        package, name = each["package"], each["class_name"]
        if package not in _record:
            raise MadgpuError(f"the model needs {shown(name)}, but {lacking(package)}", NOT_READY)
        if name not in _record[package]:
            raise MadgpuError(
                f'the package "{package}" on host {socket.gethostname()} had no {shown(name)} when '
                "it was allowed; have a DBA install a version with it, and allow it again",
                NOT_READY,
            )
