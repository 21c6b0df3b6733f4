"""Cancels a backend's statement when its client hangs up.

A backend notices a lost client only when it next writes, which in a queue or a long epoch may be
hours away. This runs as a script in a process of its own, as the backend is often busy in C.
"""

from __future__ import annotations

import os
import select
import signal
import sys


def watch(client: int, backend_pid: int) -> None:
    poller = select.poll()
    poller.register(client, select.POLLRDHUP)
    # Standard input closes when the statement or the backend ends.
    poller.register(0, select.POLLIN)
    if all(descriptor == client for descriptor, _ in poller.poll()):
        os.kill(backend_pid, signal.SIGINT)


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]))
