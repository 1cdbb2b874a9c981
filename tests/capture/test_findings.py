"""Each rule, broken by the tests' own model of the wire. The first FPDU is in packet 6."""

import struct

import pytest

from iwarp.capture._rdmap.conversation import MAX_REPORTS
from tests import wire
from tests.capture.packets import ACK, FIN, RST, SERVER, Result, Talk, pcap, response, send, write
from tests.wire import C, M, R, S, block

READ = wire.read_request


def talk(ours=None, theirs=None):
    return Talk().start(wire.request(data=ours), wire.reply(data=theirs))


def p2p(kinds):
    return talk(block(rtr="send write read"), block(rtr=kinds))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def marked(crc=C):
    return Talk().start(wire.request(crc, 1), wire.reply(M, 1))


def atomic_response(identifier, msn=1):
    return wire.untagged(wire.ATOMIC_RESPONSE, 3, msn, struct.pack(">IQ", identifier, 9))


def invalidated():
    return talk().send(0, wire.send(1, opcode=wire.SEND_INV, stag=0xABCDEF01))


LONG = wire.fpdu(wire.send(1, bytes(900)), crc=False, position=0)
CASES = [
    # rule, the sender and packet that it blames, words of its text, the connection
    (
        "bad-crc",
        "initiator",
        6,
        "seems not to send",
        talk().raw(0, wire.fpdu(wire.send(1), crc=False)),
    ),
    ("bad-marker", "initiator", 6, "0x01ec, not 0x01fc", marked(0).raw(0, flipped(LONG, 515))),
    ("bad-marker", "initiator", 6, "no markers, though", marked().raw(0, wire.fpdu(wire.send(1)))),
    (
        "bad-marker",
        "initiator",
        6,
        "were not asked",
        talk().raw(0, wire.fpdu(wire.send(1), position=0)),
    ),
    ("bad-ddp-header", "initiator", 6, "DDP version 2", talk().send(0, wire.send(1, ddp=2))),
    ("bad-ddp-header", "initiator", 6, "too short", talk().send(0, b"\x41\x43\0\0")),
    ("bad-rdmap-header", "initiator", 6, "reserved", talk().send(0, wire.send(1, opcode=13))),
    (
        "bad-rdmap-header",
        "initiator",
        6,
        "on queue 1",
        talk().send(0, wire.untagged(wire.SEND, 1, 1)),
    ),
    ("bad-rdmap-header", "initiator", 6, "29 octets", talk().send(0, READ(1, 1, 0, 0) + b"?")),
    (
        "wrong-msn",
        "initiator",
        6,
        "MSN 0, and 1 is due",
        talk().send(0, wire.send(0), wire.send(1)),
    ),
    (
        "wrong-msn",
        "initiator",
        6,
        "MSN 3, and 2",
        talk().send(0, wire.send(1), wire.send(3), wire.send(4)),
    ),
    ("wrong-msn", "initiator", 6, "MSN 1, and 2", talk().send(0, wire.send(1), wire.send(1))),
    (
        "wrong-msn",
        "initiator",
        6,
        "MSN 3, and 2",
        talk().send(0, wire.send(1), READ(1, 1, 0, 0), READ(2, 1, 0, 0), wire.send(3)),
    ),
    (
        "shared-msn",
        "initiator",
        6,
        "one sequence",
        talk().send(0, wire.send(1), READ(2, 1, 0, 0), wire.send(3)),
    ),
    ("wrong-offset", "initiator", 6, "MO 4, and 0", talk().send(0, wire.send(1, b"a", mo=4))),
    (
        "wrong-offset",
        "initiator",
        7,
        "MO 2000, and 1000",
        talk().send(0, send(1, bytes(3000))[0]).send(0, send(1, bytes(3000))[2]),
    ),
    (
        "wrong-offset",
        "initiator",
        6,
        "0x3e8 is due",
        talk().send(0, *write(7, 0, bytes(3000))[::2]),
    ),
    (
        "ird-exceeded",
        "initiator",
        8,
        "3 Reads",
        talk(None, block(2, 2))
        .send(0, READ(1, 1, 0, 8))
        .send(0, READ(2, 1, 0, 8))
        .send(0, READ(3, 1, 0, 8), READ(4, 1, 0, 8)),
    ),
    (
        "ird-exceeded",
        "initiator",
        6,
        "power of two",
        talk(None, block(3, 2)).send(0, *(READ(n, 1, 0, 8) for n in range(1, 5))),
    ),
    (
        "ird-exceeded",
        "responder",
        7,
        "initiator's IRD is 0",
        talk(block(0, 0), block(0, 0))
        .send(0, wire.send(1))
        .send(1, wire.atomic_request(1, 0, 1, 0, 1)),
    ),
    (
        "wrong-response",
        "responder",
        7,
        "nobody asked",
        talk().send(0, wire.send(1)).send(1, *response(b"a")),
    ),
    (
        "wrong-response",
        "responder",
        7,
        "packet 6 wants 8",
        talk().send(0, READ(1, 1, 0, 8)).send(1, *response(b"a")),
    ),
    (
        "wrong-atomic-response",
        "responder",
        7,
        "identifier 701",
        talk().send(0, wire.atomic_request(1, 0, 1, 0, 1)).send(1, atomic_response(5)),
    ),
    (
        "wrong-atomic-response",
        "responder",
        7,
        "in answer to the Read",
        talk().send(0, READ(1, 1, 0, 8)).send(1, atomic_response(5)),
    ),
    ("no-response", "responder", 7, "packet 6", talk().send(0, READ(1, 1, 0, 8)).close(1)),
    ("bad-atomic", "initiator", 6, "aligned", talk().send(0, wire.atomic_request(1, 0, 1, 4, 1))),
    ("bad-atomic", "initiator", 6, "reserved", talk().send(0, wire.atomic_request(1, 1, 1, 0, 1))),
    (
        "bad-immediate",
        "initiator",
        6,
        "3 octets",
        talk().send(0, wire.send(1, b"abc", wire.IMMEDIATE)),
    ),
    (
        "invalidated-stag",
        "initiator",
        7,
        "in packet 6",
        invalidated().send(0, wire.write(0xABCDEF01, 0, b"a")),
    ),
    (
        "invalidated-stag",
        "initiator",
        8,
        "Read Request uses",
        invalidated().send(1, wire.write(1, 0)).send(0, READ(1, 0xABCDEF01, 0, 1)),
    ),
    (
        "missing-rtr",
        "initiator",
        6,
        "Send of 2 octets came first",
        p2p("send").send(0, wire.send(1, b"hi")),
    ),
    ("missing-rtr", "initiator", 6, "without sending", p2p("read").close()),
    ("wrong-rtr", "initiator", 6, "is an empty Write", p2p("read").send(0, wire.write(1, 0))),
    ("responder-first", "responder", 6, "before", talk().send(1, wire.send(1), wire.send(2))),
    (
        "early-fpdu",
        "initiator",
        6,
        "before this Reply",
        Talk().raw(0, wire.request()).send(0, wire.send(1)).raw(1, wire.reply()),
    ),
    (
        "unfinished",
        "initiator",
        7,
        "middle of an FPDU",
        talk().raw(0, wire.fpdu(wire.send(1))[:9]).close(),
    ),
    (
        "unfinished",
        "initiator",
        7,
        "middle of its Write",
        talk().send(0, wire.write(1, 0, b"a", last=False)).close(),
    ),
    ("bad-ord", "responder", 5, "ORD of 9", talk(block(4, 4), block(4, 9))),
    ("odd-depth", "responder", 5, "same IRD, not 16", talk(block(16, 0x3FFF))),
    ("bad-model", "responder", 5, "got client-server", talk(block(rtr="read"))),
    ("bad-model", "responder", 5, "got peer-to-peer", talk(None, block(rtr="read"))),
    ("no-common-rtr", "responder", 5, "takes Write", talk(block(rtr="send"), block(rtr="write"))),
    ("bad-revision", "responder", 5, "revision 2", Talk().start(wire.request(C, 1))),
    (
        "unenhanced-reply",
        "responder",
        5,
        "should have closed",
        Talk().start(None, wire.reply(C, 1)),
    ),
    (
        "rejected",
        "responder",
        5,
        r"saying b'no\x1b'",
        Talk().start(None, wire.reply(R, 1, b"no\x1b")),
    ),
    ("no-reply", "responder", 5, "only revision 1", Talk().raw(0, wire.request()).reset(1)),
    ("bad-startup", "initiator", 4, "revision 3", Talk().raw(0, wire.request(C, 3))),
    ("bad-startup", "initiator", 4, "600 octets", Talk().raw(0, wire.request(C, 1, bytes(600)))),
    ("bad-startup", "initiator", 4, "no enhanced block", Talk().raw(0, wire.request(S, 2, b""))),
    (
        "bad-startup",
        "responder",
        5,
        "HTTP",
        Talk().raw(0, wire.request()).raw(1, b"HTTP/1.1 400 Bad\r\n"),
    ),
    (
        "bad-startup",
        "responder",
        5,
        "both ends",
        Talk().raw(0, wire.request()).raw(1, wire.request()),
    ),
    (
        "erdma",
        "initiator",
        4,
        "cookie 01020304",
        Talk().raw(0, wire.request(0, 129) + bytes([1, 2, 3, 4, 0, 0, 0, 1])),
    ),
]


