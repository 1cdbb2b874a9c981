"""The results of `iwarp check`: a table that grows as the cases end, or JSON Lines."""

import json
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.text import Text

import iwarp
from iwarp._cli.check.baseline import Baseline, Change
from iwarp._cli.check.plan import Plan, bearing_on_verdicts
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
    def __init__(self, plan: Plan, *, as_json: bool) -> None:
        self._plan, self._cases = plan, plan.cases
        self._as_json = as_json
        self._width = max(len(case.name) for case in plan.cases)
        self._console = Console(highlight=False, soft_wrap=True)
        self._has_rows = False
        self.baseline = plan.baseline
        self.about = ""
        self.results: list[Result] = []
        self.run: dict[str, Any] = {
            "peer": "",
            "role": plan.role,
            "date": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "version": iwarp.__version__,
            "options": plan.options,
        }

    def tested(self) -> dict[str, str]:
        """What was tested, as text."""
        found = self.run | {"options": shlex.join(self.run["options"]) or "none"}
        return {label: printable(text or "unknown") for label, text in found.items()}

    def count(self, verdict: str, level: str | None = None) -> int:
        return sum(r.verdict == verdict and level in (None, r.case.level) for r in self.results)

    def is_fatal(self, result: Result) -> bool:
        return self._plan.is_fatal(result)

    def details(self, result: Result) -> dict[str, str]:
        return self._plan.details(result)

    def totals(self) -> Iterator[str]:
        failures, left = self.count("fail"), len(self._cases) - len(self.results)
        levels = f" ({self.count('fail', 'MUST')} MUST, {self.count('fail', 'SHOULD')} SHOULD)"
        parts = [f"{self.count('pass')} passed", f"{failures} failed{levels if failures else ''}"]
        parts += [f"{self.count('skip')} skipped", *([f"{left} not run"] if left else [])]
        yield ", ".join(parts)
        for name, count in Counter(name for r in self.results for name in r.tolerated).items():
            yield f"Tolerated: {name}, in {count} of the cases"
        if self.baseline:
            yield from self._against(self.baseline)

    def _against(self, baseline: Baseline) -> Iterator[str]:
        then, now = map(bearing_on_verdicts, (baseline.run.get("options"), self._plan.options))
        if baseline.run and then != now:
            yield printable(f"The baseline had other options: {shlex.join(then) or 'none'}")
        counts = Counter(map(baseline.change, self.results))
        parts = [f"{counts[each]} {each}" for each in _CHANGES if counts[each] or each == "worse"]
        parts.append(f"{counts['same']} the same")
        if absent := baseline.verdicts.keys() - {each.case.name for each in self.results}:
            parts.append(f"{len(absent)} of its cases not run")
        yield f"Against the baseline: {', '.join(parts)}"

    def list_cases(self) -> None:
        for case in self._cases:
            row = f"{case.name:{self._width}}  {case.level:6}  {case.text}"
            print(json.dumps(_record(case)) if self._as_json else printable(row))

    def begin(self, target: SurveyedTarget) -> None:
        nature = f", and {target.nature}" if target.is_surveyed else ""
        self.about = printable(f"The peer is the {target.role}{nature}.")
        self.run["peer"] = target.name or self.run["peer"]
        if not self._as_json:
            line = "Testing {peer} at {date} with iwarp {version}; options: {options}"
            print(line.format_map(self.tested()), self.about, sep="\n", flush=True)

    def add(self, result: Result) -> None:
        self.results.append(result)
        if self._as_json:
            print(json.dumps(self._result_record(result)), flush=True)
        elif result.actual != NOT_RUN and not self._is_as_before(result):
            self._print_row(result)

    def _is_as_before(self, result: Result) -> bool:
        return self.baseline is not None and self.baseline.change(result) == "same"

    def _result_record(self, result: Result) -> dict[str, object]:
        record = _record(result.case) | {"verdict": result.verdict, "actual": result.actual}
        if result.verdict == "fail":
            record["outcome"] = result.outcome
        if result.tolerated:
            record["tolerated"] = result.tolerated
        if self.baseline:
            record["baseline"] = self.baseline.verdicts.get(result.case.name)
            record["change"] = self.baseline.change(result)
        # It is in each record, so that every line is a case, and any of them make a baseline.
        return record | {"run": self.run}

    def _print_row(self, result: Result) -> None:
        case, verdict = result.case, result.verdict
        if not self._has_rows:
            self._has_rows = True
            print(f"\n{'':4}  {'Level':6}  {'Case':{self._width}}  Actual")
        mark = Text(verdict.upper() if verdict == "fail" else verdict, _STYLES[verdict])
        row = f"  {case.level:6}  {case.name:{self._width}}  {printable(result.actual)}"
        if result.tolerated:
            row += f" [tolerated: {', '.join(result.tolerated)}]"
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
            print(f"\n{len(swapped) - 1} more failed only by that swap of layer and type,")
            print("which --tolerate swapped-terminate waives.")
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
                print(f"  {result.case.name:{self._width}}  {printable(baseline.words(result))}")

    def _explain(self, result: Result) -> None:
        print(f"\n{result.verdict.upper()} {result.case.name}")
        for label, text in self.details(result).items():
            lines = textwrap.wrap(text, max(self._console.width, 40) - 12, break_on_hyphens=False)
            print(f"  {label + ':':10}" + ("\n" + " " * 12).join(lines))
