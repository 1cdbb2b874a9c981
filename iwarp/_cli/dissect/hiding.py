"""Keeps commands from a view that was not asked to show them, while the page beside it does."""

from collections import Counter
from dataclasses import replace

from iwarp._cli.dissect import wording
from iwarp._cli.dissect.views import View
from iwarp.capture import Command, Connection, Finding, Message
from iwarp.capture._records import Record
from iwarp.capture._rules import UPPER_LAYER

_LABELS = {rule.label for rule in UPPER_LAYER}


def without_commands(connection: Connection) -> Connection:
    findings = {rule: count for rule, count in connection.findings.items() if rule not in _LABELS}
    return replace(connection, findings=findings)


class WithoutCommands(View):
    def __init__(self, view: View) -> None:
        self._view = view
        self._hidden = Counter[str | None]()

    def __exit__(self, *exception: object) -> None:
        self._view.__exit__(*exception)

    def begin(self, start: float) -> None:
        self._view.begin(start)

    def show(self, file: str, record: Record) -> None:
        if isinstance(record, Command) or (isinstance(record, Finding) and _is_upper(record)):
            return
        if isinstance(record, Message) and record.command_id is not None:
            record = replace(record, command_packet=None, command_id=None)
        elif isinstance(record, Connection):
            whole, record = record, without_commands(record)
            self._hidden.update(wording.severities(whole) - wording.severities(record))
        self._view.show(file, record)

    def end_of_file(self, tally: Counter[str | None]) -> None:
        self._hidden["command"] = tally["command"]
        self._view.end_of_file(tally - self._hidden)
        self._hidden.clear()


def _is_upper(finding: Finding) -> bool:
    labels = finding.text.split() if finding.rule == "repeated" else [finding.rule]
    return any(label in _LABELS for label in labels)
