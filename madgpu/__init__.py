"""Train Keras models inside Greenplum and PostgreSQL, one GPU per segment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from madgpu.common.errors import MadgpuError
from madgpu.common.version import VERSION

if TYPE_CHECKING:
    from madgpu.client.api import Client, connect

__version__ = VERSION
__all__ = ["Client", "MadgpuError", "__version__", "connect"]


def __getattr__(name: str) -> Any:
    # The server imports this package too, and it has no psycopg.
    if name in ("Client", "connect"):
        from madgpu.client import api

        return getattr(api, name)
    raise AttributeError(f"module 'madgpu' has no attribute {name!r}")
