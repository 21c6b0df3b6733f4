"""Loads Keras in half the usual time, by hiding the optional libraries that it would import."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_FRAMEWORKS = {"tensorflow", "jax", "torch"}
_NEVER_USED = {"matplotlib", "pandas", "pyarrow", "sklearn", "scipy.signal"}

_hidden: set[str] = set()


def reveal_libraries() -> None:
    """Makes the optional libraries importable again, because a user's package may need them."""
    _hidden.intersection_update(_FRAMEWORKS)


@contextlib.contextmanager
def only(backend: str) -> Iterator[None]:
    """Import the framework inside this block. The other frameworks stay hidden, and off the GPU."""
    _hidden.update(
        _NEVER_USED | _FRAMEWORKS - {backend} | (set() if backend == "jax" else {"scipy"})
    )

    class Finder(PathFinder):
        @classmethod
        def find_spec(
            cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            return None if name in _hidden else super().find_spec(name, path, target)

    sys.meta_path[:] = [Finder if each is PathFinder else each for each in sys.meta_path]
    # The import makes a million objects that are never freed, so garbage collection wastes time.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
