"""Work requests: what an application asks of a connection, and how each turned out."""

from typing import Any

from iwarp._arguments import Buffer, Buffers, integer, octets
from iwarp._errors import Error
from iwarp.ddp._headers import TAGGED, UNTAGGED, WHOLE_TAGGED, WHOLE_UNTAGGED
from iwarp.ddp._remote import MAX_STAG, RemoteBuffer
from iwarp.ddp._segmentation import Outbound
from iwarp.ddp._sinks import Collector, Scatter, Sink
from iwarp.ddp._sources import EMPTY, MAX_MESSAGE, Source, source_of
from iwarp.ddp._stags import random_stag
from iwarp.rdmap import _tolerances
from iwarp.rdmap._headers import (
    ALL_ONES,
    CMP_SWAP,
    FETCH_ADD,
    IMMEDIATE_SIZE,
    REQUEST_QUEUE,
    SEND_QUEUE,
    VERSION_BITS,
    AtomicRequest,
    Opcode,
    ReadRequest,
)

# An empty message's STag is not checked, except that Chelsio adapters refuse STag 0.
NOWHERE = RemoteBuffer(1, 0, 0)


class Work:
    """Once `done`, its buffers are the caller's again, and `error` says if it was flushed."""

    done = False
    error: Error | None = None
    length = 0  # the payload's, in octets
    context: Any = None  # the poster's own
    _hidden = False  # the protocol's own, which the application never sees

    def _finish(self, error: Error | None) -> None:
        self.done, self.error = True, error


class SendWork(Work):
    """Work for the send queue. A fenced one waits for all earlier Reads and atomics."""

    fence = False
    _opcode: int
    _queue: int | None = None
    _source = EMPTY
    _message: Outbound | None = None  # while it is being framed
    _begun = False

    def _outbound(self, msn: int) -> Outbound:
        raise NotImplementedError

    def _whole_header(self, msn: int) -> bytes:
        """Its DDP header, if it goes as one segment. A Request always takes an `_outbound`."""
        raise NotImplementedError

    @property
    def _half_sent(self) -> bool:
        """Part of its payload has been framed, and the rest has not."""
        return self._message is not None and self._message.done > 0

    def _detach(self) -> None:
        """Gives the caller's buffers back now. It goes on from a copy, or a Read into nothing."""
        if self._message:
            self._source = self._message.source = self._source.detached(self._message.done)
        elif not self._begun:
            self._source = self._source.detached(0)

    def _finish(self, error: Error | None) -> None:
        self.done, self.error, self._source, self._message = True, error, EMPTY, None


class Send(SendWork):
    """One of the four Sends. `invalidate` is an STag of the peer's, or its RemoteBuffer."""

    _queue = SEND_QUEUE
    _opcode: int = Opcode.SEND.value  # a plain int is quicker to compute with
    _invalidate = 0

    def __init__(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
    ) -> None:
        if invalidate is not None:
            stag = invalidate.stag if isinstance(invalidate, RemoteBuffer) else invalidate
            self._invalidate = integer("invalidate", stag, 0, MAX_STAG)
            self._opcode = Opcode.SEND_SE_INV if solicited else Opcode.SEND_INV
        elif solicited:
            self._opcode = Opcode.SEND_SE
        self._source = source_of(data)
        self.length = self._source.length

    def _outbound(self, msn: int) -> Outbound:
        control = VERSION_BITS | self._opcode
        return Outbound.untagged(control, self._invalidate, SEND_QUEUE, msn, self._source)

    def _whole_header(self, msn: int) -> bytes:
        control = VERSION_BITS | self._opcode
        return UNTAGGED.pack(WHOLE_UNTAGGED, control, self._invalidate, SEND_QUEUE, msn, 0)


class Immediate(Send):
    """Eight octets that use up one of the peer's receives, but not its buffer."""

    def __init__(self, data: Buffer, *, solicited: bool = False) -> None:
        super().__init__(bytes(octets(data)))
        if self.length != IMMEDIATE_SIZE:
            raise ValueError(f"Immediate Data is {IMMEDIATE_SIZE} octets, not {self.length}")
        self._opcode = Opcode.IMMEDIATE_SE if solicited else Opcode.IMMEDIATE


def _checked(remote: RemoteBuffer) -> RemoteBuffer:
    if not isinstance(remote, RemoteBuffer):
        raise TypeError(f"expected a RemoteBuffer, not {type(remote).__name__}")
    return remote


class Write(SendWork):
    """Puts `data` at the start of `remote`."""

    _opcode = Opcode.WRITE.value

    def __init__(self, data: Buffers, remote: RemoteBuffer) -> None:
        self._remote = _checked(remote)
        self._source = source_of(data)
        self.length = self._source.length
        if self.length > remote.length:
            raise ValueError(f"{self.length} octets do not fit a remote buffer of {remote.length}")

    def _outbound(self, msn: int) -> Outbound:
        remote = self._remote
        return Outbound.tagged(VERSION_BITS, remote.stag, remote.offset, self._source)

    def _whole_header(self, msn: int) -> bytes:
        return TAGGED.pack(WHOLE_TAGGED, VERSION_BITS, self._remote.stag, self._remote.offset)


