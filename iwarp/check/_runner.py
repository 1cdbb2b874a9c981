"""Chooses cases and runs them."""

import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from time import monotonic
from typing import Literal

from iwarp.check._case import Case, declared
from iwarp.check._cases import (
    rfc5040_errors,
    rfc5040_operations,
    rfc5040_terminate,
    rfc5041,
    rfc5044_framing,
    rfc5044_startup,
    rfc6581,
    rfc7306,
)
from iwarp.check._outcome import stable
from iwarp.check._session import Role
from iwarp.check._survey import SurveyedTarget
from iwarp.check._time_limit import Overdue, within
from iwarp.check._verdicts import Allowed, Failed, Gone, Skipped

NOT_RUN = "not run, since the peer was gone"

_NOT_THE_USERS = str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), "<"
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
        (case for file in files for case in declared(file.cases)),
        key=lambda case: [int(part) for part in case.section.split(".")],
    )
]


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: Literal["pass", "fail", "skip"]
    actual: str
    seconds: float = 0
    pcap: bytes = b""  # the traffic of a case that did not pass, if the target keeps it
    tolerated: tuple[str, ...] = ()  # the waived quirks that the case met
    own_outcome: str | None = None
    was_allowed: bool = False  # it is a skip because the peer did not refuse

    @property
    def outcome(self) -> str:
        """What a baseline compares, if the case has failed."""
        return stable(self.actual) if self.own_outcome is None else self.own_outcome


def _matches(case: Case, pattern: str) -> bool:
    """An RFC, a section with those under it, a title or a whole name; with shell wildcards."""
    pattern = re.sub(r"^rfc[ /]*(?=[\d*?])", "", pattern.strip().lower()).strip(" /")
    name = re.sub(r"^rfc(?=\d)", "", case.name.lower())
    shapes = pattern, f"{pattern}/*", f"{pattern}.*/*", f"*/*/{pattern}"
    return any(fnmatchcase(name, shape) for shape in shapes)


def choose(
    role: Role,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    *,
    must: bool = False,
    own: Sequence[Case] = (),
) -> list[Case]:
    every = [*CASES, *own]
    cases = [case for case in every if case.only in (None, role)]
    for pattern in (*only, *skip):
        if not any(_matches(case, pattern) for case in (cases if pattern in only else every)):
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


def explain_exception(error: BaseException) -> str:
    """In one line, with the last place in the user's own code that it passed through."""
    return ": ".join(filter(None, (type(error).__name__, str(error)[:500]))) + _place(error)


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]


def _place(error: BaseException) -> str:
    own = _own_frames(error)
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def _outcome_of(error: BaseException, text: str) -> str | None:
    """One `assert` is told from another by its source, since any edit may move its line."""
    if not isinstance(error, AssertionError):
        return None
    return "; at ".join([stable(text), *(frame.line or "?" for frame in _own_frames(error))])


def _time_allowed(target: SurveyedTarget) -> float:
    """The default for `--case-timeout`. It follows the timeout, which a case may raise."""
    timeout = target.timeout if isinstance(target.timeout, int | float) else 0
    return max(60, 12 * timeout) + (target.settings.wait if target.role == "initiator" else 0)


def _attempt(target: SurveyedTarget, case: Case) -> Result:
    started, timeout = monotonic(), target.timeout
    target.tolerance.met.clear()
    try:
        given = target.settings.case_timeout
        actual = within(lambda: given or _time_allowed(target), lambda: case.run(target))
        if not isinstance(actual, str | None):  # `return a == b` must not pass when it is False
            raise TypeError(f"a case must return a string or None, not {type(actual).__name__}")
        result = Result(case, "pass", "as expected" if actual is None else actual)
    except Failed as failure:
        result = Result(case, "fail", str(failure), own_outcome=failure.outcome)
    except Skipped as reason:
        result = Result(case, "skip", str(reason), was_allowed=isinstance(reason, Allowed))
    except Overdue as overdue:
        result = Result(case, "fail", f"the case timed out: {overdue}{_place(overdue)}")
    except (Gone, KeyboardInterrupt):
        raise
    except BaseException as error:  # even `sys.exit` ends only its own case
        text = f"the case raised {explain_exception(error)}"
        result = Result(case, "fail", text, own_outcome=_outcome_of(error, text))
    finally:
        target.timeout = timeout  # a case may change it for itself
    tolerated = tuple(sorted(target.tolerance.met))
    return replace(result, seconds=monotonic() - started, tolerated=tolerated)


def _between_cases(target: SurveyedTarget, step: Callable[[], None]) -> None:
    """These steps run the application's code too, which may be a team's own."""
    try:
        within(lambda: max(_time_allowed(target), target.settings.case_timeout or 0), step)
    except (Gone, KeyboardInterrupt):
        raise
    except Overdue as overdue:
        raise Gone(f"the application's code timed out: {overdue}{_place(overdue)}") from None
    except BaseException as error:
        raise Gone(f"the application's code raised {explain_exception(error)}") from None


def survey(target: SurveyedTarget) -> None:
    _between_cases(target, target.survey)


def run(target: SurveyedTarget, cases: Iterable[Case]) -> Iterator[Result]:
    """Yields a result for every case. If the peer goes away, raises `Gone` after the last."""
    waiting, previous = list(cases), "the opening connections"
    while waiting:
        case, result = waiting.pop(0), None
        try:
            if target.traffic:
                target.traffic.clear()
            try:
                result = _attempt(target, case)
            finally:
                silent = target.release()
            if target.traffic and result.verdict != "pass":
                result = replace(result, pcap=target.traffic.pcap())
            # A crash ends in silence or a close too, and must not pass for a refusal.
            if silent or result.verdict == "fail" or not waiting:
                _between_cases(target, target.confirm_alive)
        except Gone as gone:
            if result:
                previous, actual = case.name, f"{result.actual}; then the peer was gone: {gone}"
            else:
                actual = f"the peer was gone before this case began: {gone}"
            yield Result(case, "fail", actual, pcap=result.pcap if result else b"")
            for each in waiting:
                yield Result(each, "skip", NOT_RUN)
            text = f"the peer was gone after {previous}, with {len(waiting)} cases left: {gone}"
            raise Gone(text) from None
        previous = case.name
        yield result
