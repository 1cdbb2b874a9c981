"""RFC 5044 section 7.1, RFC 6581 section 9."""

import pytest

import iwarp
from iwarp import rdmap
from iwarp.mpa import Offer
from tests import wire
from tests.rdmap.harness import Machine, Posted, initiator, responder
from tests.wire import C, M, R, S, block


@pytest.mark.rfc(5044, "4.4", "7.1.2")
@pytest.mark.rfc(6581, "6", "9.2")
def test_the_default_request_suits_real_peers():
    assert initiator(offer={}).request == wire.request(0x50, 2, bytes.fromhex("c010c010"))


@pytest.mark.rfc(5044, "3", "7.1.1")
@pytest.mark.rfc(6581, "10")
def test_revision_1_has_no_enhanced_block():
    machine = initiator(wire.reply(C, 1, b"hi"), offer={"revision": 1, "private_data": b"yo"})
    assert machine.request == wire.request(C, 1, b"yo")
    assert machine.conn.negotiated == iwarp.Negotiated(
        revision=1,
        crc=True,
        markers_in=False,
        markers_out=False,
        rtr=None,
        ird=16,
        ord=16,
        peer_ird=None,
        peer_ord=None,
        private_data=b"hi",
    )
    assert machine.run_until(100) == []


@pytest.mark.rfc(6581, "6", "9")
def test_the_enhanced_block_is_hidden_from_the_application():
    machine = responder(wire.request(0x50, 2, bytes.fromhex("80204001") + bytes(range(32))))
    assert machine.reply == wire.reply(0x50, 2, block(16, 16, "read"))
    assert machine.conn.negotiated.private_data == bytes(range(32))


@pytest.mark.rfc(6581, "6", "10")
@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        (wire.request(C, 1), wire.reply(C, 1)),
        (wire.request(C, 2), wire.reply(C, 2)),
        (wire.request(C | S | 0x08), wire.reply(C | S)),
    ],
    ids=["revision 1", "revision 2 without S", "reserved flag"],
)
def test_the_reply_takes_the_form_of_the_request(asked, answer):
    assert responder(asked, offer={"revision": 2}).reply == answer


@pytest.mark.rfc(5044, "4.4", "7.1.1")
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("theirs", [False, True])
def test_crc_is_on_if_either_side_asks(ours, theirs):
    for machine in (
        initiator(wire.reply(S | C * theirs), offer={"crc": ours, "rtr": None}),
        responder(wire.request(S | C * theirs), offer={"crc": ours}),
    ):
        assert machine.conn.negotiated.crc == (ours or theirs)
        machine.raw(wire.fpdu(wire.send(1, b"x"))[:-4] + b"junk")
        assert (machine.conn.error is not None) == (ours or theirs)


@pytest.mark.rfc(5044, "4.3", "7.1.1")
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("theirs", [False, True])
def test_each_direction_has_its_own_markers(ours, theirs):
    data = bytes(range(256)) * 5
    for machine in (
        initiator(wire.reply(C | S | M * theirs), offer={"markers": ours, "rtr": None}),
        responder(wire.request(C | S | M * theirs), offer={"markers": ours}),
    ):
        machine.raw(wire.fpdu(wire.send(1, data), position=0 if ours else None))
        assert [receive.data for receive in machine.events(rdmap.Receive)] == [data]
        machine.post(rdmap.Send(data))
        assert machine.output() == wire.fpdu(wire.send(1, data), position=0 if theirs else None)


@pytest.mark.rfc(6581, "9.1")
@pytest.mark.parametrize(
    ("theirs", "ours", "answer", "kept"),
    [
        ((4, 8), (16, 16), (16, 4), (16, 4)),
        ((100, 100), (2, 3), (2, 3), (2, 3)),
        ((0, 0), (16, 16), (16, 0), (16, 0)),
        ((0x3FFF, 5), (7, 9), (7, 0x3FFF), (7, 9)),
        ((5, 0x3FFF), (7, 9), (0x3FFF, 5), (7, 5)),
    ],
)
def test_the_responders_depths(theirs, ours, answer, kept):
    machine = responder(wire.request(data=block(*theirs)), offer={"ird": ours[0], "ord": ours[1]})
    negotiated = machine.conn.negotiated
    assert machine.reply == wire.reply(data=block(*answer))
    assert (negotiated.ird, negotiated.ord) == kept
    assert (negotiated.peer_ird, negotiated.peer_ord) == theirs


@pytest.mark.rfc(6581, "9.1")
@pytest.mark.parametrize(
    ("ours", "theirs", "kept"),
    [
        ((8, 8), (4, 8), (8, 4)),
        ((8, 8), (100, 0), (8, 8)),
        ((8, 8), (0, 0), (8, 0)),
        ((8, 9), (0x3FFF, 0x3FFF), (8, 9)),
        ((0x3FFF, 0x3FFF), (128, 128), (0x3FFF, 128)),
    ],
)
def test_the_initiators_depths(ours, theirs, kept):
    offer = {"ird": ours[0], "ord": ours[1], "rtr": None}
    [established] = initiator(wire.reply(data=block(*theirs)), offer=offer).events()
    negotiated = established.negotiated
    assert (negotiated.ird, negotiated.ord) == kept
    assert (negotiated.peer_ird, negotiated.peer_ord) == theirs


