"""Clients that the application has rejected, kept open until they have read why."""

import socket
from functools import partial

import iwarp._sockets as sockets
from iwarp._endpoint.runtime.loop import READABLE, EventLoop, Timer
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp.rdmap._tolerances import LINGERING_REJECTION

_MOST = 64  # each holds a descriptor


class LingeringRejects:
    """Every method needs the listener's lock, except the one that the event loop calls."""

    def __init__(self, loop: EventLoop, waitq: WaitQueue) -> None:
        self._loop, self._waitq = loop, waitq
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
        self.lingering[sock] = self._loop.call_later(LINGERING_REJECTION, done)
        self._loop.watch(sock, READABLE, done)

    def _done(self, sock: socket.socket, events: int = 0) -> None:
        with self._waitq.lock:
            self._let_go(sock)

    def _let_go(self, sock: socket.socket) -> None:
        if timer := self.lingering.pop(sock, None):
            timer.cancel()
            self._loop.watch(sock, 0, partial(self._done, sock))
            sockets.close_quietly(sock)
            self._waitq.notify()

    def close(self) -> None:
        self._closed = True
        for sock in list(self.lingering):
            self._let_go(sock)
