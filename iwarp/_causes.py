"""Every reason that a Terminate can give, and the exception that carries one up the layers."""

from enum import Enum

Code = tuple[int, int, int]  # layer, error type, error code


class Cause(Enum):
    """The values are those of the Terminate Control field."""

    # RDMAP: RFC 5040 section 4.8
    RDMAP_CATASTROPHIC = 0, 0, 0x00
    RDMAP_INVALID_STAG = 0, 1, 0x00
    RDMAP_BOUNDS = 0, 1, 0x01
    ACCESS_RIGHTS = 0, 1, 0x02
    RDMAP_FOREIGN_STAG = 0, 1, 0x03
    RDMAP_TO_WRAP = 0, 1, 0x04
    CANNOT_INVALIDATE = 0, 1, 0x09
    UNSPECIFIED_PROTECTION = 0, 1, 0xFF
    RDMAP_VERSION = 0, 2, 0x05
    UNEXPECTED_OPCODE = 0, 2, 0x06
    STREAM_CATASTROPHIC = 0, 2, 0x07
    GLOBAL_CATASTROPHIC = 0, 2, 0x08
    INVALIDATE_FAILED = 0, 2, 0x09
    UNSPECIFIED_OPERATION = 0, 2, 0xFF
    # DDP: RFC 5041 section 7.2
    DDP_CATASTROPHIC = 1, 0, 0x00
    INVALID_STAG = 1, 1, 0x00
    BOUNDS = 1, 1, 0x01
    FOREIGN_STAG = 1, 1, 0x02
    TO_WRAP = 1, 1, 0x03
    TAGGED_VERSION = 1, 1, 0x04
    INVALID_QN = 1, 2, 0x01
    NO_BUFFER = 1, 2, 0x02
    INVALID_MSN = 1, 2, 0x03
    INVALID_MO = 1, 2, 0x04
    TOO_LONG = 1, 2, 0x05
    UNTAGGED_VERSION = 1, 2, 0x06
    # MPA: RFC 5044 section 8, RFC 6581 section 8
    TCP_LOST = 2, 0, 0x01
    BAD_CRC = 2, 0, 0x02
    BAD_MARKER = 2, 0, 0x03
    BAD_STARTUP = 2, 0, 0x04
    SETUP_FAILED = 2, 0, 0x05
    INSUFFICIENT_IRD = 2, 0, 0x06
    NO_MATCHING_RTR = 2, 0, 0x07

    @property
    def is_mpa(self) -> bool:
        code: Code = self.value
        return code >= (2, 0, 0)


_WORDS: dict[Code, str] = {
    Cause.RDMAP_CATASTROPHIC.value: "local catastrophic error in RDMAP",
    Cause.RDMAP_INVALID_STAG.value: "invalid STag",
    Cause.RDMAP_BOUNDS.value: "base or bounds violation",
    Cause.ACCESS_RIGHTS.value: "access rights violation",
    Cause.RDMAP_FOREIGN_STAG.value: "STag not associated with this stream",
    Cause.RDMAP_TO_WRAP.value: "tagged offset wraps",
    Cause.CANNOT_INVALIDATE.value: "STag cannot be invalidated",
    Cause.UNSPECIFIED_PROTECTION.value: "unspecified protection error",
    Cause.RDMAP_VERSION.value: "invalid RDMAP version",
    Cause.UNEXPECTED_OPCODE.value: "unexpected opcode",
    Cause.STREAM_CATASTROPHIC.value: "catastrophic error on this stream",
    Cause.GLOBAL_CATASTROPHIC.value: "global catastrophic error",
    Cause.INVALIDATE_FAILED.value: "STag cannot be invalidated",
    Cause.UNSPECIFIED_OPERATION.value: "unspecified operation error",
    Cause.DDP_CATASTROPHIC.value: "local catastrophic error in DDP",
    Cause.INVALID_STAG.value: "invalid STag",
    Cause.BOUNDS.value: "base or bounds violation",
    Cause.FOREIGN_STAG.value: "STag not associated with this stream",
    Cause.TO_WRAP.value: "tagged offset wraps",
    Cause.TAGGED_VERSION.value: "invalid DDP version",
    Cause.INVALID_QN.value: "invalid queue number",
    Cause.NO_BUFFER.value: "no buffer available",
    Cause.INVALID_MSN.value: "MSN out of range",
    Cause.INVALID_MO.value: "invalid message offset",
    Cause.TOO_LONG.value: "message too long for the buffer",
    Cause.UNTAGGED_VERSION.value: "invalid DDP version",
    Cause.TCP_LOST.value: "TCP connection closed or lost",
    Cause.BAD_CRC.value: "CRC error",
    Cause.BAD_MARKER.value: "marker and ULPDU length disagree",
    Cause.BAD_STARTUP.value: "invalid MPA Request or Reply",
    Cause.SETUP_FAILED.value: "local catastrophic error during set-up",
    Cause.INSUFFICIENT_IRD.value: "insufficient IRD resources",
    Cause.NO_MATCHING_RTR.value: "no matching RTR option",
}


def meaning(code: Code) -> str | None:
    """What the RFCs call a code, or None if they do not define it."""
    # RDMAP's local catastrophic error may carry any code (RFC 5040 section 4.8).
    return _WORDS.get((0, 0, 0) if code[:2] == (0, 0) else code)


def describe(code: Code) -> str:
    return f"{meaning(code) or 'unknown error'} ({code[0]}/{code[1]}/{code[2]})"


class Violation(Exception):
    """The peer broke a rule. `rdmap.Connection` turns this into a Terminate."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause
        # What the Terminate quotes, filled in on the way up (RFC 5040 section 4.8).
        self.segment_length: int | None = None
        self.ddp_header = b""
        self.rdma_header = b""
