"""What madgpu needs from the backend process itself, and SQL does not offer.

Greenplum wraps each query from PL/Python in a subtransaction that it opens on all segments, outside
PL/Python's error handling. An error there, from a cancel or a dead segment, jumps out of the
interpreter with no `finally` run. `holding_interrupts` prevents the first; `Watcher` tidies up
after the second.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from madgpu.host.installation import Installation, child_environment

_server = ctypes.CDLL(None)


@functools.cache
def _variable(name: str, kind: Any = ctypes.c_void_p) -> Any:
    """One of the server's variables, or None if it has none of that name."""
    try:
        return kind.in_dll(_server, name)
    except ValueError:
        return None


@contextlib.contextmanager
def orderly_cancels() -> Iterator[None]:
    """Makes a cancel arrive only through a query, as it does on PostgreSQL.

    Greenplum has a hook that raises KeyboardInterrupt at any instruction, clean-up included, and
    sometimes again in a later statement.
    """
    hook = _variable("cancel_pending_hook")
    if hook is None:
        yield
        return
    installed, hook.value = hook.value, None
    try:
        yield
    finally:
        hook.value = hook.value or installed


@contextlib.contextmanager
def holding_interrupts() -> Iterator[None]:
    """Puts off a cancel until the block ends, or until a query in it calls madgpu._resume()."""
    _variable("InterruptHoldoffCount", ctypes.c_int32).value = 1
    try:
        yield
    finally:
        resume_interrupts()


def resume_interrupts() -> None:
    _variable("InterruptHoldoffCount", ctypes.c_int32).value = 0


def _client_socket() -> int:
    """-1 in a background worker. The socket is the structure's first member in every version."""
    port = _variable("MyProcPort")
    return ctypes.c_int.from_address(port.value).value if port else -1


class Watcher:
    """The process that stands by while a job runs: see `host/watcher.py`."""

    def __init__(self, installation: Installation, record: str, helper: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        client = _client_socket()
        script = os.path.join(installation.package_dir, "host", "watcher.py")
        arguments = str(client), str(os.getpid()), record, helper
        # The server closes a transient file when the transaction aborts, however that came about.
        self._lifeline = _server.OpenTransientFile(os.devnull.encode(), os.O_WRONLY, 0)
        readable, writable = os.pipe()
        try:
            os.dup2(writable, self._lifeline, inheritable=False)
            # Without an interpreter no worker starts either, and that error says more.
            with contextlib.suppress(OSError):
                self._process = subprocess.Popen(
                    [installation.python, "-I", "-S", script, *arguments],
                    env=child_environment(),
                    stdin=readable,
                    pass_fds=[client] if client >= 0 else [],
                    start_new_session=True,
                )
            self._pipe = os.fstat(readable)
        finally:
            os.close(readable)
            os.close(writable)

    @property
    def statement_aborted(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._lifeline), self._pipe)
        except OSError:
            return True

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        if not self.statement_aborted:
            _server.CloseTransientFile(self._lifeline)
