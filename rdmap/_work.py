"""Work requests: what an application asks of a connection, and how each turned out.

This is the one form that work has, whichever engine does it. The C engine reads these fields by
name, and Python's data path makes a `Wqe` of them.
"""

from collections.abc import Callable
from enum import StrEnum
from operator import attrgetter
from typing import Any

from iwarp._arguments import Buffer, Buffers, integer, octets, views_of
from iwarp._errors import Error
from iwarp.ddp._remote import MAX_STAG, RemoteBuffer
from iwarp.ddp._sinks import Collector, Scatter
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

_SEND_INV, _SEND_SE_INV = Opcode.SEND_INV, Opcode.SEND_SE_INV  # an enum's members are slow to fetch


class Op(StrEnum):
    """The kind of work that a completion reports."""

    SEND = "send"
    RECV = "recv"
    WRITE = "write"
    READ = "read"
    IMMEDIATE = "immediate"
    FETCH_ADD = "fetch_add"
    CMP_SWAP = "cmp_swap"


class Work:
    """Once `done`, its buffers are the caller's again, and `error` says if it was flushed."""

    op: Op
    opcode: int = Opcode.SEND
    buffers: Buffers | None = None  # views, until it is posted; None if it keeps what comes itself
    length = 0  # the payload's, in octets
    stag = offset = 0  # the peer's memory; for a Send, the STag to invalidate
    context: Any = None  # the poster's own
    done = False
    error: Error | None = None
    _wqe: Wqe | None = None

    def __setstate__(self, state: Any) -> None:
        fields, slots = state if isinstance(state, tuple) else (state, {})  # a subclass's slots
        if wqe := fields.get("_wqe"):  # version 1 of the pickles has these there alone
            self.opcode, self.stag, self.offset = Opcode(wqe.opcode), wqe.stag, wqe.offset
            if isinstance(self, Read):
                self.sink_stag = wqe.sink_stag
            elif isinstance(self, Atomic):
                self.request = wqe.atomic
            elif isinstance(self, Receive):
                self.limit = wqe.sink.capacity
        for name, value in {**fields, **slots}.items():
            setattr(self, name, value)


wqe_of: Callable[[Work], Wqe] = attrgetter("_wqe")


def prepare(work: Work) -> Wqe:
    """Gives the work its WQE, which takes its buffers over."""
    if work._wqe:
        return work._wqe
    wqe = Wqe(work.opcode)
    wqe.stag, wqe.offset = work.stag, work.offset
    if isinstance(work, Atomic):
        wqe.atomic = work.request
    elif isinstance(work, Read):
        wqe.length, wqe.sink_stag = work.length, work.sink_stag
        wqe.sink = Collector(work.length) if work.buffers is None else Scatter(work.buffers)
    elif isinstance(work, Receive):
        wqe.sink = Collector(work.limit) if work.buffers is None else Scatter(work.buffers)
    else:
        wqe.source = source_of(work.buffers)
    work._wqe, work.buffers = wqe, None
    return wqe


def complete(work: Work, error: Error | None) -> None:
    """Marks work as done, and lets go of its buffers."""
    if wqe := work._wqe:
        if isinstance(work, Receive):
            work.length = 0 if error else wqe.sink.length
        wqe.framed()
        wqe.sink.release()
    work.buffers, work.error, work.done = None, error, True


def _collected(wqe: Wqe | None) -> bytes:
    return wqe.sink.data() if wqe and isinstance(wqe.sink, Collector) else b""


def _not_remote(remote: object) -> TypeError:
    return TypeError(f"expected a RemoteBuffer, not {type(remote).__name__}")


def _too_long(length: int) -> ValueError:
    return ValueError(f"a message holds at most {MAX_MESSAGE} octets, not {length}")


class SendWork(Work):
    """Work for the send queue. A fenced one waits for all earlier Reads and atomics."""

    fence = False
    signalled = True  # whether an endpoint gives it a completion when it succeeds


class Send(SendWork):
    """A Send of `data`. `invalidate` is an STag of the peer's, or its `RemoteBuffer`."""

    op = Op.SEND

    def __init__(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
    ) -> None:
        if invalidate is not None:
            stag = invalidate.stag if isinstance(invalidate, RemoteBuffer) else invalidate
            self.stag = integer("invalidate", stag, 0, MAX_STAG)
            self.opcode = _SEND_SE_INV if solicited else _SEND_INV
        elif solicited:
            self.opcode = Opcode.SEND_SE
        self.buffers, self.length = (data, len(data)) if type(data) is bytes else views_of(data)
        if self.length > MAX_MESSAGE:
            raise _too_long(self.length)


