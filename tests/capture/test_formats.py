"""Compressors, Network Monitor and foreign formats, written by their own programs."""

import io
import os
import struct
import subprocess
import tarfile
import zlib
from random import Random

import pytest

from iwarp import capture
from tests import wire
from tests.capture.packets import Result, Talk, pcap
from tests.capture.test_files import PCAPNG, V4, Trickle, block, check, section
from tests.programs import require

PACKERS = "gzip", "xz", "bzip2", "zstd", "lz4"
PLAIN = pcap(V4)


def packed(program, data, *options):
    command = [require(program), "-c", *options]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def edited(folder, data, *options):
    (folder / "in").write_bytes(data)
    command = [require("editcap"), *options, "in", "out"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return (folder / "out").read_bytes()


def tshark_times(folder, data):
    (folder / "shown").write_bytes(data)
    command = [require("tshark"), "-r", folder / "shown", "-Tfields", "-eframe.time_epoch"]
    return [float(each) for each in subprocess.check_output(command).split()]


def long_capture():
    talk, random = Talk().start(), Random(1)
    for msn in range(1, 501):
        talk.send(0, wire.send(msn, random.randbytes(1000) * 3))
    return pcap(talk.segments)


LONG = long_capture()


@pytest.mark.parametrize("program", PACKERS)
@pytest.mark.parametrize("data", [PLAIN, PCAPNG, LONG], ids=["pcap", "pcapng", "long"])
def test_compression_changes_no_record(program, data):
    assert Result(packed(program, data)).records == Result(data).records


@pytest.mark.parametrize("program", PACKERS)
@pytest.mark.parametrize("source", [io.BytesIO, Trickle])
def test_several_streams_in_one_file(program, source):
    pieces = PLAIN[:3], b"", PLAIN[3:700], PLAIN[700:]
    check(source(b"".join(packed(program, each) for each in pieces)))


def test_padding_and_skippable_frames():
    check(packed("xz", PLAIN[:700]) + bytes(8) + packed("xz", PLAIN[700:]) + bytes(40_000))
    note = struct.pack("<II", 0x184D2A5E, 20_000) + b"n" * 20_000
    for program in "zstd", "lz4":
        check(note + packed(program, PLAIN[:700]) + note + packed(program, PLAIN[700:]))
    check(packed("pzstd", PLAIN))


@pytest.mark.parametrize("program", PACKERS)
def test_a_cut_off_stream_gives_what_it_holds(program):
    data = packed(program, LONG, *{"bzip2": ["-1"], "lz4": ["-B4"]}.get(program, []))
    for size, least in (len(data) // 2, 150), (len(data) - 1, 500):
        result = Result(data[:size])
        assert len(result.messages) >= least
        assert set(result.rules) - {"snap-length"} == {"cut-off"}
        assert "is cut off" in result.findings[-1].text


@pytest.mark.parametrize("program", PACKERS)
def test_a_damaged_second_stream_is_not_passed_over(program):
    second = packed(program, LONG[24:])
    for tail in b"garbage", second[:4] + b"\xff" * 40 + second[44:]:
        result = Result(packed(program, PLAIN) + tail)
        assert (result.ops, result.rules) == ({"send": 2}, ["cut-off"])
        assert "cannot be read" in result.finding.text


@pytest.mark.parametrize(
    ("program", "option"), [("xz", "--lzma2=dict=192MiB,mf=hc3"), ("zstd", "--long=28")]
)
def test_a_window_beyond_the_limit_is_refused(program, option):
    with pytest.raises(capture.Unreadable, match=r"(?i)memory"):
        Result(packed(program, PLAIN, option))


# Network Monitor

DATED = [each.but(time=each.time + 1_700_000_000) for each in V4]


def netmon(minor, frames):
    """Takes pairs of a medium and a frame. They are stored in reverse, with room between."""
    body, offsets = b"", []
    for index, (medium, frame) in reversed(list(enumerate(frames))):
        filetime = (1_700_000_000 + 11_644_473_600) * 10**7 + 12_345 * index
        trailer = struct.pack("<HIQB", medium, 0, filetime, 0)[: (0, 2, 6, 15)[minor]]
        offsets.insert(0, 128 + len(body))
        delta = 1000 * (index - 2)
        body += struct.pack("<qII", delta, len(frame), len(frame)) + frame + trailer + b"gap"
    start = 2023, 11, 2, 14, 22, 13, 20, 500
    head = struct.pack("<BBH8HII", minor, 2, 1, *start, 128 + len(body), 4 * len(offsets))
    return (b"GMBU" + head).ljust(128, b"\0") + body + struct.pack(f"<{len(offsets)}I", *offsets)


@pytest.mark.parametrize("way", ["file", "pipe", "xz"])
def test_network_monitor_as_editcap_writes_it(way, tmp_path):
    data = edited(tmp_path, pcap(DATED), "-F", "netmon2")
    source = {"file": tmp_path / "out", "pipe": Trickle(data), "xz": packed("xz", data)}[way]
    found = [(each.packet, each.time) for each in check(source).messages]
    assert found == [(n, pytest.approx(1_700_000_000 + n / 1000, abs=1e-6)) for n in (6, 7)]


@pytest.mark.parametrize("minor", range(4))
def test_each_version_of_network_monitor_as_tshark_reads_it(minor, tmp_path):
    frames = [(1, each.ethernet()) for each in V4]
    if minor:
        frames[:0] = (0xFFFF, b"filter\0"), (0xFFFD, b"adapters"), (0xFFFB, bytes(40))
        frames[8:10] = (9, V4[5].ip()), (0xE001, V4[6].ethernet())
    data = netmon(minor, frames)
    times, messages = tshark_times(tmp_path, data), check(data).messages
    assert [each.packet for each in messages] == ([8, 9] if minor else [6, 7])
    assert all(abs(each.time - times[each.packet - 1]) < 1e-6 for each in messages)


def test_network_monitor_that_has_lost_its_table(tmp_path):
    data = edited(tmp_path, pcap(DATED), "-F", "netmon2")
    for damaged in data[:-1], data[:-100], data[:24] + bytes(8) + data[32:-40]:
        result = Result(damaged)
        assert (result.ops, result.rules) == ({"send": 2}, ["cut-off"])


def test_a_table_cannot_list_one_frame_without_end():
    data = netmon(0, [(1, bytes(60_000))])
    data = data[:28] + struct.pack("<I", 400_000) + data[32:] + data[-4:] * 99_999
    assert "frames overlap" in Result(data).finding.text


# pcap and pcapng


def test_kuznetsovs_pcap(tmp_path):
    data = edited(tmp_path, PLAIN, "-F", "modpcap")
    assert (data[:4], Result(data).records) == (b"\x34\xcd\xb2\xa1", Result(PLAIN).records)


def with_options(options, frames, order="<", flags=b""):
    listed = b"".join(
        struct.pack(f"{order}HH", code, len(value)) + value + bytes(-len(value) % 4)
        for code, value in options.items()
    )
    out = section([], [], order) + block(1, struct.pack(f"{order}HxxI", 1, 0) + listed, order)
    for index, frame in enumerate(frames):
        head = struct.pack(f"{order}5I", 0, 0, 1000 * index, len(frame), len(frame))
        out += block(6, head + frame + bytes(-len(frame) % 4) + flags, order)
    return out


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("resolution", [6, 9, 0x8A])
def test_an_interfaces_time_offset(order, resolution):
    options = {2: b"eth", 9: bytes([resolution]), 14: struct.pack(f"{order}q", 1_700_000_000)}
    data = with_options(options, [each.ethernet() for each in V4], order)
    ticks = {6: 10**6, 9: 10**9, 0x8A: 1024}[resolution]
    assert check(data).messages[0].time == 1_700_000_000 + 5000 / ticks


def test_an_ip_length_of_0_and_a_frame_check_sequence():
    frames = [each.ethernet() for each in V4]
    frames = [frame[:16] + bytes(2) + frame[18:] for frame in frames]
    frames = [frame + zlib.crc32(frame).to_bytes(4, "little") for frame in frames]
    check(pcap(frames, link_type=0x24000001))
    check(with_options({13: b"\x20"}, frames))
    check(with_options({13: b"\x04"}, frames))
    check(with_options({}, frames, flags=struct.pack("<HHI", 2, 4, 4 << 5)))


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_frame_check_sequence_that_is_claimed_and_absent(offloaded):
    frames = [each.ethernet() for each in V4]
    if offloaded:
        frames = [frame[:16] + bytes(2) + frame[18:] for frame in frames]
    check(pcap(frames, link_type=0x24000001))
    check(with_options({13: b"\4\0\0\0"}, frames))
    check(with_options({}, frames, flags=struct.pack("<HHI", 2, 4, 4 << 5)))
    snapped = Result(pcap(frames, link_type=0x24000001, snap=128))
    assert snapped.records == Result(pcap(frames, snap=128)).records


def tshark_packets(folder, data):
    """Those that hold a message."""
    (folder / "shown").write_bytes(data)
    command = [require("tshark"), "-r", folder / "shown", "-Yiwarp_rdma", "-Tfields"]
    return [int(each) for each in subprocess.check_output([*command, "-eframe.number"]).split()]


OTHER_BLOCKS = [
    block(0xBAD, struct.pack("<I", 32473) + b"a vendor's"),
    block(0x40000BAD, struct.pack("<I", 32473) + b"another"),
    block(9, b"__REALTIME_TIMESTAMP=1\nMESSAGE=from the journal\n"),
    block(0x204, struct.pack("<HQQIH", 0, 1, 1, 22, 1)),
    block(0x216, struct.pack("<HQQIHI", 0, 1, 1, 26, 1, 0)),
    block(0x221, struct.pack("<HQQIHI", 0, 1, 1, 26, 1, 0)),
    block(4, bytes(4)),  # names
    block(10, struct.pack("<II", 0x544C534B, 0)),  # secrets
    block(0x7777, b"unknown"),
]


def test_packets_have_tsharks_numbers_after_other_blocks(tmp_path):
    data = section([1], [])
    for each, other in zip(V4, [*OTHER_BLOCKS[3:], b"", *OTHER_BLOCKS[:3]], strict=True):
        frame = each.ethernet()
        packet = block(6, struct.pack("<5I", 0, 0, 7, len(frame), len(frame)) + frame)
        data += other + (b"".join(OTHER_BLOCKS) if each.data else b"") + packet
    assert [each.packet for each in check(data).messages] == tshark_packets(tmp_path, data)


@pytest.mark.parametrize("record", [bytes(16), struct.pack("<4I", 0, 4000, 0, 0)], ids=bytes.hex)
@pytest.mark.parametrize("before", [0, 5, 6])
def test_an_empty_record_takes_a_number(tmp_path, record, before):
    data = pcap(V4[:before]) + record * 2 + pcap(V4[before:])[24:]
    assert [each.packet for each in check(data).messages] == tshark_packets(tmp_path, data)


@pytest.mark.parametrize("size", [16, 100, 1 << 20])
def test_a_tail_of_zeros_is_damage(size):
    result = Result(PLAIN + bytes(size))
    assert (result.ops, result.finding.rule) == ({"send": 2}, "cut-off")
    assert "zeros in place of packets" in result.finding.text


def test_the_obsolete_packet_block():
    frames = [each.ethernet() for each in V4]
    blocks = [block(2, struct.pack("<HH4I", 1, 9, 0, 0, len(f), len(f)) + f) for f in frames]
    check(section([101, 1], []) + b"".join(blocks))


# Formats that are only named


def erf():
    out = b""
    for each in DATED:
        frame = each.ethernet()
        body = (bytes(2) + frame).ljust(len(frame) + 9 & ~7, b"\0")
        out += struct.pack("<Q", int(each.time * 2**32))
        out += struct.pack(">BBHHH", 2, 4, 16 + len(body), 0, len(frame)) + body
    return out


def iptrace():
    out = b"iptrace 2.0"
    for each in DATED:
        frame, (seconds, part) = each.ethernet(), divmod(int(each.time * 1e9), 10**9)
        out += struct.pack(">I24xB3xII", 32 + len(frame), 6, seconds, part) + frame
    return out


def omnipeek():
    out = b"\x7fver" + bytes(8) + b"<FileVersion>9</FileVersion>"
    out += b"<MediaType>0</MediaType><MediaSubType>0</MediaSubType>pkts" + bytes(8)
    for each in DATED:
        frame = each.ethernet() + bytes(4)
        high, low = divmod(int((each.time + 11_644_473_600) * 1e9), 1 << 32)  # since 1601
        out += struct.pack("<" + "HI" * 4, 0, len(frame), 1, low, 2, high, 0xFFFF, len(frame))
        out += frame
    return out


MODELS = {"erf": erf, "iptrace": iptrace, "omnipeek": omnipeek}  # editcap only reads these


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("nettl", "nettl"),
        ("iptrace", "iptrace"),
        ("omnipeek", "OmniPeek"),
        ("commview-ncf", "if Wireshark opens it"),
        ("snoop", "snoop"),
        ("netmon1", "Network Monitor 1.x"),
        ("ngsniffer", "Sniffer"),
        ("ngwsniffer_2_0", "NetXRay"),
        ("visual", "Visual Networks"),
        ("5views", "5View"),
        ("erf", "ERF"),
        ("erf in pcap", "ERF"),
    ],
)
def test_the_command_that_is_named_converts_the_file(form, name, tmp_path):
    if form in MODELS:
        data = MODELS[form]()
    elif form == "erf in pcap":
        data = edited(tmp_path, erf(), "-F", "pcap")
    else:
        data = edited(tmp_path, pcap(DATED), "-F", form)
    with pytest.raises(capture.Unreadable, match=name) as raised:
        Result(data)
    program, *options, _, _ = str(raised.value).partition("convert it with: ")[2].split()
    assert program == "editcap"
    check(edited(tmp_path, data, *options))


