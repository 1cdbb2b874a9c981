"""`--tolerate`: faults that a team knows of, and does not want to hide other failures."""

from collections.abc import Collection
from dataclasses import replace

from iwarp._causes import Cause, Code
from iwarp.check._verdicts import is_only_swapped
from iwarp.rdmap._tolerances import read_terminate
from iwarp.testing import Segment

SWAPPED_TERMINATE = "swapped-terminate"
BARE_CLOSE = "bare-close"
NO_BUFFER_FOR_TOO_LONG = "no-buffer-for-too-long"
QUIRKS = SWAPPED_TERMINATE, BARE_CLOSE, NO_BUFFER_FOR_TOO_LONG


class Tolerance:
    """The quirks that are waived, and those of them that the current case has met."""

    def __init__(self, names: frozenset[str] = frozenset()) -> None:
        self._names = names
        self.met: set[str] = set()

    def waives(self, name: str) -> bool:
        """To be asked once the quirk has shown itself."""
        if name in self._names:
            self.met.add(name)
        return name in self._names

    def accepts(self, terminate: Segment, codes: Collection[Code], *, put_right: bool) -> bool:
        """Whether a waived quirk is all that keeps the Terminate from having one of the codes."""
        if not put_right and is_only_swapped(terminate, codes):  # it could be read either way
            return self.waives(SWAPPED_TERMINATE)
        is_no_buffer = terminate.code == Cause.NO_BUFFER.value and terminate.code not in codes
        if is_no_buffer and Cause.TOO_LONG.value in codes:
            return self.waives(NO_BUFFER_FOR_TOO_LONG)
        return False


def unswapped(terminate: Segment, *, first: bool, provoked: bool) -> Segment:
    """The Terminate in the RFC's layout. It is returned as it is unless it shows siw's."""
    body = terminate.payload
    code = read_terminate(body, first=first, provoked=provoked)[0].code
    flags = body[2]
    if flags & 0x07 and not flags & 0xE0:
        flags = int(f"{flags:08b}"[::-1], 2)
    control = bytes([code[0] << 4 | code[1], code[2], flags])
    return replace(terminate, payload=control + body[3:])
