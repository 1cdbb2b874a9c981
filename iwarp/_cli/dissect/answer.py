"""What went wrong in a whole capture, for the summary and the page alike.

Unless it is asked for everything, its memory does not grow with the capture.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from iwarp._cli.dissect import clock, wording
from iwarp._cli.dissect.causes import NAMED, Cause, Causes
from iwarp._cli.dissect.figures import Statistics
from iwarp._cli.dissect.wording import count
from iwarp.capture import Command, Connection, Finding
from iwarp.capture._records import Event
from iwarp.capture._tcp.delays import LONG

MAX_GROUPS = 64  # ways of being agreed and of ending; further ones are known by their end alone
_STANDINGS = "Errors", "Warnings", "Healthy"  # of a connection, by its worst finding
_PEERS = 3  # that are named at each end


class Line(NamedTuple):
    """Something that the answer says, and the record that it is about."""

    label: str
    text: str
    about: Finding | Command | Connection | None = None
    more: str = ""  # a second line


@dataclass
class _Group:
    count: int = 0
    first: list[Connection] = field(default_factory=list)  # those with the lowest numbers


class Answer:
    def __init__(self, *, everything: bool = False) -> None:
        self.start: float | None = None  # of the capture, or else of its first record
        self.statistics = Statistics()
        self.severities = Counter[str]()
        self.connections = self.troubled = 0
        self._stop = 0.0
        self._causes = Causes(bounded=not everything)
        self._groups: dict[tuple[str, str, str], _Group] = {}  # by standing, end and terms
        self._initiators: dict[str, None] = {}
        self._responders: dict[str, None] = {}
        self._retransmissions = self._zero_windows = self._with_tcp_trouble = 0
        self._worst_tcp: Connection | None = None
        self._most_silent: Connection | None = None

    def begin(self, start: float) -> None:
        self.start = start if self.start is None else min(self.start, start)

    def add(self, record: Event) -> None:
        if isinstance(record, Command):
            self.statistics.add(record)
        elif isinstance(record, Finding):
            self._causes.add(record)
            if record.connection is None:
                self.severities[record.severity] += 1
        elif isinstance(record, Connection):
            self._add_connection(record)

    def _add_connection(self, connection: Connection) -> None:
        self.begin(connection.time)
        self._stop = max(self._stop, connection.time + connection.duration)
        self._causes.conclude(connection)
        self.connections += 1
        found = wording.severities(connection)
        self.severities.update(found)
        standing = "Errors" if found["error"] else "Warnings" if found["warning"] else "Healthy"
        if standing != "Healthy":
            self.troubled += 1
        self._add_to_group(connection, standing)
        self._add_tcp(connection)
        host = connection.initiator.rpartition(":")[0]
        for peers, peer in (self._initiators, host), (self._responders, connection.responder):
            if len(peers) <= _PEERS:
                peers[peer] = None

    def _add_to_group(self, connection: Connection, standing: str) -> None:
        end, terms = wording.end(connection), ""
        if standing == "Healthy":
            terms = wording.agreed(connection)
            if len(self._groups) >= MAX_GROUPS and (standing, end, terms) not in self._groups:
                terms = "agreed in other ways"
        group = self._groups.setdefault((standing, end, terms), _Group())
        group.count += 1
        group.first = sorted([*group.first, connection], key=lambda each: each.id)[:NAMED]

    def _add_tcp(self, connection: Connection) -> None:
        self._retransmissions += connection.retransmissions
        self._zero_windows += connection.zero_windows
        if _tcp_trouble(connection):
            self._with_tcp_trouble += 1
            self._worst_tcp = max(self._worst_tcp or connection, connection, key=_tcp_trouble)
        self._most_silent = max(
            self._most_silent or connection, connection, key=lambda each: each.longest_silence
        )

    # In words

    def verdict(self) -> str:
        errors, warnings = self.severities["error"], self.severities["warning"]
        connections = count(self.connections, "connection")
        if not self.connections:
            return "No connection passes the filters"
        if not (errors or warnings):
            return f"No error or warning in {connections}"
        numbers = (errors, "error"), (warnings, "warning")
        found = " and ".join(count(number, noun) for number, noun in numbers if number)
        if not self.troubled:
            return f"{found} about the capture itself"
        if self.troubled < self.connections:
            return f"{found}, in {self.troubled:,} of {connections}"
        return f"{found} in {connections}"

    def findings(self) -> list[Line]:
        """One for each cause, the worst first."""
        return [self._finding(cause) for cause in self._causes.worst_first()]

    def _finding(self, cause: Cause) -> Line:
        example = cause.example
        text = wording.finding(example)
        if example.connection is not None:
            place = f"connection {example.connection}, packet {example.packet}"
            text = f"{self.time_of_day(example.time)} {place}: {text}"
        if cause.count == 1:
            return Line(example.severity, text, example)
        which = "first" if example.duration is None else "longest"
        kind = f"other {example.rule} findings" if cause.mixed else "like it"
        first, last = self.time_of_day(cause.first), self.time_of_day(cause.last)
        more = f"the {which} of {cause.count:,} {kind}, from {first} to {last}"
        if cause.connections > 1:
            more += f", on {_numbers(cause.named, cause.connections)}"
        return Line(example.severity, text, example, more)

    def time_of_day(self, time: float) -> str:
        return clock.time_of_day(time, self.start or 0.0)

    def scope(self, filters: str) -> Iterator[Line]:
        """What the answer covers."""
        ends = f"from {_peers(self._initiators)} to {_peers(self._responders)}"
        if self.connections:
            yield Line("Covers", f"{clock.span(self.start or 0.0, self._stop)}, {ends}")
        if filters:
            yield Line("Filters", filters)

    def health(self) -> Iterator[Line]:
        """How TCP fared, which is worth knowing even where nothing is wrong."""
        if not self.connections:
            return
        text = wording.tcp_counts(self._retransmissions, self._zero_windows)
        if (worst := self._worst_tcp) and self.connections > 1:
            several = self._with_tcp_trouble > 1
            text += f", on {self._with_tcp_trouble:,} connections, most" if several else ", all"
            text += f" on connection {worst.id}"
        yield Line("TCP", text, worst)
        if (silent := self._most_silent) and silent.longest_silence >= LONG:
            text = f"the longest is on connection {silent.id}: "
            yield Line("Silence", text + wording.silence(silent, self.start or 0.0), silent)

    def groups(self) -> list[Line]:
        """The connections by how they ended, and the healthy ones also by how they were agreed."""
        lines = []
        for (standing, end, terms), group in self._ordered_groups():
            numbers = _numbers([each.id for each in group.first], group.count)
            lines.append(
                Line(standing, f"{group.count:,} x {end}: {numbers}", group.first[0], terms)
            )
        return lines

    def broken(self) -> list[Connection]:
        """The first connections of each group that is not healthy."""
        groups = (group for key, group in self._ordered_groups() if key[0] != "Healthy")
        return [connection for group in groups for connection in group.first]

    def _ordered_groups(self) -> list[tuple[tuple[str, str, str], _Group]]:
        items = self._groups.items()
        return sorted(items, key=lambda item: (_STANDINGS.index(item[0][0]), -item[1].count))


def _tcp_trouble(connection: Connection) -> int:
    return connection.retransmissions + connection.zero_windows


def _numbers(named: list[int], total: int) -> str:
    text = f"{'connections' if total > 1 else 'connection'} {', '.join(map(str, named))}"
    return f"{text} and {total - len(named):,} more" if total > len(named) else text


def _peers(peers: dict[str, None]) -> str:
    text = ", ".join(list(peers)[:_PEERS])
    return f"{text} and others" if len(peers) > _PEERS else text
