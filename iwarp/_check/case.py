"""What a case is, and the shapes that most cases share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias

from iwarp._causes import Cause, describe, meaning
from iwarp._check.link import Link
from iwarp._check.target import Role, Target
from iwarp._check.verdicts import SWAPPED, Failed, HungUp, code_of, require, swap, words
from iwarp.testing import Segment

Level: TypeAlias = Literal["MUST", "SHOULD"]
Run: TypeAlias = Callable[[Target], str]  # returns what the peer did, if that was right
Provoke: TypeAlias = Callable[[Target], Link]

ANSWER = "the peer answers as usual"
CLOSE = "the connection ends, with no FPDU and no accepting Reply"


@dataclass(frozen=True)
class Case:
    rfc: int
    section: str
    title: str
    level: Level
    text: str  # the rule
    expected: str
    only: Role | None
    run: Run

    @property
    def name(self) -> str:
        return f"{self.rfc}/{self.section}/{self.title}"

    @property
    def rule(self) -> str:
        return f"RFC {self.rfc} section {self.section}"


class Cases(list[Case]):
    """One file's cases. A case is titled after its function, unless a title is given."""

    def __init__(self, rfc: int) -> None:
        super().__init__()
        self._rfc = rfc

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
        def add(run: Run) -> Run:
            name = title or run.__name__.replace("_", "-")
            self.append(Case(self._rfc, section, name, level, text, expected, only, run))
            return run

        return add

    def refusal(
        self,
        section: str,
        text: str,
        *causes: Cause,
        level: Level = "MUST",
        only: Role | None = None,
        title: str = "",
    ) -> Callable[[Provoke], Provoke]:
        """Its function sends something that must draw a Terminate, with one of the `causes`."""

        def add(provoke: Provoke) -> Provoke:
            name = title or provoke.__name__.replace("_", "-")
            case = self.case(section, text, due(causes), level=level, only=only, title=name)
            case(lambda target: judge(terminate_on(provoke(target)), causes))
            return provoke

        return add


def due(causes: Collection[Cause]) -> str:
    if not causes:
        return "a Terminate, with any code that the RFCs define"
    return "Terminate: " + ", or ".join(describe(cause.value) for cause in causes)


def terminate_on(link: Link) -> Segment:
    try:
        segment = link.next()
    except HungUp as end:
        raise Failed(f"no Terminate: {end}") from None
    require(segment.op == "terminate", f"no Terminate: the peer went on with {words(segment)}")
    require(code_of(segment), f"a Terminate of {len(segment.payload)} octets, too short for a code")
    return segment


def judge(terminate: Segment, causes: Collection[Cause]) -> str:
    codes = [cause.value for cause in causes]
    as_sent, swapped = (
        code in codes if codes else meaning(code) for code in (terminate.code, swap(terminate.code))
    )
    if swapped and not as_sent:
        raise Failed("Terminate {}/{}/{}: {}".format(*terminate.code, SWAPPED))
    return require(as_sent, words(terminate))
