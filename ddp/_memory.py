"""Protection domains and the memory regions in them (RFC 5041 section 8.2)."""

from typing import Any, Self

from iwarp._arguments import Buffer, integer, octets
from iwarp._forks import after_fork
from iwarp._locks import RLock
from iwarp._pins import unpins
from iwarp.accel._backend import HAS_ENGINE, native
from iwarp.ddp._remote import MAX_OFFSET, MAX_STAG, RemoteBuffer
from iwarp.ddp._spans import FileSpan, part_of
from iwarp.ddp._stags import STAGS, Domain, Grants

# A region's rights are the sum of these. An enum's arithmetic would double the cost of registering.
REMOTE_READ, REMOTE_WRITE, REMOTE_ATOMIC = 1, 2, 4
ALL_RIGHTS = 7


def rights_of(read: bool, write: bool, atomic: bool) -> int:
    return (
        (REMOTE_READ if read else 0)
        | (REMOTE_WRITE if write else 0)
        | (REMOTE_ATOMIC if atomic else 0)
    )


def _place_of(view: memoryview | FileSpan) -> tuple[Any, ...]:
    if isinstance(view, FileSpan):
        return b"", view.file.fileno(), view.position, view.length
    return (view,)


class StagEntry:
    """What one STag opens to peers. `view` is None once that is revoked.

    Whoever touches `view` holds `lock`, and holds it only to copy, never to wait for a peer. So
    revocation is both prompt and final (RFC 5040 section 8.1.1, rule 6). The C engine has a
    table of its own, with the same entries and the same promise.
    """

    __slots__ = (
        "domain",
        "end",
        "installed",
        "lock",
        "offset",
        "parent",
        "rights",
        "stag",
        "stream",
        "view",
        "windows",
    )

    def __init__(
        self,
        domain: Domain,
        view: memoryview | FileSpan,
        offset: int,
        rights: int,
        stream: Grants | None,
        stag: int | None = None,
    ) -> None:
        self.domain = domain
        self.view: memoryview | FileSpan | None = view
        self.offset, self.end = offset, offset + len(view)
        self.rights = rights
        self.stream = stream  # the only one that may use it, or None for all in the domain
        self.lock = RLock()  # a signal handler may close it in the middle of a copy
        self.parent: StagEntry | None = None
        self.windows: set[StagEntry] = set()
        self.stag = stag = stag or STAGS.allocate(domain)
        self.installed: object = None
        if HAS_ENGINE:  # which knows a domain and a stream by their ids
            self.installed = native.register(
                id(domain),
                id(stream) if stream else 0,
                stag,
                rights & REMOTE_READ,
                rights & REMOTE_WRITE,
                rights & REMOTE_ATOMIC,
                offset,
                *_place_of(view),
            )
        domain[self.stag] = self
        if stream:
            stream.entries.add(self)

    @property
    def is_open(self) -> bool:
        """Whether a peer can still use it. This takes no lock, and changes nothing."""
        return self.view is not None and (not HAS_ENGINE or native.is_valid(self.installed))

    def is_valid(self) -> bool:
        """If a peer has invalidated it through the C engine, this also completes that."""
        if self.view is not None and not self.is_open:
            self.revoke()
        return self.view is not None

    def revoke(self) -> None:
        with self.lock:
            if (view := self.view) is not None:
                if HAS_ENGINE:
                    native.deregister(self.installed)
                self.view = None
                if isinstance(view, memoryview):
                    view.release()  # with no GIL, another thread's object may outlive its drop
        with STAGS.lock:
            if self.domain.get(self.stag) is self:
                STAGS.retire(self.stag)
                del self.domain[self.stag]
            if self.stream:
                self.stream.entries.discard(self)
            dead = self  # is forgotten, unless a close of its parent must still reach its windows
            while dead.parent and dead.view is None and not dead.windows:
                dead.parent.windows.discard(dead)
                dead = dead.parent

    def close(self) -> None:
        if self.parent or self.domain.get(self.stag) is self:  # or else that is wholly done
            self.revoke()
        if not self.windows:  # and after `revoke`, none can be opened
            return
        with STAGS.lock:
            windows = list(self.windows)
        for window in windows:
            window.close()


@after_fork
def _renew_locks() -> None:
    """A thread that was copying when the process forked is not there to release its lock."""
    STAGS.renew_locks()
    for entry in STAGS.entries():
        entry.lock = RLock()


