"""The incoming half: each run is judged once, then placed (RFC 5040 section 7.2).

Every handler makes all of its checks before it changes anything. So a run that fails can be
replayed one segment at a time, to find the very segment that the Terminate must quote.
"""

from collections.abc import Callable
from typing import Protocol

from iwarp._causes import Violation
from iwarp._checks import Check
from iwarp._errors import Error
from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, UNTAGGED, check_header
from iwarp.ddp._sinks import Collector, Sink
from iwarp.ddp._sources import MAX_MESSAGE
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.ddp._untagged import UntaggedQueue
from iwarp.mpa._deframer import Run
from iwarp.rdmap import _tolerances
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._halts import PeerTerminated, quote
from iwarp.rdmap._headers import (
    ATOMIC_RESPONSE,
    FIXED_SIZES,
    IMMEDIATE_SIZE,
    OPERATIONS,
    QUEUE_TITLES,
    SEND_QUEUE,
    TERMINATE_QUEUE,
    AtomicRequest,
    Opcode,
    Operation,
    ReadRequest,
    check_operation,
    check_rtr,
)
from iwarp.rdmap._responses import ResponseQueue
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._work import Atomic, Read, Receive, Work, complete, prepare, wqe_of

_SEND_QN = SEND_QUEUE.to_bytes(4)


class Receives(Protocol):
    """Where Sends find their buffers."""

    def take(self) -> Receive | None: ...


class NoReceiveYet(Exception):
    """A paced receiver leaves a Send where it is, and changes nothing."""


