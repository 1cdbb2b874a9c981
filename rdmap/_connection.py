"""One whole iWARP connection as a state machine, with no I/O and no clock of its own.

    IDLE --initiate--> INITIATED ---Reply---> OPEN --close, or FIN--> CLOSING --both--> ENDED
      '----Request---> REQUESTED ---accept----^

An error leads from any state to ENDED, where at most a Terminate or a rejection is still sent.
"""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from math import inf

from iwarp._arguments import Buffer, Octets, integer
from iwarp._causes import Cause, Violation, describe
from iwarp._errors import Closed, ConnectionLost, Error, SetupTimeout, Terminated
from iwarp.ddp._memory import MemoryRegion, ProtectionDomain, open_window, register, rights_of
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.mpa._deframer import Deframer
from iwarp.mpa._framer import DEFAULT_EMSS, MAX_MULPDU, MIN_MULPDU, Framer
from iwarp.mpa._negotiation import (
    Negotiated,
    Offer,
    check_reply,
    make_rejection,
    make_reply,
    read_reply,
)
from iwarp.mpa._startup import StartupFrame
from iwarp.rdmap import _tolerances
from iwarp.rdmap._counters import Counters, DirectionCounters, snapshot
from iwarp.rdmap._events import Ended, Established, Event, FallBack, Requested
from iwarp.rdmap._receiver import PeerTerminated, Receiver, Receives
from iwarp.rdmap._responses import ResponseQueue
from iwarp.rdmap._rtr import InitiatorRtr, ResponderRtr, SlowRefusal
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._sender import Sender
from iwarp.rdmap._startup import Startup
from iwarp.rdmap._terminate import Terminate, blames_request, error_from_peer
from iwarp.rdmap._work import ReadOrAtomic, Receive, SendWork

DEFAULT_MAX_MESSAGE = 64 << 20


