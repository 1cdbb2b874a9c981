"""When the octets of a frame or FPDU go out, if its faults delay, stall, cut or end it."""

from math import inf

from iwarp.testing._relay.faults import Fault
from iwarp.testing._relay.outbox import Outbox, Pause

_DELAY, _CUT_PAUSE = 0.1, 0.02


def ending_of(faults: list[Fault]) -> Fault | None:
    return next((each for each in faults if each.action in ("reset", "close", "terminate")), None)


def schedule(outbox: Outbox, wires: list[bytes], faults: list[Fault], now: float) -> None:
    """Queues the FPDUs. The pauses fall in the first, and an ending leaves only a part of it."""
    first, *others = wires or [b""]

    def place(at: int) -> int:
        """An offset that lies outside the FPDU moves to the nearest one inside it."""
        return at and max(1, min(at + len(first) if at < 0 else at, len(first) - 1))

    pauses = []
    for fault in faults:
        seconds = fault.seconds
        if fault.action == "delay":
            pauses.append((0, Pause(until=now + (_DELAY if seconds is None else seconds))))
        elif fault.action == "stall":
            pauses.append((place(fault.at or 0), Pause(inf if seconds is None else seconds)))
        elif fault.action == "cut":
            pause = Pause(_CUT_PAUSE if seconds is None else seconds)
            pauses.append((place(fault.at or len(first) // 2), pause))
    if ending := ending_of(faults):
        first, others = first[: place(ending.at or 0)], []
    start = 0
    for at, pause in sorted(pauses):
        outbox.add(first[start:at])
        outbox.add(pause)
        start = at
    for wire in (first[start:], *others):
        outbox.add(wire)
