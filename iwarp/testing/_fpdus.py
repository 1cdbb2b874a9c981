"""Single FPDUs, built with any fault and read with none excused (RFC 5044 section 4).

The endpoints' framing can make only sound FPDUs, and hands up runs of them, so this is separate.
A `position` is where in its stream an FPDU begins, or None if the stream has no markers.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import iwarp.mpa._deframer as deframer
from iwarp._errors import ProtocolError
from iwarp.accel import crc32c
from iwarp.accel._python import fpdu_size

INTERVAL = 512

Crc: TypeAlias = int | Literal["good", "bad"]


def phase(position: int | None) -> int | None:
    return None if position is None else position % INTERVAL


def _markers(size: int, position: int | None) -> dict[int, int]:
    """Each marker's place in the FPDU, and the pointer that is due there."""
    places = () if position is None else range(-position % INTERVAL, size, INTERVAL)
    length_field = 4 if 0 in places else 0
    return {place: max(place - length_field, 0) & 0xFFFF for place in places}


def build(ulpdu: bytes, position: int | None, crc: Crc, pad: int, markers: Sequence[int]) -> bytes:
    """`markers` replaces the values of the first so many markers."""
    if len(ulpdu) > 0xFFFF:
        raise ValueError(f"an FPDU holds at most 65535 octets, and this ULPDU has {len(ulpdu)}")
    wire = bytearray(len(ulpdu).to_bytes(2) + ulpdu)
    wire += bytes([pad]) * (-len(wire) % 4)
    given = iter(markers)
    for place, due in _markers(fpdu_size(len(ulpdu), phase(position)), position).items():
        wire[place:place] = next(given, due).to_bytes(4)
    if isinstance(crc, str):
        crc = crc32c(wire) ^ (crc == "bad")
    return bytes(wire) + crc.to_bytes(4, "little")


def wanted(head: bytearray, position: int | None) -> int:
    """The size of the FPDU that `head` begins, or as much as it takes to tell that."""
    # A wrong marker is refused now, or a length that is none would be waited for.
    if phase(position) == 0 and len(head) >= 6 and any(head[2:4]):
        raise ProtocolError(f"a marker of zero is due at octet {position}, not {head[:4].hex()}")
    return deframer.wanted(head, phase(position))


def opened(wire: bytes, position: int | None, *, crc: bool) -> bytes:
    """Checks a whole FPDU, and returns its ULPDU."""
    for place, due in reversed(_markers(len(wire), position).items()):
        if (found := int.from_bytes(wire[place + 2 : place + 4])) != due:
            where = (position or 0) + place
            raise ProtocolError(f"the marker at octet {where} points back {found}, not {due}")
    if crc and (stored := crc_field(wire)) != (computed := crc32c(wire[:-4])):
        raise ProtocolError(f"an FPDU has the CRC {stored:#010x}, and {computed:#010x} is due")
    return ulpdu_of(wire, position)


def ulpdu_of(wire: bytes, position: int | None) -> bytes:
    """The ULPDU of a whole FPDU, whose CRC and markers are not checked."""
    plain = bytearray(wire)
    for place in reversed(_markers(len(wire), position)):
        del plain[place : place + 4]
    return bytes(plain[2 : 2 + int.from_bytes(plain[:2])])


def crc_field(wire: bytes) -> int:
    return int.from_bytes(wire[-4:], "little")


def flip_crc(wire: bytes, bits: int) -> bytes:
    return wire[:-4] + (crc_field(wire) ^ bits).to_bytes(4, "little")
