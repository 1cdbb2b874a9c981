"""A socket, a clock and STags for a `Transport` that does the same thing each time it is run."""

import contextlib
import errno
import itertools
import weakref
from collections import OrderedDict, deque
from types import SimpleNamespace

from iwarp._endpoint.transport import linger, transport
from iwarp.ddp import _stags


class Socket:
    family = None

    def __init__(self, mss):
        self.mss = mss
        self.incoming, self.sent = deque(), bytearray()  # each read takes one piece
        self.room = None  # the octets that it will yet take, or None for any number
        self.end = None  # "fin" or "reset", once the peer has gone
        self.shut = self.closed = False

    def recv_into(self, buffer):
        assert not self.closed
        data = self.incoming.popleft() if self.incoming else b""
        if not data and self.end == "reset":
            raise ConnectionResetError(errno.ECONNRESET, "reset")
        if not (data or self.end):
            raise BlockingIOError(errno.EAGAIN, "empty")
        buffer[: len(data)] = data
        return len(data)

    def recv(self, size):
        return b""

    def send(self, data, flags):
        assert not self.closed
        if self.end == "reset" or self.shut:
            raise BrokenPipeError(errno.EPIPE, "broken")
        if self.room == 0:
            raise BlockingIOError(errno.EAGAIN, "full")
        taken = bytes(data[: self.room])
        self.sent += taken
        self.room = self.room and self.room - len(taken)
        return len(taken)

    def getsockopt(self, level, option):
        return self.mss

    def setsockopt(self, *arguments):
        pass

    setblocking = setsockopt

    def shutdown(self, how):
        self.shut = True

    def close(self):
        self.closed = True

    _io_refs, _real_close = 0, close  # what `socket.socket.close` asks of it


class Runtime:
    report_fd = -1

    def __init__(self):
        self.time, self._timers, self._numbers = 0.0, {}, itertools.count()

    def watch(self, sock, events, callback):
        pass

    def delegate(self, fd, on_news):
        pass

    def call_later(self, delay, callback):
        key = self.time + delay, next(self._numbers)
        self._timers[key] = callback
        return SimpleNamespace(cancel=lambda: self._timers.pop(key, None))

    def advance(self, seconds):
        """Timers are run late by up to a quarter of the time, as in a busy process."""
        for _ in range(4):
            self.time += seconds / 4
            for key in sorted(key for key in self._timers if key[0] <= self.time):
                if callback := self._timers.pop(key, None):
                    callback()


@contextlib.contextmanager
def repeatable(runtime):
    """Puts the transports on the runtime's clock, and draws STags in turn from an empty table."""
    numbers = itertools.count(0x01010101, 0x01000100)
    changes = [
        (transport, "now", lambda: runtime.time),
        (linger, "now", lambda: runtime.time),
        (_stags, "os", SimpleNamespace(urandom=lambda size: (next(numbers) % 2**32).to_bytes(4))),
        (_stags.STAGS, "_domains", weakref.WeakValueDictionary()),
        (_stags, "_drawn", []),
        (_stags.STAGS, "_retired", OrderedDict()),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        for original in originals:
            setattr(*original)
