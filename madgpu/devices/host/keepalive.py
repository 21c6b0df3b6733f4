"""Makes the kernel notice soon when the other end of a TCP connection is out of reach.

The kernel answers probes, not the process, so a peer that is merely busy never looks lost.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator

_TCP = socket.IPPROTO_TCP


@contextlib.contextmanager
def hanging_up_within(descriptor: int, seconds: int) -> Iterator[None]:
    """Within the block, the connection closes at most `seconds` after the network to its peer
    fails.

    The connection survives an outage of up to a third of that time.
    """
    with socket.socket(fileno=socket.dup(descriptor)) as connection:
        probe_seconds = max(1, seconds // 30)
        wanted = {
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE): 1,
            (_TCP, socket.TCP_KEEPIDLE): probe_seconds,
            (_TCP, socket.TCP_KEEPINTVL): probe_seconds,
            # The timeout, in milliseconds, is under half of `seconds`, because data that is sent
            # during the outage starts the clock again.
            (_TCP, socket.TCP_USER_TIMEOUT): 450 * seconds,
        }
        if connection.family == socket.AF_UNIX:
            wanted = {}
        before = {option: connection.getsockopt(*option) for option in wanted}
        for option, value in wanted.items():
            connection.setsockopt(*option, value)
        try:
            yield
        finally:
            for option, value in before.items():
                connection.setsockopt(*option, value)
