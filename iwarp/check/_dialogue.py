"""What is said to the application behind the peer, so that it shows what it has received.

A case takes a `prompt`, sends it in whatever odd way it is about, and waits until it is `answered`.
With rping the prompt is the next Send of its protocol. Any other application gets an empty Read.
"""

import struct
from typing import NamedTuple

from iwarp.check._link import EMPTY_READ, Link
from iwarp.check._verdicts import Failed, Skipped, Unexpected, require
from iwarp.rdmap._headers import READ_REQUEST
from iwarp.testing import Segment

_DESCRIPTOR = struct.Struct(">QII")
_LARGEST = 2048  # of the peer's memory, no more is moved at once


class Memory(NamedTuple):
    offset: int
    stag: int
    length: int
    exact: bool = True  # if not, it is at least that long

    @property
    def usable(self) -> int:
        return min(self.length, _LARGEST)

    def pack(self) -> bytes:
        return _DESCRIPTOR.pack(*self[:3])


TEXT = b"iwarp-check: " + bytes(range(65, 115)) + b"\0"  # 64 octets, a stock server's size
_SOURCE = Memory(0x7F0000101000, 0x00C0DE01, len(TEXT))
_SINK = Memory(0x7F0000202000, 0x00C0DE02, len(TEXT))


class Dialogue:
    """With a peer of which nothing is known."""

    is_rping = False

    def __init__(self, link: Link) -> None:
        self.link = link
        link.ignores_sends = not self.is_rping

    def begin(self) -> None:
        """Ends once the peer has been heard, after which nothing that we send can be too early."""
        if not (self.link.initiator or self.link.seen):
            self.link.recv_fpdu()  # RFC 5044 section 7.1.2, rule 4
        self.turn()

    def prompt(self) -> Segment:
        self.link.need_reads()
        return EMPTY_READ

    def answered(self) -> str:
        self.link.response_to(EMPTY_READ)
        return "the peer answered"

    def turn(self) -> str:
        self.link.send(self.prompt())
        return self.answered()

    def memory(self) -> Memory:
        """A buffer of the peer's that may be read and written."""
        raise NotImplementedError

    def guarded(self) -> Memory:
        """A buffer of the peer's that should not be writable."""
        raise NotImplementedError


def _descriptor(link: Link) -> Memory:
    segment = link.recv()
    if segment.op not in ("send", "send_se") or len(segment.payload) != _DESCRIPTOR.size:
        raise Unexpected(segment)
    return Memory(*_DESCRIPTOR.unpack(segment.payload))


def _is_sound(memory: Memory) -> bool:
    return memory.length > 0 and memory.offset + memory.length < 1 << 64


class WithServer(Dialogue):
    """We are rping's client."""

    is_rping = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.read: Segment | None = None  # the server's Read Request, until it is answered
        self._named: list[Memory] = []  # in its Sends
        self._sink: Memory | None = None  # of its Reads
        self._reading = True  # is the step that the next prompt begins

    def begin(self) -> None:
        self.turn()
        self.turn()

    def prompt(self) -> Segment:
        if self.read:
            self.link.send(self.read.response(TEXT))
            self.served()
        return Segment("send", (_SOURCE if self._reading else _SINK).pack())

    def served(self) -> None:
        """To be called once the server's Read has had its Response."""
        self.read = None
        self._named.append(_descriptor(self.link))

    def answered(self) -> str:
        reading, self._reading = self._reading, not self._reading
        if reading:
            read = self.link.expect("read_request")
            require(len(read.payload) == READ_REQUEST.size, "a Read Request of the wrong size")
            stag, offset, length = read.source
            if (offset, stag, length) != _SOURCE[:3]:
                where = f"STag {stag:#010x} at {offset:#x}"
                raise Failed(f"a Read of {length} octets from {where}, which is not what we named")
            self.read, sink = read, read.response()
            self._sink = Memory(sink.offset, sink.stag, length, exact=False)
            require(_is_sound(self._sink), "a Read whose sink wraps past 64 bits")
        else:
            echo = self.link.expect_tagged("write", _SINK.stag, _SINK.offset, _SINK.length)
            require(echo == TEXT, f"the data that it had read came back as {echo!r}")
            self._named.append(_descriptor(self.link))
        return "the peer answered"

    def memory(self) -> Memory:
        if _is_sound(self._named[0]):
            return self._named[0]
        assert self._sink  # a stock server reads into a buffer that is open both ways
        return self._sink

    def guarded(self) -> Memory:
        if not _is_sound(self._named[1]):
            raise Skipped("the peer names no buffer that is closed to us")
        return self._named[1]


class WithClient(Dialogue):
    """We are rping's server."""

    is_rping = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._named: list[Memory] = []  # a source, a sink, a source…
        self._data = b""

    def begin(self) -> None:
        self.answered()

    def prompt(self) -> Segment:
        buffer = self._named[-1]
        if len(self._named) % 2:
            self._data = self.link.read(buffer.stag, buffer.offset, buffer.usable)
        else:
            data = self._data[: buffer.length]
            for at in range(0, len(data), 1024):
                part, last = data[at : at + 1024], at + 1024 >= len(data)
                self.link.send(
                    Segment("write", part, stag=buffer.stag, offset=buffer.offset + at, last=last)
                )
        return Segment("send", bytes(_DESCRIPTOR.size))

    def answered(self) -> str:
        self._named.append(named := _descriptor(self.link))
        require(_is_sound(named), "a Send that names no buffer")
        return "the peer answered"

    def memory(self) -> Memory:
        if len(self._named) < 2:
            self.turn()
        return self._named[1]

    def guarded(self) -> Memory:
        return self._named[0]
