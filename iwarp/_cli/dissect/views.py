"""The ways in which `iwarp dissect` shows records. Each prints as it goes, and keeps little."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar, cast

from iwarp._cli.dissect import wording
from iwarp._cli.output import complain, printable
from iwarp.capture import Connection, Finding, Message, Startup
from iwarp.capture._records import Record

R = TypeVar("R", bound=Record)

_EACH_RULE = 3  # findings of one rule that a summary spells out


class View:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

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
    def __init__(self, *, several: bool) -> None:
        self._several = several
        self._file: str | None = None
        self._findings: dict[int | None, list[Finding]] = {}

    def show(self, file: str, record: Record) -> None:
        if file != self._file:
            self._file = file
            self._findings.clear()
            self._begin_file(file)
        if isinstance(record, Finding):
            kept = self._findings.setdefault(record.connection, [])
            if sum(each.rule == record.rule for each in kept) < _EACH_RULE or not record.connection:
                kept.append(record)
        elif isinstance(record, Connection):
            self._connection(record)

    def _begin_file(self, file: str) -> None:
        if self._several:
            _say(f"==> {file} <==")

    def _connection(self, connection: Connection) -> None:
        _say(wording.heading(connection))
        for label, line in wording.story(connection):
            _say(f"  {label:<10} {line}")
        kept = [each for each in self._findings.pop(connection.id, []) if each.rule != "repeated"]
        for finding in kept:
            _say(f"  {finding.severity:<10} packet {finding.packet}: {wording.finding(finding)}")
        for rule, total in connection.findings.items():
            if total > _EACH_RULE:
                _say(f"  {'':<10} and {total - _EACH_RULE:,} more of {rule}")
        _say()

    def end_of_file(self, tally: Counter[str | None]) -> None:
        for finding in self._findings.pop(None, []):
            _say(f"{finding.severity}: {wording.finding(finding)}")
        nouns = "connection", "message", "error", "warning"
        _say(", ".join(wording.count(tally[noun], noun) for noun in nouns))


class Timeline(Summary):
    """Each connection's summary follows its last line."""

    def __init__(self, *, several: bool, payloads: bool) -> None:
        super().__init__(several=several)
        self._payloads = payloads
        self._start: float | None = None

    def _begin_file(self, file: str) -> None:
        super()._begin_file(file)
        self._start = None

    def show(self, file: str, record: Record) -> None:
        super().show(file, record)
        if isinstance(record, Connection) or record.connection is None:
            return
        if self._start is None:
            self._start = record.time
            _say(f"{'packet':>7} {'seconds':>11} conn  (-> is from the initiator)")
        shown = record if self._payloads else without_payload(record)
        if isinstance(shown, Finding):
            text = f"!! {shown.severity}: {wording.finding(shown)}"
        else:
            arrow = "->" if shown.sender == "initiator" else "<-"
            text = f"{arrow} {wording.title(shown):<14} {wording.contents(shown)}"
        _say(f"{shown.packet:>7} {shown.time - self._start:>11.6f} {shown.connection:>4}  {text}")

    def _connection(self, connection: Connection) -> None:
        _say()
        super()._connection(connection)


class Extractor(View):
    """A file is named by the connection, the message's place in it, its sender and operation."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: Counter[int] = Counter()
        self._partial = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot extract to {folder}: {str(error.strerror).lower()}") from None

    def show(self, file: str, record: Record) -> None:
        if isinstance(record, Connection):
            del self._numbers[record.id]
        if not isinstance(record, Message):
            return
        self._numbers[record.connection] += 1
        if record.payload:
            partial = record.cut or len(record.payload) < record.length
            self._partial += partial
            number = f"{record.connection}-{self._numbers[record.connection]:06}"
            path = self._folder / f"{number}-{record.sender}-{record.op}{'.partial' * partial}.bin"
            try:
                path.write_bytes(record.payload)
            except OSError as error:
                raise ValueError(f"cannot write {path}: {str(error.strerror).lower()}") from None

    def __exit__(self, *exception: object) -> None:
        if self._partial:
            files = wording.count(self._partial, "payload")
            complain(f"{files} named .partial: cut in the capture, or beyond --max-payload")
