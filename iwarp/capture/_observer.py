"""What the stages that follow MPA tell the stages that explain it."""

from typing import Protocol

from iwarp._arguments import Octets
from iwarp.capture._records import Sender, Stamp
from iwarp.capture._rules import Rule
from iwarp.mpa import StartupFrame
from iwarp.mpa._deframer import Run


class Sighting:
    """A run of FPDUs. It is valid only during the call that it is passed to, and is then reused."""

    __slots__ = ("damaged", "data", "first", "last", "phase", "present", "run", "start", "summed")

    data: Octets
    start: int
    phase: int | None
    first: Stamp
    last: Stamp

    def __init__(self) -> None:
        self.run = Run(b"", 0, None, (0, 0, b"", 0, 0))
        self.summed = False  # its CRCs were checked, and are good
        self.damaged = False
        self.present: int | None = None  # if the capture cut it, the octets of payload that it has


class Observer(Protocol):
    """Is told what happens on one iWARP connection, in order."""

    def startup(self, sender: Sender, frame: StartupFrame, wire: bytes, stamp: Stamp) -> None: ...

    def fpdus(self, sender: Sender, seen: Sighting) -> None: ...

    def report(self, sender: Sender, stamp: Stamp, rule: Rule, text: str) -> None: ...

    def lost(self, sender: Sender, octets: int | None) -> None:
        """FPDUs of the sender's may have gone unseen, in that many octets if that is known."""

    def ended(self, sender: Sender, stamp: Stamp, *, reset: bool) -> None: ...

    def finish(self) -> None: ...
