"""Captures made to exhaust `iwarp dissect` or to go past one of its limits."""

import bz2
import gzip
import json
import lzma
import struct
import subprocess

import pytest
import zstandard

from tests import wire
from tests.capture.packets import CLIENT, SERVER, Result, Talk, pcap, write
from tests.limits.capped import capped

HEADER = pcap([])
GOOD = pcap(Talk().start().send(0, wire.send(1)).close().segments)


@pytest.fixture
def dissect(tmp_path):
    def dissect(pieces):
        """Returns the findings, and how many connections there were."""
        with (tmp_path / "capture").open("wb") as file:
            file.writelines(pieces)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with capped("-m", "iwarp", "dissect", "--json", file.name, mib=224, **pipes) as process:
            output, errors = process.communicate()
        (tmp_path / "capture").unlink()
        assert (process.returncode, errors) == (0, "")
        records = [json.loads(line) for line in output.splitlines()]
        findings = [(each["rule"], each["text"]) for each in records if each["type"] == "finding"]
        return findings, sum(each["type"] == "connection" for each in records)

    return dissect


def packets(segments):
    return pcap(segments)[len(HEADER) :]


def test_streams(dissect):
    talks = (Talk((CLIENT[0], port), time=port / 100).start() for port in range(10_000, 19_000))
    [(rule, text)], connections = dissect([HEADER, *(packets(talk.segments) for talk in talks)])
    assert (rule, connections) == ("limit", 9000)
    assert text.startswith("more than 8192 connections were open at once")


@pytest.mark.parametrize("streams", [1, 30])
def test_octets_behind_holes_that_are_never_filled(dissect, streams):
    fpdu = wire.fpdu(wire.write(7, 0, bytes(60_000)))
    talks = [Talk((CLIENT[0], 1000 + n)).start() for n in range(streams)]
    for talk in talks:
        talk.next[0] += len(fpdu)
        for _ in range(4500 // streams):  # 270 MB in all
            talk.raw(0, fpdu)
    by_turns = zip(*(talk.segments for talk in talks), strict=True)
    findings, connections = dissect(
        packets(turn) if n else pcap(turn) for n, turn in enumerate(by_turns)
    )
    assert [rule for rule, _ in findings].count("gap") == connections == streams


def test_a_gap_before_every_packet(dissect):
    talk, fpdu = Talk().start(), wire.fpdu(wire.write(7, 0, b"data"))
    for _ in range(5000):
        talk.next[0] += 1 << 20
        talk.raw(0, fpdu)
    findings, _ = dissect([pcap(talk.segments)])
    assert [rule for rule, _ in findings].count("gap") == 100


def record(frame):
    return struct.pack("<4I", 0, 0, len(frame), len(frame)) + frame


def block(kind, body):
    size = struct.pack("<I", 12 + len(body))
    return struct.pack("<I", kind) + size + body + size


SECTION = block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
AS_PCAPNG = SECTION + block(1, struct.pack("<HHI", 1, 0, 0))
for frame in (each.ethernet() for each in Talk().start().segments):
    AS_PCAPNG += block(3, struct.pack("<I", len(frame)) + frame + bytes(-len(frame) % 4))


@pytest.mark.parametrize(
    ("start", "filling"),
    [
        (GOOD, lambda: record(bytes(16 << 20))),
        (GOOD, lambda: record(b"x") * (1 << 20)),
        (AS_PCAPNG, lambda: block(0x777, b"") * (1 << 20)),
    ],
    ids=["huge packets", "tiny packets", "empty blocks"],
)
@pytest.mark.parametrize("pack", [gzip, lzma, zstandard], ids=lambda each: each.__name__)
def test_expansion(dissect, start, filling, pack):
    """Each would unpack to more than 20 GB."""
    [(rule, text)], connections = dissect([pack.compress(start), pack.compress(filling()) * 2000])
    assert (rule, connections) == ("limit", 1)
    assert text.startswith("the file expands further than any real capture does")


def test_bzip2_expansion(dissect):
    bomb = bz2.compress(record(bytes(16 << 20))) * 2000
    assert dissect([bz2.compress(GOOD), bomb])[0][0][0] == "limit"


def test_one_zstd_frame_that_expands_to_gigabytes(dissect):
    packer, filling = zstandard.ZstdCompressor(1).compressobj(), record(bytes(16 << 20))
    pieces = [packer.compress(each) for each in [GOOD, *[filling] * 128]]
    assert dissect([*pieces, packer.flush()])[0][0][0] == "limit"


def test_the_most_compressible_real_traffic_is_within_the_limit(monkeypatch):
    """Writes of zeros, in loopback's largest segments."""
    monkeypatch.setattr("iwarp.capture._net.files.capture.FREE_EXPANSION", 1 << 20)
    talk = Talk(CLIENT, SERVER).start(wire.request(wire.S), wire.reply(wire.S))
    for ulpdu in write(7, 0, bytes(16 << 20), room=65_440):
        talk.send(0, ulpdu)
    result = Result(gzip.compress(pcap(talk.segments)))
    assert (result.ops, result.findings) == ({"write": 1}, [])
