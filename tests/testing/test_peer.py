"""`Peer` against a bare socket, with tests/wire.py and the RFCs' vectors as the judges."""

import contextlib
import dataclasses
import socket
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iwarp
from iwarp import scapy as layers
from iwarp.mpa import StartupFrame
from iwarp.testing import Peer, Segment
from tests import wire
from tests.capture.test_tshark import tshark


@contextlib.contextmanager
def wired(ours=wire.C, theirs=wire.C):
    """An initiator past its startup frames, which have these flags, and the socket opposite."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        peer = Peer.connect(*server.getsockname())
        with peer, server.accept()[0] as sock:
            sock.settimeout(20)
            peer.send_startup(wire.request(ours, 1))
            assert exactly(sock, 20) == peer.request
            sock.sendall(wire.reply(theirs, 1))
            peer.recv_startup()
            yield peer, sock


def exactly(sock, size):
    data = b""
    while len(data) < size:
        data += (more := sock.recv(size - len(data)))
        assert more
    return data


def all_sent(peer, sock):
    peer.close()
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def new_segments_sent(sock):
    """Leaves out retransmissions: Linux probes with the last segment while an ACK is delayed."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
    retransmitted, sent = struct.unpack("100x I 52x I", info)  # total_retrans, data_segs_out
    return sent - retransmitted


SEGMENTS = [
    (Segment("send", b"hi"), wire.send(1, b"hi")),
    (Segment("send_se_inv", b"x", stag=7, msn=9), wire.send(9, b"x", wire.SEND_SE_INV, stag=7)),
    (Segment("send", offset=5, last=False), wire.send(1, mo=5, last=False)),
    (Segment("write", b"abc", stag=1, offset=2**63), wire.write(1, 2**63, b"abc")),
    (Segment("write", ddp_version=2, rdmap_version=0), wire.write(0, 0, ddp=2, rdmap=0)),
    (Segment("send", tagged=True, stag=3), wire.tagged(wire.SEND, 3, 0)),
    (Segment(15, queue=6), wire.untagged(15, 6, 1)),
    (Segment("atomic_response", bytes(12)), wire.untagged(wire.ATOMIC_RESPONSE, 3, 1, bytes(12))),
    (
        Segment.read_request(1, 2, 3, sink_stag=4, sink_offset=5),
        wire.read_request(1, 1, 2, 3, (4, 5)),
    ),
    (Segment.terminate(1, 2, 5), wire.terminate("12050000")),
    (Segment("write", ddp_reserved=15, rdmap_reserved=3), b"\xfd\x70" + bytes(12)),
]


@pytest.mark.parametrize(("segment", "ulpdu"), SEGMENTS, ids=repr)
def test_a_segment_is_the_rfcs_octets(segment, ulpdu):
    assert segment.pack() == ulpdu
    assert Segment.unpack(ulpdu).pack() == ulpdu


def test_a_segment_reads_requests_and_terminates():
    request = Segment.unpack(wire.read_request(1, 0xAA, 0x10, 3))
    assert request.source == (0xAA, 0x10, 3)
    assert request.response(b"abc").pack() == wire.tagged(
        wire.READ_RESPONSE, 0x5151, 0x1000, b"abc"
    )
    assert Segment.unpack(wire.terminate("1205c000")).code == (1, 2, 5)
    assert repr(Segment("write", b"x", stag=16)) == "Segment('write', b'x', stag=0x10)"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Segment("sned"), "op must be one of write, "),
        (lambda: Segment(16), "op must be from 0 to 15"),
        (lambda: Segment("send", "text"), "not str"),
        (lambda: Segment("send", offset=2**32), "offset must be from"),
        (lambda: Segment("write", msn=1), "no queue and no MSN"),
        (lambda: Segment.read_request(1, 0, 2**32), "length must be from"),
        (lambda: Segment.unpack(b"\x41\x43"), "too short"),
        (lambda: Segment("send").code, "no whole Terminate"),
        (lambda: Segment("send").response(), "no whole Read Request"),
    ],
)
def test_a_mistaken_segment_is_refused(mistake, words):
    with pytest.raises((ValueError, TypeError), match=words):
        mistake()


