"""The messages between the coordinator, the segments and their workers."""

from madgpu.protocol.framing import (
    PIECE_BYTES,
    Header,
    Message,
    decode,
    decode_each,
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
    "decode_each",
    "encode",
    "receive",
    "same_user",
    "send",
]
