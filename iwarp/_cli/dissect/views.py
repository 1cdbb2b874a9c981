"""The ways in which `iwarp dissect` shows records. Each prints as it goes, and keeps little."""

import heapq
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Self, TypeVar, cast

from iwarp._cli.dissect import wording
from iwarp._cli.dissect.figures import COLUMNS, Counts, Statistics
from iwarp._cli.output import printable
from iwarp.capture import Command, Connection, Finding, Message, Startup
from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._records import Record

R = TypeVar("R", bound=Record)

_EACH_RULE = 3  # findings of one rule that a summary spells out
MAX_WAITING = 4096  # summaries that wait for that of an earlier connection
_TITLE_WIDTH = max(map(len, TITLES.values()))


class View:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def begin(self, start: float) -> None:
        """Takes the time of a capture's first packet, from which --since counts too."""

    def show(self, file: str, record: Record) -> None:
        raise NotImplementedError

    def end_of_file(self, tally: Counter[str | None]) -> None:
        """`tally` counts the records by type, and the findings by severity."""


def without_payload(record: R) -> R:
    """Payloads that were kept for --extract are still shown only when asked for."""
    if isinstance(record, Message) and record.payload is not None:
        return cast(R, replace(record, payload=None))
    return record


def _say(text: str = "") -> None:
    print(text if text.isprintable() else printable(text))


class Json(View):
    def __init__(self, *, several: bool, payloads: bool) -> None:
        self._several, self._payloads = several, payloads

    def show(self, file: str, record: Record) -> None:
        if not isinstance(record, Startup):  # a startup frame is a part of its connection
            fields = (record if self._payloads else without_payload(record)).as_dict()
            print(json.dumps(fields | {"file": file} if self._several else fields))


class Summary(View):
    """Connections are printed by number, which is not the order in which they end."""

    def __init__(self, *, several: bool) -> None:
        self._several = several
        self._file: str | None = None
        self._findings: dict[int | None, list[Finding]] = {}
        self._counts: dict[int, Counts] = {}
        self._statistics = Statistics()
        self._waiting: list[tuple[int, list[str]]] = []  # a heap
        self._next = 1

    def __exit__(self, *exception: object) -> None:
        if not exception[0]:
            self._release(0)

    def show(self, file: str, record: Record) -> None:
        if file != self._file:
            self._begin_file(file)
        if type(record) is Message:
            return
        if isinstance(record, Command):
            self._statistics.add(record)
            if record.connection not in self._counts:
                self._counts[record.connection] = Counts(record.protocol)
            self._counts[record.connection].add(record)
        elif isinstance(record, Finding):
            kept = self._findings.setdefault(record.connection, [])
            if sum(each.rule == record.rule for each in kept) < _EACH_RULE or not record.connection:
                kept.append(record)
        elif isinstance(record, Connection):
            self._connection(record)

    def _begin_file(self, file: str) -> None:
        self._release(0)
        self._file, self._statistics = file, Statistics()
        self._findings.clear()
        if self._several:
            _say(f"==> {file} <==")

    def _connection(self, connection: Connection) -> None:
        heapq.heappush(self._waiting, (connection.id, list(self._lines(connection))))
        self._release(MAX_WAITING)

    def _release(self, most: int) -> None:
        while self._waiting and (len(self._waiting) > most or self._waiting[0][0] <= self._next):
            id, lines = heapq.heappop(self._waiting)
            self._next = max(self._next, id + 1)
            self._print(lines)

    def _print(self, lines: list[str]) -> None:
        for line in [*lines, ""]:
            _say(line)

    def _lines(self, connection: Connection) -> Iterator[str]:
        yield wording.heading(connection)
        counts = self._counts.pop(connection.id, None)
        for label, line in wording.story(connection, counts.words() if counts else None):
            yield f"  {label:<10} {line}"
        kept = [each for each in self._findings.pop(connection.id, []) if each.rule != "repeated"]
        for finding in kept:
            yield f"  {finding.severity:<10} packet {finding.packet}: {wording.finding(finding)}"
        for rule, total in connection.findings.items():
            if total > _EACH_RULE:
                yield f"  {'':<10} and {total - _EACH_RULE:,} more of {rule}"

    def end_of_file(self, tally: Counter[str | None]) -> None:
        self._release(0)
        if rows := self._statistics.table():
            notable = [f"  {label:<10} {line}" for label, line, _ in self._statistics.notable()]
            self._print([*_aligned([list(COLUMNS), *rows]), "", *notable])
            self._statistics = Statistics()
        for finding in self._findings.pop(None, []):
            _say(f"{finding.severity}: {wording.finding(finding)}")
        nouns = "connection", "message", *["command"] * bool(tally["command"]), "error", "warning"
        _say(", ".join(wording.count(tally[noun], noun) for noun in nouns))


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


class _Listing(Summary):
    """Lines that begin with a packet, its time and its connection, and then the summary."""

    _heading: str

    def __init__(self, *, several: bool) -> None:
        super().__init__(several=several)
        self._start = 0.0
        self._headed = False
        self._listed = False  # the last thing printed was such a line

    def begin(self, start: float) -> None:
        self._start, self._headed = start, False

    def _line(self, record: Startup | Message | Command | Finding, text: str) -> None:
        if not self._headed:
            self._headed = True
            _say(f"{'packet':>7} {'seconds':>11} conn  {self._heading}")
        self._listed = True
        _say(
            f"{record.packet:>7} {record.time - self._start:>11.6f} {record.connection:>4}  {text}"
        )

    def _print(self, lines: list[str]) -> None:
        super()._print([""] * self._listed + lines)
        self._listed = False


class Commands(_Listing):
    """A line for each command, in the order in which they end."""

    _heading = f"{'latency':>11} {'octets':>9}  command"

    def show(self, file: str, record: Record) -> None:
        super().show(file, record)
        if isinstance(record, Command):
            latency, outcome = "-", wording.outcome(record)
            if record.latency is not None:
                latency, outcome = wording.seconds(record.latency), outcome + wording.stall(record)
            what = f"{record.name} {record.id:#x}: {'FAILED, ' * record.failed}{outcome}"
            self._line(record, f"{latency:>11} {record.octets:>9,}  {what}")

    def _connection(self, connection: Connection) -> None:
        """The summaries follow the last command, unless too many of them are waiting."""
        heapq.heappush(self._waiting, (connection.id, list(self._lines(connection))))
        if len(self._waiting) > MAX_WAITING:
            self._release(MAX_WAITING)


class Timeline(_Listing):
    """Each connection's summary follows its last line."""

    _heading = "(-> is from the initiator)"

    def __init__(self, *, several: bool, payloads: bool) -> None:
        super().__init__(several=several)
        self._payloads = payloads

    def show(self, file: str, record: Record) -> None:
        super().show(file, record)
        if isinstance(record, Connection) or record.connection is None:
            return
        shown = record if self._payloads else without_payload(record)
        if isinstance(shown, Finding):
            text = f"!! {shown.severity}: {wording.finding(shown)}"
        elif isinstance(shown, Command):
            text = f"== {shown.name}: {wording.contents(shown)}"
        else:
            arrow = "->" if shown.sender == "initiator" else "<-"
            text = f"{arrow} {wording.title(shown):<{_TITLE_WIDTH}} {wording.contents(shown)}"
        self._line(shown, text)

    def _connection(self, connection: Connection) -> None:
        self._print(list(self._lines(connection)))
