"""A socket, an event loop, a clock and STags for a connection that does the same in every run."""

import contextlib
import errno
import itertools
import socket
import weakref
from collections import OrderedDict, deque
from types import SimpleNamespace

from iwarp._blocking import completion_queue, connection, listener
from iwarp._endpoint import queue_pair
from iwarp._endpoint.cm import acceptor, budget, dialer, handshake
from iwarp._endpoint.runtime import background
from iwarp._endpoint.transport import exits, linger, transport
from iwarp.ddp import _stags

TIMED = acceptor, background, budget, dialer, handshake, linger, queue_pair, transport


class Socket(socket.socket):
    """Its descriptor is never used. Being a subclass, it gets Python's engine."""

    def __init__(self, mss):
        super().__init__(socket.AF_UNIX)
        self.mss = mss
        self.incoming, self.sent = deque(), bytearray()  # each read takes one piece at most
        self.room = None  # the octets that it will yet take, or None for any number
        self.end = None  # "fin" or "reset", once the peer has gone
        self.shut = self.closed = False

    def recv(self, size):
        assert not self.closed
        data = self.incoming.popleft() if self.incoming else b""
        if not data and self.end == "reset":
            raise ConnectionResetError(errno.ECONNRESET, "reset")
        if not (data or self.end):
            raise BlockingIOError(errno.EAGAIN, "empty")
        if data[size:]:
            self.incoming.appendleft(data[size:])
        return data[:size]

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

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

    def getpeername(self):
        return "model"

    def getsockopt(self, level, option):
        return self.mss if level == socket.IPPROTO_TCP else 0

    def shutdown(self, how):
        self.shut = True

    def close(self):
        self.closed = True
        super().close()


class Runtime:
    """An event loop that turns only when it is told to."""

    is_running, is_closed = True, False

    def __init__(self):
        self.time, self._timers, self._numbers = 0.0, {}, itertools.count()
        self.watched, self._soon = {}, deque()

    def has_progress_thread(self):
        return False

    def current_handler(self):
        return None

    def watch(self, sock, events, callback):
        self.watched.pop(sock, None)
        if events:
            self.watched[sock] = events, callback

    def call_soon(self, callback):
        self._soon.append(callback)

    def call_later(self, delay, callback):
        key = self.time + delay, next(self._numbers)
        self._timers[key] = callback
        return SimpleNamespace(cancel=lambda: self._timers.pop(key, None))

    def turn(self):
        """Says of each socket that it is ready for all that it is watched for."""
        while self._soon:
            self._soon.popleft()()
        for events, callback in list(self.watched.values()):
            callback(events)

    def advance(self, seconds):
        """Timers are run late by up to a quarter of the time, as in a busy process."""
        for _ in range(4):
            self.time += seconds / 4
            for key in sorted(key for key in self._timers if key[0] <= self.time):
                if callback := self._timers.pop(key, None):
                    callback()


@contextlib.contextmanager
def changed(*changes):
    """Each is an owner, a name and a value. This is many times quicker than `mock.patch`."""
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        for original in originals:
            setattr(*original)


@contextlib.contextmanager
def repeatable(runtime):
    """Puts new connections on the runtime and its clock, and draws STags in turn from no table."""
    numbers = itertools.count(0x01010101, 0x01000100)
    with changed(
        *((module, "now", lambda: runtime.time) for module in TIMED),
        *((each, "service", lambda: runtime) for each in (completion_queue, connection, listener)),
        (_stags, "os", SimpleNamespace(urandom=lambda size: (next(numbers) % 2**32).to_bytes(4))),
        (_stags.STAGS, "_domains", weakref.WeakValueDictionary()),
        (_stags, "_drawn", []),
        (_stags.STAGS, "_retired", OrderedDict()),
    ):
        yield
    assert not exits._open.pop(runtime, None), "a connection is left open"
