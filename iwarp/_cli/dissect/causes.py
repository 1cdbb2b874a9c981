"""A capture's findings, grouped by cause, in memory that does not grow with them."""

import re
from collections import Counter
from dataclasses import dataclass, field

from iwarp.capture import Connection, Finding
from iwarp.capture._rules import Rule

MAX_OF_A_RULE = 8  # causes; further ones share a group
NAMED = 5  # connections of one cause

# Findings have one cause if they differ only in their numbers and in the octets that they quote.
_PARTICULARS = re.compile(r"(?<!\w)'.*'|\".*\"|\[?[0-9a-f]*[0-9][0-9a-fx.,:\]]*")
_SEVERITIES = "error", "warning", "note"
# Among findings of one severity, these come first: work was lost, or else it was held up.
_GRAVEST = (
    Rule.UNANSWERED_COMMANDS,
    Rule.NO_RESPONSE,
    Rule.UNFINISHED,
    Rule.NO_REPLY,
    Rule.REJECTED,
    Rule.PACKET_LOSS,
    Rule.ZERO_WINDOW,
    Rule.LONG_WAIT,
    Rule.SILENT_PORT_MAPPER,
)
_RANKS = {rule.label: rank for rank, rule in enumerate(_GRAVEST)}


@dataclass(eq=False)
class Cause:
    example: Finding  # the longest, or else the first
    first: float
    last: float
    mixed: bool = False  # it is the group that a rule's further causes share
    count: int = 0
    connections: int = 0
    named: list[int] = field(default_factory=list)  # the lowest of their numbers

    def add(self, finding: Finding) -> None:
        self.count += 1
        self.first, self.last = min(self.first, finding.time), max(self.last, finding.time)
        self.example = max(self.example, finding, key=_weight)

    def order(self) -> tuple[object, ...]:
        example = self.example
        rank = _RANKS.get(example.rule, len(_RANKS))
        longest = example.duration or 0.0
        return _SEVERITIES.index(example.severity), rank, -longest, -self.connections, self.first


def _weight(finding: Finding) -> tuple[float, int]:
    return finding.duration or 0.0, -finding.packet


class Causes:
    def __init__(self, *, bounded: bool) -> None:
        self._bounded = bounded
        self._rules: dict[str, dict[str | None, Cause]] = {}
        self._open: dict[int, Counter[Cause]] = {}  # by connection

    def add(self, finding: Finding) -> None:
        if finding.rule == Rule.REPEATED.label:
            return
        causes = self._rules.setdefault(finding.rule, {})
        key: str | None = _PARTICULARS.sub("#", finding.text)
        if key not in causes and self._bounded and len(causes) >= MAX_OF_A_RULE:
            key = None
        if key not in causes:
            causes[key] = Cause(finding, finding.time, finding.time, mixed=key is None)
        causes[key].add(finding)
        if finding.connection is not None:
            self._open.setdefault(finding.connection, Counter())[causes[key]] += 1

    def conclude(self, connection: Connection) -> None:
        """Findings that were only counted go to the commonest cause of their rule."""
        seen, left = self._open.pop(connection.id, Counter()), Counter(connection.findings)
        for cause, count in seen.items():
            left[cause.example.rule] -= count
            cause.connections += 1
            cause.named = sorted([*cause.named, connection.id])[:NAMED]
        for cause, _ in seen.most_common():
            cause.count += max(0, left.pop(cause.example.rule, 0))

    def worst_first(self) -> list[Cause]:
        found = (cause for causes in self._rules.values() for cause in causes.values())
        return sorted(found, key=Cause.order)
