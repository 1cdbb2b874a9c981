"""RFC 5044 section 7 and RFC 6581, where tests/rdmap/test_negotiation.py leaves off."""

import pytest

import iwarp
from iwarp import RemoteBuffer, rdmap
from iwarp.mpa import Offer
from tests import wire
from tests.rdmap.harness import Machine, initiator, responder
from tests.wire import C, R, S, block


def requested(request):
    machine = Machine()
    machine.raw(request)
    return machine


@pytest.mark.rfc(5044, "7.1.1", "7.1.2", "8")
@pytest.mark.parametrize("at", range(16))
def test_every_octet_of_a_key_is_checked(at):
    def spoiled(frame):
        return frame[:at] + bytes([frame[at] ^ 0x20]) + frame[at + 1 :]

    for machine in (requested(spoiled(wire.request())), initiator(spoiled(wire.reply()))):
        assert isinstance(machine.conn.error, iwarp.ProtocolError)
        assert (machine.output(), machine.conn.finished_sending) == (b"", True)


@pytest.mark.rfc(5044, "7.1.1")
@pytest.mark.rfc(6581, "6", "9")
@pytest.mark.parametrize("size", [0, 1, 508, 512])
def test_private_data_of_each_legal_size(size):
    data = bytes(n % 251 for n in range(size))
    for flags, revision, lead in [(C, 1, b""), *[(C | S, 2, block())] * (size <= 508)]:
        request, reply = (make(flags, revision, lead + data) for make in (wire.request, wire.reply))
        offer = {"revision": revision, "rtr": None, "private_data": data}
        first, second = initiator(reply, offer=offer), responder(request, offer=offer)
        assert (first.request, second.reply) == (request, reply)
        assert {each.conn.negotiated.private_data for each in (first, second)} == {data}


@pytest.mark.rfc(5044, "7.1.1", "7.1.2")
def test_private_data_that_falls_short_of_its_length():
    for machine in (requested(wire.request()[:-1]), initiator(wire.reply()[:-1])):
        machine.conn.receive_eof()
        assert isinstance(machine.conn.error, iwarp.ConnectionLost)
        assert (machine.output(), machine.conn.negotiated) == (b"", None)


@pytest.mark.rfc(5044, "7.1.1")
def test_a_replys_reserved_flags_are_ignored():
    assert initiator(wire.reply(C | S | 0x0F)).conn.negotiated == initiator().conn.negotiated


@pytest.mark.rfc(5044, "7.1.2")
def test_a_reply_that_trickles_gains_no_time():
    machine = Machine()
    machine.conn.initiate(Offer(), 0, timeout=10)
    for machine.now, octet in enumerate(wire.reply()[:10]):
        machine.raw(bytes([octet]))
    machine.conn.tick(10)
    assert isinstance(machine.conn.error, iwarp.Timeout)


@pytest.mark.rfc(6581, "9", "9.2")
@pytest.mark.parametrize("kinds", [None, "send", "write", "read", "send,read", "send,write,read"])
def test_a_request_flags_just_the_kinds_that_we_offer(kinds):
    machine = initiator(offer={"rtr": kinds, "ird": 0x2ABC, "ord": 0x1DEF})
    assert machine.request == wire.request(data=block(0x2ABC, 0x1DEF, kinds))


@pytest.mark.rfc(6581, "9.2")
def test_rtr_flags_without_a_have_no_effect():
    flagged = bytes.fromhex("4010c010")
    first, second = initiator(wire.reply(data=flagged)), responder(wire.request(data=flagged))
    assert (first.output(), first.conn.error, second.reply) == (b"", None, wire.reply())
    second.feed(wire.send(1, b"no RTR"))
    assert [receive.data for receive in second.events(rdmap.Receive)] == [b"no RTR"]


@pytest.mark.rfc(6581, "9.2")
@pytest.mark.parametrize(
    ("ours", "opcode"),
    [("send,write,read", wire.READ_REQUEST), ("send,write", wire.WRITE), ("send", wire.SEND)],
)
def test_one_rtr_answers_a_reply_that_flags_several(ours, opcode):
    machine = initiator(wire.reply(data=block(rtr="send write read")), offer={"rtr": ours})
    assert [segment.opcode for segment in machine.segments()] == [opcode]


@pytest.mark.rfc(6581, "9.2")
@pytest.mark.rfc(5040, "6.1")
def test_a_read_rtr_is_the_only_read_that_an_ord_of_0_allows():
    machine = initiator(wire.reply(data=block(0, 0, "read")), offer={})
    assert [segment.read[2] for segment in machine.segments()] == [0]
    with pytest.raises(ValueError, match="ORD is 0"):
        machine.post(rdmap.Read(RemoteBuffer(1, 0, 1)))


@pytest.mark.rfc(6581, "9.1")
def test_the_negotiated_ord_is_the_one_kept_on_the_wire():
    first = initiator(wire.reply(data=block(2, 0)) + wire.fpdu(wire.write(1, 0)))
    second = responder(wire.request(data=block(2, 0)) + wire.fpdu(wire.write(1, 0)))
    for machine in (first, second):
        for _ in range(5):
            machine.post(rdmap.Read(RemoteBuffer(1, 0, 1)))
        assert len(machine.segments()) == 2


@pytest.mark.rfc(6581, "5")
@pytest.mark.parametrize(("kind", "opcode"), [("send", 3), ("write", 0), ("read", 1)])
def test_no_response_goes_ahead_of_the_rtr(kind, opcode):
    hasty = wire.reply(data=block(rtr=kind)) + wire.fpdu(wire.read_request(1, 1, 0, 0))
    machine = initiator(hasty, offer={})
    assert [segment.opcode for segment in machine.segments()] == [opcode, wire.READ_RESPONSE]


@pytest.mark.rfc(6581, "9.1")
@pytest.mark.parametrize(
    ("theirs", "answer"), [((0x3FFF, 5), (7, 0x3FFF)), ((5, 0x3FFF), (0x3FFF, 9))]
)
def test_a_rejection_too_leaves_0x3fff_to_the_applications(theirs, answer):
    machine = requested(wire.request(data=block(*theirs)))
    machine.conn.reject(Offer(ird=7, ord=9))
    assert machine.output() == wire.reply(C | R | S, 2, block(*answer))


@pytest.mark.rfc(6581, "9.1")
def test_a_read_rtr_does_not_raise_an_ird_that_is_left_to_the_applications():
    machine = responder(wire.request(data=block(4, 0x3FFF, "read")), offer={"ird": 0})
    machine.feed(wire.read_request(1, 1, 0, 0))
    assert [segment.opcode for segment in machine.segments()] == [wire.READ_RESPONSE]
    assert machine.conn.negotiated.ird == 0


@pytest.mark.rfc(6581, "10")
def test_a_responder_of_revision_1_gives_no_enhanced_reply():
    machine = requested(wire.request())
    for answer in (lambda offer: machine.conn.accept(offer, 0), machine.conn.reject):
        with pytest.raises(ValueError, match="revision 2 reply"):
            answer(Offer(revision=1))
    assert machine.output() == b""


@pytest.mark.rfc(6581, "9.3")
@pytest.mark.rfc(5040, "7.1")
def test_set_up_has_its_own_code_only_until_the_rtr_has_gone():
    waiting = responder(wire.request(data=block(rtr="write")))
    done = initiator(wire.reply(data=block(rtr="write")), offer={})
    done.output()
    for machine, control in ((waiting, "20050000"), (done, "00000000")):
        machine.fail(iwarp.ConnectionLost("out of memory"))
        assert machine.output() == wire.fpdu(wire.terminate(control))
