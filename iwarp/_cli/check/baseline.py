"""`--baseline`: the verdicts of an earlier run, and how this run's differ from them."""

import io
import json
from typing import Literal, TypeAlias

from iwarp._cli.text_files import read_text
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
_WANTED = "a baseline is the output of iwarp check --json"
_ONE_A_LINE = "with one record on each line"


class Baseline:
    def __init__(self, path: str) -> None:
        self.verdicts: dict[str, str] = {}
        text = read_text(path, max_mib=16)
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            line = line.lstrip("\ufeff").strip()  # files that were joined may each have had a BOM
            if line and (problem := self._add(line)):
                raise ValueError(f"{path}, line {number}: {problem}")
        if not self.verdicts:
            hint = "; the shell empties it if this run's output goes there" * (not text)
            raise ValueError(f"{path} holds no verdict: {_WANTED}{hint}")

    def _add(self, line: str) -> str | None:
        """Returns what is wrong with the line, if anything is."""
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            return f"{line[:40]!r} is not JSON: {_WANTED}, {_ONE_A_LINE}"
        if not (isinstance(record, dict) and isinstance(record.get("name"), str)):
            return f"this is no record of a case: {_WANTED}, {_ONE_A_LINE}"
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
