"""Closing, the peer's Terminates, and an initiator's care for its first FPDUs."""

from functools import partial

import pytest

import iwarp
from iwarp import RemoteBuffer, rdmap
from iwarp.mpa import Offer
from tests import wire
from tests.rdmap.harness import Machine, established, initiator, responder

QUOTED_SEND = bytes.fromhex("002a") + wire.send(1)
QUOTED_WRITE = bytes.fromhex("0012") + wire.write(0xBAD, 64)
QUOTED_READ = bytes.fromhex("002e") + wire.read_request(1, 0xBAD, 64, 9)


def terminated(control, quoted=b"", *, sent=True, heard=True):
    machine = initiator()
    if sent:
        machine.post(rdmap.Send(b"x"))
        machine.output()
    machine.feed(*[wire.write(1, 0)] * heard, wire.terminate(control, quoted))
    assert machine.output() == b""  # a Terminate is not answered
    error = machine.conn.error
    assert error.sender == "peer"
    return error


@pytest.mark.rfc(5040, "4.8")
@pytest.mark.parametrize(
    ("rfc", "siw", "quoted", "code", "words"),
    [
        ("1202c000", "21020300", QUOTED_SEND, (1, 2, 2), "no receive was posted"),
        ("1203c000", "21030300", QUOTED_SEND, (1, 2, 3), "MSN out of range (1/2/3) in the Send"),
        ("1100c000", "11000300", QUOTED_WRITE, (1, 1, 0), "Write to STag 0x00000bad at 0x40"),
        ("0100e000", "10000700", QUOTED_READ, (0, 1, 0), "Read of 9 octets from STag 0x00000bad"),
        ("0109c000", "10090700", QUOTED_SEND, (0, 1, 9), "cannot be invalidated"),
        ("0207c000", "20070300", QUOTED_READ[:20], (0, 2, 7), "catastrophic"),
        ("20020000", "02020000", b"", (2, 0, 2), "CRC error"),
        ("12060000", "21060000", b"", (1, 2, 6), "invalid DDP version"),
    ],
)
def test_both_layouts_give_the_true_meaning(rfc, siw, quoted, code, words):
    """The tolerance `swapped-terminate`"""
    for control in (rfc, siw):
        error = terminated(control, quoted)
        assert (error.layer, error.etype, error.code, error.alternative) == (*code, None)
        assert words in str(error)
        assert ("swapped" in str(error)) == (control == siw)


@pytest.mark.parametrize(
    ("control", "sent", "heard", "code", "alternative"),
    [
        ("20060000", True, False, (2, 0, 6), (0, 2, 6)),
        ("02060000", True, False, (0, 2, 6), (2, 0, 6)),
        ("20060000", True, True, (0, 2, 6), (2, 0, 6)),
        ("02060000", True, True, (0, 2, 6), None),
        ("20070000", False, False, (2, 0, 7), None),
        ("02070000", False, False, (2, 0, 7), None),
        ("01000000", True, True, (0, 1, 0), (1, 0, 0)),
    ],
)
def test_a_terminate_with_no_flags_may_be_ambiguous(control, sent, heard, code, alternative):
    error = terminated(control, sent=sent, heard=heard)
    assert ((error.layer, error.etype, error.code), error.alternative) == (code, alternative)
    assert ("ambiguous" in str(error)) == bool(alternative)


@pytest.mark.rfc(5040, "5.4")
@pytest.mark.parametrize(
    ("control", "quoted", "words"),
    [
        ("7f330000", b"", "unknown error (7/15/51)"),
        ("00420000", bytes(48), "local catastrophic"),
        ("1100e000", QUOTED_WRITE[:9], "invalid STag"),
    ],
)
def test_odd_terminates_are_still_reported(control, quoted, words):
    assert words in str(terminated(control, quoted))


@pytest.mark.rfc(5040, "5.4")
def test_a_terminate_with_no_reason():
    machine = established()
    machine.feed(wire.terminate("11"))
    assert isinstance(machine.conn.error, iwarp.ConnectionLost)


@pytest.mark.parametrize(("first", "code", "sender"), [(True, 7, "peer"), (False, 2, "local")])
def test_a_terminate_during_set_up_may_lack_its_crc(first, code, sender):
    """The tolerance `unsummed-terminate`"""
    machine = responder() if first else established()
    machine.raw(wire.fpdu(wire.terminate("02070000"), crc=False))
    error = machine.conn.error
    assert (error.layer, error.etype, error.code, error.sender) == (2, 0, code, sender)