@pytest.mark.parametrize("vector", wire.vectors("mpa_fpdus"), ids=lambda each: each["name"])
def test_the_rfcs_vectors(vector):
    """RFC 5044 section 4.4."""
    with wired(theirs=wire.C | wire.M * vector["markers"]) as (peer, sock):
        peer.send_raw(before := bytes(vector["stream_offset"]))
        peer.send(bytes.fromhex(vector["ulpdu_hex"]))
        assert all_sent(peer, sock) == before + bytes.fromhex(vector["fpdu_hex"])


@given(st.lists(st.integers(0, 1500), min_size=1, max_size=12), st.booleans(), st.booleans())
def test_streams_both_ways_are_the_models(sizes, crc, markers):
    payloads = [bytes(at % 251 for at in range(size)) for size in sizes]
    ulpdus = [wire.send(msn, payload) for msn, payload in enumerate(payloads, 1)]
    stream = wire.stream(ulpdus, crc=crc, position=0 if markers else None)
    with wired(wire.M * markers, wire.M * markers | wire.C * crc) as (peer, sock):
        sock.sendall(stream)
        received = [peer.recv() for _ in sizes]
        assert [segment.pack() for segment in received] == ulpdus
        assert b"".join(segment.fpdu for segment in received) == stream
        peer.send(*(Segment("send", payload) for payload in payloads))
        assert all_sent(peer, sock) == stream


def test_each_queues_msn_follows_the_last_one_sent():
    with wired() as (peer, sock):
        peer.send(Segment("send", last=False), Segment("send"), Segment.read_request(0, 0, 0))
        peer.send(Segment("send"), msn=2**32 - 1)
        peer.send(Segment("send"), wire.send(7), Segment("send"), Segment.read_request(0, 0, 0))
        sent = [(each.queue, each.msn) for each in wire.segments(all_sent(peer, sock))]
    assert sent == [(0, 1), (0, 1), (1, 1), (0, 2**32 - 1), (0, 0), (0, 7), (0, 8), (1, 2)]


ODD = wire.send(1, b"x")


@pytest.mark.parametrize("packet", [ODD, layers.FPDU() / layers.DDPUntagged() / b"x"], ids=type)
def test_overrides(packet):
    def framed(theirs=wire.C, **overrides):
        with wired(0, theirs) as (peer, _):
            return peer.frame(packet, **overrides)

    good, marked = wire.fpdu(ODD), wire.fpdu(ODD, position=0)
    assert framed() == framed(0, crc="good") == framed(wire.C | wire.M, markers=False) == good
    assert framed(0) == wire.fpdu(ODD, crc=False)
    assert framed(crc=0x01020304) == good[:-4] + b"\4\3\2\1"
    assert framed(crc="bad")[:-4] == good[:-4]
    assert framed(crc="bad") != good
    assert framed(pad=0xEE) == wire.fpdu(ODD, pad=b"\xee" * 3)
    assert framed(msn=5) == wire.fpdu(wire.send(5, b"x"))
    assert framed(markers=True) == framed(wire.C | wire.M) == marked
    odd_marker = b"\xff\0\0\x08" + marked[4:-4]
    assert framed(markers=[0xFF000008]) == odd_marker + struct.pack("<I", wire.crc32c(odd_marker))


def test_scapy_packets_keep_what_is_set_and_get_the_rest():
    send = layers.DDPUntagged() / layers.RDMASend(data=b"abcd")
    with wired() as (peer, sock):
        peer.send(send, layers.FPDU() / send, layers.DDPUntagged(msn=1) / layers.RDMASend())
        peer.send(layers.FPDU(length=99, crc=1) / layers.DDPTagged(stag=5) / layers.RDMAWrite())
        sent = all_sent(peer, sock)
    sound = wire.stream([wire.send(1, b"abcd"), wire.send(2, b"abcd"), wire.send(1)])
    assert sent == sound + b"\0\x63" + wire.write(5, 0) + b"\1\0\0\0"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"crc": True}, "'good', 'bad' or"),
        ({"cuts": [99]}, "a cut must be from -24 to 24"),
        ({"msn": -1}, "msn must be from"),
        ({"pad": 256}, "pad must be from"),
        ({"markers": [2**32]}, "a marker must be from"),
    ],
)
def test_a_mistaken_send_sends_and_counts_nothing(options, words):
    with wired() as (peer, sock):
        with pytest.raises(ValueError, match=words):
            peer.send(Segment("send"), **options)
        peer.send(Segment("send"))
        assert (peer.position, all_sent(peer, sock)) == (24, wire.fpdu(wire.send(1)))


