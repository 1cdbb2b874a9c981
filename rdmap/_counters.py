"""What a connection has sent and received."""

from dataclasses import dataclass

from iwarp._errors import Closed, Error
from iwarp.rdmap._headers import Opcode

_NAMES = [opcode.name.lower() for opcode in Opcode]


class DirectionCounters:
    """One direction's running counts."""

    __slots__ = ("fpdus", "messages", "octets")

    def __init__(self) -> None:
        self.octets = self.fpdus = 0
        self.messages = [0] * len(_NAMES)


@dataclass(frozen=True, slots=True, kw_only=True)
class Counters:
    """A snapshot of what has crossed the wire, including headers and the set-up.

    `messages_sent` and `messages_received` count by operation, such as "write", "read_request" and
    "send". `errors` is 1 once the connection has failed, since every error ends it.
    """

    bytes_sent: int
    bytes_received: int
    fpdus_sent: int
    fpdus_received: int
    messages_sent: dict[str, int]  # by operation: "write", "read_request", "send" and so on
    messages_received: dict[str, int]
    errors: int  # 1 once the connection has failed, since every error is fatal


def _by_operation(parts: list[DirectionCounters]) -> dict[str, int]:
    return {name: sum(part.messages[at] for part in parts) for at, name in enumerate(_NAMES)}


def snapshot(
    sent: list[DirectionCounters], received: list[DirectionCounters], ending: Error | None
) -> Counters:
    """Adds up the counts of the set-up and of the data path."""
    return Counters(
        bytes_sent=sum(part.octets for part in sent),
        bytes_received=sum(part.octets for part in received),
        fpdus_sent=sum(part.fpdus for part in sent),
        fpdus_received=sum(part.fpdus for part in received),
        messages_sent=_by_operation(sent),
        messages_received=_by_operation(received),
        errors=int(ending is not None and not isinstance(ending, Closed)),
    )
