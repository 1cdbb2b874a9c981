"""One stream's way into its protection domain: every check of an STag, then the access."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from iwarp._arguments import Octets
from iwarp._causes import Cause, Violation
from iwarp.accel._backend import HAS_ENGINE, native
from iwarp.ddp._memory import (
    ALL_RIGHTS,
    REMOTE_ATOMIC,
    REMOTE_READ,
    REMOTE_WRITE,
    ProtectionDomain,
    StagEntry,
    entries_of,
)
from iwarp.ddp._remote import MAX_OFFSET
from iwarp.ddp._spans import FileSpan, load, store
from iwarp.ddp._stags import STAGS, Grants
from iwarp.mpa._deframer import Run


class Access(NamedTuple):
    """A kind of remote access. DDP and RDMAP have different codes for the same faults."""

    name: str
    right: int
    invalid: Cause
    foreign: Cause
    bounds: Cause
    wrap: Cause


_DDP = Cause.INVALID_STAG, Cause.FOREIGN_STAG, Cause.BOUNDS, Cause.TO_WRAP
_RDMAP = Cause.RDMAP_INVALID_STAG, Cause.RDMAP_FOREIGN_STAG, Cause.RDMAP_BOUNDS, Cause.RDMAP_TO_WRAP
WRITE = Access("Write", REMOTE_WRITE, *_DDP)  # RFC 5041 section 7.1
READ = Access("Read", REMOTE_READ, *_RDMAP)  # RFC 5040 section 7.2
ATOMIC = Access("atomic operation", REMOTE_ATOMIC, *_RDMAP)  # RFC 7306 section 9


def withdrawn(stag: int, access: Access) -> Violation:
    detail = f"STag {stag:#010x} was withdrawn during the peer's {access.name}"
    return Violation(access.invalid, detail)


def live_view(entry: StagEntry, access: Access) -> memoryview | FileSpan:
    """To be called, and the view dropped again, under the entry's lock."""
    if entry.view is None:
        raise withdrawn(entry.stag, access)
    return entry.view


def fetch(entry: StagEntry, at: int, length: int) -> Octets:
    """For a Read. It needs the entry's lock, as `live_view` does."""
    try:
        return load(live_view(entry, READ), at, length)
    except (OSError, EOFError):
        raise withdrawn(entry.stag, READ) from None


def _place_in_file(run: Run, entry: StagEntry, span: FileSpan, at: int) -> None:
    """Programs watch a Write's last octets, so those go last."""
    payload, most = memoryview(run.payload()), max(run.length - 8, 0)
    try:
        store(span, at, payload[:most])
        store(span, at + most, payload[most:])
    except (OSError, EOFError):
        raise withdrawn(entry.stag, WRITE) from None


class TaggedBuffers(Grants):
    __slots__ = ("_entries", "_writing", "rights")

    def __init__(self, pd: ProtectionDomain) -> None:
        super().__init__()
        self.rights = ALL_RIGHTS  # which the peer may use, where a region grants them
        self._entries = entries_of(pd)
        self._writing: StagEntry | None = None  # in which the peer's unfinished Write began

    @property
    def any_open(self) -> bool:
        """Whether the peer can still reach any memory. This takes no lock."""
        if any(entry.is_open for entry in list(self.entries)):
            return True
        return any(each.stream is None and each.is_open for each in list(self._entries.values()))

    def revoke_all(self) -> None:
        """Withdraws what was open to this stream alone."""
        for entry in list(self.entries):
            entry.revoke()

    @property
    def identity(self) -> tuple[int, int]:
        """How the C engine knows the domain and the stream."""
        return id(self._entries), id(self)

    def find(self, stag: int) -> StagEntry | None:
        """The domain's entry, if it is valid."""
        entry: StagEntry | None = self._entries.get(stag)
        return entry if entry and entry.is_valid() else None

    def invalidated(self, stag: int) -> None:
        """Lets go of a region that the peer has invalidated through the C engine."""
        if (entry := self._entries.get(stag)) and not entry.is_open:
            entry.revoke()

    def check(self, access: Access, stag: int, offset: int, length: int) -> StagEntry:
        entry: StagEntry | None = self._entries.get(stag)
        if not (entry.is_valid() if entry else STAGS.is_foreign(stag, self._entries)):
            cause, fault = access.invalid, "which is not registered, or no longer valid"
        elif entry is None or entry.stream not in (None, self):
            cause, fault = access.foreign, "which belongs to another connection or domain"
        elif not access.right & entry.rights:
            # DDP has no code for this, so a Write takes RDMAP's, as it does on Chelsio adapters.
            right = f"remote_{access.name.split()[0]}".lower()
            cause, fault = Cause.ACCESS_RIGHTS, f"which was registered without {right}"
        elif not access.right & self.rights:
            cause, fault = Cause.ACCESS_RIGHTS, "but this connection allows no such access"
        elif entry.offset <= offset and offset + length <= entry.end:
            return entry  # whose last octet may be the last that 64 bits can address
        elif offset + length > MAX_OFFSET:
            cause, fault = access.wrap, f"where {length} octets at {offset:#x} wrap past 64 bits"
        else:
            cause = access.bounds
            fault = (
                f"where {length} octets at {offset:#x} lie outside"
                f" the region, {entry.offset:#x} to {entry.end:#x}"
            )
            if entry.offset <= offset <= entry.end:
                fault += f", and go {offset + length - entry.end} octets past its end"
        raise Violation(cause, f"the peer's {access.name} names STag {stag:#010x}, {fault}")

    def place(self, run: Run, stag: int, offset: int) -> None:
        """A Write belongs to the registration in which it began, and not to its STag."""
        begun = self._writing
        entry = begun if begun and begun.stag == stag else None
        if entry is None or entry.is_valid():
            found = self.check(WRITE, stag, offset, run.length)
            entry = entry or found
        with entry.lock:
            if isinstance(view := live_view(entry, WRITE), FileSpan):
                _place_in_file(run, entry, view, offset - entry.offset)
            else:
                run.place(view[offset - entry.offset :])
        self._writing = entry

    def end_write(self) -> None:
        self._writing = None

    def check_invalidation(self, stag: int) -> StagEntry:
        """A peer may invalidate only what is open to it alone (RFC 5040 section 8.1.1, rule 7)."""
        entry = self.find(stag)
        if entry is None or not entry.rights or entry.stream not in (None, self):
            fault = "which is not valid on this connection"
        elif entry.stream is None:
            fault = "which is shared by the whole protection domain"
        else:
            return entry
        detail = f"the peer's Send asks to invalidate STag {stag:#010x}, {fault}"
        raise Violation(Cause.CANNOT_INVALIDATE, detail)


def modify(entry: StagEntry, offset: int, operation: Callable[[int], int]) -> int:
    """Replaces 64 bits, in this machine's byte order, and returns what they were."""
    try:
        with STAGS.atomic_lock, entry.lock:
            return _modify(entry, offset - entry.offset, operation)
    except (OSError, EOFError):
        raise withdrawn(entry.stag, ATOMIC) from None


def _modify(entry: StagEntry, at: int, operation: Callable[[int], int]) -> int:
    while True:
        original = int.from_bytes(load(live_view(entry, ATOMIC), at, 8), sys.byteorder)
        if (result := operation(original)) == original:
            return original
        if not HAS_ENGINE:
            store(live_view(entry, ATOMIC), at, result.to_bytes(8, sys.byteorder))
            return original
        # The C engine may be at this word too.
        if native.compare_swap(entry.installed, at, original, result):
            return original
