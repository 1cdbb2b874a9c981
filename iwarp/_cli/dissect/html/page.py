"""`--html`: one page that needs nothing else. Its script draws only the rows that are in view."""

import base64
import hashlib
import heapq
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import resources

from iwarp._cli import destinations
from iwarp._cli.dissect import wording
from iwarp._cli.dissect.answer import Answer, Line
from iwarp._cli.dissect.figures import COLUMNS, Counts, Statistics
from iwarp._cli.dissect.html.series import Series, key
from iwarp._cli.dissect.views import View
from iwarp._cli.output import printable
from iwarp._outputs import PAGE, Output
from iwarp.capture import Command, Connection, Finding, Message, Startup
from iwarp.capture._records import Closing, Event

# A failure is usually near the start or the end, so of a longer capture the middle is left out.
FIRST_ROWS, LAST_ROWS, MAX_CONNECTIONS = 100_000, 25_000, 10_000
# Findings and notable commands are kept there too, each with the rows before it. So are as many
# connections again, if they have an error or a warning.
FINDING_ROWS, _CONTEXT = 25_000, 10

_Shown = Startup | Message | Command | Finding | Closing
_Row = tuple[int, int, _Shown]  # its place among all rows and among its connection's
_SCRIPTS = "plots.js", "rows.js", "ladder.js", "search.js", "page.js"
_PAYLOAD = 64  # octets that a row shows


def _json(value: object) -> str:
    """With no "<" in it, nothing that a peer sent can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return resources.files("iwarp._cli.dissect.html").joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _row(number: int, record: _Shown) -> list[object]:
    """In the order in which ladder.js reads it. A command and its messages share a `group`."""
    group, last_packet = None, record.packet
    stags: Iterable[int | None] = ()
    if isinstance(record, Finding):
        kind = title = str(record.severity)
        text = wording.finding(record)
    else:
        kind, title, text = "startup", wording.title(record), wording.contents(record)
    if isinstance(record, Command):
        kind = "failed" if record.failed else "unanswered" if record.latency is None else "command"
        group, stags = key(record.packet, record.id), record.stags
    elif isinstance(record, Message):
        kind, last_packet, stags = record.op, record.last_packet, (record.stag, record.sink_stag)
        if record.command_id is not None:
            group = key(record.command_packet, record.command_id)
    elif isinstance(record, Closing):
        kind = "reset" if record.reset else "close"
    outward = int(record.sender == "initiator")
    place = record.connection, number, record.packet, last_packet, record.time
    return [*place, outward, kind, title, text, group, [each for each in stags if each is not None]]


def _line(line: Line) -> dict[str, object]:
    """Its `link` holds a connection's number, and fields by which to find one of its rows."""
    about = line.about
    link: dict[str, object] | None = None
    if isinstance(about, Connection):
        link = {"id": about.id}
    elif isinstance(about, Command):
        link = {"id": about.connection, "group": key(about.packet, about.id)}
    elif about and about.connection:
        link = {"id": about.connection, "packet": about.packet, "text": wording.finding(about)}
    return {"label": line.label, "text": line.text, "more": line.more, "link": link}


def _figures(statistics: Statistics) -> dict[str, object]:
    notable = [
        _line(Line("" if index else label, text, command))
        for label, lines in statistics.notable().items()
        for index, (text, command) in enumerate(lines)
    ]
    return {"table": [COLUMNS, *statistics.table()], "notable": notable}


class _Commands:
    """What the page says of one connection's commands."""

    def __init__(self, first: Command) -> None:
        self.counts, self._statistics = Counts(first.protocol), Statistics()
        self._series = Series(first.time)

    def add(self, command: Command) -> bool:
        """Returns whether it went wrong, or is among the slowest so far."""
        self.counts.add(command)
        self._series.add(command)
        return self._statistics.add(command) or command.failed or command.latency is None

    def as_dict(self) -> dict[str, object]:
        return _figures(self._statistics) | {"series": self._series.as_dict()}


