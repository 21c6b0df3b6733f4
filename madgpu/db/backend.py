"""The two things that madgpu needs from the backend process itself and SQL does not offer."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from madgpu.host.installation import Installation, child_environment


def _global(name: str) -> Any:
    """A pointer variable of the server, or None if it has none of that name."""
    try:
        import ctypes

        return ctypes.c_void_p.in_dll(ctypes.CDLL(None), name)
    except (ImportError, ValueError):
        return None


@contextlib.contextmanager
def orderly_cancels() -> Iterator[None]:
    """Makes a cancel arrive only through a query, as it does on PostgreSQL.

    Greenplum has a hook that raises KeyboardInterrupt at any instruction, clean-up included, and
    sometimes again in a later statement.
    """
    hook = _global("cancel_pending_hook")
    if hook is None:
        yield
        return
    installed, hook.value = hook.value, None
    try:
        yield
    finally:
        hook.value = hook.value or installed


def _client_socket() -> int | None:
    port = _global("MyProcPort")
    if port is None or not port.value:
        return None
    import ctypes

    # The socket has been the structure's first member in every version.
    return ctypes.c_int.from_address(port.value).value


@contextlib.contextmanager
def cancelled_if_client_leaves(installation: Installation) -> Iterator[None]:
    client = _client_socket()
    script = os.path.join(installation.package_dir, "host", "client_watch.py")
    watcher = None
    # Without an interpreter no worker starts either, and that error says more.
    with contextlib.suppress(OSError):
        if client is not None:
            watcher = subprocess.Popen(
                [installation.python, "-I", "-S", script, str(client), str(os.getpid())],
                env=child_environment(),
                stdin=subprocess.PIPE,
                pass_fds=[client],
                start_new_session=True,
            )
    try:
        yield
    finally:
        if watcher:
            watcher.kill()
            watcher.communicate()