def test_wake_ups_back_off_and_stop():
    """The tolerance `wake-up-write`"""
    machine = initiator()
    machine.post(rdmap.Send(b"x"))
    assert len(machine.segments()) == 1  # it is not delayed
    wake_ups = machine.run_until(1000)
    assert [when for when, _ in wake_ups] == [0.002 * 2**n for n in range(12)]
    assert all(segment.is_wake_up and segment.stag for _, segment in wake_ups)


def test_wake_ups_end_with_the_responders_first_fpdu():
    machine = initiator(wire.reply(data=wire.block(rtr="write")), offer={})
    assert (len(machine.segments()), len(machine.run_until(0.005))) == (1, 2)
    machine.feed(wire.send(1))
    assert machine.conn.deadline is None


def test_a_wake_up_never_splits_a_message():
    machine = initiator(wire.reply(data=wire.block(0, 0)))
    machine.post(rdmap.Send(bytes(300_000)))
    assert machine.conn.data_to_send()
    machine.conn.tick(0.002)
    assert not any(segment.is_wake_up for segment in machine.segments())


def after_a_retry(**offer):
    machine = Machine()
    for may_retry in (True, False):
        machine.conn.initiate(Offer(**offer), 0.0, may_retry=True)
        machine.output()
        if may_retry:
            machine.conn.receive_eof(reset=True)
    machine.raw(wire.reply(wire.C, 1))
    assert machine.conn.negotiated.fell_back
    return machine


def test_after_a_fallback_a_silent_initiator_still_lets_the_responder_speak():
    """The tolerance `stand-in-rtr`"""
    assert after_a_retry().run_until(0.1)[0][0] == 0.064
    assert [when for when, _ in after_a_retry(markers=True).run_until(9)] == [0.05]
    assert after_a_retry(rtr=None).run_until(9) == []


@pytest.mark.parametrize(
    ("reply", "offer"),
    [
        (wire.reply(wire.C, 1), {}),
        (wire.reply(wire.C | wire.M, 1), {"revision": 1}),
        (wire.reply(wire.C, 1), {"revision": 1, "markers": True}),
        (wire.reply(data=wire.block(rtr="send")), {}),
    ],
    ids=["another revision", "it asks for markers", "it sends markers", "Send RTR"],
)
@pytest.mark.parametrize("speaks", [False, True])
def test_a_responder_that_cannot_be_siw_gets_only_what_was_asked_for(reply, offer, speaks):
    machine = initiator(reply, offer=offer)
    if speaks:
        machine.post(rdmap.Send(bytes(20_000)))
    machine.output()
    assert machine.run_until(9) == []
    machine.conn.close()
    assert (machine.output(), machine.conn.finished_sending) == (b"", True)
    sent = machine.conn.counters.messages_sent
    assert (sent["write"], sent["read_request"]) == (0, 0)


def closing(reply=None, **offer):
    machine = initiator(reply, offer={"rtr": None, **offer})
    machine.post(rdmap.Send(b"x"))
    machine.conn.close()
    return machine


def test_an_unanswered_initiator_closes_with_a_read():
    """The tolerance `closing-read`"""
    machine = closing()
    _, read = machine.segments()
    assert (read.read[2], machine.conn.finished_sending) == (0, False)
    assert len(machine.run_until(0.002)) == 1  # the Read may need a wake-up Write too
    machine.feed(read.response())
    assert machine.conn.finished_sending


def test_with_ord_0_it_sends_wake_up_writes_for_a_while_instead():
    machine = closing(wire.reply(data=wire.block(0, 0)))
    assert len(machine.segments()) == 1
    assert (len(machine.run_until(0.2)), machine.conn.finished_sending) == (7, False)
    assert (len(machine.run_until(9)), machine.conn.finished_sending) == (1, True)


def test_a_revision_1_peer_may_refuse_the_closing_read():
    machine = closing(wire.reply(wire.C, 1), revision=1)
    _, read = machine.segments()
    machine.feed(wire.terminate("20070300", bytes(2) + read.ulpdu[:18]))
    assert isinstance(machine.conn.error, iwarp.Closed)


def test_but_a_refused_send_is_not_taken_for_that():
    machine = closing()
    machine.segments()
    machine.feed(wire.terminate("1202c000", QUOTED_SEND))
    assert isinstance(machine.conn.error, iwarp.Terminated)


def test_an_initiator_that_sent_nothing_closes_at_once():
    machine = initiator()
    machine.conn.close()
    assert (machine.output(), machine.conn.finished_sending) == (b"", True)