class Request(SendWork):
    """Work that the peer answers, and that counts against ORD until then."""

    _queue = REQUEST_QUEUE

    def _pack(self, msn: int) -> bytes:
        raise NotImplementedError

    def _detach(self) -> None:
        pass  # its message is made of no buffer of the caller's

    def _outbound(self, msn: int) -> Outbound:
        control = VERSION_BITS | self._opcode
        message = Outbound.untagged(control, 0, REQUEST_QUEUE, msn, Source(self._pack(msn)))
        message.uncut = _tolerances.UNCUT_REQUESTS
        return message


class Read(Request):
    """Fetches all of `remote`, to the start of `into` or else to `data`."""

    _opcode = Opcode.READ_REQUEST

    def __init__(self, remote: RemoteBuffer, *, into: Buffers | None = None) -> None:
        self._remote = _checked(remote)
        self.length = remote.length
        if self.length > MAX_MESSAGE:
            raise ValueError(f"a Read fetches at most {MAX_MESSAGE} octets, not {self.length}")
        self._sink: Sink = Collector(self.length) if into is None else Scatter(into)
        if self._sink.capacity < self.length:
            raise ValueError(f"{self.length} octets do not fit a buffer of {self._sink.capacity}")
        # It is in no protection domain, so it opens the sink to this response and nothing else.
        self._sink_stag = random_stag()

    @property
    def data(self) -> bytes:
        return self._sink.data() if isinstance(self._sink, Collector) else b""

    def _detach(self) -> None:
        self._sink.release()
        self._sink = Sink(self.length, self._sink.length)

    def _pack(self, msn: int) -> bytes:
        remote = self._remote
        return ReadRequest(self._sink_stag, 0, self.length, remote.stag, remote.offset).pack()

    def _finish(self, error: Error | None) -> None:
        super()._finish(error)
        self._sink.release()


class Flush(Read):
    """An empty Read, whose answer shows that all before it has been placed (RFC 5040 5.5)."""

    fence = _tolerances.SWOLLEN_EMPTY_READS

    def __init__(self) -> None:
        super().__init__(NOWHERE)


class Atomic(Request):
    """An operation on the first 8 octets of `remote`. `original` is what they held."""

    _opcode = Opcode.ATOMIC_REQUEST
    length = 8
    original = 0

    def __init__(self, operation: int, remote: RemoteBuffer, *operands: int) -> None:
        if _checked(remote).length < 8:
            raise ValueError(f"an atomic operation needs 8 octets, not {remote.length}")
        if remote.offset % 8:
            raise ValueError(f"an atomic's offset must be a multiple of 8, not {remote.offset:#x}")
        self._request = AtomicRequest(operation, 0, remote.stag, remote.offset, *operands)

    def _pack(self, msn: int) -> bytes:
        self._request = self._request._replace(identifier=msn)
        return self._request.pack()


def _word(name: str, value: int) -> int:
    return integer(name, value, -(1 << 63), ALL_ONES) & ALL_ONES


class FetchAdd(Atomic):
    """Adds `value`. No carry leaves a bit that is set in `mask` (RFC 7306 section 5.1.1)."""

    def __init__(self, remote: RemoteBuffer, value: int, *, mask: int = 0) -> None:
        super().__init__(FETCH_ADD, remote, _word("value", value), _word("mask", mask))


class CmpSwap(Atomic):
    """Swaps in `swap` if the target equals `compare`, each under its mask (section 5.1.2)."""

    def __init__(
        self,
        remote: RemoteBuffer,
        compare: int,
        swap: int,
        *,
        compare_mask: int = ALL_ONES,
        swap_mask: int = ALL_ONES,
    ) -> None:
        swapping = _word("swap", swap), _word("swap_mask", swap_mask)
        comparing = _word("compare", compare), _word("compare_mask", compare_mask)
        super().__init__(CMP_SWAP, remote, *swapping, *comparing)


class Receive(Work):
    """Takes one Send, or one Immediate Data: to `into`, or else to `data`."""

    solicited = False
    invalidated: int | None = None  # the STag that the Send invalidated
    immediate: bytes | None = None

    def __init__(self, *, into: Buffers | None = None, limit: int = MAX_MESSAGE) -> None:
        self._sink: Sink = Collector(limit) if into is None else Scatter(into)

    @property
    def data(self) -> bytes:
        return self._sink.data() if isinstance(self._sink, Collector) else b""

    def _finish(self, error: Error | None) -> None:
        self.length = 0 if error else self._sink.length
        self.done, self.error = True, error
        self._sink.release()
