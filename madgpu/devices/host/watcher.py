"""Stands by while a job runs. It is a script of its own, as the backend is often busy in C.

A backend notices a lost client only when it next writes, which in a queue or a long epoch may be
hours away, so this cancels the statement. And if the statement ends without its clean-up, this
takes the job out of the queue, and notes the time for its account.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import sys

_LIFELINE = 0


def watch(client: int, backend_pid: int, record: int) -> None:
    poller = select.poll()
    poller.register(_LIFELINE, select.POLLIN)
    if client >= 0:
        poller.register(client, select.POLLRDHUP)
    while _LIFELINE not in dict(poller.poll()):
        os.kill(backend_pid, signal.SIGINT)
        poller.unregister(client)
    os.utime(record)
    fcntl.flock(record, fcntl.LOCK_UN)


if __name__ == "__main__":
    watch(*map(int, sys.argv[1:]))
