import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from madgpu import protocol
from madgpu.common.errors import MadgpuError
from madgpu.protocol import Message

SEEDED = settings(derandomize=True, max_examples=300, deadline=None, database=None)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.builds(
    Message, st.dictionaries(st.text(), VALUES, max_size=3), st.binary(), st.just(())
)


def received(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        return protocol.receive(ours)


@SEEDED
@given(MESSAGES)
def test_a_message_comes_back_as_it_was(message):
    data = protocol.encode(message)
    for back in (protocol.decode(data), received(data)):
        assert (back.header, back.payload) == (message.header, message.payload)


@SEEDED
@given(MESSAGES, st.integers(0, 60), st.integers(0, 8), st.binary(max_size=8))
def test_any_damage_gives_a_message_or_a_clear_error(message, start, removed, inserted):
    data = bytearray(protocol.encode(message))
    data[start : start + removed] = inserted
    for read in (protocol.decode, received):
        try:
            assert isinstance(read(bytes(data)).header, dict)
        except (MadgpuError, ConnectionResetError) as error:
            assert "worker" in str(error) or "closed" in str(error)


def test_another_version_of_the_format_is_refused():
    data = bytearray(protocol.encode(Message({})))
    data[4] += 1
    with pytest.raises(MadgpuError, match="same version"):
        protocol.decode(bytes(data))
