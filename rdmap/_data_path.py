"""The data path of an established connection: its queues, framing and placement, with no I/O.

It is the specification of the C engine in accel/engine/. It never decides how a connection ends.
At anything that would end one, it halts, and leaves the rest to its `Stream`.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from iwarp._arguments import Octets
from iwarp._causes import Violation
from iwarp._errors import Error
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.mpa._deframer import Deframer, Run
from iwarp.mpa._framer import Framer
from iwarp.mpa._negotiation import Negotiated
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._halts import EndOfStream, PeerTerminated
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._receiver import NoReceiveYet, Receiver, Receives
from iwarp.rdmap._responses import ResponseQueue
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._sender import Sender
from iwarp.rdmap._work import SendWork, Work


class DataPath:
    """The protocol `Path` says what most of its methods do."""

    def __init__(
        self,
        negotiated: Negotiated,
        buffers: TaggedBuffers,
        receives: Receives,
        report: Callable[[Work], None],
        *,
        emss: int,
        mulpdu: int | None,
        paced: bool = False,
    ) -> None:
        crc, markers = negotiated.crc, negotiated.markers_out
        self.sent_counts, self.received_counts = DirectionCounters(), DirectionCounters()
        self.halt: Exception | None = None
        self.on_heard: Callable[[], None] | None = None  # for events that must come in order
        self.heard = False
        self._refusing: Error | None = None  # what new work is flushed with
        self._stopped = False
        self._queue = queue = SendQueue(report, negotiated.ord)
        self._responses = responses = ResponseQueue(buffers, negotiated.ird)
        framer = Framer(crc=crc, markers=markers, emss=emss, mulpdu=mulpdu)
        self._sender = Sender(framer, queue, responses, self.sent_counts)
        self._receiver = Receiver(buffers, receives, queue, responses, report, self.received_counts)
        self._deframer: Deframer | None = Deframer(crc=crc, markers=negotiated.markers_in)
        self._receiver.paced = paced
        self._rest: Iterator[Run] | None = None  # the input that waits for `resume`
        self._waiting: Run | None = None  # the first of it, if that has found no receive

    # Octets

    @property
    def is_listening(self) -> bool:
        return self._deframer is not None and not self.halt

    def receive_data(self, data: Octets) -> None:
        self.received_counts.octets += len(data)
        if self._deframer and self.is_listening:
            self._execute(self._deframer.feed(bytes(data) if self._receiver.paced else data))

    @property
    def is_waiting(self) -> bool:
        """It is paced, and takes no more input until `resume`."""
        return self._rest is not None

    @property
    def wants_receive(self) -> bool:
        return self._waiting is not None

    def waiting_segment(self) -> tuple[bytes, int]:
        first = next(self._waiting.segments()) if self._waiting else None
        return (first.header, first.length) if first else (b"", 0)

    def resume(self) -> None:
        rest, waiting, self._rest, self._waiting = self._rest, self._waiting, None, None
        self._receiver.has_delivered = False
        if rest and self.is_listening:
            self._execute(rest, waiting)

    def _execute(self, runs: Iterator[Run], first: Run | None = None) -> None:
        try:
            for run in chain([first], runs) if first else runs:
                self._receiver.receive(run)
                if not self.heard:
                    self._first_fpdu_came()
                if self._receiver.has_delivered:
                    self._rest = runs
                    return
        except NoReceiveYet:
            self._rest, self._waiting = runs, run
        except (Violation, PeerTerminated) as halt:
            counts = self.received_counts
            if not self.heard and counts.fpdus > counts.messages[Opcode.TERMINATE]:
                self._first_fpdu_came()  # it was in the run that failed
            self.halt = halt.with_traceback(None)

    def _first_fpdu_came(self) -> None:
        self.heard = True
        self._queue.first_flight, self._sender.held = None, False
        if self.on_heard:
            self.on_heard()

    def receive_eof(self) -> None:
        if self._deframer and self.is_listening:
            self.halt = EndOfStream(
                bool(self._deframer.unfinished or self._receiver.inside_message)
            )
            self._deframer = None

    def send_first(self, octets: bytes) -> None:
        """Puts the MPA Reply before all FPDUs."""
        self._sender.unsent = octets

    def data_to_send(self) -> Octets:
        sender = self._sender
        if self.halt and not self._stopped:
            return b""
        if not (sender.unsent or sender.held or sender.idle):
            try:
                sender.build_record()
            except Violation as violation:
                self.halt = violation.with_traceback(None)
                return b""
        return sender.unsent

    def sent(self, count: int) -> None:
        self._sender.sent(count)

    def set_emss(self, emss: int) -> None:
        self._sender.framer.set_emss(emss)

    # Work

    def queue(self, work: SendWork, *, report: bool) -> None:
        self._queue.post(work, report, self._refusing)

    def withdraw(self, work: SendWork) -> bool:
        return self._queue.withdraw(work)

    # What the stream asks

    @property
    def spoken(self) -> bool:
        return self.sent_counts.fpdus > 0

    @property
    def at_rest(self) -> bool:
        return self._sender.at_rest

    @property
    def idle(self) -> bool:
        return self._sender.idle and not self._queue.outstanding

    @property
    def holding(self) -> bool:
        return self._sender.held

    @property
    def work_end(self) -> int:
        """Where in the stream the application's last finished Send or Write ended."""
        return self._sender.work_end

    def await_initiator(self, rtr: Opcode | None) -> None:
        self._receiver.rtr, self._sender.held = rtr, True

    def limit_first_flight(self, octets: int) -> None:
        self._queue.first_flight = octets

    def lift_hold(self) -> None:
        self._queue.first_flight, self._sender.held = None, False

    def post_empty(self, opcode: Opcode) -> None:
        self._queue.post_empty(opcode)
        if not self.spoken:  # not even a response may go before the RTR (RFC 6581 section 5)
            self._sender.responded = True

    def drain(self, error: Error) -> None:
        self._refusing, self._receiver.draining = error, True
        DataPath.resume(self)

    def flush(self, error: Error) -> None:
        self._refusing = error
        self._queue.flush(error)
        self._receiver.flush(error)
        if isinstance(self.halt, EndOfStream):
            self.halt = None

    def stop(self, error: Error, terminate: bytes | None) -> None:
        if not (self._stopped and terminate):
            self._sender.stop(error, terminate)
        self._stopped, self._deframer, self._refusing = True, None, error
        self._rest = self._waiting = None
        self._queue.flush(error)
        self._receiver.flush(error)
