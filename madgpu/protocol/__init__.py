"""The messages between the coordinator, the segments and their workers."""

from madgpu.protocol.framing import (
    PIECE_BYTES,
    Header,
    Message,
    decode,
    encode,
    receive,
    same_user,
    send,
)
from madgpu.protocol.launch import Launch
from madgpu.protocol.workload import Program

__all__ = [
    "PIECE_BYTES",
    "Header",
    "Launch",
    "Message",
    "Program",
    "decode",
    "encode",
    "receive",
    "same_user",
    "send",
]
