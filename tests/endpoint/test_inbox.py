"""Buffers lent by `recv_into`, under every order in which callers and segments can come."""

from hypothesis import given, settings
from hypothesis import strategies as st

from iwarp._endpoint.queues.inbox import Inbox
from tests import wire
from tests.rdmap.harness import established

MESSAGES = [bytes([n]) * 8 for n in range(1, 9)]
SEGMENTS = [
    wire.send(msn, data[at : at + 4], mo=at, last=at == 4)
    for msn, data in enumerate(MESSAGES, 1)
    for at in (0, 4)
]


@settings(max_examples=5 * settings().max_examples)
@given(
    st.lists(st.sampled_from([1, 2, 3, "recv", "a", "b", "a gives up"]), min_size=15, max_size=40)
)
def test_no_message_is_lost_or_overwritten(script):
    inbox = Inbox(100, 1 << 20)
    machine, segments = established(receives=inbox), SEGMENTS[:]
    waiting, taken = {}, []
    for step in [*script, len(SEGMENTS)]:
        if isinstance(step, int):  # so many segments come in one read
            machine.feed(*segments[:step])
            del segments[:step]
            for receive in machine.events():
                inbox.add(receive)
        elif step == "recv":
            taken += [inbox.pop().data] if inbox.unread else []
        elif step == "a gives up":
            if buffer := waiting.pop("a", None):
                inbox.take_back(buffer)
                buffer[:] = b"reused!!"
        elif inbox.unread:
            buffer = waiting.pop(step, memoryview(bytearray(8)))
            inbox.pop_into(buffer)
            inbox.take_back(buffer)
            taken.append(bytes(buffer))
            buffer[:] = b"reused!!"
        elif step not in waiting:
            inbox.lend(waiting.setdefault(step, memoryview(bytearray(8))))
    assert taken + [inbox.pop().data for _ in range(len(inbox.unread))] == MESSAGES
