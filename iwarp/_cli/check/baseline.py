"""`--baseline`: the results of an earlier run, and how this run's differ from them."""

import io
import json
from typing import Any, Literal, TypeAlias

from iwarp._cli.text_files import read_text
from iwarp.check._outcome import stable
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
# Before records had an `outcome`, this case could catch siw while it was still sending, and then
# drew a Terminate that it no longer draws.
_BY_CHANCE = "5040/5.2.1/read-wrong-queue", "Terminate 1/0/0"
_WANTED = "a baseline is the output of iwarp check --json"
_ONE_A_LINE = "with one record on each line"


class Baseline:
    def __init__(self, path: str) -> None:
        self.verdicts: dict[str, str] = {}
        self.run: dict[str, Any] = {}  # what was tested, if the file says
        self._failures: dict[str, dict[str, Any]] = {}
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
        for field in ("actual", "outcome"):
            if not isinstance(record.get(field, ""), str):
                return f"the {field} of {name} is not a string: {_WANTED}"
        if record.get("actual") == NOT_RUN:
            return None
        if self.verdicts.setdefault(name, verdict) != verdict:
            return f"{name} has a second, different verdict: a baseline holds one run"
        if verdict == "fail":
            first = self._failures.setdefault(name, record)
            if _outcome(first) != _outcome(record):
                return f"{name} fails a second time, in another way: a baseline holds one run"
        if isinstance(record.get("run"), dict):
            self.run = record["run"]
        return None

    def _fails_otherwise(self, result: Result) -> bool:
        record = self._failures.get(result.case.name)
        if not record or result.verdict != "fail":
            return False
        if "outcome" in record:
            return bool(record["outcome"] != result.outcome)
        if "actual" not in record or (result.case.name, _outcome(record)) == _BY_CHANCE:
            return False
        return _outcome(record) != stable(result.actual)

    def change(self, result: Result) -> Change:
        if (before := self.verdicts.get(result.case.name)) is None:
            return "new"
        # A refusal with a wrong code must not turn into no refusal at all unnoticed.
        if self._fails_otherwise(result) or (before == "fail" and result.was_allowed):
            return "worse"
        return _CHANGES.get((before, result.verdict), "same")

    def words(self, result: Result) -> str:
        if (before := self.verdicts.get(result.case.name)) is None:
            return f"{result.verdict}, and not in the baseline"
        if self._fails_otherwise(result):
            record = self._failures[result.case.name]
            return f"fail in another way, was: {record.get('actual') or record.get('outcome')}"
        return f"{result.verdict}, " + (
            "as before" if before == result.verdict else f"was {before}"
        )


def _outcome(record: dict[str, Any]) -> str:
    outcome: str = record.get("outcome", stable(record.get("actual", "")))
    return outcome
