"""An FPDU that failed MPA's checks, put into words."""

from iwarp.accel import crc32c
from iwarp.accel._python import BAD_CRC
from iwarp.capture._mpa.boundaries import marker_places, pointer_due
from iwarp.capture._rules import Fault, Rule
from iwarp.mpa._deframer import BadFpdu
from iwarp.rdmap._tolerances import unsummed_terminate


def explain(fault: int, wire: bytes, phase: int | None, *, first: bool) -> Fault:
    if fault != BAD_CRC:
        return Rule.BAD_MARKER, _marker(wire, phase)
    violation = BadFpdu(fault, wire)
    if first and unsummed_terminate(violation):
        text = "the peer's Terminate has no CRC, as when Linux siw refuses a Reply"
        return Rule.UNSUMMED_TERMINATE, text
    text = str(violation).replace("an FPDU", "the peer's FPDU")
    if not any(wire[-4:]):
        text += "; CRCs are on, and it seems not to send them"
    elif int.from_bytes(wire[-4:]) == crc32c(wire[:-4]):
        text += "; the field is in the wrong byte order"
    return Rule.BAD_CRC, text


def _marker(wire: bytes, phase: int | None) -> str:
    pointers = (
        (place, int.from_bytes(wire[place + 2 : place + 4]), pointer_due(place, phase))
        for place in marker_places(len(wire), phase)
    )
    place, found, due = next(each for each in pointers if each[1] & ~3 != each[2] & 0xFFFF)
    text = f"the peer's marker at octet {place} of an FPDU has FPDUPTR {found:#06x}, not {due:#06x}"
    for at in range(4, min(len(wire), 1 << 16), 4):
        swapped = pointer_due(at, phase).to_bytes(2, "little")
        if wire[at : at + 4] == b"\0\0" + swapped and swapped != swapped[::-1]:
            text += "; its pointers are little-endian"
            if at not in marker_places(len(wire), phase):
                text += f", and its markers have drifted: one is at octet {at}"
            break
    return text