class ProtectionDomain:
    """A set of memory regions. Every connection that is given it as `pd` can reach them."""

    def __init__(self) -> None:
        self._entries = Domain()
        self._closed = self._used = False

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed

    @unpins
    def register(
        self,
        buffer: Buffer | FileSpan,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
        offset: int = 0,
        stag: int | None = None,
    ) -> "MemoryRegion":
        """Opens `buffer` to the peers of all the domain's connections, and returns the region.

        The arguments are those of `Connection.register`. No peer may invalidate a region that is
        shared in this way.
        """
        rights = rights_of(remote_read, remote_write, remote_atomic)
        return register(self, buffer, rights, offset, stag, stream=None)

    def close(self) -> None:
        """Closes every region of the domain."""
        with STAGS.lock:
            self._closed = True
            entries = list(self._entries.values())
        for entry in entries:
            entry.revoke()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class MemoryRegion:
    """Memory that has been opened to peers, or a window on a part of it.

    While the region is valid, its buffer cannot be resized or closed. A region stays open until it
    is closed or invalidated, or its protection domain is closed, even if you drop it.
    """

    __slots__ = ("_entry", "_pd")

    def __init__(self, pd: ProtectionDomain, entry: StagEntry) -> None:
        self._pd = pd
        self._entry = entry

    def __repr__(self) -> str:
        return f"<MemoryRegion {self.remote}{'' if self.valid else ' invalid'}>"

    @property
    def stag(self) -> int:
        """The 32-bit key by which a peer names the region."""
        return self._entry.stag

    @property
    def remote(self) -> RemoteBuffer:
        """The STag, offset and length that a peer needs in order to use the region."""
        entry = self._entry
        return RemoteBuffer(entry.stag, entry.offset, entry.end - entry.offset)

    @property
    def valid(self) -> bool:
        """False once the region is closed, or either side has invalidated it."""
        return self._entry.is_valid()

    def window(
        self,
        start: int,
        length: int,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
    ) -> "MemoryRegion":
        """Opens `length` octets of the region, from `start`, under a new STag.

        The window can have some or all of the region's rights.
        """
        rights = rights_of(remote_read, remote_write, remote_atomic)
        return open_window(self._pd, self, start, length, rights, self._entry.stream)

    def invalidate(self) -> None:
        """Withdraws this STag, as a peer's Send with Invalidate does.

        An invalidated region has let go of its buffer, so it needs `close` only if it has windows,
        which stay open until then.
        """
        self._entry.revoke()

    def close(self) -> None:
        """Withdraws the region and its windows. Once this returns, no peer touches their memory.

        It is harmless to close a region that is already closed or invalidated.
        """
        self._entry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def entries_of(pd: ProtectionDomain) -> Domain:
    return pd._entries


def register(
    pd: ProtectionDomain,
    buffer: Buffer | FileSpan,
    rights: int,
    offset: int,
    stag: int | None,
    stream: Grants | None,
) -> MemoryRegion:
    writable = bool(rights & (REMOTE_WRITE | REMOTE_ATOMIC))
    view = buffer if isinstance(buffer, FileSpan) else octets(buffer, writable=writable)
    if offset or type(offset) is not int:
        offset = integer("offset", offset, 0, MAX_OFFSET + 1 - (len(view) or 1))
    with STAGS.lock:
        if pd._closed:
            raise ValueError("the protection domain is closed")
        if stag is not None:
            stag = _free_stag(pd._entries, stag)
        if not pd._used:
            STAGS.add(pd._entries)
            pd._used = True
        return MemoryRegion(pd, StagEntry(pd._entries, view, offset, rights, stream, stag))


def _free_stag(domain: Domain, stag: int) -> int:
    stag = integer("stag", stag, 1, MAX_STAG)  # adapters reserve STag 0
    if (entry := domain.get(stag)) and entry.is_valid():
        raise ValueError(f"STag {stag:#010x} is already in use in this protection domain")
    return stag


def open_window(
    pd: ProtectionDomain,
    region: MemoryRegion,
    start: int,
    length: int,
    rights: int,
    stream: Grants | None,
) -> MemoryRegion:
    if not isinstance(region, MemoryRegion):
        raise TypeError(f"a window opens on a MemoryRegion, not {type(region).__name__}")
    whole = region._entry
    start = integer("start", start, 0, whole.end - whole.offset)
    length = integer("length", length, 0, whole.end - whole.offset - start)
    if rights & ~whole.rights:
        raise ValueError("a window cannot have a right that its region lacks")
    if region._pd is not pd or whole.stream not in (None, stream):
        raise ValueError("the region belongs to another protection domain or connection")
    with STAGS.lock:
        if not whole.is_valid() or (view := whole.view) is None or pd.closed:
            raise ValueError("the region is closed or invalidated")
        offset = whole.offset + start & MAX_OFFSET  # an empty window may lie at the very end
        entry = StagEntry(whole.domain, part_of(view, start, length), offset, rights, stream)
        entry.parent = whole
        whole.windows.add(entry)
        return MemoryRegion(pd, entry)
