"""From a frame to the TCP segment in it: link headers, tunnels, IPv4, IPv6, fragments and ESP.

No checksum is looked at, since a capture on the sending host precedes the adapter's summing.
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterator

from iwarp._mapper_format import PORT as MAPPER_PORT
from iwarp.capture._net import census as _census
from iwarp.capture._net import tags as _tags
from iwarp.capture._net import tunnels as _tunnels
from iwarp.capture._net.esp import Decryptor
from iwarp.capture._net.fragments import Fragments
from iwarp.capture._net.links import ETHERNET, LINK_TYPES, NO_PACKET, Vantage, unknown_link_type
from iwarp.capture._net.paths import MAX_VIEWS, Paths, Segment
from iwarp.capture._net.tunnels import IPV4, IPV6, MAX_PREFIX, word
from iwarp.capture._rules import Fault, Rule
from iwarp.capture._tcp.header import ACK, SYN

MAX_HEADERS = 32  # of IP, its extensions, UDP and GRE, in one packet

_TCP, _UDP, _FRAGMENT, _GRE, _ESP, _AH, _MPLS_IN_IP = 6, 17, 44, 47, 50, 51, 137
_IP = 4, 41
_IPV6_OPTIONS = 0, 43, 60
_NAT_TRAVERSAL = 4500  # RFC 3948

_IPV4 = struct.Struct(">BxHHHxB2x8s").unpack_from
_IPV6 = struct.Struct(">4xHBx32s").unpack_from
_IPV6_FRAGMENT = struct.Struct(">BxHI").unpack_from
_TCP_HEADER = struct.Struct(">4sIIBBH").unpack_from
# Nearly every frame is Ethernet, IPv4 with no options, and TCP: one call reads all three.
_USUAL: Callable[[bytes], tuple[bytes, int, int, int, bytes, int, int, int, int, int]]
_USUAL = struct.Struct(">12x3sxH2xHxB2x12sIIBBH").unpack_from
_VLAN = b"\x81\0"  # without this one tag, the frame may well be a usual one
_DONT_FRAGMENT = 0x4000
# By the octet that has TCP's data offset. One that is too small is beyond any packet's end.
_PAYLOAD_START = [34 + (octet >> 4 << 2) if octet >= 0x50 else 1 << 17 for octet in range(256)]


class _NoSegment(Exception):
    def __init__(self, kind: _census.Kind) -> None:
        self.kind = kind


class Unwrapper:
    def __init__(self, esp: Decryptor) -> None:
        self._esp = esp
        self.fragments = Fragments()
        self.unknown_links: Counter[int] = Counter()
        self.others: Counter[_census.Kind] = Counter()  # the packets that gave no segment
        self.notes = 0
        self.datagram = b""  # the port mapper's, if the last frame held one and nobody has taken it
        # Most captures see everything in one place. Until this one shows a second, only each
        # direction's latest numbers are kept, for `Paths` to start from.
        self._paths: Paths | None = None
        self._home: bytes | None = None  # the network of that place
        self._latest: dict[bytes, tuple[int, int, int]] = {}

    def faults(self) -> Iterator[Fault]:
        yield from self._esp.faults()
        for number, count in self.unknown_links.items():
            text = f"packets ({count} in all) were not read, since {unknown_link_type(number)}"
            yield Rule.UNKNOWN_LINK_TYPE, text
        if count := self.others[_census.TOO_DEEP]:
            text = f"packets with over {MAX_HEADERS} nested headers, or over {MAX_PREFIX} octets"
            yield Rule.LIMIT, f"{text} of tunnels' headers and tags, were not read ({count} in all)"

    def segment(
        self,
        link_type: int,
        data: bytes,
        length: int,
        vantage: Vantage | None = None,
        network: bytes = b"",
    ) -> Segment | None:
        """None if the frame holds no TCP, or holds a copy of what was seen in another place.

        `network` names a VLAN whose tag has been taken off.
        """
        if link_type == ETHERNET:
            try:
                kind, total, fragment, protocol, key, seq, ack, words, flags, window = _USUAL(data)
            except struct.error:
                pass  # too short for TCP, but not for a last fragment
            else:
                start, end = _PAYLOAD_START[words], 14 + total
                if (
                    kind == b"\x08\x00\x45"
                    and protocol == _TCP
                    and (fragment == _DONT_FRAGMENT or fragment == 0)
                    and start <= end <= len(data)
                ):
                    segment = key, seq, ack, flags, window, data[start:end], 0
                    if vantage is None and network == self._home and key in self._latest:
                        self._latest[key] = seq, ack, flags
                        return segment
                    return self._place(segment, vantage, network)
                if kind[:2] == _VLAN and not network and (network := _tags.vlan_name(data, 14)):
                    return self.segment(
                        ETHERNET, data[:12] + data[16:], length - 4, vantage, network
                    )
        elif link_type == NO_PACKET:
            self.notes += 1
            return None
        elif link_type not in LINK_TYPES:
            self.unknown_links[link_type] += 1
            return None
        at, type_at = LINK_TYPES[link_type]
        try:
            end = length if length > len(data) else len(data)
            if type_at is not None:
                at, network = _to_ip(data, word(data, type_at), at, network)
            segment, network = self._network(data, at, end, network)
        except (struct.error, IndexError):
            self.others[_census.CUT] += 1
        except _NoSegment as other:
            self.others[other.kind] += 1
        else:
            return self._place(segment, vantage, network)
        return None

    def _place(self, segment: Segment, vantage: Vantage | None, network: bytes) -> Segment | None:
        if not self._paths:
            if self._home is None:
                self._home = network
            if vantage is None and network == self._home:
                if len(self._latest) >= MAX_VIEWS:
                    self._latest.clear()
                self._latest[segment[0]] = segment[1:4]
                return segment
            self._paths = Paths()
            for key, (seq, ack, flags) in self._latest.items():
                self._paths.take((key, seq, ack, flags & (SYN | ACK), 0, b"", 0), None, self._home)
            self._latest.clear()
        return self._paths.take(segment, vantage, network)

    def _network(self, data: bytes, at: int, end: int, network: bytes) -> tuple[Segment, bytes]:
        """Peels one header a turn. `end` is where the packet ends, captured or not."""
        protocol, addresses, mirrored = _IP[0], b"", False
        for _ in range(MAX_HEADERS + 1):
            if protocol == _TCP:
                return _tcp(addresses, data, at, end), network
            fragment: tuple[int, int, bool] | None = None
            tunnel: _tunnels.Opener | None = None
            if protocol in _IP:
                network += addresses  # the ends of the tunnel, if this is in one
                if (version := data[at] >> 4) == 4:
                    first, total, identifier, bits, protocol, addresses = _IPV4(data, at)
                    stop, at = at + total, at + (first & 15) * 4
                    if bits & 0x3FFF:
                        fragment = identifier, (bits & 0x1FFF) * 8, not bits & 0x2000
                elif version == 6:
                    total, protocol, addresses = _IPV6(data, at)
                    stop, at = at + 40 + total, at + 40
                else:
                    raise _NoSegment(_census.MALFORMED)
                # Segmentation offload may leave a length of 0. A mirror may cut a packet short.
                if total and (stop < end or mirrored):
                    end = stop
            elif protocol == _UDP:
                port = word(data, at + 2)
                tunnel = _tunnels.in_udp(port, data, at + 8)
                if not (tunnel or _is_esp(data, at, end)):
                    if MAPPER_PORT in (port, word(data, at)):
                        self.datagram, port = bytes(data[at + 8 : end]), MAPPER_PORT
                    raise _NoSegment(_census.udp(port))
                protocol, at = _ESP, at + 8
            elif protocol == _GRE:
                tunnel = _tunnels.gre
            elif protocol == _MPLS_IN_IP:  # RFC 4023
                tunnel = _tunnels.mpls
            elif protocol in _IPV6_OPTIONS:
                protocol, at = data[at], at + 8 + 8 * data[at + 1]
            elif protocol == _AH:
                protocol, at = data[at], at + 8 + 4 * data[at + 1]
            elif protocol == _FRAGMENT:
                protocol, bits, identifier = _IPV6_FRAGMENT(data, at)
                at, fragment = at + 8, (identifier, bits & ~7, not bits & 1)
            elif protocol == _ESP and (
                plain := self._esp.open(addresses, data[at:end], end > len(data))
            ):
                protocol, data = plain
                at, end = 0, len(data)
            else:
                raise _NoSegment(("IP protocol", protocol))
            if tunnel:
                data, protocol, mirrored = data[:end], _IP[0], True
                ethertype, at, name = tunnel(data, at)
                at, network = _to_ip(data, ethertype, at, network + name)
            elif fragment:
                identifier, offset, last = fragment
                key = network, addresses, protocol, identifier
                whole = end <= len(data) and self.fragments.add(key, offset, data[at:end], last)
                if not whole:
                    raise _NoSegment(_census.FRAGMENT)
                data, at, end = whole, 0, len(whole)
        raise _NoSegment(_census.TOO_DEEP)


def _to_ip(data: bytes, ethertype: int, at: int, network: bytes) -> tuple[int, bytes]:
    """Passes tags, labels and the Ethernet headers inside tunnels, and adds what they name."""
    while ethertype != IPV4 and ethertype != IPV6:
        if at > MAX_PREFIX:
            raise _NoSegment(_census.TOO_DEEP)
        is_length = ethertype <= _tags.MAX_LENGTH
        opener = _tags.snap if is_length else _tags.OPENERS.get(ethertype)
        inner, at, name = opener(data, at) if opener else (_tags.UNKNOWN, at, b"")
        if inner == _tags.UNKNOWN:
            raise _NoSegment(("EtherType", 0 if is_length else ethertype))
        ethertype, network = inner, network + name
    return at, network


def _is_esp(data: bytes, at: int, end: int) -> bool:
    """IKE shares the port, and has zeros in place of an SPI."""
    ports = word(data, at), word(data, at + 2)
    return _NAT_TRAVERSAL in ports and end - at > 16 and any(data[at + 8 : at + 12])


def _tcp(addresses: bytes, data: bytes, at: int, end: int) -> Segment:
    ports, seq, ack, words, flags, window = _TCP_HEADER(data, at)
    start = at + (words >> 4 << 2)
    if not at + 20 <= start <= end:
        raise _NoSegment(_census.MALFORMED)
    payload = data[start:end]
    return addresses + ports, seq, ack, flags, window, payload, end - start - len(payload)
