"""The same connection, saved in each of the ways that people save one."""

import gzip
import io
import struct
import subprocess

import pytest

from iwarp import capture
from tests import wire
from tests.capture.packets import Result, Talk, ethernet, ethertype, ip, pcap, write
from tests.programs import require

PAYLOAD = bytes(range(256)) * 5


def connection(*ends):
    talk = Talk(*ends).start().send(0, wire.send(1, PAYLOAD)).send(1, wire.send(1, b"ok"))
    return talk.close().segments


V4, V6 = connection(), connection(("2001:db8::1", 50000), ("2001:db8::2", 7471))


def check(source, **options):
    result = Result(source, max_payload=9999, **options)
    assert ([each.payload for each in result.messages], result.findings) == ([PAYLOAD, b"ok"], [])
    return result


def size(data):
    return f"{len(data)} octets"


def block(kind, body, order="<"):
    body += bytes(-len(body) % 4)
    total = struct.pack(f"{order}I", len(body) + 12)
    return struct.pack(f"{order}I", kind) + total + body + total


def section(link_types, packets, order="<"):
    """`packets` are pairs of an interface and a frame. Times are in nanoseconds."""
    out = block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1), order)
    for link_type in link_types:
        out += block(1, struct.pack(f"{order}HxxIHHB3x4x", link_type, 0, 9, 1, 9), order)
    for index, (interface, frame) in enumerate(packets):
        head = struct.pack(f"{order}5I", interface, 0, 1000 * index, len(frame), len(frame))
        out += block(6, head + frame, order) + block(5, bytes(12), order)
    return out


