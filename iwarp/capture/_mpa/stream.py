"""One direction of a TCP connection: its startup frame, if it has one, and then its FPDUs."""

from enum import Enum, auto
from typing import Protocol

from iwarp.capture._mpa import boundaries as _boundaries
from iwarp.capture._mpa import startup as _startup
from iwarp.capture._mpa.framing import Connection, Framing
from iwarp.capture._observer import Observer
from iwarp.capture._records import Sender, Stamp
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import Delays
from iwarp.capture._tcp.health import Health
from iwarp.capture._tcp.window import Batch, Window
from iwarp.mpa import StartupFrame
from iwarp.mpa._startup import REQUEST_KEY

MAX_SEARCH = 512 * 1024  # octets with no FPDU, after which a stream is taken for other traffic


class _State(Enum):
    OPENING = auto()
    FRAMED = auto()
    FOREIGN = auto()


class BothDirections(Connection, Protocol):
    """What a stream shares with the one that flows the other way."""

    observer: Observer | None
    request: StartupFrame | None

    def peer(self, stream: "Stream") -> "Stream": ...

    def started(self, stream: "Stream", frame: StartupFrame) -> Observer: ...


class Stream:
    __slots__ = (
        "_batch",
        "_exchange",
        "_limit",
        "_snapped",
        "_state",
        "_unproven",
        "delays",
        "ending",
        "framing",
        "from_start",
        "health",
        "sender",
        "window",
    )

    def __init__(self, exchange: BothDirections, batch: Batch) -> None:
        self._exchange, self._batch = exchange, batch
        self._state = _State.OPENING
        self._unproven = True  # neither a startup frame nor an FPDU has been found in it
        self._snapped = False
        self._limit = 0  # how much may pile up in the window
        self.sender: Sender = "initiator"  # until the exchange knows
        self.from_start = False  # the capture has its SYN
        self.ending: tuple[Stamp, bool] | None = None  # and whether that was a reset
        self.delays = Delays()
        self.health = Health()
        self.window = Window()
        self.framing = Framing(self, exchange, batch.seen)

    def data(self, payload: bytes, stamp: Stamp) -> None:
        window, framing = self.window, self.framing
        if framing.steady:
            if self._batch.holder is not None:
                self._batch.flush()
            if framing.steady and (observer := self._exchange.observer) is not None:
                taken = framing.take(payload, stamp, observer)
                window.offset += taken
                if taken == len(payload):
                    return
                payload, framing.steady = payload[taken:], False
        if self._unproven and not self._is_wanted(payload):
            window.offset += len(payload)
            return
        if self._batch.holder is not self:
            self._batch.flush()
            self._batch.holder = self
        data = window.data
        data += payload
        size = len(data)
        window.ends.append(window.offset + size)
        window.stamps.append(stamp)
        if size > self._limit:
            self.flush()

    def _is_wanted(self, payload: bytes) -> bool:
        """MPA may begin after other talk (RFC 5044 section 7.1.3), in a segment of its own."""
        is_due = self._exchange.request or payload.startswith(REQUEST_KEY)
        if is_due and _startup.is_whole_frame(payload):
            self.window.drop(len(self.window.data))
            self._state, self._limit = _State.OPENING, 0
        return self._state is not _State.FOREIGN

    def flush(self, missing: int | None = None) -> None:
        """Reads what it can. `missing` says that the window will get no more, and why."""
        if self._state is _State.OPENING and self.window.data:
            self._open(final=missing is not None)
        if self._state is _State.FRAMED:
            self.framing.read(missing)
            self._unproven &= not self.framing.found
            if not self._exchange.is_iwarp and self.framing.skipped > MAX_SEARCH:
                self._state = _State.FOREIGN
            self._limit = len(self.window.data) + self._batch.size
        if self._state is _State.FOREIGN or missing is not None:
            self.window.drop(len(self.window.data))

    def gap(self, size: int, stamp: Stamp, *, snapped: bool) -> None:
        self._batch.flush()
        self.flush(size)
        self.window.offset += size
        if self._state is _State.OPENING:
            self._search()
        if self._state is _State.FRAMED and (observer := self._exchange.observer):
            if not snapped:
                text = f"the capture lacks {size} octets of the {self.sender}'s before this packet"
                observer.report(self.sender, stamp, Rule.GAP, text)
            elif not self._snapped:
                self._snapped = True
                text = f"the capture keeps only the start of the {self.sender}'s longer packets"
                observer.report(self.sender, stamp, Rule.SNAP_LENGTH, text)
        self.framing.passed_gap()

    def shed(self) -> None:
        """Frees the window, at the price of the FPDU that it holds."""
        self._batch.flush()
        self.flush(0)
        self.framing.passed_gap()

    def overtaken(self) -> None:
        """The peer has received octets of this stream that the capture has not shown."""
        self._batch.flush()
        if observer := self._exchange.observer:
            observer.lost(self.sender, None)

    def end(self, stamp: Stamp, *, reset: bool) -> None:
        self._batch.flush()
        if not reset:
            begun = self._state is _State.FRAMED and self.framing.inside_fpdu
            begun |= self._state is _State.OPENING and self.window.data.startswith(_startup.KEYS)
            what = "an FPDU" if self._state is _State.FRAMED else "its startup frame"
            self.flush(0)
            if begun and (observer := self._exchange.observer):
                text = f"the {self.sender} closed TCP in the middle of {what}"
                observer.report(self.sender, stamp, Rule.UNFINISHED, text)
        self.ending = self.ending or (stamp, reset)
        if observer := self._exchange.observer:
            observer.ended(self.sender, stamp, reset=reset)

    def conclude(self) -> None:
        self._batch.flush()
        self.flush(0)

    # The first octets

    def _open(self, *, final: bool) -> None:
        data = self.window.data
        if _startup.may_begin(data):
            if len(data) >= _startup.HEADER_SIZE:
                self._read_startup(final)
        elif not self.from_start:
            self._search()
        elif final or len(data) >= 8:
            if _boundaries.may_begin(data):
                self._search()
            else:
                self._refuse(bytes(data[:40]))

    def _search(self) -> None:
        peer = self._exchange.peer(self)
        other_talk = peer._state is _State.FOREIGN and peer.from_start
        self._state = _State.FOREIGN if other_talk else _State.FRAMED

    def _refuse(self, head: bytes) -> None:
        """The stream is not MPA, which matters if its peer's is."""
        self._state = _State.FOREIGN
        if observer := self._exchange.observer:
            why = _startup.refusal(head, reply=self.sender == "responder")
            observer.report(self.sender, self.window.stamp(0), Rule.BAD_STARTUP, str(why))

    def _read_startup(self, final: bool) -> None:
        window, exchange = self.window, self._exchange
        size = _startup.frame_size(window.data)
        wire, stamp = bytes(window.data[:size]), window.stamp(0)
        frame, fault = _startup.read(wire)
        if len(wire) < size and not (final or (fault and fault[0] is Rule.BAD_STARTUP)):
            return
        if exchange.is_iwarp and frame.reply != (self.sender == "responder"):
            self._refuse(wire)
            return
        observer = exchange.started(self, frame)
        observer.startup(self.sender, frame, wire, stamp)
        if fault:
            observer.report(self.sender, stamp, *fault)
        self._state, self._unproven = _State.FRAMED, False
        self.framing.begin(window.offset + size)
        window.drop(size)
