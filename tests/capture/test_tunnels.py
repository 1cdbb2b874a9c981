"""Mirrors' tunnels, as scapy's own layers build them and as tshark reads them."""

import subprocess

import pytest
from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
from scapy.contrib.geneve import GENEVE, GeneveOptions
from scapy.contrib.mpls import MPLS, EoMCW
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN

from iwarp.capture._net.packets import MAX_HEADERS
from tests.capture.packets import Result, ethertype, pcap
from tests.capture.test_files import PAYLOAD, V4, V6, check
from tests.programs import require

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
HOSTS = {"src": "198.51.100.1", "dst": "198.51.100.2"}
OUTER, OUTER6 = ETHER / IP(**HOSTS), ETHER / IPv6(src="2001:db8:1::1", dst="2001:db8:1::2")
BRIDGED = 0x6558


def udp(port, outer=OUTER):
    return outer / UDP(sport=49152, dport=port)


def bridging(headers, destination="020000000003"):
    def wrap(packet):
        return headers / (bytes.fromhex(destination) + bytes(6) + ethertype(packet) + packet)

    return wrap


def routing(headers):
    """`headers` takes the packet's EtherType."""
    return lambda packet: headers(int.from_bytes(ethertype(packet))) / packet


def tagged(tag):
    """`tag` is in hex, from its own EtherType up to the packet's."""
    return lambda packet: bytes(ETHER)[:12] + bytes.fromhex(tag) + ethertype(packet) + packet


def after(header):
    return Ether(bytes(ETHER)[:12] + bytes.fromhex(header)[:2]) / bytes.fromhex(header)[2:]


def in_snap(packet):
    length = (8 + len(packet)).to_bytes(2).hex()
    return tagged(f"{length} aaaa03 000000")(packet)


def in_pppoe(packet):
    protocol = 0x21 if packet[0] >> 4 == 4 else 0x57
    return after(f"8864 1100 0001 {len(packet) + 2:04x} {protocol:04x}") / packet


OPTION = GeneveOptions(classid=0x108, type=1, data=bytes(8))
ERSPAN = GRE(proto=0x88BE, seqnum_present=1) / ERSPAN_II(session_id=7)
THIRD = OUTER / GRE(proto=0x22EB, seqnum_present=1)
LABELS = ETHER / MPLS(label=99, s=0) / MPLS(label=100, s=1)
TUNNELS = {
    "vxlan": bridging(udp(4789) / VXLAN(flags=8, vni=5)),
    "vxlan in IPv6": bridging(udp(4789, OUTER6) / VXLAN(flags=8, vni=5)),
    "vxlan on Linux's port": bridging(udp(8472) / VXLAN(flags=8)),
    "vxlan-gpe": routing(lambda k: udp(4790) / VXLAN(flags=12, NextProtocol=1 + (k != 0x800))),
    "geneve": bridging(udp(6081) / GENEVE(proto=BRIDGED)),
    "geneve with options": routing(lambda k: udp(6081) / GENEVE(proto=k, options=[OPTION] * 2)),
    "gre": routing(lambda kind: OUTER / GRE(proto=kind)),
    "gre with every field": routing(
        lambda kind: OUTER6 / GRE(proto=kind, chksum_present=1, key_present=1, seqnum_present=1)
    ),
    "nvgre": bridging(OUTER / GRE(proto=BRIDGED, key_present=1)),
    "gre in udp": routing(lambda kind: udp(4754) / GRE(proto=kind)),
    "erspan I": bridging(OUTER / GRE(proto=0x88BE), "100000000003"),
    "erspan II": bridging(OUTER / ERSPAN),
    "erspan III": bridging(THIRD / ERSPAN_III()),
    "erspan III with a subheader": bridging(
        THIRD / ERSPAN_III(o=1) / ERSPAN_PlatformSpecific(platf_id=3)
    ),
    "erspan III under type II's number": bridging(
        OUTER / GRE(proto=0x88BE, seqnum_present=1) / bytes(ERSPAN_III())
    ),
    "erspan II under type III's number": bridging(THIRD / bytes(ERSPAN_II())),
    "gre with the older number for Ethernet": bridging(OUTER / GRE(proto=0x6400)),
    "vn-tag": tagged("8926 80010002"),
    "cisco metadata": tagged("8909 0101 0001 0005"),
    "cisco metadata in a vlan behind a vn-tag": tagged("8926 80010002 8100 0005 8909 010100010005"),
    "e-tag": tagged("893f 0000 0001 0000"),
    "r-tag": tagged("f1c1 0000 0001"),
    "hsr": tagged("892f 0000 0001"),
    "vmlab": tagged("88de" + "00" * 22),
    "arista's long timestamp": tagged("d28b 0001 0010 00000001 00000002"),
    "arista's short timestamp": tagged("d28b 0001 0020 0001 00000002"),
    "snap": in_snap,
    "pppoe": in_pppoe,
    "provider backbone": bridging(after("88e7 00000005")),
    "trill": bridging(after("22f3 003f 0001 0002")),
    "trill with options": bridging(after("22f3 007f 0001 0002 00000000")),
    "nsh": bridging(after("894f 0fc2 0203 000001ff")),
    "nsh in vxlan-gpe": bridging(udp(4790) / bytes.fromhex("0c000004 00000100 0fc2 0203 000001ff")),
    "tzsp": bridging(udp(37008) / bytes.fromhex("01000001 00 0a01ff 01")),
    "juniper's mirror": routing(lambda _: udp(30030) / bytes(range(8))),
    "mpls": routing(lambda _: LABELS),
    "mpls in udp": routing(lambda _: udp(6635) / MPLS(s=1)),
    "mpls in gre": routing(lambda _: OUTER / GRE(proto=0x8847) / MPLS(s=1)),
    "mpls in ip": routing(lambda _: ETHER / IP(proto=137, **HOSTS) / MPLS(s=1)),
    "pseudowire": bridging(ETHER / MPLS(label=200, s=1) / EoMCW()),
    "a mirror of an overlay": bridging(
        OUTER / ERSPAN / ETHER / Dot1Q() / IP(**HOSTS) / UDP(dport=4789) / VXLAN(flags=8)
    ),
}
# tshark has to be told of these.
UNANNOUNCED = {
    "vxlan on another port": bridging(udp(10000) / VXLAN(flags=8, vni=5)),
    "fabricpath": bridging(after("8903 0060")),
    "macsec that only signs": lambda packet: (
        tagged("88e5 2000 00000001" + "00" * 8)(packet) + bytes(16)
    ),
    "erspan III of IP": routing(lambda _: THIRD / ERSPAN_III(ft=2)),
    **{
        f"pseudowire to {first}, with no control word": bridging(LABELS, f"{first}0743000003")
        for first in ("00", "45", "60", "f4")
    },
}


