"""One stream's way into its protection domain: every check of an STag, then the access."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from iwarp._causes import Cause, Violation
from iwarp.ddp._memory import Grant, ProtectionDomain, Rights
from iwarp.ddp._remote import MAX_OFFSET
from iwarp.ddp._stags import STAGS
from iwarp.mpa._deframer import Run


class Access(NamedTuple):
    """A kind of remote access. DDP and RDMAP have different codes for the same faults."""

    name: str
    right: Rights
    invalid: Cause
    foreign: Cause
    bounds: Cause
    wrap: Cause


_DDP = Cause.INVALID_STAG, Cause.FOREIGN_STAG, Cause.BOUNDS, Cause.TO_WRAP
_RDMAP = Cause.RDMAP_INVALID_STAG, Cause.RDMAP_FOREIGN_STAG, Cause.RDMAP_BOUNDS, Cause.RDMAP_TO_WRAP
WRITE = Access("Write", Rights.WRITE, *_DDP)  # RFC 5041 section 7.1
READ = Access("Read", Rights.READ, *_RDMAP)  # RFC 5040 section 7.2
ATOMIC = Access("atomic operation", Rights.ATOMIC, *_RDMAP)  # RFC 7306 section 9


def live_view(grant: Grant, access: Access) -> memoryview:
    """To be called, and the view dropped again, under the grant's lock."""
    if grant.view is None:
        detail = f"STag {grant.stag:#010x} was withdrawn during the peer's {access.name}"
        raise Violation(access.invalid, detail)
    return grant.view


class TaggedBuffers:
    """A region that is bound to one stream names that stream by this object."""

    __slots__ = ("_grants",)

    def __init__(self, pd: ProtectionDomain) -> None:
        self._grants = pd._grants

    def check(self, access: Access, stag: int, offset: int, length: int) -> Grant:
        grant = self._grants.get(stag)
        if grant is None and stag not in STAGS:
            cause, fault = access.invalid, "which is not registered, or no longer valid"
        elif grant is None or grant.stream not in (None, self):
            cause, fault = access.foreign, "which belongs to another connection or domain"
        elif access.right not in grant.rights:
            # DDP has no code for this, so a Write takes RDMAP's, as it does on Chelsio adapters.
            right = f"remote_{access.right.name}".lower()
            cause, fault = Cause.ACCESS_RIGHTS, f"which was registered without {right}"
        elif offset + length > MAX_OFFSET:
            cause, fault = access.wrap, f"where {length} octets at {offset:#x} wrap past 64 bits"
        elif offset < grant.offset or offset + length > grant.end:
            cause = access.bounds
            fault = (
                f"where {length} octets at {offset:#x} lie outside"
                f" the region, {grant.offset:#x} to {grant.end:#x}"
            )
        else:
            return grant
        raise Violation(cause, f"the peer's {access.name} names STag {stag:#010x}, {fault}")

    def place(self, run: Run, stag: int, offset: int) -> None:
        grant = self.check(WRITE, stag, offset, run.length)
        with grant.lock:
            run.place(live_view(grant, WRITE)[offset - grant.offset :])

    def check_invalidation(self, stag: int) -> Grant:
        """A peer may invalidate only what is open to it alone (RFC 5040 section 8.1.1, rule 7)."""
        grant = self._grants.get(stag)
        if grant is None or not grant.rights or grant.stream not in (None, self):
            fault = "which is not valid on this connection"
        elif grant.stream is None:
            fault = "which is shared by the whole protection domain"
        else:
            return grant
        detail = f"the peer's Send asks to invalidate STag {stag:#010x}, {fault}"
        raise Violation(Cause.CANNOT_INVALIDATE, detail)


def modify(grant: Grant, offset: int, operation: Callable[[int], int]) -> int:
    """Replaces 64 bits, in this machine's byte order, and returns what they were."""
    word = slice(offset - grant.offset, offset - grant.offset + 8)
    with STAGS.atomic_lock, grant.lock:
        original = int.from_bytes(live_view(grant, ATOMIC)[word], sys.byteorder)
        if (result := operation(original)) != original:
            live_view(grant, ATOMIC)[word] = result.to_bytes(8, sys.byteorder)
    return original
