"""What `dissect` yields."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple

from iwarp._errors import Error
from iwarp.mpa import Rtr

Sender = Literal["initiator", "responder"]
Severity = Literal["error", "warning", "note"]

PEER: dict[Sender, Sender] = {"initiator": "responder", "responder": "initiator"}


class Unreadable(Error, ValueError):
    """The file is missing, is no capture, or has a link type that is not known."""


class Stamp(NamedTuple):
    packet: int  # counted from 1, as Wireshark does
    time: float


def elapsed(start: float, stop: float) -> float:
    """Seconds to the nanosecond, and never negative. `round` takes several times as long."""
    return int((stop - start) * 1e9 + 0.5) / 1e9 if stop > start else 0.0


@dataclass(slots=True)
class _Fields:
    _type: ClassVar[str | None] = None
    _sparse: ClassVar[bool] = False  # fields that do not apply are left out, and not null

    def as_dict(self) -> dict[str, Any]:
        """The record as `iwarp dissect --json` prints it."""
        kind = type(self)
        if kind not in _NAMES:
            _NAMES[kind] = [each.name for each in fields(self)]
        found: dict[str, Any] = {"type": self._type} if self._type else {}
        for name in _NAMES[kind]:
            value = getattr(self, name)
            if value is not None or not self._sparse:
                found[name] = value if type(value) in _PLAIN else _plain(value)
        return found


_NAMES: dict[type, list[str]] = {}
_PLAIN = {int, str, bool, float}


def _restore(record: _Fields, state: tuple[None, dict[str, Any]]) -> None:
    """Unpickles a record. A field that is newer than the pickle gets its default."""
    defaults = {each.name: each.default for each in fields(record) if each.default is not MISSING}
    for name, value in (defaults | state[1]).items():
        setattr(record, name, value)


def _plain(value: object) -> object:
    if isinstance(value, _Fields):
        return value.as_dict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return value.hex() if isinstance(value, bytes) else value


@dataclass(slots=True, kw_only=True)
class Startup(_Fields):
    """An MPA Request or Reply.

    `application` is its private data, decoded, where that is recognised. `ird`, `ord`,
    `peer_to_peer` and `rtr` are revision 2's (RFC 6581). `wire_length` counts all of its octets.
    """

    connection: int
    sender: Sender
    packet: int
    time: float
    wire_length: int
    revision: int
    crc: bool
    markers: bool
    rejected: bool
    ird: int | None
    ord: int | None
    peer_to_peer: bool
    rtr: tuple[Rtr, ...]
    private_data: bytes
    application: dict[str, Any] | None


# It has no slots, so that the analyser need set only those of its many fields that apply.
@dataclass(kw_only=True)
class Message(_Fields):
    """One RDMAP message, however many FPDUs and packets it took.

    A field that does not apply is None. `cut` says that the capture lacks some of the message,
    `damaged` that it has a bad CRC or marker, and `rtr` that it is the ready-to-receive signal.

    In a Read Request, `length`, `stag` and `offset` are those of the source, and `sink_stag` and
    `sink_offset` say where the data is to go. A response names its request by `request_packet` and
    `request_msn`. Its `latency` is the seconds from that request's first packet to its own last.

    An atomic has `atomic` ("fetch_add" or "cmp_swap"), `identifier`, `data`, `mask`, `compare` and
    `compare_mask`, and its response has `original`. A Terminate has `layer`, `etype` and `code` as
    its sender meant them, and `swapped` if it is in Linux siw's layout.
    """

    _type = "message"
    _sparse = True

    connection: int
    sender: Sender
    packet: int
    time: float
    op: str
    length: int = 0
    stag: int | None = None
    offset: int | None = None
    msn: int | None = None
    last_packet: int = 0
    fpdus: int = 0
    wire_length: int = 0
    cut: bool = False
    damaged: bool = False
    rtr: bool = False
    # Reads and atomics
    sink_stag: int | None = None
    sink_offset: int | None = None
    request_packet: int | None = None
    request_msn: int | None = None
    latency: float | None = None
    atomic: str | None = None
    identifier: int | None = None
    data: int | None = None
    mask: int | None = None
    compare: int | None = None
    compare_mask: int | None = None
    original: int | None = None
    # Terminate
    layer: int | None = None
    etype: int | None = None
    code: int | None = None
    swapped: bool | None = None
    payload: bytes | None = None
    # With `commands`: the `packet` and `id` of the command that it belongs to
    command_packet: int | None = None
    command_id: int | None = None


@dataclass(slots=True, kw_only=True)
class Command(_Fields):
    """One request of a storage protocol, with its response and its data transfers.

    It is yielded after its response, or before its `Connection` if it has none. `packet` and
    `time` are the request's, and `sender` sent it. `latency` is in seconds, and is None if the
    capture has no response. `octets` counts the data that it moved, and `stags` are the STags
    that it advertised. `transfers` counts its RDMA Reads and Writes. `stall` says what held it up,
    where the capture shows that.
    """

    _type = "command"

    connection: int
    sender: Sender
    packet: int
    time: float
    protocol: str
    name: str
    id: int
    status: str | None = None
    failed: bool = False
    latency: float | None = None
    octets: int = 0
    stags: tuple[int, ...] = ()
    transfers: int = 0
    response_packet: int | None = None
    stall: str | None = None


@dataclass(slots=True, kw_only=True)
class Finding(_Fields):
    """A rule that was broken, or something to know. One about the file has no connection.

    `rule` is its name, and `section` is where an RFC lays the rule down. `sender` is the side
    that it is about. `duration` is how many seconds it lasted, if it is about a wait or a
    span of time. In JSON it is otherwise left out.
    """

    _type = "finding"
    __setstate__ = _restore

    connection: int | None
    sender: Sender | None
    packet: int
    time: float
    severity: Severity
    rule: str
    section: str | None
    text: str
    duration: float | None = None

    def as_dict(self) -> dict[str, Any]:
        """The record as `iwarp dissect --json` prints it."""
        found = _Fields.as_dict(self)
        if self.duration is None:
            del found["duration"]
        return found


@dataclass(slots=True, kw_only=True)
class Totals(_Fields):
    """What one side sent. The latencies are those of its own Reads, in seconds.

    `messages` and `octets` are counted by `op`, and `cut` counts the messages that the capture
    partly lacks. `most_reads_outstanding` is as seen where the capture was taken.

    `empty` counts those of `messages` that only signal: the RTR, and Writes and Reads of no
    octets. `rtr` is the operation of the RTR, if it sent one.
    """

    messages: dict[str, int] = field(default_factory=dict)
    octets: dict[str, int] = field(default_factory=dict)
    fpdus: int = 0
    good_crcs: int = 0
    cut: int = 0
    most_reads_outstanding: int = 0
    reads_timed: int = 0
    min_read_latency: float | None = None
    mean_read_latency: float | None = None
    max_read_latency: float | None = None
    empty: dict[str, int] = field(default_factory=dict)
    rtr: str | None = None


@dataclass(slots=True, kw_only=True)
class Connection(_Fields):
    """A whole connection. What was agreed is as the initiator sees it, and None where unknown.

    The fields from `revision` to `fell_back` are those of `iwarp.Negotiated`. `inferred` says that
    FPDU boundaries had to be inferred. `request` and `reply` are the startup frames, and after a
    fallback `first_request` is the one that was hung up on. `totals` are by sender, and `findings`
    are counted by rule. `end` is "closed", "reset", "terminated", "rejected", "unanswered" or
    "open", and `ended_by` is the side that did it.

    `retransmissions` and `zero_windows` count TCP's packets in both directions. `longest_silence`
    is the most seconds between two packets. It began at `silence_time`, and `silence_ended_by`
    ended it with `silence_packet`.

    `asked_port` is the port that the initiator named, if a port mapper gave it another.
    """

    _type = "connection"
    __setstate__ = _restore

    id: int
    initiator: str
    responder: str
    packet: int
    time: float
    last_packet: int
    duration: float
    revision: int | None = None
    crc: bool | None = None
    markers_in: bool | None = None
    markers_out: bool | None = None
    rtr: Rtr | None = None
    ird: int | None = None
    ord: int | None = None
    peer_ird: int | None = None
    peer_ord: int | None = None
    private_data: bytes | None = None
    fell_back: bool = False
    inferred: bool
    first_request: Startup | None
    request: Startup | None
    reply: Startup | None
    totals: dict[Sender, Totals]
    findings: dict[str, int]  # how often each rule was found, reported or not
    end: Literal["closed", "reset", "terminated", "rejected", "unanswered", "open"]
    ended_by: Sender | None
    retransmissions: int = 0
    zero_windows: int = 0
    longest_silence: float = 0.0
    silence_time: float | None = None
    silence_ended_by: Sender | None = None
    silence_packet: int | None = None
    asked_port: int | None = None


@dataclass(slots=True)
class Closing:
    """A FIN or an RST. Only the timeline and the page ask for these."""

    connection: int
    sender: Sender
    packet: int
    time: float
    reset: bool


Record = Startup | Message | Command | Finding | Connection
Event = Record | Closing