@pytest.mark.rfc(5041, "6.2.1")
def test_a_close_finishes_all_work_first():
    machine = established()
    work = [machine.post(rdmap.Read(RemoteBuffer(1, 0, 1))), machine.post(rdmap.Send(b"x"))]
    machine.conn.close()
    late = machine.post(rdmap.Send(b"late"))
    read, _ = machine.segments()
    assert not machine.conn.finished_sending
    machine.feed(read.response(b"y"))
    assert machine.conn.finished_sending
    machine.conn.receive_eof()
    assert machine.events() == [*work, late, rdmap.Ended(late.error)]
    assert [each.error for each in work] == [None, None]


@pytest.mark.rfc(5041, "6.2.1")
def test_responses_still_go_after_the_peers_fin():
    machine = established()
    stag = machine.conn.register(b"data", remote_read=True).stag
    machine.feed(wire.read_request(1, stag, 0, 4))
    machine.conn.receive_eof()
    assert [segment.payload for segment in machine.segments()] == [b"data"]
    assert isinstance(machine.events(rdmap.Ended)[0].error, iwarp.Closed)


@pytest.mark.rfc(5044, "8")
@pytest.mark.rfc(5041, "6.2.2")
@pytest.mark.parametrize(
    "unfinished",
    [
        lambda read: wire.fpdu(wire.send(1, b"data"))[:-1],
        lambda read: b"\0",
        lambda read: wire.fpdu(wire.send(1, b"data", last=False)),
        lambda read: wire.fpdu(wire.write(1, 0, last=False)),
        lambda read: wire.fpdu(wire.tagged(2, *read.read[:2], b"x", last=False)),
    ],
)
def test_the_end_of_the_stream_inside_a_message_is_an_error(unfinished):
    machine = established()
    machine.post(rdmap.Read(RemoteBuffer(1, 0, 2)))
    machine.raw(unfinished(machine.segments()[0]))
    machine.conn.receive_eof()
    assert "middle of a message" in str(machine.conn.error)
    assert all(event.error is machine.conn.error for event in machine.events())


@pytest.mark.rfc(6581, "10")
def test_fallback_is_offered_once():
    machine = Machine()
    machine.conn.initiate(Offer(private_data=b"x"), 0, may_retry=True)
    machine.output()
    machine.conn.receive_eof(reset=True)
    assert [type(event) for event in machine.events()] == [rdmap.FallBack]
    machine.conn.initiate(Offer(private_data=b"x"), 0, may_retry=True)
    assert machine.output() == wire.request(wire.C, 1, b"x")
    machine.conn.receive_eof()
    assert "revision 2 and then to revision 1" in str(machine.conn.error)


@pytest.mark.parametrize("answered", [True, False])
def test_a_large_first_message_waits_until_the_responder_is_reading(answered):
    """The tolerance `first-flight`"""
    machine = initiator()
    machine.post(rdmap.Send(bytes(1000)))
    large = machine.post(rdmap.Send(bytes(20_000)))
    small, probe = machine.segments()
    assert (small.msn, probe.read[2]) == (1, 0)
    assert all(segment.is_wake_up for _, segment in machine.run_until(2))
    if answered:
        machine.feed(probe.response())
        machine.output()
    else:
        machine.run_until(2.1)
    assert large.done


def test_a_reset_ends_an_established_connection():
    machine = established()
    machine.conn.receive_eof(reset=True)
    assert str(machine.conn.error) == "the peer reset the connection"
    machine.conn.abort(iwarp.Closed("too late"))
    assert machine.events() == [rdmap.Ended(machine.conn.error)]
    assert type(machine.conn.error) is iwarp.ConnectionLost


def test_a_close_during_set_up_is_final():
    machine = Machine()
    machine.conn.initiate(Offer(), 0.0)
    machine.conn.close()
    ended = machine.events()
    for reset in False, True:
        machine.raw(wire.reply())
        machine.conn.receive_eof(reset=reset)
        machine.conn.close()
    reported, silent = machine.post(rdmap.Send(b"")), rdmap.Send(b"")
    machine.conn.post(silent, report=False)
    assert ended == [rdmap.Ended(machine.conn.error)]
    assert machine.events() == [reported]
    assert reported.error is silent.error is machine.conn.error
    assert (machine.output(), machine.conn.counters.fpdus_received) == (b"", 0)


@pytest.mark.parametrize("accepts", [True, False])
def test_a_large_reply_must_be_asked_for(accepts):
    machine, offer = Machine(), Offer(private_data=bytes(300))
    machine.raw(wire.request())
    answer = partial(machine.conn.accept, now=0.0) if accepts else machine.conn.reject
    with pytest.raises(ValueError, match="large_reply=True"):
        answer(offer)
    answer(offer, large_reply=True)
    assert machine.output().endswith(bytes(300))