@pytest.mark.rfc(6581, "8", "9.1")
def test_an_ord_beyond_our_ird_gets_2_0_6():
    machine = initiator(wire.reply(data=block(16, 9)), offer={"ird": 8, "rtr": None})
    assert machine.terminate().payload.hex() == "20060000"
    assert "ORD 9, and our IRD is 8" in str(machine.conn.error)


@pytest.mark.rfc(6581, "8", "9.2")
@pytest.mark.parametrize(
    ("ours", "theirs"), [("write,read", "send"), ("write", None), (None, "read")]
)
def test_no_common_rtr_gets_2_0_7(ours, theirs):
    machine = initiator(wire.reply(data=block(rtr=theirs)), offer={"rtr": ours})
    assert machine.output() == wire.fpdu(wire.terminate("20070000"))
    assert [type(event) for event in machine.events()] == [rdmap.Ended]


@pytest.mark.rfc(6581, "9.2")
@pytest.mark.parametrize(
    ("theirs", "ours", "answer"),
    [
        (block(rtr="send write read"), {}, block(rtr="read")),
        (block(rtr="send write"), {}, block(rtr="write")),
        (block(rtr="send"), {}, block(rtr="send")),
        (block(rtr="write read"), {"rtr": "send,write"}, block(rtr="write")),
        (block(rtr="read"), {"rtr": ["send"]}, block(rtr="send")),
        (block(rtr=""), {}, block(rtr="read")),
        (block(rtr="write"), {"rtr": None}, block(rtr="write")),
        (block(rtr=None), {}, block(rtr=None)),
        (block(rtr="write read"), {"ird": 0}, block(0, 16, "write")),
        (block(0, 0, "read"), {"ird": 0}, block(1, 0, "read")),
    ],
)
def test_a_responder_copies_a_and_flags_exactly_one_rtr(theirs, ours, answer):
    assert responder(wire.request(data=theirs), offer=ours).reply == wire.reply(data=answer)


@pytest.mark.rfc(6581, "5", "9.2")
@pytest.mark.parametrize(("kind", "opcode"), [("send", 3), ("write", 0), ("read", 1)])
def test_the_initiators_rtr_comes_first_and_is_hidden(kind, opcode):
    machine = initiator(wire.reply(data=block(rtr=kind)), offer={})
    send = machine.post(rdmap.Send(b"x"))
    rtr, first = machine.segments()
    assert (rtr.opcode, rtr.last, first.msn) == (opcode, True, 2 if kind == "send" else 1)
    if kind == "read":
        sink_stag, _, length, source_stag, _ = rtr.read
        assert (rtr.msn, length, bool(sink_stag), bool(source_stag)) == (1, 0, True, True)
        machine.feed(rtr.response())
    else:
        assert (rtr.payload, bool(rtr.stag)) == (b"", kind == "write")
    assert machine.events() == [rdmap.Established(machine.conn.negotiated), send]


@pytest.mark.rfc(6581, "9.2")
@pytest.mark.parametrize(
    ("kind", "rtr", "msn"),
    [
        ("send", wire.send(1), 2),
        ("write", wire.write(0, 0), 1),
        ("read", wire.read_request(1, 0x1234, 0, 0), 1),
    ],
)
def test_the_responder_waits_for_the_rtr_and_hides_it(kind, rtr, msn):
    receive = rdmap.Receive(into=bytearray(1))
    machine = responder(wire.request(data=block(rtr=kind)), receives=Posted([receive]))
    machine.events()
    machine.conn.post(rdmap.Send(b"early"), report=False)
    assert (machine.output(), machine.events()) == (b"", [])
    machine.feed(rtr, wire.send(msn, b"x"))
    assert machine.events() == [rdmap.Established(machine.conn.negotiated), receive]
    assert sorted(segment.payload for segment in machine.segments())[-1] == b"early"


@pytest.mark.rfc(6581, "5")
@pytest.mark.rfc(5040, "4.8")
@pytest.mark.parametrize(
    ("kind", "first"),
    [
        ("write", wire.send(1)),
        ("send", wire.send(1, b"data")),
        ("read", wire.write(1, 0)),
        ("read", wire.read_request(1, 1, 0, 4)),
    ],
)
def test_another_first_fpdu_than_the_rtr_gets_2_0_7(kind, first):
    machine = responder(wire.request(data=block(rtr=kind)))
    machine.feed(first)
    assert machine.terminate().payload.hex() == "20070000"


@pytest.mark.rfc(6581, "8", "9.3")
def test_an_rtr_that_never_comes_gets_2_0_5():
    machine = responder(wire.request(data=block(rtr="write")), accept={"timeout": 3})
    [(when, segment)] = machine.run_until(10)
    assert (when, segment.code) == (3, (2, 0, 5))
    assert isinstance(machine.conn.error, TimeoutError)


