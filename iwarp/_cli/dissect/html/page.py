"""`--html`: one page that needs nothing else. Its script draws only the rows that are in view."""

import base64
import hashlib
import heapq
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from importlib import resources
from typing import IO

from iwarp._cli.dissect import wording
from iwarp._cli.dissect.views import View, without_payload
from iwarp._cli.output import printable
from iwarp.capture import Connection, Finding, Message
from iwarp.capture._records import Record

# A failure is usually near the start or the end, so of a longer capture the middle is left out.
FIRST_ROWS, LAST_ROWS, MAX_CONNECTIONS = 100_000, 25_000, 10_000
FINDING_ROWS, _CONTEXT = 25_000, 10  # but for findings, each with the rows before it

_Row = tuple[int, str]  # its place among all rows, and its JSON


def _json(value: object) -> str:
    """With no "<" in it, nothing that a peer sent can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _asset(suffix: str) -> str:
    return (
        resources.files("iwarp._cli.dissect.html").joinpath(f"ladder.{suffix}").read_text("utf-8")
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


class Page(View):
    def __init__(self, path: str, *, payloads: bool) -> None:
        self._path, self._payloads = path, payloads
        self._files: dict[str, None] = {}
        self._connections: list[str] = []
        self._first: list[_Row] = []
        self._last: deque[_Row] = deque(maxlen=LAST_ROWS)
        self._findings: list[_Row] = []
        self._rows = self._connections_seen = 0
        self._counts: dict[int | None, int] = {}  # of each open connection's rows

    def show(self, file: str, record: Record) -> None:
        self._files[printable(os.path.basename(file))] = None
        if isinstance(record, Connection):
            self._add_connection(record)
            return
        shown = record if self._payloads else without_payload(record)
        number = self._counts[shown.connection] = self._counts.get(shown.connection, 0) + 1
        if isinstance(shown, Finding):
            kind = title = str(shown.severity)
            text = wording.finding(shown)
        else:
            kind = shown.op if isinstance(shown, Message) else "startup"
            title, text = wording.title(shown), wording.contents(shown)
        outward = int(shown.sender == "initiator")
        row = [shown.connection, number, shown.packet, shown.time, outward, kind, title, text]
        self._rows += 1
        if len(self._first) < FIRST_ROWS:
            self._first.append((self._rows, _json(row)))
        elif isinstance(shown, Finding) and len(self._findings) < FINDING_ROWS:
            before = [self._last.pop() for _ in range(min(_CONTEXT, len(self._last)))]
            self._findings += [*before, (self._rows, _json(row))]
        else:
            self._last.append((self._rows, _json(row)))

    def _add_connection(self, connection: Connection) -> None:
        self._connections_seen += 1
        fields = {
            "id": connection.id,
            "initiator": connection.initiator,
            "responder": connection.responder,
            "time": connection.time,
            "story": list(wording.story(connection)),
            "severities": wording.severities(connection),
            "total": self._counts.pop(connection.id, 0),
        }
        if len(self._connections) < MAX_CONNECTIONS:
            self._connections.append(_json(fields))

    def __exit__(self, *exception: object) -> None:
        if exception[0] or not self._connections:
            return
        if self._path == "-":
            self._write(sys.stdout)
            return
        try:
            with open(self._path, "w", encoding="utf-8") as file:
                self._write(file)
        except OSError as error:
            raise ValueError(f"cannot write {self._path}: {str(error.strerror).lower()}") from None

    def _write(self, file: IO[str]) -> None:
        style, script = _asset("css"), _asset("js")
        policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
        before, after = _asset("html").split("{data}")
        file.write(before.format(policy=policy, style=style))
        file.writelines(self._data())
        file.write(after.format(script=script))

    def _data(self) -> Iterator[str]:
        unlisted = self._connections_seen - len(self._connections)
        yield f'{{"files":{_json(list(self._files))},"unlisted":{unlisted},'
        yield f'"connections":[{",".join(self._connections)}],"rows":['
        rows = heapq.merge(self._first, sorted(self._findings), self._last)
        yield from (f"{',' * bool(index)}\n{row}" for index, (_, row) in enumerate(rows))
        yield "]}"
