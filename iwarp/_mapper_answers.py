"""Answers port mapper requests, without which a host with an adapter waits 10 s to connect to us.

Our listeners are on the ports that they name, so an answer only says whether there is one. A peer
repeats its request until it is answered, so nothing is remembered of any peer.
"""

import selectors
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import iwarp._mapper_format as mapper_format
import iwarp._sockets as sockets
from iwarp._forks import after_fork
from iwarp._mapper_format import Host, Kind, MapperMessage, host_of

_REQUESTS_IN_A_TURN = 64

# Each listener has a socket on the one port, and a request may come to any of them.
_mappers: set["PortMapper"] = set()
after_fork(_mappers.clear)


class PortMapper:
    """One listener's. Its owner calls `answer` whenever `sock` is readable."""

    def __init__(self, listening: socket.socket) -> None:
        self._host, self._port = host_of(listening.getsockname()), listening.getsockname()[1]
        self._is_dual = sockets.is_dual_stack(listening)
        self.sock = sockets.datagrams_beside(listening, mapper_format.PORT, "as the port mapper")
        _mappers.add(self)

    def close(self) -> None:
        _mappers.discard(self)
        self.sock.close()

    def has_listener(self, host: Host, port: int) -> bool:
        is_any = self._host.is_unspecified and (self._is_dual or host.version == self._host.version)
        return port == self._port and (is_any or host == self._host)

    def answer(self) -> None:
        with suppress(OSError):  # there are no more, or the peer cannot be told
            for _ in range(_REQUESTS_IN_A_TURN):
                data, peer = self.sock.recvfrom(65535)
                request = MapperMessage.parse(data)
                if request and request.kind is Kind.REQUEST:
                    self.sock.sendto(_answer(request).pack(), peer)


@contextmanager
def answering(listening: socket.socket) -> Iterator[None]:
    """Answers in a thread of its own, for a listener that has no event loop."""
    with closing(PortMapper(listening)) as mapper, selectors.DefaultSelector() as selector:
        stop, stopper = socket.socketpair()
        for sock in (mapper.sock, stop):
            selector.register(sock, selectors.EVENT_READ)

        def serve() -> None:
            while stop not in [key.fileobj for key, _ in selector.select()]:
                mapper.answer()

        thread = threading.Thread(target=serve, name="iwarp port mapper", daemon=True)
        with stop, stopper:
            thread.start()
            try:
                yield
            finally:
                stopper.send(b"!")
                thread.join()


def _answer(request: MapperMessage) -> MapperMessage:
    wanted = request.accepting_host, request.accepting_port
    is_ours = any(mapper.has_listener(*wanted) for mapper in _mappers.copy())
    return request.answer(Kind.ACCEPT if is_ours else Kind.REJECT)