class Receiver:
    def __init__(
        self,
        buffers: TaggedBuffers,
        receives: Receives,
        send_queue: SendQueue,
        responses: ResponseQueue,
        report: Callable[[Work], None],
        counters: DirectionCounters,
    ) -> None:
        self._buffers = buffers
        self._receives = receives
        self._send_queue = send_queue
        self._responses = responses
        self._report = report
        self._counters = counters
        self.queues = [UntaggedQueue(title) for title in QUEUE_TITLES]
        self.arriving: Receive | None = None  # taken for the Send that is arriving
        self.writing = False
        self.draining = False  # we are closing, so a Send that finds no receive is dropped
        self.paced = self.has_delivered = False
        self.rtr: Opcode | None = None  # what the first FPDU must be, until it has come

    @property
    def inside_message(self) -> bool:
        reads = self._send_queue.outstanding
        responding = bool(reads and isinstance(reads[0], Read) and wqe_of(reads[0]).sink.length)
        return self.writing or responding or any(queue.sink for queue in self.queues)

    def flush(self, error: Error) -> None:
        """Fails the receive of a Send that will now never be whole."""
        if self.arriving:
            self.queues[SEND_QUEUE].sink = None
            self._finish(self.arriving, error)

    def receive(self, run: Run) -> None:
        if run.count == 1 or self._is_bulk(run.header):
            try:
                self._dispatch(run)
            except Violation as violation:
                if run.count == 1:
                    quote(violation, run.header, run.length, violation.rdma_header)
                    raise
            else:
                self._counters.fpdus += run.count
                return
        for segment in run.segments():
            self.receive(segment)

    def _is_bulk(self, header: bytes) -> bool:
        """Only data may be judged a run at a time, since where a run ends is TCP's doing.

        For an RTR, a request or a Terminate, it matters where the segments end.
        """
        return self.rtr is None and bool(header[0] & T_FLAG or header[6:10] == _SEND_QN)

    def _dispatch(self, run: Run) -> None:
        header = run.header
        check_header(header)
        opcode, last = header[1] & 0xF, header[0] & L_FLAG
        if header[0] & T_FLAG:
            check_operation(header[1], None)
            if self.rtr is not None:
                check_rtr(self.rtr, opcode, bool(last), run.length, run.payload())
            _, _, stag, offset = TAGGED.unpack(header)
            if opcode:
                self._read_response(run, stag, offset, last)
            else:
                if run.length:  # an empty segment's STag is not to be checked (RFC 5041 5.2)
                    self._buffers.place(run, stag, offset)
                self.writing = not last
                if last:
                    self._buffers.end_write()
        else:
            _, _, stag, queue, msn, offset = UNTAGGED.unpack(header)
            operation = check_operation(header[1], queue)
            if queue == TERMINATE_QUEUE:  # never answered by another, so its MSN is not checked
                self._counters.fpdus += 1
                self._counters.messages[opcode] += 1
                raise PeerTerminated(b"" if offset else run.payload())
            if self.rtr is not None:
                check_rtr(self.rtr, opcode, bool(last), run.length, run.payload())
            self.queues[queue].check_msn(msn)
            if queue != SEND_QUEUE:
                self._fixed_size(run, opcode, queue, offset, last)
            elif self.rtr is not None:  # it takes MSN 1 but no receive, being no one's message
                self.queues[queue].check_fit(Collector(0), offset, 0)
                self.queues[queue].finish()
            else:
                self._send(run, opcode, operation, stag, offset, last)
        self.rtr = None
        if last:
            self._counters.messages[opcode] += 1

    def _send(
        self, run: Run, opcode: int, operation: Operation, stag: int, offset: int, last: int
    ) -> None:
        queue = self.queues[SEND_QUEUE]
        receive = self.arriving = self.arriving or self._receives.take() or self._no_receive()
        sink = prepare(receive).sink
        if opcode >= Opcode.IMMEDIATE:
            self._immediate(receive, run, offset, last)
        else:
            queue.check_fit(sink, offset, run.length)
            if last and operation.invalidates:
                self._buffers.check_invalidation(stag).revoke()
                receive.invalidated = stag
            queue.place(sink, run, last)
        if last:
            if operation.solicits:
                receive.solicited = True
            self._finish(receive, None)
            self.has_delivered = self.paced and not self.draining

    def _immediate(self, receive: Receive, run: Run, offset: int, last: int) -> None:
        """It takes a receive, but not its buffer (RFC 7306 section 6.3)."""
        queue = self.queues[SEND_QUEUE]
        sink = queue.sink or Collector(IMMEDIATE_SIZE)
        missing = IMMEDIATE_SIZE - sink.length - run.length
        if sink is wqe_of(receive).sink or missing < 0 or (last and missing):
            raise Check.IMMEDIATE.failed()
        assert isinstance(sink, Collector)
        queue.check_fit(sink, offset, run.length)
        queue.place(sink, run, last)
        if last:
            receive.immediate = sink.data()

    def _no_receive(self) -> Receive:
        if not self.draining:
            raise NoReceiveYet if self.paced else Check.RECEIVE.failed()
        receive = Receive()
        wqe = prepare(receive)
        wqe.internal, wqe.sink = True, Sink(MAX_MESSAGE)
        return receive

    def _finish(self, receive: Receive, error: Error | None) -> None:
        self.arriving = None
        complete(receive, error)
        if not prepare(receive).internal:  # after Ctrl-C, it may have had no WQE yet
            self._report(receive)

    def _read_response(self, run: Run, stag: int, offset: int, last: int) -> None:
        outstanding = self._send_queue.outstanding
        read = outstanding[0] if outstanding else None
        if not isinstance(read, Read):
            raise (Check.READ_ASKED if run.length else Check.EMPTY_READ_ASKED).failed()
        wqe = wqe_of(read)
        sink = wqe.sink
        if run.length and stag != wqe.sink_stag:
            raise Check.READ_STAG.failed(stag, wqe.sink_stag)
        if run.length and offset != sink.length:
            check = Check.READ_WRAP if offset + run.length >> 64 else Check.READ_OFFSET
            raise check.failed(offset, sink.length)
        total = sink.length + run.length
        if not read.length and _tolerances.SWOLLEN_EMPTY_READS:
            sink = wqe.sink = Sink(0, sink.length)
        elif total > read.length or (last and total < read.length):
            raise Check.READ_LENGTH.failed(total, read.length)
        sink.place(run)
        if last:
            self._send_queue.finish(outstanding.pop(0))

    def _fixed_size(self, run: Run, opcode: int, number: int, offset: int, last: int) -> None:
        """A message that is all RDMAP header."""
        queue, size = self.queues[number], FIXED_SIZES[opcode]
        sink = queue.sink or Collector(size)
        assert isinstance(sink, Collector)
        queue.check_fit(sink, offset, run.length)
        if last:
            body = sink.data() + run.payload()
            if len(body) != size:
                raise Check.SIZE.failed(len(body), size, OPERATIONS[opcode].title)
            if opcode != Opcode.ATOMIC_RESPONSE and self.draining and self._send_queue.is_empty:
                self._responses.accepting = False  # or a peer that goes on asking holds us open
            if opcode == Opcode.READ_REQUEST:
                self._read_request(run, body)
            elif opcode == Opcode.ATOMIC_REQUEST:
                self._responses.add_atomic(AtomicRequest.unpack(body), run.header, run.length)
            else:
                self._atomic_response(*ATOMIC_RESPONSE.unpack(body))
            queue.finish()
        else:
            queue.place(sink, run, last)

    def _read_request(self, run: Run, body: bytes) -> None:
        try:
            self._responses.add_read(ReadRequest.unpack(body), run.header, run.length)
        except Violation as violation:
            quote(violation, run.header, run.length, body)
            raise

    def _atomic_response(self, identifier: int, original: int) -> None:
        outstanding = self._send_queue.outstanding
        atomic = outstanding[0] if outstanding else None
        if not isinstance(atomic, Atomic):
            raise Check.ATOMIC_ASKED.failed()
        if identifier != wqe_of(atomic).msn:
            raise Check.ATOMIC_ORDER.failed(identifier)
        atomic.original = original
        self._send_queue.finish(outstanding.pop(0))
