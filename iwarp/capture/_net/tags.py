"""What switches put between an Ethernet header and IP, by EtherType.

Each function takes the place just after that EtherType, as those for tunnels do.
"""

from iwarp.capture._net.tunnels import BRIDGED, IPV4, IPV6, MPLS, NSH, VLANS, Inner, Opener, word
from iwarp.capture._net.tunnels import mpls as _mpls

MAX_LENGTH = 1500  # an EtherType up to this is IEEE 802.3's length
UNKNOWN = -1  # stands for the EtherType of what cannot be read
_SNAP = b"\xaa\xaa\x03\0\0\0"


def vlan_name(data: bytes, at: int) -> bytes:
    """IEEE 802.1Q. A tag of VLAN 0 gives only a priority."""
    number = (data[at] & 15) << 8 | data[at + 1]
    return number.to_bytes(2) if number else b""


def _vlan(data: bytes, at: int) -> Inner:
    return word(data, at + 2), at + 4, vlan_name(data, at)


def _of_size(size: int) -> Opener:
    return lambda data, at: (word(data, at + size), at + size + 2, b"")


def _bridged(data: bytes, at: int) -> Inner:
    return word(data, at + 12), at + 14, b""


def _backbone(data: bytes, at: int) -> Inner:
    """IEEE 802.1ah."""
    return BRIDGED, at + 4, data[at + 1 : at + 4]


def _fabricpath(data: bytes, at: int) -> Inner:
    return BRIDGED, at + 2, b""


def _trill(data: bytes, at: int) -> Inner:
    """RFC 6325 section 3.1."""
    return BRIDGED, at + 6 + 4 * (word(data, at) >> 6 & 31), b""


def _nsh(data: bytes, at: int) -> Inner:
    """RFC 8300 section 2.2."""
    kind = {1: IPV4, 2: IPV6, 3: BRIDGED, 4: NSH, 5: MPLS}.get(data[at + 3], UNKNOWN)
    return kind, at + max(8, 4 * (data[at + 1] & 63)), data[at + 4 : at + 7]


def _arista(data: bytes, at: int) -> Inner:
    """A timestamp, of 64 bits in version 1 and of 48 in version 2."""
    size = {1: 12, 2: 10}.get(data[at + 3] >> 4) if word(data, at) == 1 else None
    return (word(data, at + size), at + size + 2, b"") if size else (UNKNOWN, at, b"")


def _macsec(data: bytes, at: int) -> Inner:
    """IEEE 802.1AE section 9.5. Without the E and C bits, it signs and does not encrypt."""
    size = 14 if data[at] & 0x20 else 6
    return UNKNOWN if data[at] & 0x0C else word(data, at + size), at + size + 2, b""


def _pppoe(data: bytes, at: int) -> Inner:
    """RFC 2516 section 6."""
    return {0x21: IPV4, 0x57: IPV6}.get(word(data, at + 6), UNKNOWN), at + 8, data[at + 2 : at + 4]


def snap(data: bytes, at: int) -> Inner:
    """RFC 1042."""
    return word(data, at + 6) if data.startswith(_SNAP, at) else UNKNOWN, at + 8, b""


OPENERS: dict[int, Opener] = {
    **dict.fromkeys(VLANS, _vlan),
    **dict.fromkeys((MPLS, 0x8848), _mpls),
    BRIDGED: _bridged,
    NSH: _nsh,
    0x22F3: _trill,
    0x8864: _pppoe,
    0x88DE: _of_size(22),  # VMware Lab Manager
    0x88E5: _macsec,
    0x88E7: _backbone,
    0x8903: _fabricpath,
    0x8909: _of_size(6),  # Cisco's metadata, which holds a security group's tag
    0x8926: _of_size(4),  # VN-Tag
    0x892F: _of_size(4),  # HSR, IEC 62439-3
    0x893F: _of_size(6),  # E-Tag, IEEE 802.1BR
    0xD28B: _arista,
    0xF1C1: _of_size(4),  # R-Tag, IEEE 802.1CB
}
