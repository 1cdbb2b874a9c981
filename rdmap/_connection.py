"""One whole iWARP connection as a state machine, with no I/O and no clock of its own.

IDLE --initiate--> INITIATED ---Reply---> OPEN, from where a `Stream` takes over
  '----Request---> REQUESTED ---accept----^
"""

from collections import deque
from enum import Enum, auto
from math import inf

from iwarp._arguments import Buffer, Octets, integer
from iwarp._causes import Violation
from iwarp._errors import Closed, Error
from iwarp._pins import unpins
from iwarp.ddp._memory import MemoryRegion, ProtectionDomain, open_window, register, rights_of
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.mpa._framer import DEFAULT_EMSS, MAX_MULPDU, MIN_MULPDU
from iwarp.mpa._negotiation import (
    Negotiated,
    Offer,
    check_reply,
    make_rejection,
    make_reply,
    read_reply,
)
from iwarp.mpa._startup import StartupFrame
from iwarp.rdmap._counters import Counters, DirectionCounters, snapshot
from iwarp.rdmap._data_path import DataPath
from iwarp.rdmap._events import Ended, Established, Event, FallBack, Requested
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._receiver import Receives
from iwarp.rdmap._startup import Startup, refusal_of
from iwarp.rdmap._stream import Stream, terminated
from iwarp.rdmap._tolerances import check_reply_size, fit_rejection
from iwarp.rdmap._work import ReadOrAtomic, Receive, SendWork, complete

DEFAULT_MAX_MESSAGE = 64 << 20
NOT_ESTABLISHED = "the connection is not established yet"
NO_READS = "this connection's ORD is 0, which rules out Reads, atomics and flush()"


class State(Enum):
    IDLE = auto()
    INITIATED = auto()
    REQUESTED = auto()
    OPEN = auto()
    ENDED = auto()


class _Unposted:
    def take(self) -> Receive:
        return Receive(limit=DEFAULT_MAX_MESSAGE)


