"""The summary: what went wrong, and then as much of the rest as fits a screen or two."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from iwarp._cli.dissect import wording
from iwarp._cli.dissect.answer import Answer, Line
from iwarp._cli.dissect.figures import COLUMNS, Counts
from iwarp._cli.dissect.views import View, say
from iwarp.capture import Command, Connection, Finding, Message
from iwarp.capture._records import Event

MAX_LINES = 80
FEW = 20  # connections, which are not rolled up
_ONE_STORY = 20  # lines, for which there is always room
_FOR_COMMANDS = 16  # lines, beyond which their figures give way to the connections' stories
_HINT = "--all shows everything, and --connection N shows one connection."


@dataclass
class Part:
    """Items of a line or more. The last ones give way when the summary is too long."""

    items: list[list[str]]
    noun: str = ""  # for an item; with none, no item gives way
    left_out: int = 0
    spaced: bool = True  # a blank line follows

    def lines(self) -> list[str]:
        lines = [line for each in self.items for line in each]
        if self.left_out:
            lines.append(_labelled("", f"and {wording.count(self.left_out, f'more {self.noun}')}"))
        return [*lines, ""] if lines and self.spaced else lines


def _length(parts: Iterable[Part]) -> int:
    return sum(len(part.lines()) for part in parts)


def _fit(parts: list[Part], room: int) -> None:
    """The longest part gives way first. Of the findings, which lead, twice as much is kept."""
    findings, *_ = yielding = [part for part in parts if part.noun]
    while _length(parts) > room:
        longest = max(yielding, key=lambda part: len(part.lines()) / (2 if part is findings else 1))
        longest.items.pop()
        longest.left_out += 1


def _labelled(label: str, text: str) -> str:
    return f"  {label:<10} {text}"


def item(line: Line) -> list[str]:
    first = _labelled(line.label, line.text)
    return [first, _labelled("", line.more)] if line.more else [first]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


class Summary(View):
    """`everything` lifts the limits on its length and memory. `filters` are those that apply."""

    def __init__(self, *, several: bool, everything: bool = False, filters: str = "") -> None:
        self._several, self._everything, self._filters = several, everything, filters
        self._file: str | None = None
        self._forget()

    def _forget(self) -> None:
        self._answer = Answer(everything=self._everything)
        self._counts: dict[int, Counts] = {}
        self._findings: dict[int | None, list[Finding]] = {}  # only for `everything`
        self._stories: dict[int, tuple[Connection, list[str]]] = {}

    def begin(self, start: float) -> None:
        self._forget()
        self._answer.begin(start)

    def show(self, file: str, record: Event) -> None:
        if file != self._file:
            self._file = file
            if self._several:
                self._print([f"==> {file} <=="])
        if type(record) is Message:
            return
        self._answer.add(record)
        if isinstance(record, Command):
            if record.connection not in self._counts:
                self._counts[record.connection] = Counts(record.protocol)
            self._counts[record.connection].add(record)
        elif isinstance(record, Finding) and self._everything:
            self._findings.setdefault(record.connection, []).append(record)
        elif isinstance(record, Connection):
            self._connection(record)
            self._counts.pop(record.id, None)
            self._findings.pop(record.id, None)

    def _connection(self, connection: Connection) -> None:
        if self._everything or self._answer.connections <= FEW:
            self._stories[connection.id] = connection, list(self._story(connection))

    def _story(self, connection: Connection) -> Iterator[str]:
        yield wording.heading(connection)
        counts, start = self._counts.get(connection.id), self._answer.start or 0.0
        for label, line in wording.story(connection, counts.words() if counts else None, start):
            yield _labelled(label, line)
        for finding in sorted(self._findings.get(connection.id, []), key=lambda each: each.packet):
            place = f"{self._answer.time_of_day(finding.time)} packet {finding.packet}"
            yield _labelled(finding.severity, f"{place}: {wording.finding(finding)}")

    def end_of_file(self, tally: Counter[str | None]) -> None:
        before, after = self._opening(), self._commands()
        room = MAX_LINES - 2  # for the hint and the last line
        connections, whole = self._connections(
            room - _length(before) - min(_length(after), _FOR_COMMANDS)
        )
        parts = [*before, *after, *connections]
        if not self._everything:
            _fit(parts, room)
        lines = [line for part in parts for line in part.lines()]
        if not whole or any(part.left_out for part in parts):
            lines.append(_HINT)
        nouns = "connection", "message", "command", "error", "warning"
        shown = (noun for noun in nouns if noun != "command" or tally[noun])
        self._print([*lines, ", ".join(wording.count(tally[noun], noun) for noun in shown)])

    def _print(self, lines: list[str]) -> None:
        for line in lines:
            say(line)

    def _opening(self) -> list[Part]:
        answer = self._answer
        findings = [item(line) for line in answer.findings()]
        facts = [item(line) for line in (*answer.health(), *answer.scope(self._filters))]
        return [
            Part([[answer.verdict()]], spaced=False),
            Part(findings, "cause", spaced=False),
            Part(facts),
        ]

    def _commands(self) -> list[Part]:
        statistics = self._answer.statistics
        if not (rows := statistics.table()):
            return []
        heading, *lines = _aligned([list(COLUMNS), *rows])
        parts = [Part([[heading]], spaced=False), Part([[line] for line in lines], "name")]
        for label, notable in statistics.notable().items():
            items = [[_labelled("" if n else label, text)] for n, (text, _) in enumerate(notable)]
            parts.append(Part(items, "line", spaced=False))
        return [*parts, Part([[""]], spaced=False)]

    def _connections(self, room: int) -> tuple[list[Part], bool]:
        """Returns them in the fullest form that there is room for, and whether that is in full."""
        answer, kept = self._answer, [self._stories[id] for id in sorted(self._stories)]
        groups = Part([item(line) for line in answer.groups()], "group")
        if len(kept) < answer.connections:
            broken = [[wording.brief(each)] for each in answer.broken()]
            return [
                groups,
                Part(broken, "troubled connection", answer.troubled - len(broken)),
            ], False
        stories = [Part([story]) for _, story in kept]
        if self._everything or _length(stories) <= max(room, _ONE_STORY):
            return stories, True
        return [groups, Part([[wording.brief(each)] for each, _ in kept])], False
