"""What a capture holds besides TCP, for the message that says why no iWARP was found."""

from collections import Counter
from typing import Literal

from iwarp._mapper_format import PORT

Layer = Literal["EtherType", "IP protocol", "UDP port", "other"]
Kind = tuple[Layer, int]

UDP: Kind = "other", 0
CUT: Kind = "other", 1
FRAGMENT: Kind = "other", 2
TOO_DEEP: Kind = "other", 3
MALFORMED: Kind = "other", 4

_NOT_TCP: dict[Kind, str] = {
    UDP: "UDP",
    ("UDP port", 4791): "RoCE v2 (RDMA, but not iWARP)",
    ("UDP port", PORT): "the iWARP port mapper",
    ("EtherType", 0x8915): "RoCE v1 (RDMA, but not iWARP)",
    ("EtherType", 0): "IEEE 802.3",
    ("EtherType", 0x0806): "ARP",
    ("EtherType", 0x8808): "Ethernet flow control",
    ("EtherType", 0x8809): "LACP",
    ("EtherType", 0x88CC): "LLDP",
    ("EtherType", 0x88F7): "PTP",
    ("IP protocol", 1): "ICMP",
    ("IP protocol", 2): "IGMP",
    ("IP protocol", 58): "ICMPv6",
    ("IP protocol", 89): "OSPF",
    ("IP protocol", 112): "VRRP",
    ("IP protocol", 132): "SCTP",
    FRAGMENT: "IP fragments",
}
# These may have TCP inside, as may any kind that has no name.
_CLOSED: dict[Kind, str] = {
    ("EtherType", 0x880B): "PPP",
    ("EtherType", 0x8864): "PPPoE",
    ("EtherType", 0x88E5): "MACsec",
    ("EtherType", 0x894F): "NSH",
    ("IP protocol", 50): "ESP",
    ("IP protocol", 115): "L2TP",
    ("UDP port", 1194): "OpenVPN",
    ("UDP port", 1701): "L2TP",
    ("UDP port", 2152): "GTP-U",
    ("UDP port", 6343): "sFlow",
    ("UDP port", 37008): "TZSP",
    ("UDP port", 51820): "WireGuard",
    CUT: "packets that end inside a header",
    TOO_DEEP: "tunnels nested too deep",
    MALFORMED: "packets with a malformed header",
}
_MAX_NAMED = 5


def udp(port: int) -> Kind:
    kind: Kind = "UDP port", port
    return kind if kind in _NOT_TCP or kind in _CLOSED else UDP


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _name(kind: Kind) -> str:
    layer, number = kind
    unnamed = f"{layer} {number:#06x}" if layer == "EtherType" else f"{layer} {number}"
    return _NOT_TCP.get(kind) or _CLOSED.get(kind) or unnamed


def _listing(kinds: Counter[Kind]) -> list[str]:
    named = kinds.most_common(_MAX_NAMED)
    rest = kinds.total() - sum(number for _, number in named)
    parts = [f"{number:,} of {_name(kind)}" for kind, number in named]
    return parts + [f"{rest:,} of other kinds"] * bool(rest)


def describe(packets: int, others: Counter[Kind], tcp: int, ports: Counter[int]) -> str:
    """`tcp` counts packets, and `ports` counts connections by their lower port."""
    if not packets:
        return "it has no packets"
    held = _listing(Counter({kind: n for kind, n in others.items() if kind in _NOT_TCP}))
    closed = _listing(Counter({kind: n for kind, n in others.items() if kind not in _NOT_TCP}))
    if tcp:
        busiest = [str(port) for port, _ in ports.most_common(_MAX_NAMED)]
        where = ", ".join(busiest) + " and others" * (len(ports) > _MAX_NAMED)
        where = f"{count(ports.total(), 'connection')}, port{'s' * (len(ports) > 1)} {where}"
        held.insert(0, f"{tcp:,} of TCP ({where if ports else 'acknowledgments alone'})")
    text = f"it has {count(packets, 'packet')}" + f": {', '.join(held)}" * bool(held)
    return f"{text}; not opened: {', '.join(closed)}" if closed else text