class Page(View):
    def __init__(self, path: str, *, payloads: bool, filters: str = "") -> None:
        self._output = None if path == "-" else Output(path, PAGE, private=payloads)
        if self._output:
            destinations.check(self._output)  # now, and not after the long work
        self._payloads, self._filters = payloads, filters
        self._answer = Answer()
        self._files: dict[str, None] = {}
        self._commands: dict[int, _Commands] = {}
        self._connections: list[str] = []
        self._first: list[_Row] = []
        self._last: deque[_Row] = deque(maxlen=LAST_ROWS)
        self._findings: list[_Row] = []
        self._rows = self._connections_seen = 0
        self._counts: dict[int | None, int] = {}  # of each open connection's rows
        self._start: float | None = None

    def begin(self, start: float) -> None:
        self._start = start
        self._answer.begin(start)

    def show(self, file: str, record: Event) -> None:
        self._files[file] = None
        if self._start is None:  # the caller has only records, so the first stands for the start
            self.begin(record.time)
        self._answer.add(record)
        if isinstance(record, Connection):
            self._add_connection(record)
            return
        notable = isinstance(record, Finding)
        if isinstance(record, Command):
            if record.connection not in self._commands:
                self._commands[record.connection] = _Commands(record)
            notable = self._commands[record.connection].add(record)
        elif isinstance(record, Message) and record.payload:
            record = replace(record, payload=record.payload[:_PAYLOAD] if self._payloads else None)
        number = self._counts[record.connection] = self._counts.get(record.connection, 0) + 1
        self._rows += 1
        row = self._rows, number, record
        if len(self._first) < FIRST_ROWS:
            self._first.append(row)
        elif notable and len(self._findings) < FINDING_ROWS:
            before = [self._last.pop() for _ in range(min(_CONTEXT, len(self._last)))]
            self._findings += [*before, row]
        else:
            self._last.append(row)

    def _add_connection(self, connection: Connection) -> None:
        self._connections_seen += 1
        commands = self._commands.pop(connection.id, None)
        words = commands.counts.words() if commands else None
        severities = wording.severities(connection)
        fields = {
            "id": connection.id,
            "initiator": connection.initiator,
            "responder": connection.responder,
            "time": connection.time,
            "origin": self._start,
            "story": list(wording.story(connection, words, self._answer.start or 0.0)),
            "commands": commands.as_dict() if commands else None,
            "severities": severities,
            "total": self._counts.pop(connection.id, 0),
        }
        troubled = severities["error"] or severities["warning"]
        if len(self._connections) < MAX_CONNECTIONS * (2 if troubled else 1):
            self._connections.append(_json(fields))

    def __exit__(self, *exception: object) -> None:
        if exception[0] or not self._connections:
            return
        if self._output:
            destinations.write(self._output, (text.encode() for text in self._html()))
        else:
            sys.stdout.writelines(self._html())

    def _html(self) -> Iterator[str]:
        style, script = _asset("ladder.css"), "".join(map(_asset, _SCRIPTS))
        policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
        before, after = _asset("ladder.html").split("{data}")
        yield before.format(policy=policy, style=style)
        yield from self._data()
        yield after.format(script=script)

    def _whole_capture(self) -> dict[str, object]:
        answer = self._answer
        lines = [*answer.findings(), *answer.health(), *answer.scope(self._filters)]
        return {
            "verdict": answer.verdict(),
            "lines": [_line(line) for line in lines],
            "groups": [_line(line) for line in answer.groups()],
            "commands": _figures(answer.statistics),
        }

    def _data(self) -> Iterator[str]:
        unlisted = self._connections_seen - len(self._connections)
        files = list(dict.fromkeys(printable(os.path.basename(each)) for each in self._files))
        yield f'{{"files":{_json(files)},"unlisted":{unlisted},'
        yield f'"answer":{_json(self._whole_capture())},'
        yield f'"connections":[{",".join(self._connections)}],"rows":['
        rows = heapq.merge(self._first, sorted(self._findings), self._last)
        for index, (_, number, record) in enumerate(rows):
            yield f"{',' * bool(index)}\n{_json(_row(number, record))}"
        yield "]}"
