"""RFC 5044 section 7.1.1, RFC 6581 sections 6 and 9"""

import pytest

from iwarp import ProtocolError
from iwarp.mpa import Enhanced, Rtr, StartupFrame
from tests import wire
from tests.wire import C, M, R, S


@pytest.mark.rfc(5044, "7.1.1")
@pytest.mark.rfc(6581, "6", "9")
@pytest.mark.parametrize(
    ("frame", "octets"),
    [
        (StartupFrame(reply=False, revision=1), wire.request(0, 1)),
        (
            StartupFrame(reply=True, revision=1, markers=True, rejected=True, private_data=b"no"),
            wire.reply(M | R, 1, b"no"),
        ),
        (
            StartupFrame(
                reply=False,
                revision=2,
                crc=True,
                enhanced=Enhanced(ird=32, ord=1, peer_to_peer=True, rtr=frozenset([Rtr.READ])),
                private_data=bytes(range(32)),
            ),
            wire.request(0x50, 2, bytes.fromhex("80204001") + bytes(range(32))),
        ),
        (
            StartupFrame(
                reply=True,
                revision=2,
                enhanced=Enhanced(ird=0x3FFF, ord=0, peer_to_peer=True, rtr=frozenset(Rtr)),
                private_data=bytes(508),
            ),
            wire.reply(S, 2, bytes.fromhex("ffffc000") + bytes(508)),
        ),
    ],
)
def test_both_ways(frame, octets):
    assert frame.pack() == octets
    assert StartupFrame.parse(octets + b"more", reply=frame.reply) == (frame, len(octets))
    for cut in range(len(octets)):
        assert StartupFrame.parse(octets[:cut], reply=frame.reply) is None


@pytest.mark.rfc(5044, "7.1.1")
@pytest.mark.rfc(6581, "6", "9.2")
@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        (wire.request(C | S | 0x0F), wire.request(C | S)),
        (wire.request(C | S | R), wire.request(C | S)),
        (wire.request(S, 1, b"data"), wire.request(0, 1, b"data")),
        (wire.request(data=bytes.fromhex("4010c010")), wire.request(data=wire.block())),
    ],
    ids=["reserved flags", "R in a request", "S in revision 1", "RTR flags without A"],
)
def test_what_is_ignored(odd, plain):
    assert StartupFrame.parse(odd, reply=False)[0].pack() == plain


@pytest.mark.rfc(5044, "7.1.1", "7.1.2")
@pytest.mark.rfc(6581, "6")
@pytest.mark.parametrize(
    ("octets", "words"),
    [
        (b"HTTP/1.1 400 Bad Request\r\nServer: x", "speaks HTTP.*400 Bad Request'$"),
        (b"<!DOCTYPE HTML>\n", "speaks HTTP"),
        (b"SSH-2.0-OpenSSH\r\n", "does not speak iWARP.*SSH"),
        (b"\x1b[2J", r"\\x1b\[2J"),
        (wire.request(), "both ends are initiators"),
        (wire.reply(0, 0), "revision 0"),
        (wire.reply(0, 3), "revision 3"),
        (wire.reply(0, 129), "erdma"),
        (wire.reply(0, 1, bytes(513))[:20], "513 octets"),
        (wire.reply(S, 2, b"abc"), "no enhanced block"),
    ],
)
def test_what_is_refused(octets, words):
    with pytest.raises(ProtocolError, match=words):
        StartupFrame.parse(octets, reply=True)


@pytest.mark.rfc(5044, "7.1.1")
def test_a_reply_is_no_request():
    with pytest.raises(ProtocolError, match="Reply in place of a Request"):
        StartupFrame.parse(wire.reply(), reply=False)


@pytest.mark.rfc(5044, "7.1.1")
@pytest.mark.rfc(6581, "9")
@pytest.mark.parametrize(("enhanced", "limit"), [(None, 512), (Enhanced(ird=1, ord=1), 508)])
def test_private_data_has_a_limit(enhanced, limit):
    StartupFrame(reply=False, revision=2, enhanced=enhanced, private_data=bytes(limit))
    with pytest.raises(ValueError, match=f"{limit + 1} octets.*at most {limit}"):
        StartupFrame(reply=False, revision=2, enhanced=enhanced, private_data=bytes(limit + 1))
