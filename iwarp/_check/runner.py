"""Chooses cases and runs them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from time import monotonic
from typing import Literal

from iwarp._check import (
    rfc5040_errors,
    rfc5040_operations,
    rfc5040_terminate,
    rfc5041,
    rfc5044_framing,
    rfc5044_startup,
    rfc6581,
    rfc7306,
)
from iwarp._check.case import Case
from iwarp._check.target import Role, Target
from iwarp._check.verdicts import Failed, Gone, Skipped

NOT_RUN = "not run, since the peer was gone"

_LAYERS = (
    (rfc5044_framing, rfc5044_startup),
    (rfc6581,),
    (rfc5041,),
    (rfc5040_operations, rfc5040_terminate, rfc5040_errors),
    (rfc7306,),
)
CASES = [
    case
    for files in _LAYERS
    for case in sorted(
        (case for file in files for case in file.cases),
        key=lambda case: [int(part) for part in case.section.split(".")],
    )
]


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: Literal["pass", "fail", "skip"]
    actual: str
    seconds: float = 0


def _matches(case: Case, pattern: str) -> bool:
    """An RFC, a section with those under it, a title or a whole name; with shell wildcards."""
    pattern = pattern.strip().lower().removeprefix("rfc").strip(" /")
    shapes = pattern, f"{pattern}/*", f"{pattern}.*/*", f"*/*/{pattern}"
    return any(fnmatchcase(case.name, shape) for shape in shapes)


def choose(
    role: Role, only: Sequence[str] = (), skip: Sequence[str] = (), *, must: bool = False
) -> list[Case]:
    cases = [case for case in CASES if case.only in (None, role)]
    for pattern in (*only, *skip):
        if not any(_matches(case, pattern) for case in (cases if pattern in only else CASES)):
            near = get_close_matches(pattern.split("/")[-1], [c.title for c in cases], 1, 0.75)
            hint = f"did you mean {near[0]}?" if near else "--list shows them"
            raise ValueError(f"no case for a peer that is the {role} matches {pattern!r}; {hint}")
    chosen = [
        case
        for case in cases
        if (not only or any(_matches(case, pattern) for pattern in only))
        and not any(_matches(case, pattern) for pattern in skip)
        and not (must and case.level != "MUST")
    ]
    if not chosen:
        raise ValueError("that leaves no case to run")
    return chosen


def _attempt(target: Target, case: Case) -> Result:
    started = monotonic()
    try:
        result = Result(case, "pass", case.run(target))
    except Failed as failure:
        result = Result(case, "fail", str(failure))
    except Skipped as reason:
        result = Result(case, "skip", str(reason))
    return replace(result, seconds=monotonic() - started)


def run(target: Target, cases: Iterable[Case]) -> Iterator[Result]:
    """Yields a result for every case. If the peer goes away, raises `Gone` after the last."""
    waiting, previous = list(cases), "the opening connections"
    while waiting:
        case, result = waiting.pop(0), None
        try:
            try:
                result = _attempt(target, case)
            finally:
                silent = target.release()
            # A crash ends in silence or a close too, and must not pass for a refusal.
            if silent or result.verdict == "fail" or not waiting:
                target.confirm_alive()
        except Gone as gone:
            if result:
                previous, actual = case.name, f"{result.actual}; then the peer was gone: {gone}"
            else:
                actual = f"the peer was gone before this case began: {gone}"
            yield Result(case, "fail", actual)
            for each in waiting:
                yield Result(each, "skip", NOT_RUN)
            text = f"the peer was gone after {previous}, with {len(waiting)} cases left: {gone}"
            raise Gone(text) from None
        previous = case.name
        yield result
