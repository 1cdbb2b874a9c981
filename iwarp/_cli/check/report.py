"""The results of `iwarp check`: a table that grows as the cases end, JSON Lines, and JUnit XML."""

import json
import textwrap
from collections.abc import Sequence
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from iwarp._check.case import Case
from iwarp._check.runner import NOT_RUN, Result
from iwarp._check.target import Target
from iwarp._check.verdicts import SWAPPED
from iwarp._cli.output import printable

_STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow"}


def _record(case: Case) -> dict[str, object]:
    fields = ("name", "rule", "level", "text", "expected")
    return {"type": "case"} | {field: getattr(case, field) for field in fields}


class Report:
    def __init__(self, cases: Sequence[Case], *, as_json: bool) -> None:
        self._cases = cases
        self._as_json = as_json
        self._width = max(len(case.name) for case in cases)
        self._console = Console(highlight=False, soft_wrap=True)
        self.results: list[Result] = []

    def count(self, verdict: str, level: str | None = None) -> int:
        return sum(r.verdict == verdict and level in (None, r.case.level) for r in self.results)

    def list_cases(self) -> None:
        for case in self._cases:
            row = f"{case.name:{self._width}}  {case.level:6}  {case.text}"
            print(json.dumps(_record(case)) if self._as_json else row)

    def begin(self, target: Target) -> None:
        if not self._as_json:
            print(printable(f"The peer is the {target.role}, and {target.nature}."))
            print(f"\n{'':4}  {'Level':6}  {'Case':{self._width}}  Actual", flush=True)

    def add(self, result: Result) -> None:
        self.results.append(result)
        case, verdict = result.case, result.verdict
        if self._as_json:
            print(
                json.dumps(_record(case) | {"verdict": verdict, "actual": result.actual}),
                flush=True,
            )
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
        failures = [result for result in self.results if result.verdict == "fail"]
        swapped = [result for result in failures if result.actual.endswith(SWAPPED)]
        for result in failures:
            if result not in swapped[1:]:  # one fault need be explained only once
                self._explain(result)
        if swapped[1:]:
            print(f"\n{len(swapped) - 1} more failed only by that swap of layer and type.")
        levels = f" ({self.count('fail', 'MUST')} MUST, {self.count('fail', 'SHOULD')} SHOULD)"
        left = len(self._cases) - len(self.results)
        print(
            f"\n{self.count('pass')} passed, {len(failures)} failed{levels * bool(failures)},"
            f" {self.count('skip')} skipped" + f", {left} not run" * bool(left)
        )

    def _explain(self, result: Result) -> None:
        print(f"\nFAIL {result.case.name}")
        for label, text in _details(result).items():
            lines = textwrap.wrap(text, max(self._console.width, 40) - 12, break_on_hyphens=False)
            print(f"  {label + ':':10}" + ("\n" + " " * 12).join(lines))


def _details(result: Result) -> dict[str, str]:
    case = result.case
    rule = f"{case.text} ({case.level}, {case.rule})"
    return {"rule": rule, "expected": case.expected, "actual": printable(result.actual)}


def junit(results: Sequence[Result], role: str, unfinished: str) -> bytes:
    """Why a run is `unfinished` is an error of its own, so that the file cannot show all green."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=f"iwarp check ({role})")
    for result in results:
        case, details = result.case, _details(result)
        names = {"classname": f"rfc{case.rfc}", "name": case.name}
        test = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        text = "\n".join(f"{label}: {text}" for label, text in details.items())
        if result.verdict == "fail":
            failure = {"type": case.level, "message": details["actual"]}
            ElementTree.SubElement(test, "failure", failure).text = text
        elif result.verdict == "skip":
            ElementTree.SubElement(test, "skipped", message=details["actual"])
        else:
            ElementTree.SubElement(test, "system-out").text = text
    if unfinished:
        test = ElementTree.SubElement(suite, "testcase", classname="run", name="finishes")
        ElementTree.SubElement(test, "error", message=printable(unfinished))
    totals = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for name, path in totals.items():
        suite.set(name, str(len(suite.findall(f"testcase{path}"))))
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return xml + b"\n"
