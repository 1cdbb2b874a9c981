"""The C engine, with the few things that it asks Python for: words, and letting go of a region."""

import socket
from collections.abc import Callable
from typing import Any, Self

import iwarp._sockets as sockets
from iwarp._endpoint.engine.interface import FREE_OCTETS, OVERHEAD, Resources
from iwarp._endpoint.engine.queues import Budget
from iwarp._endpoint.engine.results import Message
from iwarp.accel._backend import native
from iwarp.ddp._memory import ALL_RIGHTS, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE
from iwarp.mpa._framer import MAX_MULPDU
from iwarp.mpa._negotiation import Negotiated
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._halts import Refusal
from iwarp.rdmap._tolerances import inbound_read_limit

_Base: Any = getattr(native, "Engine", object)


class NativeEngine(_Base):  # type: ignore[misc]
    __slots__ = ("_resources", "connection", "invalidated", "on_news")

    message = Message

    def __new__(
        cls,
        sock: socket.socket,
        negotiated: Negotiated,
        resources: Resources,
        budget: Budget | None,
        on_news: Callable[[], None],
    ) -> Self:
        domain, stream = resources.buffers.identity
        self: Self = super().__new__(
            cls,
            fd=sock.fileno(),
            crc=negotiated.crc,
            markers_in=negotiated.markers_in,
            markers_out=negotiated.markers_out,
            emss=sockets.emss(sock),
            mulpdu=resources.mulpdu or MAX_MULPDU,
            ord=negotiated.ord,
            ird=negotiated.ird,
            inbound_limit=inbound_read_limit(negotiated.ird),
            domain=domain,
            stream=stream,
            send_depth=resources.send_depth,
            send_cq=resources.send_cq,
            recv_cq=resources.recv_cq,
            receives=resources.receives,
            max_message=resources.max_message,
            max_unread=resources.max_unread,
            overhead=OVERHEAD,
            budget=budget,
            free_octets=FREE_OCTETS,
            busy_poll=resources.busy_poll,
            paced=resources.paced,
        )
        self._resources, self.connection, self.on_news = resources, resources.connection, on_news
        self.invalidated = resources.buffers.invalidated
        if resources.buffers.rights != ALL_RIGHTS:
            self.follow_rights()
        return self

    def follow_rights(self) -> None:
        rights = self._resources.buffers.rights
        self.allow(rights & REMOTE_READ, rights & REMOTE_WRITE, rights & REMOTE_ATOMIC)

    @property
    def halt(self) -> Exception | None:
        facts = self.refusal() if self.halted else None
        return Refusal(**facts).in_words(self._resources.buffers) if facts else None

    def counters(self, *, sent: bool) -> DirectionCounters:
        counters = DirectionCounters()
        counters.octets, counters.fpdus, *counters.messages = memoryview(self.counts(sent)).cast(
            "Q"
        )
        return counters

    def refuse(self, reason: str) -> None:
        self._resources.refuse(reason)
