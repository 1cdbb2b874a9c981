"""The incoming half: each run is judged once, then placed (RFC 5040 section 7.2).

Every handler makes all of its checks before it changes anything. So a run that fails can be
replayed one segment at a time, to find the very segment that the Terminate must quote.
"""

from collections.abc import Callable
from typing import Protocol

from iwarp._causes import Cause, Violation
from iwarp._errors import Error
from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, UNTAGGED, check_header, is_whole
from iwarp.ddp._sinks import Collector, Sink
from iwarp.ddp._sources import MAX_MESSAGE
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.ddp._untagged import UntaggedQueue
from iwarp.mpa._deframer import Run
from iwarp.mpa._startup import Rtr
from iwarp.rdmap import _tolerances
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._headers import (
    ATOMIC_RESPONSE,
    FIXED_SIZES,
    IMMEDIATE_SIZE,
    OPERATIONS,
    READ_REQUEST,
    RTR_OPCODES,
    SEND_QUEUE,
    TERMINATE_QUEUE,
    AtomicRequest,
    Opcode,
    Operation,
    ReadRequest,
    check_operation,
)
from iwarp.rdmap._responses import ResponseQueue
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._work import Atomic, Read, Receive, Work, complete, wqe_of

_SEND_QN = SEND_QUEUE.to_bytes(4)


class Receives(Protocol):
    """Where Sends find their buffers."""

    def take(self) -> Receive | None: ...


class PeerTerminated(Exception):
    def __init__(self, header: bytes) -> None:
        self.header = header


