"""Stands by while a job runs. It is a script of its own, as the backend is often busy in C.

A backend notices a lost client only when it next writes, which in a queue or a long epoch may be
hours away, so this cancels the statement. And if the statement ends without its clean-up, this
takes the job out of the queue and ends the coordinator's helper.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys

_LIFELINE = 0


def _tidy_up(record: str, helper: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(record)
    # Imported only now, so that the usual run costs next to nothing.
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from madgpu.host import workers

    workers.stop([helper])


def watch(client: int, backend_pid: int, record: str, helper: str) -> None:
    poller = select.poll()
    poller.register(_LIFELINE, select.POLLIN)
    if client >= 0:
        poller.register(client, select.POLLRDHUP)
    while _LIFELINE not in dict(poller.poll()):
        os.kill(backend_pid, signal.SIGINT)
        poller.unregister(client)
    _tidy_up(record, helper)


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
