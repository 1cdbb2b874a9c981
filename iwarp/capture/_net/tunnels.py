"""The headers that switches and clouds put around a mirrored packet.

Each function takes the place where its header begins. It returns the EtherType of what the header
carries, the place where that begins, and the octets by which the header names a network or a
session, if it does.
"""

from collections.abc import Callable

IPV4, IPV6, MPLS = 0x0800, 0x86DD, 0x8847
BRIDGED = 0x6558  # a whole Ethernet frame
VLANS = 0x8100, 0x88A8, 0x9100, 0x9200
NSH = 0x894F
_UNASSIGNED = 0xFFFF

MAX_PREFIX = 2048  # octets before the last tag, label or inner Ethernet header

Inner = tuple[int, int, bytes]
Opener = Callable[[bytes, int], Inner]

_ERSPAN_II, _ERSPAN_III = 0x88BE, 0x22EB
_OLD_BRIDGED = 0x6400  # Wireshark takes this for BRIDGED too
_CHECKSUM, _KEY, _SEQUENCE = 0x80, 0x20, 0x10
_GPE_PROTOCOLS = {1: IPV4, 2: IPV6, 3: BRIDGED, 4: NSH, 5: MPLS}
_TZSP_ETHERNET = b"\1\0\0\1", b"\1\1\0\1"  # version 1, received or sent
_TZSP_PORT, _TZSP_PADDING, _TZSP_END = 37008, 0, 1


def word(data: bytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def gre(data: bytes, at: int) -> Inner:
    """RFC 2784 and RFC 2890, and ERSPAN inside it (draft-foschiano-erspan)."""
    flags, kind = data[at], word(data, at + 2)
    at += 8 if flags & _CHECKSUM else 4
    key = data[at : at + 4] if flags & _KEY else b""
    at += 4 * (flags & (_KEY | _SEQUENCE)).bit_count()
    if kind == _ERSPAN_III or (kind == _ERSPAN_II and flags & _SEQUENCE):
        return _erspan(data, at)
    # ERSPAN's type I has neither a sequence number nor a header.
    return BRIDGED if kind in (_ERSPAN_II, _OLD_BRIDGED) else kind, at, key


def _erspan(data: bytes, at: int) -> Inner:
    """Switches send type III under either protocol number, so the header's version decides."""
    vlan_and_session = (int.from_bytes(data[at : at + 4]) & 0x0FFF03FF).to_bytes(4)
    if data[at] >> 4 != 2:
        return BRIDGED, at + 8, vlan_and_session
    kind = {0: BRIDGED, 2: IPV4}.get(data[at + 10] >> 2 & 31, _ERSPAN_III)
    return kind, at + (20 if data[at + 11] & 1 else 12), vlan_and_session


def _vxlan(data: bytes, at: int) -> Inner:
    """RFC 7348."""
    return BRIDGED, at + 8, data[at + 4 : at + 7]


def _vxlan_gpe(data: bytes, at: int) -> Inner:
    """draft-ietf-nvo3-vxlan-gpe. The P bit says that the header names the next protocol."""
    kind = _GPE_PROTOCOLS.get(data[at + 3], _UNASSIGNED) if data[at] & 4 else BRIDGED
    return kind, at + 8, data[at + 4 : at + 7]


def _geneve(data: bytes, at: int) -> Inner:
    """RFC 8926 section 3.4."""
    return word(data, at + 2), at + 8 + 4 * (data[at] & 63), data[at + 4 : at + 7]


def _tzsp(data: bytes, at: int) -> Inner:
    """MikroTik's mirror. Tagged fields come before the frame."""
    at += 4
    while data[at] != _TZSP_END and at <= MAX_PREFIX:
        at += 1 if data[at] == _TZSP_PADDING else 2 + data[at + 1]
    return BRIDGED, at + 1, b""


def _juniper(data: bytes, at: int) -> Inner:
    """Juniper's packet mirror, which names the mirror and the session."""
    return IPV4, at + 8, data[at : at + 8]


def mpls(data: bytes, at: int) -> Inner:
    """RFC 3032. The last label names the network."""
    while not data[at + 2] & 1:
        at += 4
        if at > MAX_PREFIX:
            return MPLS, at, b""
    return *_after_labels(data, at + 4), data[at : at + 2] + bytes([data[at + 2] >> 4])


def _after_labels(data: bytes, at: int) -> tuple[int, int]:
    """Nothing names what follows, so its shape has to tell (RFC 4928)."""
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
    30030: _juniper,
}


def in_udp(port: int, data: bytes, at: int) -> Opener | None:
    """VXLAN is often moved to another port, where its reserved zeros give it away."""
    if port in _BY_PORT:
        return _BY_PORT[port]
    if port == _TZSP_PORT and data.startswith(_TZSP_ETHERNET, at):
        return _tzsp
    plain = data[at : at + 4] == b"\x08\0\0\0" and data[at + 7 : at + 8] == b"\0"
    return _vxlan if plain and _is_ethernet(data, at + 8) else None
