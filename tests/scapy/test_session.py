"""`sniff` with the session, and `rdpcap` without."""

import io
import socket
import subprocess
from random import Random

import pytest
from scapy.layers.inet import TCP
from scapy.layers.l2 import Ether
from scapy.sendrecv import sniff
from scapy.supersocket import SimpleSocket
from scapy.utils import rdpcap, wrpcap

from iwarp.scapy import FPDU, MPAReply, MPARequest, MPASession, RDMAAtomicRequest
from tests import wire
from tests.capture import mangling
from tests.capture.packets import PCAPS, Result, Talk, pcap
from tests.capture.test_tcp import MODES, traffic
from tests.programs import require


def sniffed(segments, **options):
    return sniff(offline=io.BytesIO(pcap(segments, **options)), session=MPASession)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("mangle", [mangling.everything, mangling.mirror, mangling.strip])
def test_every_fpdu_comes_once(mode, mangle):
    talk, _ = traffic(random := Random(7), MODES[mode], count=6)
    packets = sniffed(mangle(talk.segments, random))
    for _, port in talk.ends:
        sent = [each.data for each in talk.segments[5:] if each.data and each.source[1] == port]
        assert [bytes(each[FPDU]) for each in packets[FPDU] if each.sport == port] == sent
    assert len(packets[MPARequest]) == len(packets[MPAReply]) == (mangle is not mangling.strip)


def test_connections_stay_apart_and_other_traffic_is_dropped():
    ends = [(("::1", 5), ("::2", 6)), (("::1", 6), ("::2", 5))]
    talks = [Talk(*pair).start().send(0, wire.send(1, b"x" * 99)) for pair in ends]
    cut = [mangling.recut(talk.segments, Random(1)) for talk in talks]
    mixed = [each for pair in zip(*cut, strict=True) for each in pair]
    packets = sniffed(Talk().raw(0, b"hello, world").segments + mixed)
    assert len(packets) == 6
    assert [(each.sport, each.data) for each in packets[FPDU]] == [(5, b"x" * 99), (6, b"x" * 99)]
    assert float(packets[-1].time) == pytest.approx(0.006)


def test_a_cut_fpdu_has_no_crc():
    talk = Talk().start().send(0, wire.send(1, bytes(500))).send(0, wire.send(2))
    fpdus = [each[FPDU] for each in sniffed(talk.segments, snap=128)[FPDU]]
    assert [(each.msn, each.length, each.crc is None) for each in fpdus] == [
        (1, 518, True),
        (2, 18, False),
    ]


def test_a_list_of_packets():
    packets = [Ether(each.ethernet()) for each in Talk().start().send(0, wire.send(1)).segments]
    assert len(sniff(offline=packets, session=MPASession)[FPDU]) == 1


@pytest.mark.parametrize(("missed", "count"), [(0, 3), (5, 1)])
def test_a_live_socket_yields_each_fpdu_as_it_is_whole(missed, count):
    talk, (near, far) = Talk().start(), socket.socketpair(type=socket.SOCK_DGRAM)
    fpdu = wire.fpdu(wire.send(1, b"hello"))
    with near, far:
        for each in talk.raw(0, fpdu[:1]).raw(0, fpdu[1:]).segments[missed:]:
            far.send(each.ethernet())
        source = SimpleSocket(near, Ether)
        packets = sniff(opened_socket=source, session=MPASession, count=count, timeout=20)
    assert packets[count - 1].data == b"hello"


def saved(packets, folder):
    wrpcap(str(folder / "saved"), packets)
    return folder / "saved"


def gist(source):
    result = Result(source, max_payload=1 << 20)
    return [(each.sender, each.op, each.payload) for each in result.messages], result.errors


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("mangle", [mangling.recut, mangling.everything])
def test_its_packets_can_be_saved_and_read_again(mode, mangle, tmp_path):
    talk, _ = traffic(random := Random(7), MODES[mode], count=6)
    path = saved(sniffed(mangle(talk.segments, random)), tmp_path)
    assert (gist(path), Result(path).findings) == (gist(talk.segments), [])


def test_a_gap_is_still_one_when_they_are_saved(tmp_path):
    talk = Talk().start()
    for msn in range(1, 6):
        talk.send(0, wire.send(msn, b"data"))
    del talk.segments[7]
    result = Result(saved(sniffed(talk.segments), tmp_path))
    assert ([each.msn for each in result.messages], result.errors) == ([1, 2, 4, 5], [])
    assert "gap" in result.rules


def test_tshark_follows_the_saved_packets(tmp_path):
    packets = sniff(offline=str(PCAPS / "siw-nfs.pcap"), session=MPASession)
    command = [require("tshark"), "-r", saved(packets, tmp_path), "-Tfields", "-eframe.number"]
    shown = subprocess.check_output([*command, "-Y", "iwarp_mpa && !tcp.analysis.flags"])
    assert len(shown.split()) == len(packets)


def test_rdpcap():
    packets = rdpcap(str(PCAPS / "self-atomics.pcap"))
    assert [each[RDMAAtomicRequest].data for each in packets[RDMAAtomicRequest]] == [5, 9]
    assert all(
        FPDU in each or MPARequest in each or MPAReply in each
        for each in packets
        if each[TCP].payload
    )


def test_the_end_of_one_file_does_not_end_the_others():
    files = [str(PCAPS / name) for name in ("self-rejection.pcap", "self-markers.pcap")]
    apart = sum(len(sniff(offline=each, session=MPASession)) for each in files)
    assert len(sniff(offline=files, session=MPASession)) == apart
