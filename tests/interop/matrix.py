"""Files each case under a row and under our role, and draws the table of their verdicts."""

from collections import Counter, defaultdict
from functools import partial

import pytest

ROLES = "initiator", "responder"
GROUPS = "Stock tools", "Settings", "Set-up", "Transfers", "Endings", "First contact", "Storage"
PLACES = pytest.StashKey()

_VERDICTS = {"passed": "pass", "skipped": "skipped", "failed": "FAIL", "error": "FAIL"}


def _row(group, text, role=None):
    """`text` may name the test's parameters in braces. With no `role`, the test runs in both."""

    def mark(test):
        test = pytest.mark.matrix(group, text, role=role)(test)
        return test if role else pytest.mark.parametrize("role", ROLES)(test)

    return mark


tools, settings, set_up, transfers, endings, first_contact, storage = (
    partial(_row, g) for g in GROUPS
)


def places(items):
    """The group, row and role of each case."""
    found = {}
    for item in items:
        if mark := item.get_closest_marker("matrix"):
            group, text = mark.args
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            role = mark.kwargs["role"] or parameters["role"]
            found[item.nodeid] = group, text.format(**parameters), role
    return found


def verdicts(stats):
    """The worst of a case's phases, since the kernel's log is checked in its teardown."""
    return {
        report.nodeid: verdict
        for outcome, verdict in _VERDICTS.items()
        for report in stats.get(outcome, ())
    }


def table(places, verdicts):
    """Lines of Markdown."""
    cells = defaultdict(lambda: {role: Counter() for role in ROLES})
    for case, (group, text, role) in places.items():
        cells[group, text][role][verdicts.get(case, "not run")] += 1
    rows = [("Case", *(f"As {role}" for role in ROLES))]
    for group in GROUPS:
        if members := [(text, roles) for (each, text), roles in cells.items() if each == group]:
            rows.append((f"**{group}**", "", ""))
            rows += [(text, *map(_cell, roles.values())) for text, roles in members]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


def _cell(counts):
    return ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())) or "-"
