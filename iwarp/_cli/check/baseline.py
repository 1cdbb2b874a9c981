"""`--baseline`: the verdicts of an earlier run, and how this run's differ from them."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from iwarp._cli.check.files import read
from iwarp.check._runner import NOT_RUN, Result

Change: TypeAlias = Literal["same", "worse", "better", "changed", "new"]

# A pass that has become a skip is worse: a peer that stops answering makes most cases skip.
_CHANGES: dict[tuple[str, str], Change] = {
    ("pass", "fail"): "worse",
    ("pass", "skip"): "worse",
    ("skip", "fail"): "worse",
    ("fail", "pass"): "better",
    ("skip", "pass"): "better",
    ("fail", "skip"): "changed",
}
_VERDICTS = "pass", "fail", "skip"
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined may each have had a BOM
_WANTED = "a baseline is the output of iwarp check --json"


class Baseline:
    def __init__(self, path: str) -> None:
        self.verdicts: dict[str, str] = {}
        text = read(path)
        for at, record in _records(path, text):
            if problem := self._add(record):
                raise ValueError(f"{path}, line {text.count(chr(10), 0, at) + 1}: {problem}")
        if not self.verdicts:
            hint = "; the shell empties it if this run's output goes there" * (not text)
            raise ValueError(f"{path} holds no verdict: {_WANTED}{hint}")

    def _add(self, record: Any) -> str | None:
        """Returns what is wrong with the record, if anything is."""
        if not (isinstance(record, dict) and isinstance(record.get("name"), str)):
            return f"this is no record of a case: {_WANTED}"
        name, verdict = record["name"], record.get("verdict")
        if verdict not in _VERDICTS:
            return f"{name} has no verdict of pass, fail or skip: {_WANTED}, without --list"
        if record.get("actual") != NOT_RUN and self.verdicts.setdefault(name, verdict) != verdict:
            return f"{name} has a second, different verdict: a baseline holds one run"
        return None

    def change(self, result: Result) -> Change:
        if (before := self.verdicts.get(result.case.name)) is None:
            return "new"
        return _CHANGES.get((before, result.verdict), "same")

    def words(self, result: Result) -> str:
        if (before := self.verdicts.get(result.case.name)) is None:
            return f"{result.verdict}, and not in the baseline"
        return f"{result.verdict}, " + (
            "as before" if before == result.verdict else f"was {before}"
        )


def _records(path: str, text: str) -> Iterator[tuple[int, object]]:
    """Each record with its offset. They need not be one to a line, as after `jq`."""
    decoder, at = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            line = text.count("\n", 0, start.start()) + 1
            found = text[start.start() :][:40].splitlines()[0]
            raise ValueError(f"{path}, line {line}: {found!r} is not JSON: {_WANTED}") from None
        for record in value if isinstance(value, list) else [value]:
            yield start.start(), record