class Receiver:
    __slots__ = (
        "_buffers",
        "_counters",
        "_receives",
        "_report",
        "_responses",
        "_send_queue",
        "arriving",
        "draining",
        "queues",
        "rtr",
        "writing",
    )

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
        names = "Send", "Read or Atomic Request", "Terminate", "Atomic Response"
        self.queues = [UntaggedQueue(name) for name in names]
        self.arriving: Receive | None = None  # taken for the Send that is arriving
        self.writing = False
        self.draining = False  # we are closing, so a Send that finds no receive is dropped
        self.rtr: Rtr | None = None  # what the first FPDU must be, until it has come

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
                    if not violation.cause.is_mpa:  # MPA's errors quote nothing (figure 10)
                        violation.segment_length = len(run.header) + run.length
                        violation.ddp_header = run.header if is_whole(run.header) else b""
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
        return not self.rtr and bool(header[0] & T_FLAG or header[6:10] == _SEND_QN)

    def _dispatch(self, run: Run) -> None:
        header = run.header
        check_header(header)
        opcode, last = header[1] & 0xF, header[0] & L_FLAG
        if header[0] & T_FLAG:
            check_operation(header[1], None)
            if self.rtr:
                self._check_rtr(run, opcode, last)
            _, _, stag, offset = TAGGED.unpack(header)
            if opcode:
                self._read_response(run, stag, offset, last)
            else:
                if run.length:  # an empty segment's STag is not to be checked (RFC 5041 5.2)
                    self._buffers.place(run, stag, offset)
                self.writing = not last
        else:
            _, _, stag, queue, msn, offset = UNTAGGED.unpack(header)
            operation = check_operation(header[1], queue)
            if queue == TERMINATE_QUEUE:  # never answered by another, so its MSN is not checked
                self._counters.fpdus += 1
                self._counters.messages[opcode] += 1
                raise PeerTerminated(b"" if offset else run.payload())
            if self.rtr:
                self._check_rtr(run, opcode, last)
            self.queues[queue].check_msn(msn)
            if queue != SEND_QUEUE:
                self._fixed_size(run, opcode, queue, offset, last)
            elif self.rtr:  # it takes MSN 1, but no receive, since the application never sees it
                self.queues[queue].check_fit(Collector(0), offset, 0)
                self.queues[queue].finish()
            else:
                self._send(run, opcode, operation, stag, offset, last)
        self.rtr = None
        if last:
            self._counters.messages[opcode] += 1

    def _check_rtr(self, run: Run, opcode: int, last: int) -> None:
        """No other FPDU may come before the RTR that was agreed (RFC 6581 section 5)."""
        assert self.rtr
        empty = not run.length
        if opcode == Opcode.READ_REQUEST and run.length == READ_REQUEST.size:
            empty = not ReadRequest.unpack(run.payload()).length
        if opcode != RTR_OPCODES[self.rtr] or not (empty and last):
            came = f"{'an empty' if empty else 'a non-empty'} {OPERATIONS[opcode].title}"
            detail = f"an empty {self.rtr.title()} was agreed as the RTR, but {came} came first"
            raise Violation(Cause.NO_MATCHING_RTR, detail)

    def _send(
        self, run: Run, opcode: int, operation: Operation, stag: int, offset: int, last: int
    ) -> None:
        queue = self.queues[SEND_QUEUE]
        receive = self.arriving = self.arriving or self._receives.take() or self._no_receive()
        if opcode >= Opcode.IMMEDIATE:
            self._immediate(receive, run, offset, last)
        else:
            sink = wqe_of(receive).sink
            queue.check_fit(sink, offset, run.length)
            if last and operation.invalidates:
                self._buffers.check_invalidation(stag).revoke()
                receive.invalidated = stag
            queue.place(sink, run, last)
        if last:
            if operation.solicits:
                receive.solicited = True
            self._finish(receive, None)

    def _immediate(self, receive: Receive, run: Run, offset: int, last: int) -> None:
        """It takes a receive, but not its buffer (RFC 7306 section 6.3)."""
        queue = self.queues[SEND_QUEUE]
        sink = queue.sink or Collector(IMMEDIATE_SIZE)
        missing = IMMEDIATE_SIZE - sink.length - run.length
        if sink is wqe_of(receive).sink or missing < 0 or (last and missing):
            detail = f"the peer's Immediate Data is not a message of {IMMEDIATE_SIZE} octets"
            raise Violation(Cause.STREAM_CATASTROPHIC, detail)
        assert isinstance(sink, Collector)
        queue.check_fit(sink, offset, run.length)
        queue.place(sink, run, last)
        if last:
            receive.immediate = sink.data()

    def _no_receive(self) -> Receive:
        if not self.draining:
            raise Violation(Cause.NO_BUFFER, "no receive was posted for the peer's Send")
        receive = Receive()
        wqe = wqe_of(receive)
        wqe.internal, wqe.sink = True, Sink(MAX_MESSAGE)
        return receive

    def _finish(self, receive: Receive, error: Error | None) -> None:
        self.arriving = None
        complete(receive, error)
        if not wqe_of(receive).internal:
            self._report(receive)

    def _read_response(self, run: Run, stag: int, offset: int, last: int) -> None:
        outstanding = self._send_queue.outstanding
        read = outstanding[0] if outstanding else None
        if not isinstance(read, Read):
            cause = Cause.INVALID_STAG if run.length else Cause.UNEXPECTED_OPCODE
            raise Violation(cause, "the peer sent a Read Response that nobody asked for")
        wqe = wqe_of(read)
        sink = wqe.sink
        if run.length and stag != wqe.sink_stag:
            detail = f"a Read Response names STag {stag:#010x}, not {wqe.sink_stag:#010x}"
            raise Violation(Cause.INVALID_STAG, detail)
        if run.length and offset != sink.length:
            detail = f"a Read Response has offset {offset:#x}, and {sink.length:#x} is due"
            raise Violation(Cause.TO_WRAP if offset + run.length >> 64 else Cause.BOUNDS, detail)
        total = sink.length + run.length
        if not read.length and _tolerances.SWOLLEN_EMPTY_READS:
            sink = wqe.sink = Sink(0, sink.length)
        elif total > read.length or (last and total < read.length):
            detail = f"a Read Response has {total} octets, and {read.length} were asked for"
            raise Violation(Cause.BOUNDS, detail)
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
            if len(body) != size:  # no code is assigned to this
                detail = f"the peer's {OPERATIONS[opcode].title} has {len(body)} octets, not {size}"
                raise Violation(Cause.STREAM_CATASTROPHIC, detail)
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
            if violation.cause.value[:2] == (0, 1):  # a protection error (figure 10)
                violation.rdma_header = body
            raise

    def _atomic_response(self, identifier: int, original: int) -> None:
        outstanding = self._send_queue.outstanding
        atomic = outstanding[0] if outstanding else None
        if not isinstance(atomic, Atomic):
            detail = "the peer sent an Atomic Response that nobody asked for"
            raise Violation(Cause.NO_BUFFER, detail)
        if identifier != wqe_of(atomic).msn:
            detail = f"an Atomic Response answers request {identifier}, which is not the oldest"
            raise Violation(Cause.STREAM_CATASTROPHIC, detail)
        atomic.original = original
        self._send_queue.finish(outstanding.pop(0))
