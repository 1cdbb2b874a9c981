"""The work queue element (WQE): what the protocol keeps about one work request."""

from iwarp.ddp._segmentation import Outbound
from iwarp.ddp._sinks import Sink
from iwarp.ddp._sources import EMPTY, Source
from iwarp.rdmap import _tolerances
from iwarp.rdmap._headers import (
    OPERATIONS,
    REQUEST_QUEUE,
    VERSION_BITS,
    AtomicRequest,
    Opcode,
    ReadRequest,
)

_NO_SINK = Sink(0)


class Wqe:
    """A field that the operation has no use for keeps its default."""

    source = EMPTY  # of a Send or Write, until all of it has been framed
    sink = _NO_SINK  # of a Read or a receive
    stag = offset = 0  # the peer's memory; for a Send, the STag to invalidate
    length = sink_stag = 0  # of a Read
    atomic: AtomicRequest | None = None
    internal = False  # the protocol's own work, which the application never sees
    begun = False
    msn = 0
    message: Outbound | None = None  # while it is being framed

    def __init__(self, opcode: int) -> None:
        self.opcode = opcode

    @property
    def queue(self) -> int | None:
        return OPERATIONS[self.opcode].queue

    @property
    def half_sent(self) -> bool:
        """Part of its payload has been framed, and the rest has not."""
        return self.message is not None and self.message.done > 0

    def begin(self, msn: int) -> None:
        control, queue = VERSION_BITS | self.opcode, self.queue
        self.begun, self.msn = True, msn
        if queue is None:
            self.message = Outbound.tagged(control, self.stag, self.offset, self.source)
        elif queue == REQUEST_QUEUE:
            self.message = Outbound.untagged(control, 0, queue, msn, Source(self._request()))
            self.message.uncut = _tolerances.UNCUT_REQUESTS
        else:
            self.message = Outbound.untagged(control, self.stag, queue, msn, self.source)

    def _request(self) -> bytes:
        if self.atomic:
            return self.atomic._replace(identifier=self.msn).pack()
        return ReadRequest(self.sink_stag, 0, self.length, self.stag, self.offset).pack()

    def framed(self) -> None:
        self.source, self.message = EMPTY, None

    def detach(self) -> None:
        """Gives the caller's buffers back now. It goes on from a copy, or a Read into nothing."""
        if self.opcode == Opcode.READ_REQUEST:
            self.sink.release()
            self.sink = Sink(self.length, self.sink.length)
        elif self.atomic:
            pass  # it holds no buffer of the caller's
        elif self.message:
            self.source = self.message.source = self.source.detached(self.message.done)
        elif not self.begun:
            self.source = self.source.detached(0)
