"""Work requests: what an application asks of a connection, and how each turned out."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from iwarp._arguments import Buffer, Buffers, integer, octets
from iwarp._errors import Error
from iwarp.ddp._remote import MAX_STAG, RemoteBuffer
from iwarp.ddp._sinks import Collector, Scatter, Sink
from iwarp.ddp._sources import MAX_MESSAGE, source_of
from iwarp.ddp._stags import random_stag
from iwarp.rdmap import _tolerances
from iwarp.rdmap._headers import (
    ALL_ONES,
    CMP_SWAP,
    FETCH_ADD,
    IMMEDIATE_SIZE,
    AtomicRequest,
    Opcode,
)
from iwarp.rdmap._wqe import Wqe

# An empty message's STag is not checked, except that Chelsio adapters refuse STag 0.
NULL_REMOTE = RemoteBuffer(1, 0, 0)

# Plain numbers are quicker to fetch and to compute with than an enum's members.
SEND, SEND_SE, WRITE, READ = map(
    int, [Opcode.SEND, Opcode.SEND_SE, Opcode.WRITE, Opcode.READ_REQUEST]
)


class Work:
    """Once `done`, its buffers are the caller's again, and `error` says if it was flushed."""

    done = False
    error: Error | None = None
    length = 0  # the payload's, in octets
    context: Any = None  # the poster's own
    _wqe: Wqe


wqe_of: Callable[[Work], Wqe] = attrgetter("_wqe")


def complete(work: Work, error: Error | None) -> None:
    """Marks work as done, and lets go of its buffers."""
    wqe = work._wqe
    if isinstance(work, Receive):
        work.length = 0 if error else wqe.sink.length
    wqe.framed()
    wqe.sink.release()
    work.error, work.done = error, True


def _collected(sink: Sink) -> bytes:
    return sink.data() if isinstance(sink, Collector) else b""


def _aimed_at(remote: RemoteBuffer, opcode: int) -> Wqe:
    if not isinstance(remote, RemoteBuffer):
        raise TypeError(f"expected a RemoteBuffer, not {type(remote).__name__}")
    wqe = Wqe(opcode)
    wqe.stag, wqe.offset = remote.stag, remote.offset
    return wqe


class SendWork(Work):
    """Work for the send queue. A fenced one waits for all earlier Reads and atomics."""

    fence = False


class Send(SendWork):
    """A Send of `data`. `invalidate` is an STag of the peer's, or its `RemoteBuffer`."""

    def __init__(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
    ) -> None:
        self._wqe = wqe = Wqe(SEND_SE if solicited else SEND)
        if invalidate is not None:
            stag = invalidate.stag if isinstance(invalidate, RemoteBuffer) else invalidate
            wqe.stag = integer("invalidate", stag, 0, MAX_STAG)
            wqe.opcode = Opcode.SEND_SE_INV if solicited else Opcode.SEND_INV
        wqe.source = source_of(data)
        self.length = wqe.source.length


class Immediate(Send):
    """Immediate Data: 8 octets that use up one of the peer's receives, but not its buffer."""

    def __init__(self, data: Buffer, *, solicited: bool = False) -> None:
        super().__init__(bytes(octets(data)))
        if self.length != IMMEDIATE_SIZE:
            raise ValueError(f"Immediate Data is {IMMEDIATE_SIZE} octets, not {self.length}")
        self._wqe.opcode = Opcode.IMMEDIATE_SE if solicited else Opcode.IMMEDIATE


class Write(SendWork):
    """An RDMA Write, which puts `data` at the start of `remote`."""

    def __init__(self, data: Buffers, remote: RemoteBuffer) -> None:
        self._wqe = wqe = _aimed_at(remote, WRITE)
        wqe.source = source_of(data)
        self.length = wqe.source.length
        if self.length > remote.length:
            raise ValueError(f"{self.length} octets do not fit a remote buffer of {remote.length}")


class ReadOrAtomic(SendWork):
    """Work that the peer answers, and that counts against ORD until then."""


class Read(ReadOrAtomic):
    """An RDMA Read of all of `remote`. The octets go to the start of `into`, or else to `data`."""

    def __init__(self, remote: RemoteBuffer, *, into: Buffers | None = None) -> None:
        self._wqe = wqe = _aimed_at(remote, READ)
        self.length = wqe.length = remote.length
        if self.length > MAX_MESSAGE:
            raise ValueError(f"a Read fetches at most {MAX_MESSAGE} octets, not {self.length}")
        wqe.sink = Collector(self.length) if into is None else Scatter(into)
        if wqe.sink.capacity < self.length:
            raise ValueError(f"{self.length} octets do not fit a buffer of {wqe.sink.capacity}")
        # It is in no protection domain, so it opens the sink to this response and nothing else.
        wqe.sink_stag = random_stag()

    @property
    def data(self) -> bytes:
        """The octets that were read, if there was no `into`."""
        return _collected(self._wqe.sink)


class Flush(Read):
    """An empty Read, whose answer shows that all before it has been placed (RFC 5040 5.5)."""

    fence = _tolerances.SWOLLEN_EMPTY_READS

    def __init__(self) -> None:
        super().__init__(NULL_REMOTE)


class Atomic(ReadOrAtomic):
    """An operation on the first 8 octets of `remote`. `original` is what they held."""

    length = 8
    original = 0

    def __init__(self, operation: int, remote: RemoteBuffer, *operands: int) -> None:
        self._wqe = wqe = _aimed_at(remote, Opcode.ATOMIC_REQUEST)
        if remote.length < 8:
            raise ValueError(f"an atomic operation needs 8 octets, not {remote.length}")
        if remote.offset % 8:
            raise ValueError(f"an atomic's offset must be a multiple of 8, not {remote.offset:#x}")
        wqe.atomic = AtomicRequest(operation, 0, remote.stag, remote.offset, *operands)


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
    """Room for one Send or one Immediate Data. The payload goes to `into`, or else to `data`."""

    solicited = False
    invalidated: int | None = None  # the STag that the Send invalidated
    immediate: bytes | None = None

    def __init__(self, *, into: Buffers | None = None, limit: int = MAX_MESSAGE) -> None:
        self._wqe = wqe = Wqe(SEND)
        wqe.sink = Collector(limit) if into is None else Scatter(into)

    @property
    def data(self) -> bytes:
        """The Send's payload, if there was no `into`."""
        return _collected(self._wqe.sink)
