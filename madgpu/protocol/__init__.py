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

__all__ = [
    "PIECE_BYTES",
    "Header",
    "Launch",
    "Message",
    "decode",
    "encode",
    "receive",
    "same_user",
    "send",
]