def test_each_cut_begins_a_tcp_segment():
    with wired() as (peer, sock):
        before = new_segments_sent(peer.sock)
        peer.send_raw(b"0123456789", cuts=[1, 4, -2], pause=0)
        assert (exactly(sock, 10), new_segments_sent(peer.sock) - before) == (b"0123456789", 4)


def test_a_timeout_loses_nothing():
    with wired() as (peer, sock):
        sock.sendall(wire.fpdu(ODD)[:9])
        with pytest.raises(iwarp.Timeout, match="only 9 octets of an FPDU came"):
            peer.recv(0.2)
        sock.sendall(wire.fpdu(ODD)[9:] + wire.stream([wire.write(0, 0), wire.send(2)]))
        assert peer.recv() == Segment("send", b"x", msn=1)
        assert peer.recv(skip_empty_writes=True).msn == 2


@pytest.mark.parametrize(
    ("flags", "data", "error", "words"),
    [
        (0, b"", iwarp.Closed, "was closed"),
        (0, wire.fpdu(ODD)[:5], iwarp.ConnectionLost, "closed after 5 octets of an FPDU"),
        (0, wire.fpdu(ODD, crc=False), iwarp.ProtocolError, "has the CRC 0x00000000"),
        (0, wire.fpdu(b"\x41\x43"), iwarp.ProtocolError, "too short"),
        (wire.M, wire.fpdu(ODD), iwarp.ProtocolError, "a marker of zero is due at octet 0"),
        (
            wire.M,
            wire.fpdu(wire.send(1, bytes(600)), position=0).replace(b"\1\xfc", b"\2\0"),
            iwarp.ProtocolError,
            "the marker at octet 512 points back 512, not 508",
        ),
    ],
)
def test_what_is_no_fpdu_is_an_error(flags, data, error, words):
    with wired(flags) as (peer, sock):
        sock.sendall(data)
        sock.close()
        with pytest.raises(error, match=words):
            peer.recv()


def test_resets():
    with wired() as (peer, sock):
        peer.reset()
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
        with pytest.raises(iwarp.Closed, match="has been closed"):
            peer.send(ODD)
    with wired() as (peer, sock):
        Peer(sock, initiator=False).reset()
        for _ in range(2):
            with pytest.raises(iwarp.ConnectionLost, match="was reset"):
                peer.recv()


def test_nobody_there(server):
    with pytest.raises(iwarp.Timeout, match="nobody connected"):
        Peer.accept(server, timeout=0.01)
    assert server.gettimeout() is None
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(iwarp.Unreachable, match="connection refused"):
            Peer.connect(*deaf.getsockname())


RTRS = {
    "send": wire.send(1),
    "write": wire.write(1, 0),
    "read": wire.read_request(1, 1, 0, 0, (1, 0)),
}


@pytest.mark.parametrize("kind", RTRS)
def test_an_initiator_sends_its_request_and_rtr_and_nothing_unasked(server, kind):
    with Peer.connect(*server.getsockname()) as peer, server.accept()[0] as sock:
        sock.sendall(wire.reply(data=wire.block(4, 2, kind) + b"yo"))
        negotiated = peer.handshake(ird=3, ord=5, private_data=b"hi")
        assert (negotiated.rtr, negotiated.ord, negotiated.private_data) == (kind, 4, b"yo")
        answer = [wire.tagged(wire.READ_RESPONSE, 1, 0)] * (kind == "read")
        sock.sendall(wire.stream([*answer, wire.read_request(1, 0, 0, 0)]))
        assert peer.recv().op == "read_request"
        request = wire.request(data=wire.block(3, 5, "send write read") + b"hi")
        assert all_sent(peer, sock) == request + wire.fpdu(RTRS[kind])


