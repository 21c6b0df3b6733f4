"""Watches a running job from a separate process, because the backend is often busy in C code.

A backend notices a lost client only when it next writes, which in a queue or a long epoch may be
hours away. So the watcher cancels the statement when the client disconnects. If the statement ends
without cleaning up, the watcher takes the job out of the queue and records when it ended.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import sys

_ABORT_PIPE = 0


def watch(client: int, backend_pid: int, record: int) -> None:
    poller = select.poll()
    poller.register(_ABORT_PIPE, select.POLLIN)
    if client >= 0:
        poller.register(client, select.POLLRDHUP)
    while _ABORT_PIPE not in dict(poller.poll()):
        os.kill(backend_pid, signal.SIGINT)
        poller.unregister(client)
    os.utime(record)
    fcntl.flock(record, fcntl.LOCK_UN)


if __name__ == "__main__":
    watch(*map(int, sys.argv[1:]))