class State(Enum):
    IDLE = auto()
    INITIATED = auto()
    REQUESTED = auto()
    OPEN = auto()
    CLOSING = auto()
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

    _sender: Sender
    _receiver: Receiver
    _responses: ResponseQueue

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
        self._deframer: Deframer | None = None  # while FPDUs are being read
        self._rtr_phase: InitiatorRtr | ResponderRtr | None = None  # until the first one has come
        self._refusal: SlowRefusal | None = None
        self._queue = SendQueue(self.events.append)
        self._peer_closed = False
        self._sent, self._received = DirectionCounters(), DirectionCounters()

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
        failed = self.error is not None and not isinstance(self.error, Closed)
        return snapshot(self._sent, self._received, errors=int(failed))

    def set_emss(self, emss: int) -> None:
        """Gives TCP's current segment size, from which the MULPDU follows."""
        if self.negotiated and emss != self._emss:
            self._sender.framer.set_emss(emss)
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
        self, offer: Offer, now: float, *, timeout: float = inf, send_first: bool = False
    ) -> None:
        """Sends the MPA Reply. `timeout` is for the RTR, if one is agreed."""
        reply, negotiated = make_reply(self._request_to_answer(), offer)
        self._startup.unsent = reply.pack()
        self._open(negotiated)
        self._receiver.rtr = negotiated.rtr
        self._rtr_phase = ResponderRtr(self._sender, negotiated.rtr, now, timeout, send_first)
        if not negotiated.rtr:
            self.events.append(Established(negotiated))
        self._receive_early_fpdus()

    def reject(self, offer: Offer) -> None:
        """Sends an MPA Reply that refuses the Request, with the private data of `offer`."""
        rejection = make_rejection(self._request_to_answer(), offer).pack()
        self._end(Closed("the connection was rejected"))
        self._startup.unsent = rejection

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
            frame = startup.receive(data)
            if frame is None:
                return
            if not (startup.offer and startup.request):
                self._state = State.REQUESTED
                self.events.append(Requested(frame))
                return
            negotiated = read_reply(startup.request, frame, startup.offer)
            self._open(negotiated)
            check_reply(frame, startup.offer)
        except Error as error:
            self._end(error.with_traceback(None))
        except Violation as violation:
            self._terminate(violation)
            if startup.offer and frame and SlowRefusal.is_needed(startup.offer, frame):
                self._refusal = SlowRefusal(bytes(self.data_to_send()), now)
                self._sender.unsent, self.finished_sending = b"", False
        else:
            lost_rtr = negotiated.fell_back and bool(startup.offer.rtr)
            self._rtr_phase = InitiatorRtr(self._queue, self._sender, negotiated, now, lost_rtr)
            self.events.append(Established(negotiated))
            self._receive_early_fpdus()

    def _open(self, negotiated: Negotiated) -> None:
        crc, queue = negotiated.crc, self._queue
        framer = Framer(
            crc=crc, markers=negotiated.markers_out, emss=self._emss, mulpdu=self._mulpdu
        )
        queue.ord = negotiated.ord
        self._responses = responses = ResponseQueue(self._buffers, negotiated.ird)
        self._sender = Sender(framer, queue, responses, self._sent)
        self._receiver = Receiver(
            self._buffers, self._receives, queue, responses, self.events.append, self._received
        )
        self._deframer = Deframer(crc=crc, markers=negotiated.markers_in)
        self._state, self.negotiated = State.OPEN, negotiated

    def _receive_early_fpdus(self) -> None:
        """Takes what was read along with the peer's startup frame."""
        early, self._startup.received = self._startup.received, bytearray()
        self._receive_fpdus(early)

    # Octets in

    def receive_data(self, data: Octets, now: float) -> None:
        """Takes octets from TCP, cut anywhere. `data` may be reused once this returns."""
        self._received.octets += len(data)
        if self._deframer:
            self._receive_fpdus(data)
        elif not self.error:
            self._receive_startup(data, now)

    def _receive_fpdus(self, data: Octets) -> None:
        assert self._deframer
        try:
            for run in self._deframer.feed(data):
                self._receiver.receive(run)
                if self._rtr_phase:
                    self._first_fpdu_came()
        except PeerTerminated as terminate:
            self._peer_terminated(terminate.header)
        except Violation as violation:
            if self._rtr_phase and (header := _tolerances.unsummed_terminate(violation)):
                self._peer_terminated(header)
            else:
                self._terminate(violation)
        if self.error:
            self._advance_close()

    def _first_fpdu_came(self) -> None:
        assert self.negotiated
        if isinstance(self._rtr_phase, ResponderRtr) and self.negotiated.rtr:
            self.events.append(Established(self.negotiated))
        self._rtr_phase, self._queue.gate, self._sender.held = None, None, False

    def _peer_terminated(self, header: bytes) -> None:
        if len(header) < 4:
            self._end(ConnectionLost("the peer sent a Terminate that lacks its reason"))
            return
        phase, provoked = self._rtr_phase, self._sent.fpdus > 0
        readings = _tolerances.read_terminate(header, first=bool(phase), provoked=provoked)
        if phase and phase.closing_read and blames_request(readings[0]):
            # Revision 1 does not tell the peer's IRD. All that came before the Read was read.
            self._end(Closed("the connection is closed"))
        else:
            self._end(error_from_peer(readings))

    def receive_eof(self, *, reset: bool = False) -> None:
        """TCP has ended: with the peer's FIN, or else with its reset."""
        how = "reset" if reset else "closed"
        if not (self.negotiated or self.error):
            if error := self._startup.hung_up(how):
                self.abort(error)
            else:
                self._state = State.IDLE
                self.events.append(FallBack(f"the peer {how} the connection without a Reply"))
        elif reset:
            orderly = self._peer_closed and self.error
            self.abort(orderly or ConnectionLost("the peer reset the connection"))
        elif self._deframer is None:
            return
        elif not self.error and (self._deframer.unfinished or self._receiver.inside_message):
            self.abort(ConnectionLost("the peer closed the connection in the middle of a message"))
        else:
            self.error = self.error or Closed("the peer closed the connection")
            self._state, self._peer_closed = State.CLOSING, True
            self._deframer = self._rtr_phase = None
            # The message under way and the responses owed still go (RFC 5041 section 6.2.1).
            self._queue.flush(self.error)
            self._receiver.flush(self.error)
            self._advance_close()

    # Work in, octets out

    def post(self, work: SendWork, *, report: bool = True) -> None:
        """Queues work. Unless `report` is false, it comes back in `events`, in this order.

        On a connection that is closing or has ended, it is flushed.
        """
        if self.error:
            self._queue.post_flushed(work, report, self.error)
            return
        if not self._queue.ord:
            self._check([work])
        self._queue.post(work, report)

    def _check(self, works: Sequence[SendWork]) -> None:
        """Raises the ValueError that `post` would."""
        if self.error or not works:
            return
        if not self.negotiated:
            raise ValueError("the connection is not established yet")
        if not self._queue.ord and any(isinstance(work, ReadOrAtomic) for work in works):
            raise ValueError(
                "this connection's ORD is 0, which rules out Reads, atomics and flush()"
            )

    def data_to_send(self) -> Octets:
        """Returns the next octets to send. Give each such piece to one `send`, with MSG_EOR."""
        if self._startup.unsent or not self.negotiated:
            return self._startup.unsent
        sender = self._sender
        if not (sender.unsent or sender.held or sender.idle):
            try:
                sender.build_record()
            except Violation as violation:
                self._terminate(violation)
                return self.data_to_send()
        return sender.unsent

    def sent(self, count: int) -> None:
        """Records that TCP took the first `count` octets of what `data_to_send` gave."""
        if self._startup.unsent:
            self._sent.octets += count
            self._startup.unsent = self._startup.unsent[count:]
        else:
            self._sender.sent(count)
        if self.error:
            self._advance_close()

    # Time

    @property
    def deadline(self) -> float | None:
        """The time at which `tick` is next needed, or None."""
        if timed := self._rtr_phase or self._refusal:
            return timed.deadline
        return self._reply_due if self._state is State.INITIATED and self._timeout < inf else None

    def tick(self, now: float) -> None:
        """Does what has fallen due by `now`. Call it when `deadline` has passed."""
        if (deadline := self.deadline) is None or now < deadline:
            return
        if self._refusal:
            self._startup.unsent += self._refusal.next_piece()
            self.finished_sending = self._refusal.deadline is None
            return
        if not self._rtr_phase:
            text = f"the MPA handshake timed out: no Reply came within {self._timeout:g} s"
            if not self._startup.received:
                text += "; is the peer perhaps an HTTP or other server, waiting for a line of text?"
            self.abort(SetupTimeout(text, stage="handshake"))
            return
        try:
            self._rtr_phase.tick(now)
        except SetupTimeout as error:
            self._end(error.with_traceback(None), Terminate(Cause.SETUP_FAILED.value))
        self._advance_close()

    # The end

    def close(self) -> None:
        """Begins an orderly close: all posted work is done first."""
        if self._state is State.OPEN:
            self._state, self.error = State.CLOSING, Closed("the connection is closed")
            self._receiver.draining = True
            self._advance_close()
        elif not self.error:
            self.abort(Closed("the connection was closed during set-up"))

    def abort(self, error: Error) -> None:
        """Ends the connection at once. Nothing more is sent, and all work fails with `error`."""
        self._end(error)
        self._startup.unsent, self._refusal = b"", None
        if self.negotiated:
            self._sender.stop(error, None)

    def _advance_close(self) -> None:
        if self._state is not State.CLOSING or self._startup.unsent:
            return
        if not (self._queue.has_waiting or self._queue.outstanding):
            self._responses.accepting = False  # or a peer that goes on asking would hold us open
        if not self._sender.idle or self._queue.outstanding:
            return
        if self._peer_closed:
            assert self.error
            self._end(self.error)
        elif not self._rtr_phase or self._rtr_phase.may_close():
            self.finished_sending, self._rtr_phase = True, None

    def _terminate(self, violation: Violation) -> None:
        layer, etype, code = violation.cause.value
        text = f"we terminated the connection with {describe(violation.cause.value)}: {violation}"
        error = Terminated(text, layer=layer, etype=etype, code=code, sender="local")
        self._end(error, Terminate.answering(violation))

    def _end(self, error: Error, terminate: Terminate | None = None) -> None:
        if self._state is State.ENDED:
            return
        self._state, self.error = State.ENDED, error
        self._deframer = self._rtr_phase = None
        if self.negotiated:
            self._sender.stop(error, None if self.finished_sending else terminate)
            self._queue.flush(error)
            self._receiver.flush(error)
        self.finished_sending = True
        self.events.append(Ended(error))