PCAPNG = section([1], [(0, each.ethernet()) for each in V4])
LINKS = {
    "ethernet": (1, ethernet),
    "with an FCS": (0x24000001, lambda packet: ethernet(packet) + b"\1\2\3\4"),
    "vlan": (1, lambda packet: bytes(12) + b"\x81\0\0\5" + ethertype(packet) + packet),
    "qinq": (1, lambda p: bytes(12) + b"\x88\xa8\0\5\x81\0\0\6" + ethertype(p) + p),
    "cooked": (113, lambda packet: bytes(14) + ethertype(packet) + packet),
    "cooked v2": (276, lambda packet: ethertype(packet) + bytes(18) + packet),
    "bsd": (0, lambda packet: b"\2\0\0\0" + packet),
    "raw": (101, lambda packet: packet),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("segments", [V4, V6], ids=["v4", "v6"])
def test_link_types(link, segments):
    link_type, frame = LINKS[link]
    result = check(pcap([frame(each.ip()) for each in segments], link_type=link_type))
    assert result.connection.responder in ("192.0.2.2:7471", "[2001:db8::2]:7471")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("nano", [False, True])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_pcap(order, nano, pack):
    assert check(pack(pcap(V4, order=order, nano=nano))).messages[0].time == pytest.approx(0.006)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_pcapng_with_an_interface_for_each_direction(order, pack):
    packets = [(0, each.ethernet()) if each.source[1] == 7471 else (1, each.ip()) for each in V4]
    assert check(pack(section([1, 101], packets, order))).messages[0].time == pytest.approx(5e-6)


def test_pcapng_files_joined_end_to_end():
    first = section([1], [(0, each.ethernet()) for each in V4[:5]])
    check(first + section([101], [(0, each.ip()) for each in V4[5:]], ">"))


@pytest.mark.parametrize("form", ["pcapng", "nsecpcap"])
def test_as_wireshark_saves_them(form, tmp_path):
    (tmp_path / "in").write_bytes(pcap(V4))
    command = [require("editcap"), "-F", form, "-a", "6:a comment", "in", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    check(tmp_path / "out")


def test_other_traffic_keeps_its_packet_numbers():
    noise = [
        bytes(12) + b"\x08\x06" + bytes(28),
        ethernet(ip("10.0.0.1", "10.0.0.2", 17, bytes(30))),
        b"\1",
    ]
    frames = [frame for each in V4 for frame in (*noise, each.ethernet())]
    assert [each.packet for each in check(pcap(frames)).messages] == [24, 28]


@pytest.mark.parametrize("size", [65_000, 65_420, 200_000])
def test_oversized_segments(size):
    result = Talk().start().send(0, *write(7, 0, bytes(size), room=60_000)).read()
    assert [(each.length, each.cut) for each in result.messages] == [(size, False)]


def test_ip_options_and_extension_headers():
    hop_by_hop = bytes([6, 0]) + bytes(6)
    check([ethernet(ip(each.source[0], each.sink[0], 0, hop_by_hop + each.tcp())) for each in V6])
    padded = [ip(each.source[0], each.sink[0], 6, b"\1" * 4 + each.tcp()) for each in V4]
    check([ethernet(b"\x46" + packet[1:]) for packet in padded])


def test_fragments():
    def pieces(each):
        hosts, tcp = (each.source[0], each.sink[0]), each.tcp()
        for at in reversed(range(0, len(tcp), 400)):
            more = at + 400 < len(tcp)
            if ":" in hosts[0]:
                yield ip(*hosts, 44, struct.pack(">BxHI", 6, at | more, 7) + tcp[at : at + 400])
            else:
                yield ip(*hosts, 6, tcp[at : at + 400], more << 13 | at // 8)

    for segments in V4, V6:
        check([ethernet(piece) for each in segments for piece in pieces(each)])


class Trickle(io.RawIOBase):
    """A pipe that gives an octet at a time, and cannot seek."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def read(self, size):
        return self.data.read(1)


@pytest.mark.parametrize("data", [pcap(V4), PCAPNG, gzip.compress(PCAPNG)], ids=size)
def test_a_pipe(data):
    check(Trickle(data))


@pytest.mark.parametrize("data", [pcap(V4), PCAPNG, gzip.compress(pcap(V4), 0)], ids=size)
@pytest.mark.parametrize("lost", [1, 5, 13, 70, 90])
def test_a_cut_off_file_gives_what_it_holds(data, lost):
    result = Result(data[:-lost])
    assert (result.ops, result.finding.rule) == ({"send": 2}, "cut-off")
    assert (result.finding.severity, result.finding.connection) == ("warning", None)


@pytest.mark.parametrize(
    "data",
    [
        pcap(V4) + bytes(4096),
        pcap(V4) + struct.pack("<4I", 0, 0, 2**31, 2**31) + bytes(99),
        PCAPNG + struct.pack("<II", 6, 2**32 - 4),
        PCAPNG + block(6, struct.pack("<5I", 3, 0, 0, 0, 0)),
        PCAPNG + struct.pack("<III", 6, 12, 99),
        gzip.compress(pcap(V4)) + b"garbage",
    ],
    ids=size,
)
def test_a_damaged_file_gives_what_it_holds(data):
    result = Result(data)
    assert (result.ops, result.finding.rule) == ({"send": 2}, "cut-off")
    assert "cut off" not in result.finding.text


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"hello\n", "begins with b'hell'"),
        (gzip.compress(b"hello"), "not a pcap"),
        (b"\x1f\x8b" + bytes(50), "cannot be read"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 50, "cannot be read .zstd"),
        (pcap([])[:10], "header is cut off"),
        (PCAPNG[:10], "header is cut off"),
        (pcap(V4, link_type=105), r"link type 105 \(802.11\)"),
        (section([147], [(0, b"frame")]), "link type 147"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_read(data, words):
    with pytest.raises(capture.Unreadable, match=words):
        Result(data)


def test_one_unknown_interface_is_a_warning():
    result = Result(section([1, 147], [(1, b"frame"), *((0, each.ethernet()) for each in V4)]))
    assert (result.ops, result.rules) == ({"send": 2}, ["unknown-link-type"])


def test_progress(tmp_path):
    size, calls = (tmp_path / "file").write_bytes(gzip.compress(pcap(V4))), []
    check(tmp_path / "file", progress=lambda *call: calls.append(call))
    assert (calls[-1], calls) == ((size, size), sorted(calls))


@pytest.mark.parametrize("source", [pcap(V4), io.StringIO(), None], ids=lambda s: type(s).__name__)
def test_a_wrong_source_raises_at_the_call(source):
    with pytest.raises(TypeError, match="a path or a binary file"):
        capture.dissect(source)


def test_simple_packet_blocks_with_no_snap_length():
    frames = [each.ethernet() for each in V4]
    blocks = [block(3, struct.pack("<I", len(frame)) + frame) for frame in frames]
    check(section([1], []) + b"".join(blocks))


@pytest.mark.parametrize("kind", [10, 0x80000001], ids=["secrets", "process"])
def test_blocks_that_say_nothing_of_packets_are_not_read(kind):
    head = section([1], [])
    check(head + block(kind, b"") + PCAPNG[len(head) :])


def test_interfaces_have_a_limit(monkeypatch):
    monkeypatch.setattr("iwarp.capture._net.files.pcapng.MAX_INTERFACES", 5)
    assert "over 5 interfaces" in Result(section([1] * 6, [])).finding.text


class Pieces(io.BytesIO):
    def __init__(self, data, step):
        super().__init__(data)
        self.step = step

    def read1(self, size):
        return self.read(min(size, self.step))


@pytest.mark.parametrize("step", [1, 15, 16, 17, 97, 1000])
@pytest.mark.parametrize("lacking", [0, 5, 70])
def test_a_pcap_file_may_come_in_pieces_of_any_size(step, lacking):
    talk = Talk().start()
    for msn in range(1, 9):
        talk.send(0, wire.send(msn, bytes(40 * msn)))
    first, rest = pcap(talk.segments[:7]), pcap(talk.raw(1).segments[7:])[24:]
    data = first + bytes(32) + rest[: len(rest) - lacking]  # with two blank records
    result = Result(Pieces(data, step))
    assert [each.packet for each in result.messages] == [6, 7, *range(10, 16)]
    assert result.rules == ["cut-off"] * bool(lacking)
