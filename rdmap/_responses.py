"""The peer's Reads and atomics: checked as they arrive, and answered in that order."""

from iwarp._causes import Violation
from iwarp._checks import Check
from iwarp.ddp._memory import StagEntry
from iwarp.ddp._segmentation import Outbound
from iwarp.ddp._sources import EMPTY, RegionSource, Source
from iwarp.ddp._tagged import ATOMIC, READ, TaggedBuffers, modify
from iwarp.ddp._untagged import Msn
from iwarp.rdmap import _tolerances
from iwarp.rdmap._headers import (
    ATOMIC_RESPONSE,
    CMP_SWAP,
    FETCH_ADD,
    RESPONSE_QUEUE,
    VERSION_BITS,
    AtomicRequest,
    Opcode,
    ReadRequest,
)


class Response:
    """One that is owed. It remembers its request's last segment, which a Terminate may quote."""

    __slots__ = ("entry", "quoted", "request")

    def __init__(
        self,
        request: ReadRequest | AtomicRequest,
        entry: StagEntry | None,
        header: bytes,
        size: int,
    ) -> None:
        self.request = request
        self.entry = entry  # None for an empty Read
        self.quoted = header, len(header) + size

    def blame(self, violation: Violation, done: int) -> None:
        violation.ddp_header, violation.segment_length = self.quoted
        if isinstance(self.request, ReadRequest):
            violation.rdma_header = self.request.after(done).pack()


class ResponseQueue:
    """The inbound Read Request queue, IRD deep (RFC 5040 section 6.1)."""

    __slots__ = ("_buffers", "_empty", "_ird", "_msn", "accepting", "limit", "owed")

    def __init__(self, buffers: TaggedBuffers, ird: int) -> None:
        self._buffers = buffers
        self._ird, self.limit = ird, _tolerances.inbound_read_limit(ird)
        self._empty = 0  # how many of those owed are empty Reads
        self._msn = Msn()  # of Atomic Responses
        self.owed: list[Response] = []
        self.accepting = True

    def add_read(self, request: ReadRequest, header: bytes, size: int) -> None:
        self._check_depth(empty=not request.length)
        entry = None
        if request.length:  # an empty Read's source is not to be checked (section 5.2.1)
            source = request.source_stag, request.source_offset, request.length
            entry = self._buffers.check(READ, *source)
        self.add(Response(request, entry, header, size))

    def add_atomic(self, request: AtomicRequest, header: bytes, size: int) -> None:
        self._check_depth(empty=False)
        if request.operation not in (FETCH_ADD, CMP_SWAP):
            raise Check.ATOMIC_OPERATION.failed(request.operation)
        entry = self._buffers.check(ATOMIC, request.stag, request.offset, 8)
        if request.offset % 8:  # RFC 7306 section 8.2
            raise Check.ATOMIC_ALIGNMENT.failed(request.offset)
        self.add(Response(request, entry, header, size))

    def _check_depth(self, *, empty: bool) -> None:
        free = min(self._empty + empty, _tolerances.FREE_EMPTY_READS)
        if len(self.owed) - free >= self.limit:
            raise Check.IRD.failed(due=self._ird)

    def add(self, response: Response) -> None:
        if self.accepting:
            self.owed.append(response)
            self._empty += response.entry is None

    def begin(self) -> tuple[Opcode, Outbound]:
        """The oldest response. An atomic is done only now, after the Reads before it."""
        request, entry = self.owed[0].request, self.owed[0].entry
        if isinstance(request, ReadRequest):
            source = RegionSource(entry, request.source_offset, request.length) if entry else EMPTY
            control = VERSION_BITS | Opcode.READ_RESPONSE
            message = Outbound.tagged(control, request.sink_stag, request.sink_offset, source)
            return Opcode.READ_RESPONSE, message
        assert entry
        original = modify(entry, request.offset, request.apply)
        source = Source(ATOMIC_RESPONSE.pack(request.identifier, original))
        control = VERSION_BITS | Opcode.ATOMIC_RESPONSE
        message = Outbound.untagged(control, 0, RESPONSE_QUEUE, self._msn.take(), source)
        return Opcode.ATOMIC_RESPONSE, message

    def finish(self) -> None:
        self._empty -= self.owed.pop(0).entry is None

    def clear(self) -> None:
        self.owed.clear()
        self._empty, self.accepting = 0, False
