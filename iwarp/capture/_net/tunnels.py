"""The headers that switches and clouds put around a mirrored packet.

Each function takes the place where its header begins. It returns the EtherType of what the header
carries, and the place where that begins.
"""

from collections.abc import Callable

IPV4, IPV6, MPLS = 0x0800, 0x86DD, 0x8847
BRIDGED = 0x6558  # a whole Ethernet frame
VLANS = 0x8100, 0x88A8, 0x9100
_NSH = 0x894F

MAX_PREFIX = 2048  # octets before the last tag, label or inner Ethernet header

Inner = tuple[int, int]
Opener = Callable[[bytes, int], Inner]

_ERSPAN_II, _ERSPAN_III = 0x88BE, 0x22EB
_CHECKSUM, _KEY, _SEQUENCE = 0x80, 0x20, 0x10
_GPE_PROTOCOLS = {1: IPV4, 2: IPV6, 3: BRIDGED, 5: MPLS}


def word(data: bytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def gre(data: bytes, at: int) -> Inner:
    """RFC 2784 and RFC 2890, and ERSPAN inside it (draft-foschiano-erspan)."""
    flags, kind = data[at], word(data, at + 2)
    at += 4 + 4 * (flags & (_CHECKSUM | _KEY | _SEQUENCE)).bit_count()
    if kind == _ERSPAN_II:  # type I has neither a sequence number nor a header
        return BRIDGED, at + 8 if flags & _SEQUENCE else at
    if kind == _ERSPAN_III:
        frame_type, has_subheader = data[at + 10] >> 2 & 31, data[at + 11] & 1
        return {0: BRIDGED, 2: IPV4}.get(frame_type, kind), at + 12 + 8 * has_subheader
    return kind, at


def _vxlan(data: bytes, at: int) -> Inner:
    """RFC 7348."""
    return BRIDGED, at + 8


def _vxlan_gpe(data: bytes, at: int) -> Inner:
    """draft-ietf-nvo3-vxlan-gpe. The P bit says that the header names the next protocol."""
    return _GPE_PROTOCOLS.get(data[at + 3], _NSH) if data[at] & 4 else BRIDGED, at + 8


def _geneve(data: bytes, at: int) -> Inner:
    """RFC 8926 section 3.4."""
    return word(data, at + 2), at + 8 + 4 * (data[at] & 63)


def mpls(data: bytes, at: int) -> Inner:
    """RFC 3032. Nothing names what follows the labels, so its shape has to tell (RFC 4928)."""
    while not data[at + 2] & 1:
        at += 4
        if at > MAX_PREFIX:
            return MPLS, at
    at += 4
    version = data[at] >> 4
    if version == 4 and word(data, at + 2) == len(data) - at:
        return IPV4, at
    has_control_word = not version and _is_ethernet(data, at + 4)  # RFC 4448 section 4.6
    if _is_ethernet(data, at) and not (has_control_word and not word(data, at)):
        return BRIDGED, at
    return (IPV4, at) if version in (4, 6) else (BRIDGED, at if version else at + 4)


def _is_ethernet(data: bytes, at: int) -> bool:
    if len(data) < at + 15:
        return False
    kind = word(data, at + 12)
    return (kind, data[at + 14] >> 4) in ((IPV4, 4), (IPV6, 6)) or kind in (*VLANS, MPLS)


_BY_PORT: dict[int, Opener] = {
    4789: _vxlan,
    8472: _vxlan,  # Linux's default
    4790: _vxlan_gpe,
    6081: _geneve,
    4754: gre,  # RFC 8086
    6635: mpls,  # RFC 7510
}


def in_udp(port: int, data: bytes, at: int) -> Opener | None:
    """VXLAN is often moved to another port, where its reserved zeros give it away."""
    if port in _BY_PORT:
        return _BY_PORT[port]
    plain = data[at : at + 4] == b"\x08\0\0\0" and data[at + 7 : at + 8] == b"\0"
    return _vxlan if plain and _is_ethernet(data, at + 8) else None
