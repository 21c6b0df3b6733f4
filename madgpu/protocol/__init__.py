"""The messages between a database process and a worker."""

from madgpu.protocol.framing import *  # noqa: F403