class Immediate(Send):
    """Immediate Data: 8 octets that use up one of the peer's receives, but not its buffer."""

    op = Op.IMMEDIATE

    def __init__(self, data: Buffer, *, solicited: bool = False) -> None:
        super().__init__(bytes(octets(data)))
        if self.length != IMMEDIATE_SIZE:
            raise ValueError(f"Immediate Data is {IMMEDIATE_SIZE} octets, not {self.length}")
        self.opcode = Opcode.IMMEDIATE_SE if solicited else Opcode.IMMEDIATE


class Write(SendWork):
    """An RDMA Write, which puts `data` at the start of `remote`."""

    op, opcode = Op.WRITE, Opcode.WRITE

    def __init__(self, data: Buffers, remote: RemoteBuffer) -> None:
        if not isinstance(remote, RemoteBuffer):
            raise _not_remote(remote)
        self.stag, self.offset = remote.stag, remote.offset
        self.buffers, self.length = (data, len(data)) if type(data) is bytes else views_of(data)
        if self.length > MAX_MESSAGE:
            raise _too_long(self.length)
        if self.length > remote.length:
            raise ValueError(f"{self.length} octets do not fit a remote buffer of {remote.length}")


class ReadOrAtomic(SendWork):
    """Work that the peer answers, and that counts against ORD until then."""


class Read(ReadOrAtomic):
    """An RDMA Read of all of `remote`. The octets go to the start of `into`, or else to `data`."""

    op, opcode = Op.READ, Opcode.READ_REQUEST
    _data = b""

    def __init__(self, remote: RemoteBuffer, *, into: Buffers | None = None) -> None:
        if not isinstance(remote, RemoteBuffer):
            raise _not_remote(remote)
        self.stag, self.offset = remote.stag, remote.offset
        self.length = length = remote.length
        if length > MAX_MESSAGE:
            raise ValueError(f"a Read fetches at most {MAX_MESSAGE} octets, not {length}")
        if into is not None:
            self.buffers, room = views_of(into, writable=True)
            if room < length:
                raise ValueError(f"{length} octets do not fit a buffer of {room}")
        # It is in no protection domain, so it opens the sink to this response and nothing else.
        self.sink_stag = random_stag()

    @property
    def data(self) -> bytes:
        """The octets that were read, if there was no `into`."""
        return self._data or _collected(self._wqe)

    @data.setter
    def data(self, data: bytes) -> None:
        self._data = data


class Flush(Read):
    """An empty Read, whose answer shows that all before it has been placed (RFC 5040 5.5)."""

    fence = _tolerances.SWOLLEN_EMPTY_READS

    def __init__(self) -> None:
        super().__init__(NULL_REMOTE)


class Atomic(ReadOrAtomic):
    """An operation on the first 8 octets of `remote`. `original` is what they held."""

    opcode, length = Opcode.ATOMIC_REQUEST, 8
    original = 0

    def __init__(self, operation: int, remote: RemoteBuffer, *operands: int) -> None:
        if not isinstance(remote, RemoteBuffer):
            raise _not_remote(remote)
        if remote.length < 8:
            raise ValueError(f"an atomic operation needs 8 octets, not {remote.length}")
        if remote.offset % 8:
            raise ValueError(f"an atomic's offset must be a multiple of 8, not {remote.offset:#x}")
        self.stag, self.offset = remote.stag, remote.offset
        self.request = AtomicRequest(operation, 0, remote.stag, remote.offset, *operands)


def _word(name: str, value: int) -> int:
    return integer(name, value, -(1 << 63), ALL_ONES) & ALL_ONES


class FetchAdd(Atomic):
    """Adds `value`. No carry leaves a bit that is set in `mask` (RFC 7306 section 5.1.1)."""

    op = Op.FETCH_ADD

    def __init__(self, remote: RemoteBuffer, value: int, *, mask: int = 0) -> None:
        super().__init__(FETCH_ADD, remote, _word("value", value), _word("mask", mask))


class CmpSwap(Atomic):
    """Swaps in `swap` if the target equals `compare`, each under its mask (section 5.1.2)."""

    op = Op.CMP_SWAP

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

    op = Op.RECV
    limit = MAX_MESSAGE
    solicited = False
    invalidated: int | None = None  # the STag that the Send invalidated
    immediate: bytes | None = None

    def __init__(self, *, into: Buffers | None = None, limit: int = MAX_MESSAGE) -> None:
        self.buffers, self.limit = (None, limit) if into is None else views_of(into, writable=True)

    @property
    def data(self) -> bytes:
        """The Send's payload, if there was no `into`."""
        return _collected(self._wqe)
