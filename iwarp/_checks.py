"""The checks of a segment that take only numbers, and the words for one that fails.

Both engines make these checks. The C engine reports a failure by its name here.
"""

from enum import Enum

from iwarp._causes import Cause, Violation


class Check(Enum):
    """Where the RFCs assign no code, the cause is STREAM_CATASTROPHIC."""

    # RFC 5041 section 7.1
    MSN = Cause.INVALID_MSN, "the peer's {title} has MSN {found}, and {due} is due"
    MO = Cause.INVALID_MO, "a segment of the peer's {title} has MO {found}, not {due}"
    FIT = Cause.TOO_LONG, "the peer's {title} is longer than the {due} octets allowed"
    RECEIVE = Cause.NO_BUFFER, "no receive was posted for the peer's Send"
    # RFC 5040 section 7.2
    SIZE = Cause.STREAM_CATASTROPHIC, "the peer's {title} has {found} octets, not {due}"
    # Each request takes a buffer of queue 1 (section 5.2.1).
    IRD = Cause.NO_BUFFER, "the peer has more Reads and atomics outstanding than our IRD of {due}"
    READ_ASKED = Cause.INVALID_STAG, "the peer sent a Read Response that nobody asked for"
    EMPTY_READ_ASKED = Cause.UNEXPECTED_OPCODE, READ_ASKED[1]
    READ_STAG = Cause.INVALID_STAG, "a Read Response names STag {found:#010x}, not {due:#010x}"
    READ_OFFSET = Cause.BOUNDS, "a Read Response has offset {found:#x}, and {due:#x} is due"
    READ_WRAP = Cause.TO_WRAP, READ_OFFSET[1]
    READ_LENGTH = Cause.BOUNDS, "a Read Response has {found} octets, and {due} were asked for"
    # RFC 7306 section 8
    IMMEDIATE = Cause.STREAM_CATASTROPHIC, "the peer's Immediate Data is not a message of 8 octets"
    ATOMIC_OPERATION = (
        Cause.UNEXPECTED_OPCODE,
        "the peer asks for atomic operation {found}, which is reserved",
    )
    ATOMIC_ALIGNMENT = (
        Cause.STREAM_CATASTROPHIC,
        "the peer's atomic operation at {found:#x} is not 64-bit aligned",
    )
    ATOMIC_ASKED = Cause.NO_BUFFER, "the peer sent an Atomic Response that nobody asked for"
    ATOMIC_ORDER = (
        Cause.STREAM_CATASTROPHIC,
        "an Atomic Response answers request {found}, which is not the oldest",
    )

    def failed(self, found: int = 0, due: int = 0, title: str = "") -> Violation:
        cause, words = self.value
        return Violation(cause, words.format(found=found, due=due, title=title))
