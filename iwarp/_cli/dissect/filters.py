"""Which records the filters let through.

--connection, --host and --port choose connections. --stag and --op choose messages and commands,
and --since and --until choose findings too. A connection in which nothing is chosen is left out.
"""

import argparse
import ipaddress
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from iwarp._cli.dissect import terms
from iwarp.capture._dissect import Dissection
from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._records import Closing, Command, Connection, Event, Finding, Message, Startup
from iwarp.capture._tcp.extent import Extent

_BY_TITLE = {terms.op(title): op for op, title in TITLES.items()}
_ROUNDING = 0.6e-6  # seconds


@dataclass
class Candidate:
    """A connection whose number, addresses and ports were asked for."""

    extents: list[Extent] = field(default_factory=list)
    chosen: bool = False
    waiting: list[Event] = field(default_factory=list)  # until it is chosen
    handshake: int = 0  # its last packet before any message


class Filter:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._only: int | None = arguments.connection
        self._hosts: list[terms.Network] = arguments.host
        self._ports, self._stags = set(arguments.port), set(arguments.stag)
        self._names = set(arguments.op)  # of commands
        self._ops = {op for name in arguments.op for op in _ops(name, arguments.commands)}
        self._moments: tuple[terms.Moment | None, ...] = arguments.since, arguments.until
        self._by_content = bool(self._stags or self._names)
        self._candidates: dict[int, Candidate] = {}
        self._keeps = arguments.write is not None
        self.narrows = bool(self._hosts or self._ports or self._by_content or any(self._moments))
        self.needs_messages = self._by_content or any(self._moments)
        self.active = bool(self.narrows or self._only or self._keeps)
        self.words = " ".join(_options(arguments))  # for the views to name
        self.span = -math.inf, math.inf
        self.kept: list[Candidate] = []  # the chosen ones of the present capture, for --write
        self.matches = 0  # connections
        self.passed_over = Counter[int]()  # messages, by open connection

    def apply(self, dissection: Dissection, on_start: Callable[[float], None]) -> Iterator[Event]:
        def begin(start: float) -> None:
            self._begin(start)
            on_start(start)

        self.kept, self._candidates = [], {}
        for record in dissection.records(on_start=begin, on_connection=self._connected):
            id = record.id if isinstance(record, Connection) else record.connection
            if id is None:
                yield record
            elif candidate := self._candidates.get(id):
                yield from self._take(candidate, record)

    def _begin(self, start: float) -> None:
        since, until = (each and each.resolve(start) for each in self._moments)
        self.span = -math.inf if since is None else since, math.inf if until is None else until
        if self.span[0] > self.span[1]:
            raise ValueError("--since is later than --until")
        # Times are shown to the microsecond, and one that is copied must match its own record.
        self.span = self.span[0] - _ROUNDING, self.span[1] + _ROUNDING

    def _connected(self, id: int, extent: Extent) -> None:
        hosts = [ipaddress.ip_address(host) for host, _ in extent.addresses()]
        if id in self._candidates or (
            self._only in (None, id)
            and (not self._ports or self._ports.intersection([*extent.ports, extent.asked_port]))
            and (not self._hosts or any(host in each for host in hosts for each in self._hosts))
        ):
            self._candidates.setdefault(id, Candidate()).extents.append(extent)

    def is_timely(self, time: float, duration: float) -> bool:
        since, until = self.span
        return time <= until and time + duration >= since

    def _take(self, candidate: Candidate, record: Event) -> Iterator[Event]:
        timely = self.is_timely(record.time, _duration(record))
        if isinstance(record, Message | Command):
            candidate.handshake = candidate.handshake or record.packet - 1
            if not (timely and self._matches(record)):
                self.passed_over[record.connection] += isinstance(record, Message)
                return
            candidate.chosen = True
        elif isinstance(record, Connection):
            del self._candidates[record.id], self.passed_over[record.id]
            if not (candidate.chosen or (timely and not self._by_content)):
                return
            self._conclude(candidate, record)
        elif not timely or (isinstance(record, Closing) and self._by_content):
            return
        elif self._by_content and not candidate.chosen:
            candidate.waiting.append(record)
            return
        else:
            candidate.chosen = True
        yield from candidate.waiting
        candidate.waiting.clear()
        yield record

    def _matches(self, record: Message | Command) -> bool:
        if isinstance(record, Message):
            named = record.op in self._ops
            stags: Iterable[int | None] = record.stag, record.sink_stag
        else:
            named, stags = terms.op(record.name) in self._names, record.stags
        return (named or not self._names) and not (self._stags and self._stags.isdisjoint(stags))

    def _conclude(self, candidate: Candidate, connection: Connection) -> None:
        frames: list[Startup] = [each for each in (connection.request, connection.reply) if each]
        packets = [each.packet for each in frames]
        candidate.handshake = max([candidate.handshake or connection.last_packet, *packets])
        self.matches += 1
        if self._keeps:
            self.kept.append(candidate)


def _options(arguments: argparse.Namespace) -> Iterator[str]:
    if arguments.connection:
        yield f"--connection {arguments.connection}"
    for host in arguments.host:
        yield f"--host {host if host.num_addresses > 1 else host.network_address}"
    yield from (f"--port {port}" for port in arguments.port)
    yield from (f"--stag {stag:#010x}" for stag in arguments.stag)
    yield from (f"--op {op}" for op in arguments.op)
    for name, moment in ("since", arguments.since), ("until", arguments.until):
        if moment:
            yield f"--{name} {moment.given}"


def _duration(record: Event) -> float:
    if isinstance(record, Connection):
        return record.duration
    if isinstance(record, Finding):
        return record.duration or 0.0
    return (record.latency or 0.0) if isinstance(record, Command) else 0.0


def _ops(name: str, commands: bool) -> tuple[str, ...]:
    if (op := _BY_TITLE.get(name, name)) in terms.OPS:
        return (op,)
    if name in terms.PAIRS or commands:
        return terms.PAIRS.get(name, ())
    known = ", ".join([*terms.OPS, *terms.PAIRS])
    raise ValueError(f"--op {name} is not one of {known}; a command's name needs --commands")