@pytest.mark.parametrize("kind", RTRS)
def test_a_responder_takes_the_rtr_and_sends_nothing_unasked(server, kind):
    with socket.create_connection(server.getsockname()) as sock, Peer.accept(server) as peer:
        sock.sendall(wire.request(data=wire.block(4, 2, kind)))
        sock.sendall(wire.stream([RTRS[kind], wire.read_request(2, 0, 0, 0)]))
        assert peer.handshake().rtr == kind
        assert peer.recv().msn == 2
        answer = wire.fpdu(wire.tagged(wire.READ_RESPONSE, 1, 0)) * (kind == "read")
        assert all_sent(peer, sock) == wire.reply(data=wire.block(16, 4, kind)) + answer


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (wire.reply(wire.R, 1, b"no"), iwarp.Rejected, "saying b'no'"),
        (wire.reply(data=wire.block(1, 99, "read")), iwarp.ProtocolError, "wants ORD 99"),
        (b"HTTP/1.1 400\r\n", iwarp.ProtocolError, "speaks HTTP"),
        (wire.REPLY_KEY + b"\0\1\xff\xff", iwarp.ProtocolError, "65535 octets"),
    ],
)
def test_a_handshake_that_fails_says_why(server, reply, error, words):
    with Peer.connect(*server.getsockname()) as peer, server.accept()[0] as sock:
        sock.sendall(reply)
        with pytest.raises(error, match=words):
            peer.handshake()
        assert peer.reply == reply


def test_startup_frames_of_each_kind(server):
    frames = StartupFrame(reply=False, revision=1, crc=True), layers.MPARequest()
    for frame in frames:
        with Peer.connect(*server.getsockname()) as peer, server.accept()[0] as sock:
            peer.send_startup(frame, cuts=[3], pause=0)
            assert all_sent(peer, sock) == wire.request(wire.C, 1)


@pytest.mark.parametrize("markers", [False, True])
def test_our_endpoint_serves_it_and_refuses_its_bad_crc(background, markers):
    with iwarp.listen(markers=markers) as listener, Peer.connect(*listener.address) as peer:
        shaking = background(peer.handshake, markers=markers)
        conn = listener.next_request(20).accept()
        shaking.result()
        remote = conn.register(bytearray(b"0123456789" * 100), remote_read=True).remote
        peer.send(Segment.read_request(remote.stag, remote.offset, 1000))
        assert peer.recv().payload == b"0123456789" * 100
        peer.send(dataclasses.replace(Segment("send"), payload=b"x"), crc="bad")
        assert peer.recv().code == (2, 0, 2)
        with pytest.raises(iwarp.Terminated), conn:
            conn.recv(20)


def test_tshark_reads_what_it_sends(server, background, tmp_path):
    path = tmp_path / "peer.pcap"
    with Peer.connect(*server.getsockname(), pcap=path) as peer, Peer.accept(server) as other:
        shaking = background(other.handshake, markers=True)  # tshark cannot do one way alone
        peer.handshake(revision=1, markers=True)
        shaking.result()
        peer.send(Segment("send", b"odd"), Segment("write", b"w", stag=0xAB, offset=0xCD))
        peer.send(Segment.read_request(0x11, 0x22, 700), msn=7)
        other.send([other.recv() for _ in range(3)][-1].response(bytes(700)))
        assert peer.recv().payload == bytes(700)
        peer.send(Segment.terminate(1, 2, 3), crc="bad")
    fields = "rdma.opcode", "ddp.msn", "ddp.stag", "rdma.rdmardsz", "mpa.marker_fpduptr"
    rows = tshark(path, "-Yiwarp_ddp", "-Tfields", *(f"-eiwarp_{name}" for name in fields))
    assert [row.split("\t") for row in rows.splitlines()] == [
        ["0x03", "1", "", "", "0"],
        ["0x00", "", "0x000000ab", "", ""],
        ["0x01", "7", "", "700", ""],
        ["0x02", "", "0x00000001", "", "0,508"],
        ["0x07", "1", "", "", ""],
    ]
    tree = tshark(path, "-Oiwarp_mpa")
    assert (tree.count("Good CRC32"), tree.count("Bad CRC32")) == (4, 1)


def test_it_does_not_import_scapy():
    code = """
import socket, sys
from iwarp.testing import Peer, Segment
ours, theirs = socket.socketpair()
Peer(ours, initiator=True).send(Segment("send", b"x"), b"\\xc1\\x40" + bytes(12))
assert Peer(theirs, initiator=False).recv().payload == b"x"
assert not {"scapy", "rich"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_an_argument_of_the_wrong_kind_is_named(server):
    with iwarp.listen() as listener, pytest.raises(TypeError, match="server must be a socket"):
        Peer.accept(listener)
    with Peer.connect(*server.getsockname()) as peer:
        for name in ("cuts", "markers"):
            with pytest.raises(TypeError, match=f"{name} must be .*a list"):
                peer.send(Segment("send"), **{name: 3})
        assert peer.position == 0
