"""What a case is, and how a file declares its cases."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from iwarp._causes import Code, describe
from iwarp.check._session import Role, Session
from iwarp.check._verdicts import checked_codes

Level: TypeAlias = Literal["MUST", "SHOULD"]
# The argument is a `Target`, which the built-in cases know to be a `SurveyedTarget`.
Run = TypeVar("Run", bound=Callable[[Any], str | None])
Provoke = TypeVar("Provoke", bound=Callable[[Any], Session])

ANSWER = "the peer answers as usual"
CLOSE = "the connection ends, with no FPDU and no accepting Reply"

_PART_OF_A_NAME = re.compile(r"[\w.+-]+")  # so that it is its own pattern for --only


@dataclass(frozen=True)
class Case:
    spec: int | str
    section: str
    title: str
    level: Level
    text: str  # the rule
    expected: str
    only: Role | None
    run: Callable[[Any], object]

    def __post_init__(self) -> None:
        for name, part in (("section", self.section), ("title", self.title)):
            _check_part(name, part)
        if not (isinstance(self.text, str) and isinstance(self.expected, str)):
            raise TypeError("a case's text and what is expected must be strings")
        if self.level not in ("MUST", "SHOULD"):
            raise ValueError(f"level must be 'MUST' or 'SHOULD', not {self.level!r}")
        if self.only not in (None, "responder", "initiator"):
            raise ValueError(f"only must be 'responder', 'initiator' or None, not {self.only!r}")

    @property
    def name(self) -> str:
        return f"{self.spec}/{self.section}/{self.title}"

    @property
    def rule(self) -> str:
        return f"{'RFC ' if isinstance(self.spec, int) else ''}{self.spec} section {self.section}"


class Cases:
    """The cases for one specification. `spec` is an RFC's number, or a short name such as "nvme".

    A case is named SPEC/SECTION/TITLE. Its title is its function's name with hyphens in place of
    underscores, unless a `title` is given.
    """

    def __init__(self, spec: int | str) -> None:
        _check_part("spec", str(spec) if isinstance(spec, int) else spec)
        self._spec = spec
        self._cases: list[Case] = []

    def case(
        self,
        section: str,
        text: str,
        expected: str = ANSWER,
        *,
        level: Level = "MUST",
        only: Role | None = None,
        title: str = "",
    ) -> Callable[[Run], Run]:
        """Returns a decorator that adds a function of a `Target` as a case.

        `text` states the rule, which is in that `section` of the specification, and `expected`
        says what the peer should do. `level` is "MUST" or "SHOULD". `only` limits the case to a
        peer in one role. The function may return a string that says what the peer did.
        """

        def add(run: Run) -> Run:
            name = _title(run, title)
            self._cases.append(Case(self._spec, section, name, level, text, expected, only, run))
            return run

        return add

    def refusal(
        self,
        section: str,
        text: str,
        *codes: tuple[int, int, int],
        level: Level = "MUST",
        only: Role | None = None,
        title: str = "",
    ) -> Callable[[Provoke], Provoke]:
        """Like `case`, for a function that sends something invalid and returns its `Session`.

        The case passes if the session's `expect_terminate` does, with these `codes`.
        """

        def add(provoke: Provoke) -> Provoke:
            name, expected = _title(provoke, title), due(checked_codes(codes))

            @self.case(section, text, expected, level=level, only=only, title=name)
            def run(target: Any) -> str:
                if not isinstance(session := provoke(target), Session):
                    raise TypeError(f"a refusal must return its Session, not {session!r}")
                return session.expect_terminate(*codes)

            return provoke

        return add


def declared(cases: Cases) -> list[Case]:
    """This is no method, since `Case` is not public."""
    return cases._cases


def due(codes: Collection[Code]) -> str:
    if not codes:
        return "a Terminate, with any code that the RFCs define"
    return "Terminate: " + ", or ".join(map(describe, codes))


def _check_part(name: str, part: object) -> None:
    if not (isinstance(part, str) and _PART_OF_A_NAME.fullmatch(part)):
        wanted = "a string of letters, digits, dots and hyphens"
        raise ValueError(f"a case's {name} must be {wanted}, not {part!r}")


def _title(function: Callable[..., object], given: str) -> str:
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError("a case must be a plain function, with no async and no yield")
    return given or function.__name__.replace("_", "-")
