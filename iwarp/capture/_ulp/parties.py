"""What is remembered of each end of a storage connection, and of its open commands."""

from typing import Any

from iwarp.capture._records import Command, Message, Sender, Stamp

READABLE, WRITABLE = 1, 2  # by the peer
HOLDS_HEADER = 4  # the request or the response itself travels in this buffer
Buffer = tuple[int, int, int, int]  # STag, offset, length, and the flags above
Span = Buffer  # what one transfer moves, and which way

MAX_OPEN, MAX_BUFFERS = 4096, 16384
MAX_CLOSED, MAX_CLOSED_BUFFERS = 256, 32  # answered commands are remembered if they have so few

# These stay open until something happens, so a long wait for them is no stall.
PATIENT = frozenset({"Asynchronous Event Request", "CHANGE_NOTIFY"})


class Entry:
    """An open command."""

    __slots__ = (
        "buffers",
        "command",
        "context",
        "exclusive",
        "may_lapse",
        "moved",
        "ord_mark",
        "ord_wait",
        "patient",
        "read_wait",
        "reading",
        "serial",
    )

    def __init__(self, command: Command, buffers: list[Buffer], serial: int) -> None:
        self.command, self.buffers, self.serial = command, buffers, serial
        self.exclusive = False  # it asks for invalidation, so no other command shares its STag
        self.context: Any = None  # whatever its decoder needs to read the response
        self.ord_mark = self.ord_wait = 0.0
        self.read_wait = 0.0  # the sum of its Reads' latencies
        self.patient = False  # it waits for an event, though its name does not say so
        self.may_lapse = False  # its sender may give it up, and use its identifier again
        # Unless it is exclusive: its latest transfers, and its Reads that await their data.
        self.moved: tuple[Span, ...] = ()
        self.reading: tuple[Message, ...] = ()

    def buffer_for(self, span: Span) -> Buffer | None:
        stag, offset, length, access = span
        for buffer in self.buffers:
            named, start, size, allowed = buffer
            if named == stag and start <= offset <= start + size - length and allowed & access:
                return buffer
        return None

    def buffer_at(self, stag: int, offset: int) -> Buffer | None:
        for buffer in self.buffers:
            if buffer[0] == stag and 0 <= offset - buffer[1] < buffer[2]:
                return buffer
        return None


class Shortage:
    """The times in which a party could not send, for want of credits or of room in its ORD."""

    __slots__ = "last", "since", "total"

    def __init__(self) -> None:
        self.since: Stamp | None = None
        self.last: tuple[Stamp, Stamp] | None = None
        self.total = 0.0  # seconds, in those that have ended

    def end(self, now: Stamp) -> None:
        if self.since:
            self.total = self.until(now.time)
            self.last, self.since = (self.since, now), None

    def until(self, time: float) -> float:
        return self.total + max(0.0, time - self.since.time) if self.since else self.total


class Party:
    """One end of the connection. Either may send commands: an NFS server calls its client back."""

    __slots__ = (
        "_buffers",
        "by_stag",
        "closed",
        "credits",
        "deaf",
        "due",
        "gap_at",
        "lapsed",
        "open",
        "ord",
        "peer",
        "reads",
        "sender",
    )
    peer: "Party"

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.open: dict[int, Entry] = {}  # by identifier, the oldest first
        self.by_stag: dict[int, list[Entry]] = {}
        # Lists, since an empty deque takes ten times the memory, and connections may be many.
        self.closed: list[Entry] = []  # the latest that had buffers
        self.lapsed: list[int] = []  # closed, yet they may be answered
        self._buffers = 0
        self.due = 1  # the MSN of its next Send
        self.deaf = True  # the capture may lack Sends of its own since the last that it has
        self.gap_at = -1  # the serial number of the latest command when it was found to lack some
        self.ord = 0  # unknown
        self.credits, self.reads = Shortage(), Shortage()

    def add(self, entry: Entry) -> None:
        command = entry.command
        self.open[command.id] = entry
        for stag in command.stags:
            self.by_stag.setdefault(stag, []).append(entry)
        self._buffers += len(entry.buffers)

    def remove(self, entry: Entry) -> None:
        command, by_stag = entry.command, self.by_stag
        del self.open[command.id]
        for stag in command.stags:
            if len(by_stag[stag]) == 1:
                del by_stag[stag]
            else:
                by_stag[stag].remove(entry)
        self._buffers -= len(entry.buffers)

    def lapse(self, id: int) -> None:
        self.lapsed.append(id)
        del self.lapsed[:-MAX_CLOSED]

    def is_overfull(self) -> bool:
        return len(self.open) > MAX_OPEN or self._buffers > MAX_BUFFERS
