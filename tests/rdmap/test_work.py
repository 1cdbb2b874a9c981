"""Work that is refused, withdrawn or detached, and calls that come at the wrong time."""

import pytest

import iwarp
from iwarp import rdmap
from iwarp.mpa import Offer
from iwarp.rdmap._work import wqe_of
from tests import wire
from tests.rdmap.harness import Machine, established

REMOTE = iwarp.RemoteBuffer(7, 0, 1 << 40)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: rdmap.Immediate(b"seven.."), ValueError, "8 octets, not 7"),
        (lambda: rdmap.Write(b"", 7), TypeError, "RemoteBuffer, not int"),
        (lambda: rdmap.Write(b"abc", REMOTE[:2]), ValueError, "3 octets do not fit"),
        (lambda: rdmap.Read(REMOTE[: 1 << 32]), ValueError, "at most 4294967295"),
        (lambda: rdmap.Read(REMOTE[:3], into=bytearray(2)), ValueError, "a buffer of 2"),
        (lambda: rdmap.FetchAdd(REMOTE[:7], 1), ValueError, "needs 8 octets"),
        (lambda: rdmap.CmpSwap(REMOTE[4:], 1, 2), ValueError, "multiple of 8, not 0x4"),
    ],
)
def test_work_that_cannot_be_done_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_only_work_that_has_not_begun_can_be_withdrawn():
    machine, begun, waiting = established(), rdmap.Send(b"begun"), rdmap.Send(b"waiting")
    machine.conn.post(begun, report=False)
    machine.conn.data_to_send()
    machine.conn.post(waiting, report=False)
    assert (machine.conn._path.withdraw(begun), machine.conn._path.withdraw(waiting)) == (
        False,
        True,
    )
    machine.post(rdmap.Send(b"next"))
    assert [(each.msn, each.payload) for each in machine.segments()] == [
        (1, b"begun"),
        (2, b"next"),
    ]


@pytest.mark.parametrize("begun", [False, True])
def test_a_detached_send_goes_on_without_its_buffer(begun):
    payload = bytes(range(251)) * 2400
    machine, buffer = (
        established(request=wire.request(wire.S), offer={"crc": False}),
        bytearray(payload),
    )
    send = machine.post(rdmap.Send(buffer))
    if begun:
        machine.conn.data_to_send()
    assert wqe_of(send).half_sent == begun
    wqe_of(send).detach()
    buffer.clear()
    assert b"".join(each.payload for each in machine.segments()) == payload


def test_a_detached_read_takes_the_rest_of_its_response_into_nothing():
    machine, buffer = established(), bytearray(8)
    read = machine.post(rdmap.Read(REMOTE[:8], into=buffer))
    stag = machine.segments()[0].read[0]
    machine.feed(wire.tagged(wire.READ_RESPONSE, stag, 0, b"half", last=False))
    wqe_of(read).detach()
    machine.feed(wire.tagged(wire.READ_RESPONSE, stag, 4, b"late"))
    assert (buffer, read.done, read.error) == (b"half\0\0\0\0", True, None)
    buffer.clear()


@pytest.mark.parametrize("closed", [False, True])
def test_a_batch_is_reported_in_order_even_if_it_is_flushed(closed):
    machine, works = established(), [rdmap.Send(b"one"), rdmap.Write(b"two", REMOTE)]
    if closed:
        machine.conn.close()
    for work in works:
        machine.post(work)
    assert [each.payload for each in machine.segments()] == ([] if closed else [b"one", b"two"])
    assert machine.events() == works
    assert [work.error for work in works] == [machine.conn.error] * 2


def test_set_up_calls_at_the_wrong_time():
    with pytest.raises(ValueError, match="is idle, not requested"):
        rdmap.Connection().accept(Offer(), 0.0)
    machine = Machine()
    machine.raw(b"GET / HTTP/1.1\r\n")
    with pytest.raises(iwarp.ProtocolError, match="HTTP"):
        machine.conn.accept(Offer(), 0.0)


def test_only_so_much_may_wait_behind_a_request_that_is_not_answered():
    machine = Machine()
    machine.raw(wire.request())
    machine.raw(bytes(1 << 20))
    assert machine.conn.error is None
    machine.raw(b"\0")
    assert "without waiting for the MPA Reply" in str(machine.conn.error)


@pytest.mark.parametrize(
    ("offer", "words"),
    [({"private_data": bytes(252)}, "252 octets of private data"), ({}, "only revision 1")],
)
def test_a_hang_up_with_no_reply_names_its_likely_cause(offer, words):
    machine = Machine()
    machine.conn.initiate(Offer(**offer), 0.0)
    machine.conn.receive_eof()
    assert isinstance(machine.conn.error, iwarp.ConnectionLost)
    assert words in str(machine.conn.error)