class Connection:
    """One whole iWARP connection as a state machine, which has no socket and no clock.

    You give it the octets that arrive and the time. After any call, send what `data_to_send` gives,
    and take what is in `events`. It is not thread-safe.

    For each Send that arrives it calls `receives.take()`, which returns a `Receive` or None. By
    default there is always a `Receive`, for up to 64 MiB.
    """

    _path: DataPath  # once there is a stream

    def __init__(
        self,
        *,
        pd: ProtectionDomain | None = None,
        receives: Receives | None = None,
        mulpdu: int | None = None,
    ) -> None:
        self.events: deque[Event] = deque()
        self.negotiated: Negotiated | None = None
        self.error: Error | None = None  # why no more work can be posted
        self.finished_sending = False  # once `data_to_send` is empty, TCP is to send its FIN
        self._state = State.IDLE
        self.pd = pd or ProtectionDomain()
        self._buffers = TaggedBuffers(self.pd)
        self._receives = _Unposted() if receives is None else receives
        self._mulpdu = None if mulpdu is None else integer("mulpdu", mulpdu, MIN_MULPDU, MAX_MULPDU)
        self._emss = DEFAULT_EMSS
        self._startup = Startup()
        self._timeout = self._reply_due = inf
        self._stream: Stream | None = None
        self._established = False
        self._refusal: list[tuple[float, bytes]] = []  # what is left of it, and when each goes
        self._sent, self._received = DirectionCounters(), DirectionCounters()  # during set-up

    @unpins
    def register(
        self,
        buffer: Buffer,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
        offset: int = 0,
        stag: int | None = None,
    ) -> MemoryRegion:
        """Opens `buffer` to this connection's peer alone, which may also invalidate it."""
        rights = rights_of(remote_read, remote_write, remote_atomic)
        return register(self.pd, buffer, rights, offset, stag, self._buffers)

    def window(
        self,
        region: MemoryRegion,
        start: int,
        length: int,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
    ) -> MemoryRegion:
        """Opens a part of `region` to this connection's peer alone."""
        rights = rights_of(remote_read, remote_write, remote_atomic)
        return open_window(self.pd, region, start, length, rights, self._buffers)

    @property
    def ended(self) -> bool:
        """Whether the connection is over, so that no more events will come for earlier work."""
        return self._state is State.ENDED

    @property
    def counters(self) -> Counters:
        """A snapshot of how much the connection has sent and received."""
        sent, received = [self._sent], [self._received]
        if self._stream:
            sent.append(self._path.sent_counts)
            received.append(self._path.received_counts)
        return snapshot(sent, received, self.error)

    def set_emss(self, emss: int) -> None:
        """Gives TCP's current segment size, from which the MULPDU follows."""
        if self._stream and emss != self._emss:
            self._path.set_emss(emss)
        self._emss = emss

    # Set-up

    def initiate(
        self, offer: Offer, now: float, *, timeout: float = inf, may_retry: bool = False
    ) -> None:
        """Sends the MPA Request. With `may_retry`, a peer that hangs up gives a `FallBack`."""
        self._require(State.IDLE)
        self._startup.initiate(offer, may_retry)
        self._state, self._timeout, self._reply_due = State.INITIATED, timeout, now + timeout

    def accept(
        self,
        offer: Offer,
        now: float,
        *,
        timeout: float = inf,
        send_first: bool = False,
        large_reply: bool = False,
    ) -> None:
        """Sends the MPA Reply. `timeout` is for the RTR, if one is agreed."""
        reply, negotiated = make_reply(request := self._request_to_answer(), offer)
        if not large_reply:
            check_reply_size(request, reply)
        stream = self._open(negotiated)
        self._path.send_first(reply.pack())
        stream.respond(now, timeout, send_first)
        self._receive_early_fpdus()

    def reject(self, offer: Offer, *, large_reply: bool = False) -> None:
        """Sends an MPA Reply that refuses the Request, with the private data of `offer`."""
        request = self._request_to_answer()
        rejection = fit_rejection(request, make_rejection(request, offer))
        if not large_reply:
            check_reply_size(request, rejection)
        self.abort(Closed("the connection was rejected"))
        self._startup.unsent = rejection.pack()

    def _require(self, state: State) -> None:
        if self.error:
            raise self.error
        if self._state is not state:
            raise ValueError(f"the connection is {self._state.name}, not {state.name}".lower())

    def _request_to_answer(self) -> StartupFrame:
        self._require(State.REQUESTED)
        assert self._startup.request
        return self._startup.request

    def _receive_startup(self, data: Octets, now: float) -> None:
        startup = self._startup
        try:
            if (frame := startup.receive(data)) is None:
                return
            if startup.offer and startup.request:
                self._take_reply(startup.request, frame, startup.offer, now)
            else:
                self._state = State.REQUESTED
                self.events.append(Requested(frame))
        except Error as error:
            self.abort(error.with_traceback(None))

    def _take_reply(
        self, request: StartupFrame, reply: StartupFrame, offer: Offer, now: float
    ) -> None:
        self.negotiated = negotiated = read_reply(request, reply, offer)
        try:
            check_reply(reply, offer)
        except Violation as violation:
            self.abort(terminated(violation.cause.value, violation))
            pieces = refusal_of(violation, negotiated, offer, reply)
            self._refusal = [(now + delay, piece) for delay, piece in pieces]
            self._sent.fpdus = self._sent.messages[Opcode.TERMINATE] = 1
            self.finished_sending = False
            if len(pieces) == 1:
                self.tick(now)
            return
        lost_rtr = negotiated.fell_back and bool(offer.rtr)
        echoed = reply.revision == request.revision
        self._open(negotiated).initiate(now, echoed=echoed, lost_rtr=lost_rtr)
        self._receive_early_fpdus()

    def _open(self, negotiated: Negotiated) -> Stream:
        parts = self._buffers, self._receives, self.events.append
        self._path = DataPath(negotiated, *parts, emss=self._emss, mulpdu=self._mulpdu)
        self._path.on_heard = self._advance
        self._stream = Stream(self._path, negotiated)
        self._state, self.negotiated = State.OPEN, negotiated
        return self._stream

    def _receive_early_fpdus(self) -> None:
        """Takes what was read along with the peer's startup frame."""
        early, self._startup.received = self._startup.received, bytearray()
        self._advance()
        self._received.octets -= len(early)  # the data path counts them
        self._path.receive_data(early)
        self._advance()

    def _advance(self) -> None:
        """Lets the stream decide what follows, and makes events of that."""
        if not (stream := self._stream):
            return
        stream.advance()
        self.error, self.finished_sending = stream.error, stream.finished_sending
        if stream.established and not self._established:
            assert self.negotiated
            self._established = True
            self.events.append(Established(self.negotiated))
        if stream.ended and stream.error and not self.ended:
            self._state = State.ENDED
            self.events.append(Ended(stream.error))

    # Octets in

    def receive_data(self, data: Octets, now: float) -> None:
        """Takes octets from TCP, cut anywhere. `data` may be reused once this returns."""
        if self._stream:
            self._path.receive_data(data)
            self._advance()
            return
        self._received.octets += len(data)
        if not self.error:
            self._receive_startup(data, now)

    def receive_eof(self, *, reset: bool = False) -> None:
        """TCP has ended: with the peer's FIN, or else with its reset."""
        how = "reset" if reset else "closed"
        if self._stream:
            if reset:
                self._stream.on_reset()
            else:
                self._path.receive_eof()
            self._advance()
        elif self.error:
            if reset:
                self.abort(self.error)
        elif error := self._startup.hung_up(how):
            self.abort(error)
        else:
            self._state = State.IDLE
            self.events.append(FallBack(f"the peer {how} the connection without a Reply"))

    # Work in, octets out

    def post(self, work: SendWork, *, report: bool = True) -> None:
        """Queues work. Unless `report` is false, it comes back in `events`, in this order.

        On a connection that is closing or has ended, it is flushed.
        """
        if not self.error:
            if not self.negotiated:
                raise ValueError(NOT_ESTABLISHED)
            if isinstance(work, ReadOrAtomic) and not self.negotiated.ord:
                raise ValueError(NO_READS)
        if self._stream:
            self._path.queue(work, report=report)
            return
        complete(work, self.error)
        if report:
            self.events.append(work)

    def data_to_send(self) -> Octets:
        """Returns the next octets to send. Give each such piece to one `send`, with MSG_EOR."""
        if self._startup.unsent or not self._stream:
            return self._startup.unsent
        if not (data := self._path.data_to_send()) and self._path.halt and not self.ended:
            self._advance()
            return self._path.data_to_send()
        return data

    def sent(self, count: int) -> None:
        """Records that TCP took the first `count` octets of what `data_to_send` gave."""
        if self._startup.unsent:
            self._sent.octets += count
            self._startup.unsent = self._startup.unsent[count:]
        elif self._stream:
            self._path.sent(count)
        if self.error:
            self._advance()

    # Time

    @property
    def deadline(self) -> float | None:
        """The time at which `tick` is next needed, or None."""
        if self._stream:
            return self._stream.deadline
        if self._refusal:
            return self._refusal[0][0]
        return self._reply_due if self._state is State.INITIATED and self._timeout < inf else None

    def tick(self, now: float) -> None:
        """Does what has fallen due by `now`. Call it when `deadline` has passed."""
        if (deadline := self.deadline) is None or now < deadline:
            return
        if self._stream:
            self._stream.tick(now)
            self._advance()
        elif self._refusal:
            self._startup.unsent += self._refusal.pop(0)[1]
            self.finished_sending = not self._refusal
        else:
            self.abort(self._startup.timed_out(self._timeout))

    # The end

    def close(self) -> None:
        """Begins an orderly close: all posted work is done first."""
        if self._stream:
            self._stream.close()
            self._advance()
        elif not self.error:
            self.abort(Closed("the connection was closed during set-up"))

    def abort(self, error: Error) -> None:
        """Ends the connection at once. Nothing more is sent, and all work fails with `error`."""
        self._startup.unsent, self._refusal, self.finished_sending = b"", [], True
        if self._stream:
            self._stream.abort(error)
            self._advance()
        elif not self.ended:
            self._state, self.error = State.ENDED, error
            self.events.append(Ended(error))
