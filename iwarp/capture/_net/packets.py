"""From a frame to the TCP segment in it: link headers, IPv4, IPv6, fragments and ESP.

No checksum is looked at, since a capture on the sending host precedes the adapter's summing.
"""

import struct
from collections import Counter
from collections.abc import Callable

from iwarp.capture._net.esp import Decryptor
from iwarp.capture._net.fragments import Fragments

Frame = tuple[int, bytes, int, float]  # link type, octets, length on the wire, time
# Addresses and ports, sequence and acknowledgment numbers, flags, window, payload, and the octets
# that the capture cut from it.
Segment = tuple[bytes, int, int, int, int, bytes, int]

ETHERNET, RAW_IP = 1, 101
# For each link type, the size of its header and where its EtherType is, if it has one.
LINK_TYPES: dict[int, tuple[int, int | None]] = {
    ETHERNET: (14, 12),
    113: (16, 14),  # Linux cooked v1
    276: (20, 0),  # Linux cooked v2
    0: (4, None),  # BSD loopback
    108: (4, None),  # OpenBSD loopback
    **dict.fromkeys((12, 14, RAW_IP, 228, 229), (0, None)),
}
_FOREIGN_LINKS = {105: "802.11", 127: "802.11", 197: "ERF", 247: "InfiniBand"}

_IP_TYPES = b"\x08\x00", b"\x86\xdd"
_VLAN_TYPES = b"\x81\x00", b"\x88\xa8", b"\x91\x00"
_TCP, _UDP, _FRAGMENT, _ESP, _AH = 6, 17, 44, 50, 51
_TUNNELS = 4, 41
_IPV6_OPTIONS = 0, 43, 60
_NAT_TRAVERSAL = (4500).to_bytes(2)  # RFC 3948
_MAX_HEADERS = 16

_IPV4 = struct.Struct(">BxHHHxB2x8s").unpack_from
_IPV6 = struct.Struct(">4xHBx32s").unpack_from
_IPV6_FRAGMENT = struct.Struct(">BxHI").unpack_from
_TCP_HEADER = struct.Struct(">4sIIBBH").unpack_from
# Nearly every frame is Ethernet, IPv4 with no options, and TCP: one call reads all three.
_USUAL: Callable[[bytes], tuple[bytes, int, int, int, bytes, int, int, int, int, int]]
_USUAL = struct.Struct(">12x3sxH2xHxB2x12sIIBBH").unpack_from


def unknown_link_type(number: int) -> str:
    name = f" ({_FOREIGN_LINKS[number]})" if number in _FOREIGN_LINKS else ""
    return f"link type {number}{name} is not Ethernet, Linux cooked, BSD loopback or raw IP"


class Unwrapper:
    def __init__(self, esp: Decryptor) -> None:
        self._esp = esp
        self._fragments = Fragments()
        self.unknown_links: Counter[int] = Counter()

    def segment(self, link_type: int, data: bytes, length: int) -> Segment | None:
        if link_type == ETHERNET:
            try:
                kind, total, fragment, protocol, key, seq, ack, words, flags, window = _USUAL(data)
            except struct.error:
                pass  # too short for TCP, but not for a last fragment
            else:
                start, end = 34 + (words >> 4 << 2), 14 + total
                usual = kind == b"\x08\x00\x45" and protocol == _TCP and not fragment & 0x3FFF
                if usual and 54 <= start <= end <= len(data):
                    return key, seq, ack, flags, window, data[start:end], 0
        try:
            return self._link(link_type, data, length if length > len(data) else len(data))
        except (struct.error, IndexError):  # cut inside a header
            return None

    def _link(self, link_type: int, data: bytes, length: int) -> Segment | None:
        if link_type not in LINK_TYPES:
            self.unknown_links[link_type] += 1
            return None
        at, type_at = LINK_TYPES[link_type]
        if type_at is not None:
            ethertype = data[type_at : type_at + 2]
            while ethertype in _VLAN_TYPES:
                ethertype, at = data[at + 2 : at + 4], at + 4
            if ethertype not in _IP_TYPES:
                return None
        return self._network(data, at, length)

    def _network(self, data: bytes, at: int, end: int) -> Segment | None:
        """Peels one header a turn. `end` is where the packet ends, captured or not."""
        protocol, addresses = _TUNNELS[0], b""
        for _ in range(_MAX_HEADERS):
            if protocol == _TCP:
                return _tcp(addresses, data, at, end)
            fragment: tuple[int, int, bool] | None = None
            if protocol in _TUNNELS and data[at] >> 4 == 4:
                first, total, identifier, bits, protocol, addresses = _IPV4(data, at)
                # Segmentation offload may leave a length of 0.
                at, end = at + (first & 15) * 4, min(end, at + total) if total else end
                if bits & 0x3FFF:
                    fragment = identifier, (bits & 0x1FFF) * 8, not bits & 0x2000
            elif protocol in _TUNNELS and data[at] >> 4 == 6:
                total, protocol, addresses = _IPV6(data, at)
                at, end = at + 40, min(end, at + 40 + total) if total else end
            elif protocol in _IPV6_OPTIONS:
                protocol, at = data[at], at + 8 + 8 * data[at + 1]
            elif protocol == _AH:
                protocol, at = data[at], at + 8 + 4 * data[at + 1]
            elif protocol == _FRAGMENT:
                protocol, bits, identifier = _IPV6_FRAGMENT(data, at)
                at, fragment = at + 8, (identifier, bits & ~7, not bits & 1)
            elif protocol == _UDP and _is_esp(data, at, end):
                protocol, at = _ESP, at + 8
            elif protocol == _ESP and (plain := self._esp.open(data[at:end], end > len(data))):
                protocol, data = plain
                at, end = 0, len(data)
            else:
                return None
            if fragment:
                identifier, offset, last = fragment
                key = addresses, protocol, identifier
                if end > len(data):
                    return None
                if not (data := self._fragments.add(key, offset, data[at:end], last)):
                    return None
                at, end = 0, len(data)
        return None


def _is_esp(data: bytes, at: int, end: int) -> bool:
    """IKE shares the port, and has zeros in place of an SPI."""
    ports = data[at : at + 2], data[at + 2 : at + 4]
    return _NAT_TRAVERSAL in ports and end - at > 16 and any(data[at + 8 : at + 12])


def _tcp(addresses: bytes, data: bytes, at: int, end: int) -> Segment | None:
    ports, seq, ack, words, flags, window = _TCP_HEADER(data, at)
    start = at + (words >> 4 << 2)
    if not at + 20 <= start <= end:
        return None
    payload = data[start:end]
    return addresses + ports, seq, ack, flags, window, payload, end - start - len(payload)
