"""What the summary and the page say of many commands, in memory that does not grow with them."""

import heapq
from collections import Counter
from collections.abc import Iterator
from math import ceil, exp, log

from iwarp._cli.dissect import wording
from iwarp.capture import Command
from iwarp.capture._ulp.parties import PATIENT

MAX_NAMES = 64  # further ones share a row
EXACT = 1024  # latencies of one name; more are put in buckets, each 1% wider than the last
_KINDS, _SLOWEST = 8, 3  # that are named
_NANOSECOND = 1e-9

COLUMNS = "Command", "count", "failed", "unanswered", "octets", "median", "p99", "worst"


class Counts:
    """The commands of one connection."""

    __slots__ = "_failed", "_protocol", "_total", "_unanswered"

    def __init__(self, protocol: str) -> None:
        self._protocol, self._total, self._failed, self._unanswered = protocol, 0, 0, 0

    def add(self, command: Command) -> None:
        self._total += 1
        self._failed += command.failed
        self._unanswered += command.latency is None

    def words(self) -> str:
        return wording.commands(self._protocol, self._total, self._failed, self._unanswered)


class Row:
    __slots__ = "buckets", "failed", "latencies", "octets", "unanswered", "worst"

    def __init__(self) -> None:
        self.failed = self.unanswered = self.octets = 0
        self.latencies: list[float] = []
        self.buckets = Counter[int]()
        self.worst = 0.0

    def add(self, latency: float) -> None:
        if len(self.latencies) == EXACT:
            self._fold()
        self.latencies.append(latency)

    def _fold(self) -> None:
        self.worst = max([self.worst, *self.latencies])
        self.buckets.update([round(100 * log(each or _NANOSECOND)) for each in self.latencies])
        self.latencies.clear()

    def percentile(self, percent: int) -> float:
        """The least latency that so many hundredths of them do not exceed, or for 50 the median."""
        if not self.buckets:
            ordered = sorted(self.latencies)
            rank = ceil(len(ordered) * percent / 100)
            return (ordered[rank - 1] + ordered[-rank]) / 2 if percent == 50 else ordered[rank - 1]
        self._fold()
        wanted = ceil(self.buckets.total() * percent / 100)
        for bucket in sorted(self.buckets):
            wanted -= self.buckets[bucket]
            if wanted <= 0 and percent < 100:
                return min(exp(bucket / 100), self.worst)
        return self.worst

    def cells(self) -> list[str]:
        answered = self.buckets.total() + len(self.latencies)
        numbers = answered + self.unanswered, self.failed, self.unanswered, self.octets
        times = (wording.seconds(self.percentile(n)) if answered else "-" for n in (50, 99, 100))
        return [*(f"{each:,}" for each in numbers), *times]


class _Kinds:
    """Commands that went wrong in the same way: the first of each kind, and how many there were."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str | None, str | None], Command] = {}
        self._counts = Counter[tuple[str, str | None, str | None]]()
        self._others = 0

    def add(self, command: Command) -> None:
        kind = command.name, command.status, command.stall if command.latency is None else None
        if kind in self._first or len(self._first) < _KINDS:
            self._first.setdefault(kind, command)
            self._counts[kind] += 1
        else:
            self._others += 1

    def lines(self) -> Iterator[tuple[str, Command | None]]:
        for kind, command in self._first.items():
            more = self._counts[kind] - 1
            text = f"{wording.mention(command)}: {wording.outcome(command)}"
            yield text + f"; and {more:,} more like it" * bool(more), command
        if self._others:
            yield f"and {self._others:,} more; --commands lists them all", None


class Statistics:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}
        self._failed, self._unanswered = _Kinds(), _Kinds()
        self._slowest: list[tuple[float, int, Command]] = []
        self._slow = -1.0  # what it takes to be among those
        self._places = 0

    def add(self, command: Command) -> bool:
        """Returns whether it is among the slowest so far."""
        row = self._rows.get((command.protocol, command.name)) or self._new_row(command)
        row.octets += command.octets
        if (latency := command.latency) is None:
            row.unanswered += 1
            self._unanswered.add(command)
            return False
        row.add(latency)
        if command.failed:
            row.failed += 1
            self._failed.add(command)
        if latency <= self._slow or command.name in PATIENT:
            return False
        self._places -= 1
        heapq.heappush(self._slowest, (latency, self._places, command))
        if len(self._slowest) > _SLOWEST:
            heapq.heappop(self._slowest)
            self._slow = self._slowest[0][0]
        return True

    def _new_row(self, command: Command) -> Row:
        name = command.name if len(self._rows) < MAX_NAMES else "others"
        return self._rows.setdefault((command.protocol, name), Row())

    def table(self) -> list[list[str]]:
        """A row of `COLUMNS` for each name, by protocol, with the most frequent first."""

        def order(key: tuple[str, str]) -> tuple[str, int]:
            row = self._rows[key]
            return key[0], -row.buckets.total() - len(row.latencies) - row.unanswered

        several = len({protocol for protocol, _ in self._rows}) > 1
        return [
            [f"{protocol} {name}" if several else name, *self._rows[protocol, name].cells()]
            for protocol, name in sorted(self._rows, key=order)
        ]

    def notable(self) -> dict[str, list[tuple[str, Command | None]]]:
        """By label, lines and the commands that they name."""
        slowest = [command for *_, command in sorted(self._slowest, reverse=True)]
        return {
            "Failed": list(self._failed.lines()),
            "Unanswered": list(self._unanswered.lines()),
            "Slowest": [
                (f"{wording.mention(each)}: {wording.delay(each)}", each) for each in slowest
            ],
        }
