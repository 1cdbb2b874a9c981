"""The results of `iwarp check`: a table that grows as the cases end, or JSON Lines."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from iwarp._cli.check.baseline import Baseline, Change
from iwarp._cli.output import printable
from iwarp.check._case import Case
from iwarp.check._runner import NOT_RUN, Result
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import SWAPPED

_STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow"}
_CHANGES: tuple[Change, ...] = "worse", "better", "changed", "new"


def _record(case: Case) -> dict[str, object]:
    fields = ("name", "rule", "level", "text", "expected")
    return {"type": "case"} | {field: getattr(case, field) for field in fields}


class Report:
    def __init__(self, cases: Sequence[Case], *, as_json: bool, baseline: Baseline | None) -> None:
        self._cases = cases
        self._as_json = as_json
        self._width = max(len(case.name) for case in cases)
        self._console = Console(highlight=False, soft_wrap=True)
        self.baseline = baseline
        self.about = ""
        self.results: list[Result] = []

    def count(self, verdict: str, level: str | None = None) -> int:
        return sum(r.verdict == verdict and level in (None, r.case.level) for r in self.results)

    def is_fatal(self, result: Result) -> bool:
        """Whether it makes the exit status 1."""
        return (
            self.baseline.change(result) == "worse" if self.baseline else result.verdict == "fail"
        )

    def details(self, result: Result) -> dict[str, str]:
        case = result.case
        rule = f"{case.text} ({case.level}, {case.rule})"
        found = {"rule": rule, "expected": case.expected, "actual": result.actual}
        found |= {"baseline": self.baseline.words(result)} if self.baseline else {}
        return {label: printable(text) for label, text in found.items()}

    def totals(self) -> Iterator[str]:
        failures, left = self.count("fail"), len(self._cases) - len(self.results)
        levels = f" ({self.count('fail', 'MUST')} MUST, {self.count('fail', 'SHOULD')} SHOULD)"
        yield (
            f"{self.count('pass')} passed, {failures} failed{levels * bool(failures)},"
            f" {self.count('skip')} skipped" + f", {left} not run" * bool(left)
        )
        if self.baseline:
            counts = Counter(map(self.baseline.change, self.results))
            parts = [
                f"{counts[each]} {each}" for each in _CHANGES if counts[each] or each == "worse"
            ]
            absent = len(self.baseline.verdicts.keys() - {each.case.name for each in self.results})
            parts += [f"{counts['same']} the same"] + [f"{absent} of its cases not run"] * bool(
                absent
            )
            yield f"Against the baseline: {', '.join(parts)}"

    def list_cases(self) -> None:
        for case in self._cases:
            row = f"{case.name:{self._width}}  {case.level:6}  {case.text}"
            print(json.dumps(_record(case)) if self._as_json else printable(row))

    def begin(self, target: SurveyedTarget) -> None:
        nature = f", and {target.nature}" if target.is_surveyed else ""
        self.about = printable(f"The peer is the {target.role}{nature}.")
        if not self._as_json:
            print(self.about)
            print(f"\n{'':4}  {'Level':6}  {'Case':{self._width}}  Actual", flush=True)

    def add(self, result: Result) -> None:
        self.results.append(result)
        case, verdict = result.case, result.verdict
        if self._as_json:
            record = _record(case) | {"verdict": verdict, "actual": result.actual}
            if self.baseline:
                record["baseline"] = self.baseline.verdicts.get(case.name)
                record["change"] = self.baseline.change(result)
            print(json.dumps(record), flush=True)
            return
        if result.actual == NOT_RUN:
            return
        mark = Text(verdict.upper() if verdict == "fail" else verdict, _STYLES[verdict])
        row = f"  {case.level:6}  {case.name:{self._width}}  {printable(result.actual)}"
        with self._console.capture() as rendered:  # so that a closed pipe is ours to handle
            self._console.print(Text.assemble(mark, row))
        print(rendered.get(), end="", flush=True)

    def end(self) -> None:
        if self._as_json or not self.results:
            return
        failures = [result for result in self.results if self._is_news(result)]
        swapped = [result for result in failures if result.actual.endswith(SWAPPED)]
        for result in failures:
            if result not in swapped[1:]:  # one fault need be explained only once
                self._explain(result)
        if swapped[1:]:
            print(f"\n{len(swapped) - 1} more failed only by that swap of layer and type.")
        if self.baseline:
            self._name_changes(self.baseline)
        print("", *self.totals(), sep="\n")

    def _is_news(self, result: Result) -> bool:
        if self.baseline and self.baseline.change(result) == "new":
            return result.verdict == "fail"
        return self.is_fatal(result) and result.actual != NOT_RUN

    def _name_changes(self, baseline: Baseline) -> None:
        for change in _CHANGES:
            if results := [each for each in self.results if baseline.change(each) == change]:
                print(f"\n{change.title()}:")
            for result in results:
                print(f"  {result.case.name:{self._width}}  {baseline.words(result)}")

    def _explain(self, result: Result) -> None:
        print(f"\n{result.verdict.upper()} {result.case.name}")
        for label, text in self.details(result).items():
            lines = textwrap.wrap(text, max(self._console.width, 40) - 12, break_on_hyphens=False)
            print(f"  {label + ':':10}" + ("\n" + " " * 12).join(lines))
