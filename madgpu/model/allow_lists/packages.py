"""The Keras objects of the Python packages that `madgpu install --allow-package` has allowed.

Once checked, such an object's JSON has the key "package". JSON in that form is read without
consulting the record of allowed packages, so that a model opens on any host. The key grants
nothing: code that would run the object calls `require` first.
"""

from __future__ import annotations

import contextlib
import contextvars
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from madgpu.common.errors import NOT_READY, NOT_SUPPORTED, MadgpuError, package_not_allowed
from madgpu.model.allow_lists.signatures import is_number, shown

Json = dict[str, Any]
# The record of allowed packages maps a package, and then an object's registered name, to the
# object's kind: "layer", "loss", "metric", "schedule" or "function".
Record = Mapping[str, Mapping[str, str]]

# This environment variable passes the record to workers and scorers.
VARIABLE = "MADGPU_PACKAGES"
NAME = re.compile(r"[A-Za-z_]\w{0,99}(\.[A-Za-z_]\w{0,99}){0,9}", re.ASCII)
REMEDY = (
    "use Keras's built-in classes, or register it with Keras in a package, and have a DBA run "
    "madgpu install --allow-package"
)

_record: dict[str, Mapping[str, str]] = {}
_on_trust = contextvars.ContextVar("on_trust", default=False)


def allow(record: Record) -> None:
    """Replaces this process's record of allowed packages."""
    _record.clear()
    _record.update(record)


def allowed() -> Record:
    return _record


@contextlib.contextmanager
def on_trust() -> Iterator[None]:
    """Accepts any registered custom object while the block runs.

    A client needs this, because it cannot know what the server allows. It only inspects the JSON.
    """
    token = _on_trust.set(True)
    try:
        yield
    finally:
        _on_trust.reset(token)


def _checked(package: str, name: str) -> Json:
    return {"module": package, "class_name": name, "package": package}


def find(spelling: str, kinds: Iterable[str]) -> Json | None:
    """Finds an allowed object by its registered name, or by the part of that name after ">".

    The result has no "config" yet, so the caller must add one.
    """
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
    """Finds the package's object that Keras's serialized JSON refers to.

    Returns None for one of Keras's own objects, and for an object that no allowed package has.
    """
    name, package = serialized.get("class_name"), serialized.get("package")
    if isinstance(package, str) and NAME.fullmatch(package) and isinstance(name, str):
        return _checked(package, name[:300])
    names = serialized.get("registered_name"), name, name == "function" and serialized.get("config")
    for registered in names:
        if isinstance(registered, str) and ">" in registered:
            return _checked("unknown", registered) if _on_trust.get() else find(registered, kinds)
    return None


def plain(value: Any, what: str, nested: Callable[[Json], Any] | None = None) -> Any:
    """Returns a copy of an argument, which must be plain JSON.

    A serialized object inside it could reach Keras, which imports classes by name. So such an
    object is passed to `nested` to be checked, and is refused if `nested` is not given.
    """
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


def require(*values: Any) -> None:
    """Raises an error unless this host allows every package's object in these JSON values."""
    for each in objects_in(list(values)):
        package, name = each["package"], each["class_name"]
        if package not in _record:
            cause = package_not_allowed(package)
            raise MadgpuError(f"the model needs {shown(name)}, but {cause}", NOT_READY)
        if name not in _record[package]:
            raise MadgpuError(
                f'the package "{package}" on host {socket.gethostname()} had no {shown(name)} when '
                "it was allowed; have a DBA install a version with it, and allow it again",
                NOT_READY,
            )
