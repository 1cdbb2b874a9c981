"""Exchanges with a host's port mapper, and the connections that they lead to."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from iwarp._addresses import Address, show
from iwarp._mapper_format import Host, Kind, MapperMessage, host_of
from iwarp.capture._records import Finding, Stamp, elapsed
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import LONG

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_QUERIES = 1024  # that await a connection, and listeners whose real ports are remembered
MAX_UNUSED = 100  # queries that are reported although no connection followed
_MAX_PACKETS = 32  # of one query, for --write
_FOLLOWS_WITHIN = 30.0  # seconds. Linux waits 10 for an answer.


@dataclass(slots=True)
class Query:
    first: MapperMessage  # the request, unless the capture lacks it
    stamp: Stamp
    answer: MapperMessage | None = None
    packets: list[int] = field(default_factory=list)

    @property
    def asked_port(self) -> int | None:
        return None if self.first.kind is Kind.ACCEPT else self.first.accepting_port

    @property
    def listener(self) -> tuple[Host, int]:
        """Where its sender is to connect."""
        final = self.answer or self.first
        is_vague = final.accepting_host.is_unspecified
        return self.first.accepting_host if is_vague else final.accepting_host, final.accepting_port

    def is_stale(self, now: Stamp) -> bool:
        return now.time - self.stamp.time >= _FOLLOWS_WITHIN

    def words(self, asker: str) -> str:
        wanted = f" for port {self.asked_port}" if self.asked_port else ""
        text = f"{asker} asked the port mapper of {self.first.accepting_host}{wanted}"
        if not self.answer:
            return f"{text}, and had no answer"
        if self.answer.kind is Kind.REJECT:
            return f"{text}, and was told that no RDMA listener has it"
        host, port = self.listener
        given = f"port {port}" if host == self.first.accepting_host else show((str(host), port))
        return f"{text}, and was given {given}"

    def finding(self, connection: int, began: Stamp) -> Finding:
        """`began` is where the connection's first data is."""
        text, waited = self.words("the initiator"), elapsed(self.stamp.time, began.time)
        if self.answer or waited < LONG:
            return Rule.PORT_MAPPER.finding(text, self.stamp, connection, "initiator")
        text += f", so it connected only after {waited:.3f} s"
        silent = Rule.SILENT_PORT_MAPPER.finding(text, self.stamp, connection, "responder")
        return replace(silent, duration=waited)


class PortMappers:
    def __init__(self, emit: Callable[[Finding], None]) -> None:
        self._emit = emit
        self._queries: dict[tuple[int, Host, int], Query] = {}  # oldest first
        self._claimed: dict[tuple[int, Host, int], Query] = {}  # whose repeats may still come
        self._mapped: dict[tuple[Host, int], Query] = {}  # by the listener's real address
        self._unused = 0

    @property
    def is_idle(self) -> bool:
        return not (self._queries or self._mapped)

    def take(self, datagram: bytes, stamp: Stamp) -> None:
        if not (message := MapperMessage.parse(datagram)):
            return
        key = message.handle, message.connecting_host, message.connecting_port
        if message.kind is Kind.REQUEST:
            self._forget_earlier(key, stamp)
        if key in self._claimed or (key not in self._queries and message.kind is Kind.ACKNOWLEDGE):
            return
        if key not in self._queries:
            self._report_unused(_put(self._queries, key, Query(message, stamp)))
        query = self._queries[key]
        if len(query.packets) < _MAX_PACKETS:
            query.packets.append(stamp.packet)
        if message.kind in (Kind.ACCEPT, Kind.REJECT) and not query.answer:
            query.answer = message
            if message.kind is Kind.ACCEPT and query.asked_port:
                _put(self._mapped, query.listener, query)

    def _forget_earlier(self, key: tuple[int, Host, int], now: Stamp) -> None:
        """A later request may have the same handle, and come from the same port."""
        if (done := self._claimed.get(key)) and (done.answer or done.is_stale(now)):
            del self._claimed[key]
        if (unused := self._queries.get(key)) and unused.is_stale(now):
            self._report_unused(self._queries.pop(key))

    def claim(self, initiator: Address, responder: Address, began: Stamp) -> list[Query]:
        """The query that led to a connection, with its sender's other tries, oldest first."""
        ends = host_of(initiator), (host_of(responder), responder[1])
        recent = {
            key: query
            for key, query in self._queries.items()
            if key[1] == ends[0] and not query.is_stale(began)
        }
        fitting = [key for key, query in recent.items() if query.listener == ends[1]]
        if not fitting:
            return []
        # An adapter's host maps the initiator's port too, so that may differ from the request's.
        best = next((key for key in fitting if key[2] == initiator[1]), fitting[0])
        wanted = best[2], recent[best].asked_port
        chosen = [key for key, query in recent.items() if (key[2], query.asked_port) == wanted]
        for key in chosen:
            _put(self._claimed, key, self._queries.pop(key))
        return [recent[key] for key in chosen]

    def mapping_of(self, responder: Address) -> Query | None:
        """The latest query that was given this address."""
        return self._mapped.get((host_of(responder), responder[1]))

    def finish(self) -> None:
        for query in self._queries.values():
            self._report_unused(query)
        self._queries.clear()

    def _report_unused(self, query: Query | None) -> None:
        if not query or self._unused > MAX_UNUSED:
            return
        self._unused += 1
        if self._unused > MAX_UNUSED:
            text = "further port mapper queries that led to no connection are left out"
            self._emit(Rule.REPEATED.finding(text, query.stamp))
        else:
            text = query.words(str(query.first.connecting_host))
            text += f" (packet {query.stamp.packet}); no iWARP connection followed"
            self._emit(Rule.PORT_MAPPER.finding(text, query.stamp))


def _put(table: dict[K, V], key: K, value: V) -> V | None:
    """Returns the oldest value, if that had to go to make room."""
    table[key] = value
    return table.pop(next(iter(table))) if len(table) > MAX_QUERIES else None