@pytest.mark.parametrize(
    ("rule", "sender", "packet", "words", "talk"),
    CASES,
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_one_fault_gives_one_finding(rule, sender, packet, words, talk):
    found = talk.read().finding
    assert (found.rule, found.sender, found.packet, found.connection) == (rule, sender, packet, 1)
    assert words in found.text
    assert found.section.startswith("RFC ")
    assert found.time == pytest.approx(packet / 1000)


@pytest.mark.parametrize(
    "talk",
    [
        p2p("send").send(0, wire.send(1), wire.write(1, 0), wire.send(2, b"a")).close(),
        p2p("write read").send(0, wire.write(0, 0)),
        talk(None, block(0, 0)).send(0, READ(1, 1, 0, 0)).close(1),
        talk(None, block(1, 1))
        .send(0, READ(1, 1, 0, 1))
        .send(1, *response(b"a"))
        .send(0, READ(2, 1, 0, 1)),
        talk(block(0x3FFF, 0x3FFF), block(0x3FFF, 0x3FFF)).send(0, READ(1, 1, 0, 1)),
        talk().raw(0, wire.fpdu(wire.send(1, b"a"), pad=b"\1\2\3")),
        talk().send(
            0, wire.send(1, b"a", last=False), wire.write(1, 0, b"b"), wire.send(1, b"c", mo=1)
        ),
        invalidated()
        .send(1, wire.send(1, b"use \x01\xef\xcd\xab"))
        .send(0, wire.write(0xABCDEF01, 0, b"a")),
        # A fixed STag that has been registered again need not be named.
        invalidated().send(1, wire.send(1, b"go")).send(0, wire.write(0xABCDEF01, 0, b"a")),
        invalidated().send(1, wire.send(1)).send(0, READ(1, 0xABCDEF01, 0, 1)),
        invalidated().send(1, wire.write(1, 0, b"go")).send(0, wire.write(0xABCDEF01, 0, b"a")),
        invalidated().send(1, wire.send(1, bytes(999))).send(0, wire.write(0xABCDEF01, 0, b"a")),
        invalidated().send(0, wire.write(0xABCDEF01, 0)).send(1, wire.write(0xABCDEF01, 0, b"a")),
        Talk()
        .start(wire.request(0, 1), wire.reply(0, 1))
        .raw(0, wire.fpdu(wire.send(1))[:-4] + b"junk"),
    ],
)
def test_what_is_allowed_gives_none(talk):
    result = talk.read()
    assert result.messages
    assert not result.findings


@pytest.mark.parametrize("at", range(0, 44, 3))
def test_a_damaged_fpdu_is_one_error_and_the_rest_is_read(at):
    fpdus = [wire.fpdu(wire.send(msn, bytes(20))) for msn in range(1, 200)]
    fpdus[1] = flipped(fpdus[1], at)
    result = talk().raw(0, b"".join(fpdus)).read()
    assert result.errors == ["bad-crc"]
    assert [each.msn for each in result.messages if not each.damaged] == [1, *range(3, 200)]


def test_a_bad_crc_names_both_values():
    good = wire.fpdu(wire.send(1, b"data"))
    text = talk().raw(0, good[:-4] + b"\1\0\0\0").read().finding.text
    assert "0x00000001" in text
    assert f"{wire.crc32c(good[:-4]):#010x}" in text


def test_a_bad_crc_is_found_without_the_handshake():
    fpdus = [wire.fpdu(wire.send(msn, bytes(20))) for msn in range(1, 4)]
    for bad in range(3):
        sent = talk()
        for index, fpdu in enumerate(fpdus):
            sent.raw(0, flipped(fpdu, 30) if index == bad else fpdu)
        result = Result(sent.segments[5:])
        assert [(each.rule, each.packet) for each in result.findings[1:]] == [("bad-crc", bad + 1)]


@pytest.mark.parametrize(
    ("control", "code", "swapped"),
    [("1100c000", (1, 1, 0), False), ("11000300", (1, 1, 0), True), ("21020300", (1, 2, 2), True)],
)
def test_a_terminate_is_explained(control, code, swapped):
    blamed = wire.write(0xDEAD, 64, b"abcd") if code[1] == 1 else wire.send(1, b"abcd")
    terminate = wire.terminate(control, b"\0\4" + blamed[:-4])
    result = talk().send(0, blamed).send(0, wire.write(1, 0)).send(1, terminate).close().read()
    message, finding = result.messages[-1], result.finding
    assert ((message.layer, message.etype, message.code), message.swapped) == (code, swapped)
    assert (finding.severity, finding.sender, finding.packet) == ("error", "responder", 8)
    assert "which the initiator sent in packet 6" in finding.text
    assert ("siw's layout" in finding.text) == swapped
    assert (result.connection.end, result.connection.ended_by) == ("terminated", "responder")


def test_siw_refuses_a_reply_with_no_crc():
    result = p2p("read").raw(0, wire.fpdu(wire.terminate("02070000"), crc=False)).read()
    assert result.rules == ["unsummed-terminate", "terminate"]
    assert "no matching RTR option (2/0/7)" in result.findings[1].text


def test_nothing_may_follow_a_terminate():
    result = talk().send(0, wire.terminate("00000000"), wire.send(1)).read()
    assert result.rules == ["terminate", "after-terminate"]


def test_a_flood_of_one_finding_is_counted():
    result = talk().send(0, *[wire.send(7)] * 500).read()
    assert result.rules == ["wrong-msn"] * MAX_REPORTS + ["repeated"]
    assert result.connection.findings == {"wrong-msn": 500}


def test_a_payload_that_imitates_fpdus_is_not_taken_for_them():
    imitation = flipped(wire.fpdu(wire.send(1, b"\x00\x20\xc1\x40" * 300)), 30)
    result = talk().raw(0, imitation).send(0, wire.send(2)).read()
    assert (result.ops, result.rules) == ({"send": 2}, ["bad-crc"])


@pytest.mark.parametrize("flags", [FIN | ACK, RST | ACK])
def test_an_initiator_that_gave_up_before_the_reply_owes_no_rtr(flags):
    late = Talk().raw(0, wire.request(data=block(rtr="write"))).raw(0, flags=flags)
    assert late.raw(1, wire.reply(data=block(rtr="write"))).read().findings == []


def test_a_stream_that_turns_to_garbage_is_an_error():
    """Its length field promises more than will come, so there is never a CRC to check."""
    result = talk().send(0, wire.send(1)).raw(0, b"not an FPDU at all, but text").read()
    assert (result.finding.rule, result.finding.packet) == ("bad-ddp-header", 7)


def test_a_wrong_header_shows_in_a_packet_that_is_cut():
    wrong = talk().send(0, wire.send(1, bytes(500), rdmap=2)).send(0, wire.send(2, bytes(500)))
    result = Result(pcap(wrong.segments, snap=128))
    assert (result.errors, result.ops) == (["bad-rdmap-header"], {"send": 1})


@pytest.mark.parametrize("first", [wire.send(1, last=False), wire.write(7, 0, b"a", last=False)])
def test_a_terminate_may_break_off_a_message(first):
    assert talk().send(0, first, wire.terminate("00000000")).read().rules == ["terminate"]
    after = talk().send(0, wire.terminate("00000000")).send(0, first)
    assert after.read().rules == ["terminate", "after-terminate"]


def test_a_write_whose_end_is_lost_precedes_the_invalidation_all_the_same():
    lossy = talk()
    for ulpdu in *write(7, 0, bytes(2000)), wire.send(1, opcode=wire.SEND_INV, stag=7):
        lossy.send(0, ulpdu)
    del lossy.segments[6]
    assert lossy.read().rules == ["gap", "inferred"]


@pytest.mark.parametrize("lacking", ["direction", "packets"])
def test_an_stag_may_be_named_again_where_the_capture_does_not_show_it(lacking):
    storage = talk()
    for msn in 1, 2, 3, 4:
        storage.send(0, wire.send(msn, b"use \0\0\0\7"))
        storage.send(1, wire.write(7, 0, b"a"), wire.send(msn, opcode=wire.SEND_INV, stag=7))
    if lacking == "direction":
        kept = [each for each in storage.segments if each.source == SERVER]
    else:
        kept = [each for at, each in enumerate(storage.segments) if at not in (7, 9)]
    result = Result(kept)
    assert (result.ops["write"], result.errors) == (4, [])


def test_a_transfer_may_end_at_the_last_offset():
    offset = 2**64 - 4
    talk = (
        Talk().start().send(0, wire.write(5, offset, b"data"), wire.read_request(1, 5, offset, 4))
    )
    result = Result(talk.send(1, *response(b"data")).close().segments)
    assert [each.offset for each in result.messages[:2]] == [offset, offset]
    assert result.findings == []


def with_bad_crc(ulpdu):
    return flipped(wire.fpdu(ulpdu), len(wire.fpdu(ulpdu)) - 1)


@pytest.mark.parametrize("close", [False, True])
def test_the_header_that_a_damaged_terminate_quotes_is_no_fpdu(close):
    quoted = wire.send(1, bytes(16))
    body = struct.pack(">BBHH", 0x12, 3, 0xC000, len(quoted)) + quoted[:18]
    terminate = struct.pack(">BB4xIII", 0x41, 0x47, 2, 1, 0) + body
    link = talk().send(0, quoted).raw(1, with_bad_crc(terminate))
    result = (link.close(1) if close else link).read()
    assert (result.ops, result.rules) == ({"send": 1, "terminate": 1}, ["bad-crc", "terminate"])


@pytest.mark.parametrize("together", [False, True])
def test_nor_are_the_fpdus_that_a_damaged_send_carries(together):
    pieces = with_bad_crc(wire.send(1, wire.fpdu(wire.send(7, b"x")) * 3)), wire.fpdu(wire.send(2))
    link = (
        talk().raw(0, b"".join(pieces)) if together else talk().raw(0, pieces[0]).raw(0, pieces[1])
    )
    result = link.read()
    assert ([each.msn for each in result.messages], result.rules) == ([1, 2], ["bad-crc"])
