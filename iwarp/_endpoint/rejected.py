"""Clients that the application has rejected, kept open until they have read why."""

import socket
from functools import partial

from iwarp._endpoint import sockets
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.runtime import READABLE, Runtime, Timer
from iwarp.rdmap._tolerances import LINGERING_REJECTION

_MOST = 64  # each holds a descriptor


class Rejects:
    """Every method needs the listener's lock, except the one that the runtime calls."""

    def __init__(self, runtime: Runtime, monitor: Monitor) -> None:
        self._runtime, self._monitor = runtime, monitor
        self.lingering: dict[socket.socket, Timer] = {}
        self._closed = False

    def add(self, sock: socket.socket, rejection: bytes) -> None:
        if self._closed or len(self.lingering) >= _MOST:
            sockets.close_quietly(sock, rejection)
            return
        try:
            sock.send(rejection, sockets.SEND_FLAGS)
        except OSError:
            pass  # then it is readable at once
        done = partial(self._done, sock)
        self.lingering[sock] = self._runtime.call_later(LINGERING_REJECTION, done)
        self._runtime.watch(sock, READABLE, done)

    def _done(self, sock: socket.socket, events: int = 0) -> None:
        with self._monitor.lock:
            self._let_go(sock)

    def _let_go(self, sock: socket.socket) -> None:
        if timer := self.lingering.pop(sock, None):
            timer.cancel()
            self._runtime.watch(sock, 0, partial(self._done, sock))
            sockets.close_quietly(sock)
            self._monitor.changed()

    def close(self) -> None:
        self._closed = True
        for sock in list(self.lingering):
            self._let_go(sock)
