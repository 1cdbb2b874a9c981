"""Buffers lent by `recv_into`, under every order in which callers and segments can come."""

import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iwarp
from iwarp._endpoint.transport import transport
from tests import wire
from tests.fuzz import fakes

MESSAGES = [bytes([n]) * 8 for n in range(1, 9)]
SEGMENTS = [
    wire.fpdu(wire.send(msn, data[at : at + 4], mo=at, last=at == 4))
    for msn, data in enumerate(MESSAGES, 1)
    for at in (0, 4)
]


def follow(script, conn, peer, runtime):
    engine, segments, waiting, taken = conn._transport.engine, SEGMENTS[:], {}, []
    for step in [*script, len(SEGMENTS), *["recv"] * len(MESSAGES)]:
        if isinstance(step, int):  # so many segments come in one read
            peer.sendall(b"".join(segments[:step]))
            del segments[:step]
            runtime.turn()
        elif step == "recv":
            engine.take(taken, 0)
        elif step == "a gives up":
            if buffer := waiting.pop("a", None):
                engine.end_loan(buffer)
                buffer[:] = b"reused!!"
        else:
            engine.take(found := [], 0, waiting.setdefault(step, memoryview(bytearray(8))))
            if found:
                buffer = waiting.pop(step)
                taken.append(iwarp.Message(bytes(buffer)))
                buffer[:] = b"reused!!"
    return [message.data for message in taken]


@pytest.mark.parametrize("in_c", {False, transport.USES_C}, ids=["python", "c"].__getitem__)
@settings(max_examples=5 * settings().max_examples)
@given(
    st.lists(st.sampled_from([1, 2, 3, "recv", "a", "b", "a gives up"]), min_size=15, max_size=40)
)
def test_no_message_is_lost_or_overwritten(in_c, script):
    runtime, (ours, peer) = fakes.Runtime(), socket.socketpair()
    with peer, fakes.repeatable(runtime), fakes.changed((transport, "USES_C", in_c)):
        peer.sendall(wire.reply())
        conn = iwarp.connect(sock=ours, rtr=None)
        try:
            assert follow(script, conn, peer, runtime) == MESSAGES
        finally:
            conn.disconnect(abrupt=True)