def test_an_observer_file_is_named(tmp_path):
    """editcap 4.0 cannot read the Observer files that it writes, so this one is not converted."""
    with pytest.raises(capture.Unreadable, match="an Observer file; convert it with: editcap"):
        Result(edited(tmp_path, pcap(DATED), "-F", "observer"))


def test_archives_and_event_traces(tmp_path):
    (tmp_path / "inside").write_bytes(PLAIN)
    with tarfile.open(tmp_path / "tar", "w:gz") as archive:
        archive.add(tmp_path / "inside", "inside")
    etl = struct.pack("<I68xIHH", 65536, 0xC0020002, 400, 0) + os.urandom(999)
    for data, words in [
        (tmp_path / "tar", "tar -xf"),
        (etl, "etl2pcapng"),
        (packed("lz4", PLAIN, "-l"), "lz4 -d"),
        (packed("xz", packed("gzip", PLAIN)), "compressed twice"),
        (b"GMBU\0\3" + netmon(0, [])[6:], "version 3.0"),
        (netmon(0, [])[:50], "header is cut off"),
        (netmon(3, [(0xFFFF, b"filter"), (0xFFE0, b"event")]), "etl2pcapng"),
    ]:
        with pytest.raises(capture.Unreadable, match=words):
            Result(data)
