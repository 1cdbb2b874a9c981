"""What a connection has sent and received."""

from dataclasses import dataclass

from iwarp.rdmap._headers import Opcode

_NAMES = [opcode.name.lower() for opcode in Opcode]


class DirectionCounters:
    """One direction's running counts."""

    __slots__ = ("fpdus", "messages", "octets")

    def __init__(self) -> None:
        self.octets = self.fpdus = 0
        self.messages = [0] * len(_NAMES)

    def by_operation(self) -> dict[str, int]:
        return dict(zip(_NAMES, self.messages, strict=True))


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


def snapshot(sent: DirectionCounters, received: DirectionCounters, *, errors: int) -> Counters:
    return Counters(
        bytes_sent=sent.octets,
        bytes_received=received.octets,
        fpdus_sent=sent.fpdus,
        fpdus_received=received.fpdus,
        messages_sent=sent.by_operation(),
        messages_received=received.by_operation(),
        errors=errors,
    )
