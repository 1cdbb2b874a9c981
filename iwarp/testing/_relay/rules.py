"""Chooses the FPDUs that get a fault: by the faults' keys, and by the user's function."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from iwarp._arguments import integer
from iwarp.mpa import StartupFrame
from iwarp.testing._relay.faults import Fault, Side, parse
from iwarp.testing._segment import Segment


@dataclass(frozen=True, slots=True, kw_only=True)
class Fpdu:
    """An FPDU that has reached a `Relay`, as the relay's rule is given it.

    `connection` numbers the relay's connections from 1. `sender` is "initiator" or "responder".
    `number` counts that sender's FPDUs on that connection from 1. `segment` is what it carries.
    """

    connection: int
    sender: Side
    number: int
    segment: Segment


Answer: TypeAlias = Segment | str | Iterable[Segment | str] | None
Rule: TypeAlias = Callable[[Fpdu], Answer]


class Rules:
    """What all of a relay's connections share."""

    def __init__(self, faults: str | Iterable[str], rule: Rule | None, seed: int) -> None:
        if rule is not None and not callable(rule):
            raise TypeError(f"rule must be a function, not {type(rule).__name__}")
        if not isinstance(faults, Iterable):
            hint = "; a function goes in rule" * callable(faults)
            raise TypeError(f"faults must be a list of strings, not {type(faults).__name__}{hint}")
        self.faults = [parse(text) for text in ([faults] if isinstance(faults, str) else faults)]
        self.seed = integer("seed", seed, 0, (1 << 64) - 1)
        self.counts: Counter[int] = Counter()  # of the messages that each fault has counted
        self.lock = threading.Lock()
        self._unmade = {fault.text: None for fault in self.faults}
        self._rule = rule

    @property
    def unmade(self) -> list[str]:
        return list(self._unmade.copy())

    def note_made(self, fault: Fault) -> None:
        if fault in self.faults:  # and is not one that the user's function gave
            self._unmade.pop(fault.text, None)

    def ask(self, fpdu: Fpdu) -> tuple[list[Segment], list[Fault]]:
        """The segments that the user's function sends in place of an FPDU, and its actions."""
        with self.lock:
            answer = self._rule(fpdu) if self._rule else None
            if answer is None:
                return [fpdu.segment], []
            is_many = isinstance(answer, Iterable) and not isinstance(
                answer, str | bytes | bytearray
            )
            items: list[object] = list(answer) if is_many else [answer]  # type: ignore[arg-type]
        if wrong := [item for item in items if not isinstance(item, Segment | str)]:
            wanted = "None, an action, a Segment or a list of actions and Segments"
            raise TypeError(f"a rule must return {wanted}, not {type(wrong[0]).__name__}")
        segments = [_numbered(item, fpdu.segment) for item in items if isinstance(item, Segment)]
        actions = [parse(item, placed=False) for item in items if isinstance(item, str)]
        return segments or [fpdu.segment] * bool(actions), actions


def _numbered(segment: Segment, original: Segment) -> Segment:
    """A segment with no MSN takes that of the one whose place it takes, if they share a queue."""
    is_open = segment.msn is None and segment.queue == original.queue
    return replace(segment, msn=original.msn) if is_open else segment


class Chooser:
    """Follows one connection's messages. A fault counts messages, and acts on an FPDU of one."""

    def __init__(self, rules: Rules, connection: int) -> None:
        self._rules, self._connection = rules, connection
        self._counts: Counter[int] = Counter()
        self._dice: dict[tuple[int, Side], random.Random] = {}
        # For each unfinished message: its FPDUs so far, and the faults that have chosen it.
        self._open: dict[tuple[Side, str | int], tuple[int, list[Fault]]] = {}

    def faults_for(self, fpdu: Fpdu, kind: str | int) -> list[Fault]:
        """`kind` is the segment's operation, or "rtr" or "empty"."""
        key, last = (fpdu.sender, fpdu.segment.op), fpdu.segment.last
        if key in self._open:
            before, chosen = self._open.pop(key)
        else:
            before, chosen = 0, self._choose(fpdu.sender, lambda f: f.counts(kind, fpdu.segment))
        if not last:
            self._open[key] = before + 1, chosen
        return [each for each in chosen if each.fpdu in (before + 1, "all", "last" * last)]

    def faults_for_frame(self, sender: Side, frame: StartupFrame) -> list[Fault]:
        return self._choose(sender, lambda fault: fault.counts_frame(frame))

    def _choose(self, sender: Side, counts_it: Callable[[Fault], bool]) -> list[Fault]:
        chosen = []
        for index, fault in enumerate(self._rules.faults):
            is_here = fault.connection in (None, "each", self._connection)
            if is_here and fault.sender in (None, sender) and counts_it(fault):
                counts = self._counts if fault.connection == "each" else self._rules.counts
                with self._rules.lock:
                    counts[index] = count = counts[index] + 1
                if fault.is_due(count) and self._throw(index, sender) < fault.chance:
                    chosen.append(fault)
        return chosen

    def _throw(self, index: int, sender: Side) -> float:
        """Each direction has its own generator, so a seed does not depend on their interleaving."""
        if (key := (index, sender)) not in self._dice:
            seed = f"{self._rules.seed} {index} {self._connection} {sender}"
            self._dice[key] = random.Random(seed)
        return self._dice[key].random()
