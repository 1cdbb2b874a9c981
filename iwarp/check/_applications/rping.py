"""rping, in either role. Each of its Sends names a buffer."""

import struct

from iwarp.check._application import Application, Memory, is_sound, sink_of
from iwarp.check._applications import buffers
from iwarp.check._link import Link
from iwarp.check._session import Session
from iwarp.check._verdicts import Failed, Unexpected, require
from iwarp.testing import Segment

_DESCRIPTOR = struct.Struct(">QII")
_LARGEST = 2048  # of the peer's memory, no more is moved at once
_TEXT = b"iwarp-check: " + bytes(range(65, 115)) + b"\0"  # 64 octets, a stock server's size
_SOURCE = buffers.SOURCE_OFFSET, buffers.SOURCE_STAG, len(_TEXT)
_SINK = buffers.SINK_OFFSET, buffers.SINK_STAG, len(_TEXT)


class Rping(Application):
    """It accepts every connection, and gives each a protection domain of its own."""

    session: Link
    too_long = 1200

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._named: list[Memory] = []  # in the peer's Sends

    def _take_descriptor(self) -> Memory:
        segment = self.session.recv()
        if segment.op not in ("send", "send_se") or len(segment.payload) != _DESCRIPTOR.size:
            raise Unexpected(segment, late=self.session.is_late)
        self._named.append(Memory(*_DESCRIPTOR.unpack(segment.payload)))
        return self._named[-1]


class RpingServer(Rping):
    """It answers our Sends by turns with a Read, and with a Write of what it has read."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._read: Segment | None = None  # the server's Read Request, until it is answered
        self._sink: Memory | None = None  # of its Reads
        self._reading = True  # is the step that the next prompt begins

    def begin(self) -> None:
        self.turn()
        self.turn()

    def prompt(self) -> Segment:
        if self._read:
            self.session.send(self._read.response(_TEXT))
            self.finish_read()
        return Segment("send", _DESCRIPTOR.pack(*(_SOURCE if self._reading else _SINK)))

    def answered(self) -> None:
        reading, self._reading = self._reading, not self._reading
        if reading:
            read = self.session.expect("read_request")
            if (size := len(buffers.asked_for(read, _TEXT))) != len(_TEXT):
                raise Failed(f"a Read of {size} octets, where we named {len(_TEXT)}")
            self._read, self._sink = read, sink_of(read)
        else:
            offset, stag, length = _SINK
            echo = self.session.expect_tagged("write", stag, offset, length)
            require(echo == _TEXT, f"the data that it had read came back as {echo!r}")
            self._take_descriptor()

    def make_read(self) -> tuple[Segment, bytes]:
        self.begin()
        self.turn()
        assert self._read
        return self._read, _TEXT

    def finish_read(self) -> None:
        self._read = None
        self._take_descriptor()

    def make_write(self) -> None:
        self.turn()

    def memory(self) -> Memory:
        self.begin()
        if is_sound(self._named[0]):
            return self._named[0]
        assert self._sink  # a stock server reads into a buffer that is open both ways
        return self._sink

    def guarded(self) -> Memory:
        return self._named[1] if is_sound(self._named[1]) else super().guarded()


class RpingClient(Rping):
    """It names a source and a sink by turns, and we copy from the one to the other."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._data = b""

    def begin(self) -> None:
        self.answered()

    def prompt(self) -> Segment:
        buffer = self._named[-1]
        if len(self._named) % 2:
            self._data = self.read_source()
        else:
            data = self._data[: buffer.length]
            for at in range(0, len(data), 1024):
                part, last = data[at : at + 1024], at + 1024 >= len(data)
                self.session.send(
                    Segment("write", part, stag=buffer.stag, offset=buffer.offset + at, last=last)
                )
        return Segment("send", bytes(_DESCRIPTOR.size))

    def read_source(self) -> bytes:
        source = self._named[-1]
        return self.session.read(source.stag, source.offset, min(source.length, _LARGEST))

    def answered(self) -> None:
        require(is_sound(self._take_descriptor()), "a Send that names no buffer")

    def memory(self) -> Memory:
        self.begin()
        self.turn()
        return self._named[1]

    def guarded(self) -> Memory:
        return self._named[0]
