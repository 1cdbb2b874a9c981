"""Clients that have connected, and whose MPA Requests are read side by side in the background."""

import socket
from collections.abc import Callable
from functools import partial
from math import inf

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._endpoint.options import Settings
from iwarp._endpoint.runtime.loop import READABLE, EventLoop, Timer, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._errors import ConnectionLost, Error, ProtocolError, SetupTimeout
from iwarp.mpa import StartupFrame

# The last two are all that has come, and how much of that the Request takes up.
Arrival = tuple[socket.socket, Address, StartupFrame, bytes, int]

_ACCEPTS_IN_A_TURN = 64
_REST = 0.1  # after `accept` has failed
_SLOW = 1.0  # a client that has had this long gives its descriptor up to one that is waiting


class _Client:
    __slots__ = ("is_watched", "peer", "received", "since", "timer")

    def __init__(self, peer: Address) -> None:
        self.peer = peer
        self.received = b""
        self.since, self.is_watched = now(), False
        self.timer: Timer | None = None


class Acceptor:
    """Calls `arrived` or `failed` for each client, under its owner's lock."""

    def __init__(
        self,
        loop: EventLoop,
        waitq: WaitQueue,
        settings: Settings,
        limit: int,
        warnings: log.RateLimiter,
        arrived: Callable[[Arrival], None],
        failed: Callable[[Error], None],
    ) -> None:
        self._loop, self._waitq, self._settings = loop, waitq, settings
        self._limit, self._warnings = limit, warnings
        self._arrived, self._failed = arrived, failed
        self._listening: socket.socket | None = None
        self._clients: dict[socket.socket, _Client] = {}  # oldest first
        self._starved = False  # no `accept` has worked since one failed

    def listen(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._listening = sock
        self._loop.watch(sock, READABLE, self._on_connect)

    def close(self) -> None:
        if sock := self._listening:
            self._listening = None
            self._loop.watch(sock, 0, self._on_connect)
            sockets.stop_listening(sock)
        for sock in list(self._clients):
            self._forget(sock)
            sockets.close_quietly(sock)

    def _on_connect(self, events: int) -> None:
        with self._waitq.lock:
            for accepted in range(_ACCEPTS_IN_A_TURN):
                if not self._listening:
                    return
                try:
                    sock, peer = self._listening.accept()
                except (BlockingIOError, ConnectionError):
                    return
                except OSError as error:
                    # Out of descriptors, most likely. Linux says that even if nobody is waiting.
                    if not accepted:
                        self._make_room(self._listening, error)
                    return
                self._starved = False
                self.add(sock, sockets.short(peer))

    def _make_room(self, sock: socket.socket, error: OSError) -> None:
        oldest = next(iter(self._clients.values()), None)
        if oldest and now() - oldest.since > _SLOW:
            self._evict()
        else:
            self._rest(sock, error)

    def _rest(self, sock: socket.socket, error: OSError) -> None:
        """The socket stays readable, so watching it would spin."""

        def resume() -> None:
            with self._waitq.lock:
                if self._listening:
                    self.listen(sock)

        if not self._starved:
            self._warnings.warning("cannot accept clients for now: %s", sockets.reason(error))
        self._starved = True
        self._loop.watch(sock, 0, self._on_connect)
        self._loop.call_later(_REST, resume)

    def add(self, sock: socket.socket, peer: Address) -> None:
        if len(self._clients) >= self._limit:
            self._evict()
        if self._settings.pcap:
            sock = self._settings.pcap.tap(sock, peer, initiator=False)
        sockets.close_in_children(sock).setblocking(False)
        client = self._clients[sock] = _Client(peer)
        self._read(sock)
        if sock not in self._clients:  # its Request had come already
            return
        client.is_watched = True
        self._loop.watch(sock, READABLE, partial(self._on_data, sock))
        if (timeout := self._settings.handshake_timeout) < inf:
            client.timer = self._loop.call_later(timeout, partial(self._on_timeout, sock))

    def _evict(self) -> None:
        error = ConnectionLost("it was slow to send its MPA Request, and others are waiting")
        self._drop(next(iter(self._clients)), error)

    def _on_timeout(self, sock: socket.socket) -> None:
        with self._waitq.lock:
            self._read(sock)
            if sock in self._clients:
                text = f"no MPA Request came within {self._settings.handshake_timeout:g} s"
                self._drop(sock, SetupTimeout(text, stage="handshake"))

    def _on_data(self, sock: socket.socket, events: int) -> None:
        with self._waitq.lock:
            self._read(sock)

    def _read(self, sock: socket.socket) -> None:
        if not (client := self._clients.get(sock)):
            return
        try:
            if not (data := sock.recv(4096)):
                raise ConnectionLost("the peer closed the connection before its MPA Request")
            client.received += data
            parsed = StartupFrame.parse(client.received, reply=False)
        except BlockingIOError:
            return
        except OSError as error:
            lost = ConnectionLost(f"no MPA Request came: {sockets.reason(error)}")
            self._drop(sock, error.with_traceback(None) if isinstance(error, Error) else lost)
            return
        if parsed and parsed[0].revision > (self._settings.offer.revision or 2):
            # Adapters retry with revision 1 after a reset, and not after a FIN or a rejection.
            refusal = ProtocolError("the peer asked for MPA revision 2, and we speak only 1")
            self._drop(sock, refusal, sockets.reset)
        elif parsed:
            self._forget(sock)
            self._arrived((sock, client.peer, parsed[0], client.received, parsed[1]))

    def _forget(self, sock: socket.socket) -> _Client:
        client = self._clients.pop(sock)
        if client.is_watched:
            self._loop.watch(sock, 0, self._on_connect)
        if client.timer:
            client.timer.cancel()
        return client

    def _drop(
        self,
        sock: socket.socket,
        error: Error,
        close: Callable[[socket.socket], None] = sockets.close_quietly,
    ) -> None:
        self._warnings.warning("%s: dropped: %s", show(self._forget(sock).peer), error)
        close(sock)
        self._failed(error)
