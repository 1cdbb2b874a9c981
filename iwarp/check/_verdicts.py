"""How a case ends other than by passing, and the words for what the peer did."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from iwarp._causes import Code, describe, meaning
from iwarp.rdmap._headers import OPERATIONS, Opcode
from iwarp.testing import Segment

SWAPPED = "the right code, but with layer and type swapped"


class Skipped(Exception):
    """Raise this to skip a case: the peer lacks something that it need not have."""


class NoTerminate(Skipped):
    """The peer closed where a Terminate is due, and that is tolerated."""


class Allowed(Skipped):
    """The peer took what the case expected it to refuse, and may have been right to."""


class Unreadable(Skipped):
    """The peer's buffer does not allow Reads."""


class Failed(Exception):
    """Raise this to fail a case. Its text says what the peer did.

    A baseline compares that text, less its times, addresses, STags and octets. If the text holds
    other things that vary, or those matter, give the `outcome` that is to be compared instead.
    """

    outcome: str | None = None

    def __init__(self, *args: object, outcome: str | None = None) -> None:
        super().__init__(*args)
        if outcome is not None:
            self.outcome = str(outcome)


class Silence(Failed):
    """A wait ran out."""


class HungUp(Failed):
    def __init__(self, text: str, *, orderly: bool) -> None:
        super().__init__(text)
        self.orderly = orderly


class Refused(Failed):
    """A Reply rejected the connection."""


class Unexpected(Failed):
    def __init__(self, segment: Segment, *, late: bool = False) -> None:
        super().__init__(words(segment, late=late))
        self.segment = segment


class Gone(Exception):
    """No further case can be run."""


@contextmanager
def preparing() -> Iterator[None]:
    """Marks a failure as one of the steps that lead up to what the case is about."""
    try:
        yield
    except Failed as failure:
        when = "before the case began: "
        outcome = None if failure.outcome is None else when + failure.outcome
        raise Failed(f"{when}{failure}", outcome=outcome) from None


def require(holds: object, actual: str) -> str:
    """Raises `Failed(actual)` unless `holds` is true, and otherwise returns `actual`."""
    if not holds:
        raise Failed(actual)
    return actual


def code_of(segment: Segment) -> Code | None:
    return segment.code if segment.op == "terminate" and len(segment.payload) >= 4 else None


def checked_codes(codes: Iterable[Code]) -> list[Code]:
    for code in (found := list(codes)):
        if not (isinstance(code, tuple) and [type(part) for part in code] == [int] * 3):
            raise TypeError(f"a code must be (layer, etype, code), such as (1, 2, 5), not {code!r}")
    return found


def judge(terminate: Segment, codes: Collection[Code], *, late: bool = False) -> str:
    if is_only_swapped(terminate, codes):
        raise Failed("Terminate {}/{}/{}: {}".format(*terminate.code, SWAPPED))
    is_due = terminate.code in codes if codes else meaning(terminate.code)
    is_due_of_mpa = terminate.code in codes and terminate.code[0] == 2
    return require(is_due, words(terminate, late=late and not is_due_of_mpa))


def is_only_swapped(terminate: Segment, codes: Collection[Code]) -> bool:
    as_sent, swapped = (
        code in codes if codes else meaning(code) for code in (terminate.code, swap(terminate.code))
    )
    return bool(swapped and not as_sent)


def swap(code: Code) -> Code:
    """How Linux siw writes a code on a little-endian machine."""
    return code[1], code[0], code[2]


def means(segment: Segment, codes: Collection[Code]) -> bool:
    """Whether it is a Terminate with one of those codes, in the RFC's layout or in siw's."""
    code = code_of(segment)
    return code is not None and (code in codes or swap(code) in codes)


def is_denial(segment: Segment) -> bool:
    """Whether it refuses a Read for its source's sake."""
    return means(segment, [(0, 1, code) for code in (0, 1, 2, 3, 4, 0xFF)])


def words(segment: Segment, *, late: bool = False) -> str:
    """`late` says that the set-up is over, so that its error codes cannot be meant."""
    if code := code_of(segment):
        mirrored = segment.payload[2] & 0x07 and code != swap(code)  # as are siw's flags
        misplaced = late and code[:2] == (2, 0) and not segment.payload[2]
        if (mirrored or misplaced or not meaning(code)) and meaning(swap(code)):
            text = "Terminate {}/{}/{}, which with layer and type swapped is {}"
            return text.format(*code, describe(swap(code)))
        text = f"Terminate: {describe(code)}"
        if code[:2] == (0, 2) and not (late or segment.payload[2]) and meaning(swap(code)):
            text += f"; or, if layer and type are swapped, {describe(swap(code))}"
        return text
    if isinstance(segment.op, int):
        return f"a segment with opcode {segment.op}"
    title = OPERATIONS[Opcode[segment.op.upper()]].title
    size = "" if segment.op.endswith("request") else f" of {len(segment.payload)} octets"
    return f"{'an' if title[0] in 'AI' else 'a'} {title}{size}"