def wrapped(name, segments=V4):
    return [bytes((TUNNELS | UNANNOUNCED)[name](each.ip())) for each in segments]


@pytest.mark.parametrize("name", TUNNELS | UNANNOUNCED)
@pytest.mark.parametrize("segments", [V4, V6], ids=["v4", "v6"])
def test_a_tunnel_changes_no_record(name, segments):
    plain = check(pcap([each.ethernet() for each in segments]))
    assert check(pcap(wrapped(name, segments))).records == plain.records


def test_tshark_finds_the_same_segments(tmp_path):
    (tmp_path / "all").write_bytes(pcap([wrapped(name, V4[5:6])[0] for name in TUNNELS]))
    command = [require("tshark"), "-r", tmp_path / "all", "-T", "fields", "-e", "tcp.len"]
    command += ["-d", "udp.port==8472,vxlan", "-d", "mpls.label==200,pwethcw"]
    lengths = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = dict(zip(TUNNELS, lengths.splitlines(), strict=True))
    assert found == dict.fromkeys(TUNNELS, str(len(V4[5].data)))


def test_a_mirror_that_fragments():
    packets = [OUTER[IP] / ERSPAN / each.ethernet() for each in V4]
    check(pcap([bytes(ETHER / piece) for each in packets for piece in fragment(each, 600)]))


@pytest.mark.parametrize(
    "headers", [OUTER / ERSPAN, udp(4789) / VXLAN(flags=8)], ids=["gre", "udp"]
)
def test_a_mirror_that_truncates_is_like_a_snap_length(headers):
    frames = [bytes(headers / each.ethernet()[:128]) + b"\xee" * 4 for each in V4]
    result = Result(frames, max_payload=9999)
    assert (result.rules, result.connection.end) == (["snap-length"], "closed")
    first = result.messages[0]
    assert (first.length, first.cut, first.payload) == (len(PAYLOAD), True, PAYLOAD[:42])


def nested(packet, depth):
    for _ in range(depth):
        packet = bytes(IP(proto=47, **HOSTS) / (b"\0\0\x08\0" + packet))
    return bytes(12) + b"\x08\0" + packet


def test_nesting_has_a_limit():
    most = (MAX_HEADERS - 1) // 2
    check([nested(each.ip(), most) for each in V4])
    finding = Result([nested(each.ip(), most + 1) for each in V4]).finding
    assert (finding.rule, "(10 in all)" in finding.text) == ("limit", True)


@pytest.mark.parametrize("tag", [b"\x81\0\0\5", b"\x88\x47\0\0", b"\x65\x58" * 2], ids=bytes.hex)
def test_tags_and_labels_have_a_limit(tag):
    assert Result([bytes(12) + tag * 100_000]).finding.rule == "limit"


@pytest.mark.parametrize("name", TUNNELS | UNANNOUNCED)
def test_a_packet_that_ends_anywhere_in_its_headers(name):
    [frame] = wrapped(name, V4[:1])
    assert Result([frame[:size] for size in range(1, len(frame))]).records == []