@pytest.mark.rfc(6581, "9.3")
@pytest.mark.rfc(5040, "7.1")
@pytest.mark.parametrize(("rtr", "code"), [("write", (2, 0, 5)), (None, (0, 0, 0))])
def test_a_fault_of_our_own_is_announced(rtr, code):
    machine = initiator(wire.reply(data=block(rtr=rtr)), offer={"rtr": rtr})
    machine.fail(iwarp.ConnectionLost("out of memory"))
    assert [segment.code for segment in machine.segments()] == [code]


@pytest.mark.rfc(5044, "7.1.2")
def test_a_responder_holds_its_fpdus_until_it_gets_one():
    """RFC 5044 section 7.1.2, rule 4"""
    machine = responder()
    machine.post(rdmap.Send(b"first"))
    assert (machine.run_until(1000), machine.output()) == ([], b"")
    machine.raw(wire.fpdu(wire.send(1))[:-1])
    assert machine.output() == b""
    machine.raw(wire.fpdu(wire.send(1))[-1:])
    assert [segment.payload for segment in machine.segments()] == [b"first"]


def test_send_first_holds_them_only_while_the_peer_reads_the_reply():
    """The tolerance `quiet-after-reply`"""
    machine = responder(accept={"send_first": True})
    machine.post(rdmap.Send(b"first"))
    assert machine.output() == b""
    assert [(when, each.payload) for when, each in machine.run_until(9)] == [(0.1, b"first")]


@pytest.mark.rfc(5044, "7.1")
def test_octets_behind_a_startup_frame_are_kept():
    fpdus = wire.stream([wire.send(1, b"one"), wire.send(2, b"two")])
    for machine in (initiator(wire.reply() + fpdus[:-5]), responder(wire.request() + fpdus[:-5])):
        machine.raw(fpdus[-5:])
        assert [receive.data for receive in machine.events(rdmap.Receive)] == [b"one", b"two"]


@pytest.mark.rfc(5044, "7.1.2")
@pytest.mark.rfc(6581, "9.1")
def test_a_rejection_carries_the_peers_flags_depths_and_data():
    machine = initiator(wire.reply(M | R | S, 2, block(3, 99) + b"busy\x1b"))
    error = machine.conn.error
    assert isinstance(error, iwarp.Rejected)
    assert (error.revision, error.crc, error.markers) == (2, False, True)
    assert (error.ird, error.ord, error.private_data) == (3, 99, b"busy\x1b")
    assert str(error).isprintable()
    assert machine.output() == b""


@pytest.mark.parametrize(
    ("crc", "flags", "hint"), [(True, 0, True), (True, C, False), (False, 0, False)]
)
def test_a_bare_rejection_that_drops_our_crc_flag_says_so(crc, flags, hint):
    error = initiator(wire.reply(R | S | flags), offer={"crc": crc}).conn.error
    assert isinstance(error, iwarp.Rejected)
    assert ("CRC" in str(error)) == hint


@pytest.mark.rfc(5044, "7.1.2")
@pytest.mark.rfc(6581, "9.1")
def test_rejecting():
    machine = Machine()
    machine.raw(wire.request(data=block(1, 1)))
    [requested] = machine.events()
    assert requested.request.enhanced.ird == 1
    machine.conn.reject(Offer(ord=40, private_data=b"why"))
    assert machine.output() == wire.reply(C | R | S, 2, block(16, 40) + b"why")
    assert machine.conn.finished_sending


@pytest.mark.rfc(5044, "7.1.1")
@pytest.mark.parametrize(("revision", "reply"), [(2, wire.reply(C, 1)), (1, wire.reply())])
def test_a_reply_of_a_revision_that_was_ruled_out(revision, reply):
    error = initiator(reply, offer={"revision": revision}).conn.error
    assert isinstance(error, iwarp.ProtocolError)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"revision": 3}, ValueError),
        ({"ird": 0x4000}, ValueError),
        ({"ord": -1}, ValueError),
        ({"ord": "4"}, TypeError),
        ({"rtr": "atomic"}, ValueError),
        ({"private_data": "text"}, TypeError),
    ],
)
def test_an_offer_that_cannot_be_made(options, error):
    with pytest.raises(error):
        Offer(**options)


def test_the_refusal_of_siws_write_rtr_goes_in_pieces():
    """The tolerance `slow-refusal`"""
    machine, pieces = initiator(wire.reply(data=block(rtr="write")), offer={"rtr": "send"}), {}
    while (deadline := machine.conn.deadline) is not None:
        assert (machine.output(), machine.conn.finished_sending) == (b"", False)
        machine.conn.tick(deadline)
        pieces[deadline] = machine.output()
    assert {when: len(piece) for when, piece in pieces.items()} == {
        0: 4,
        0.01: 4,
        0.05: 4,
        0.15: 4,
        0.3: 12,
    }
    assert b"".join(pieces.values()) == wire.fpdu(wire.terminate("20070000"))
    assert machine.conn.finished_sending
