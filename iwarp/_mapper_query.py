"""Asks a host's port mapper which port an RDMA listener really has."""

import os
import socket
from collections.abc import Generator
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import iwarp._mapper_format as mapper_format
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._errors import Unreachable
from iwarp._mapper_format import Kind, MapperMessage, host_of

# For a host whose firewall drops the request. One that has no mapper says so at once.
PATIENCE = 1.0
# A port that answers no MPA Request for this long may be another service's, which waits for more.
SILENCE = 1.0
# A daemon ignores a request that it has seen, so each try has a handle of its own.
_TRIES = 2


class Datagram(NamedTuple):
    source: Address
    sink: Address
    data: bytes


class Query:
    """It is for one TCP socket, which it binds, since the request names the port to expect."""

    def __init__(self, tcp: socket.socket, where: Any) -> None:
        """`where` is the socket address that was named."""
        self._tcp, self._where = tcp, where
        self._mapper: Any = where[0], mapper_format.PORT, *where[2:]
        self._handles: set[int] = set()
        self._answer: MapperMessage | None = None
        self.datagrams: list[Datagram] = []  # for a recording

    @property
    def is_answered(self) -> bool:
        return self._answer is not None

    def waits(self, timeout: float) -> Generator[tuple[socket.socket, float], None, None]:
        """Makes the query. The caller waits until each socket is readable, or its time has come."""
        with suppress(OSError), socket.socket(self._tcp.family, socket.SOCK_DGRAM) as sock:
            self._prepare(sock)
            for _ in range(_TRIES):
                deadline = monotonic() + min(timeout, PATIENCE) / _TRIES
                self._send(sock, self._request())
                while True:
                    yield sock, deadline
                    if self._receive(sock):
                        return
                    if monotonic() >= deadline:
                        break

    @property
    def moved_to(self) -> Any:
        """The listener's socket address, or None if the mapper gave no other than was named."""
        if not (answer := self._answer) or answer.kind is Kind.REJECT:
            return None
        host, port = answer.accepting_host, answer.accepting_port
        if host != host_of(self._where) and not host.is_unspecified:
            # Or any host could send us to another, such as a service of our own on loopback.
            raise Unreachable(
                f"the port mapper of {self._where[0]} says that the listener is at"
                f" {show((str(host), port))}, which is another address; if that is right,"
                " connect to it"
            )
        return None if port == self._where[1] else (self._where[0], port, *self._where[2:])

    def _prepare(self, sock: socket.socket) -> None:
        sockets.close_in_children(sock).setblocking(False)
        if not (source := sockets.bound_to(self._tcp)):
            source = sockets.source_for(sock.family, self._mapper)
            self._tcp.bind(source)
        sock.bind((source[0], 0, *source[2:]))
        self._ours = sock.getsockname()[:2]
        # A host with several addresses may answer from another, which a connected socket drops.
        # But it must hear at once if nothing has the port, and elsewhere only a connected one does.
        if sockets.LINUX:
            sockets.hear_refusals(sock)
        else:
            sock.connect(self._mapper)

    def _request(self) -> MapperMessage:
        self._handles.add(handle := int.from_bytes(os.urandom(8)))
        return MapperMessage(
            kind=Kind.REQUEST,
            handle=handle,
            connecting_host=host_of(self._ours),
            connecting_port=self._tcp.getsockname()[1],
            accepting_host=host_of(self._where),
            accepting_port=self._where[1],
        )

    def _send(self, sock: socket.socket, message: MapperMessage) -> None:
        data = message.pack()
        if sockets.LINUX:
            sock.sendto(data, self._mapper)
        else:
            sock.send(data)
        self.datagrams.append(Datagram(self._ours, self._mapper[:2], data))

    def _receive(self, sock: socket.socket) -> bool:
        """Returns whether the answer has come. Any other datagram is ignored."""
        try:
            data, sender = sock.recvfrom(65535)
        except BlockingIOError:
            return False
        message = MapperMessage.parse(data)
        if not message or message.handle not in self._handles:  # which nobody else can guess
            return False
        is_accept = message.kind is Kind.ACCEPT and message.accepting_port != 0
        if not (is_accept or message.kind is Kind.REJECT):
            return False
        self._answer = message
        self.datagrams.append(Datagram(sender[:2], self._ours, data))
        if is_accept:
            self._send(sock, message.answer(Kind.ACKNOWLEDGE))
        return True


def real_address(named: Address, timeout: float) -> tuple[Address, list[Datagram]]:
    """Blocks. Returns where the listener is, which may be as named, and the exchange that told."""
    resolved = sockets.look_up(*named)
    for family, _, _, _, where in () if isinstance(resolved, OSError) else resolved:
        with socket.socket(family) as tcp:
            query = Query(tcp, where)
            for sock, deadline in query.waits(timeout):
                sockets.has_input(sock, deadline - monotonic())
        if moved_to := query.moved_to:
            return sockets.short(moved_to), query.datagrams
    return named, []
