"""RDMAP's opcodes and its own headers (RFC 5040 section 4, RFC 7306 sections 4 and 5)."""

import struct
from enum import IntEnum
from typing import NamedTuple, Self

from iwarp._causes import Cause, Violation
from iwarp.mpa._startup import Rtr

VERSION_BITS = 0x40  # version 1, in the RDMAP Control field
SEND_QUEUE, REQUEST_QUEUE, TERMINATE_QUEUE, RESPONSE_QUEUE = range(4)
QUEUE_TITLES = "Send", "Read or Atomic Request", "Terminate", "Atomic Response"
IMMEDIATE_SIZE = 8
ALL_ONES = (1 << 64) - 1


class Opcode(IntEnum):
    WRITE = 0
    READ_REQUEST = 1
    READ_RESPONSE = 2
    SEND = 3
    SEND_INV = 4
    SEND_SE = 5
    SEND_SE_INV = 6
    TERMINATE = 7
    IMMEDIATE = 8
    IMMEDIATE_SE = 9
    ATOMIC_REQUEST = 10
    ATOMIC_RESPONSE = 11


class Operation(NamedTuple):
    title: str
    queue: int | None  # None for a tagged message
    solicits: bool = False
    invalidates: bool = False


OPERATIONS: dict[int, Operation] = {
    Opcode.WRITE: Operation("Write", None),
    Opcode.READ_REQUEST: Operation("Read Request", REQUEST_QUEUE),
    Opcode.READ_RESPONSE: Operation("Read Response", None),
    Opcode.SEND: Operation("Send", SEND_QUEUE),
    Opcode.SEND_INV: Operation("Send with Invalidate", SEND_QUEUE, invalidates=True),
    Opcode.SEND_SE: Operation("Send with SE", SEND_QUEUE, solicits=True),
    Opcode.SEND_SE_INV: Operation("Send with SE and Invalidate", SEND_QUEUE, True, True),
    Opcode.TERMINATE: Operation("Terminate", TERMINATE_QUEUE),
    Opcode.IMMEDIATE: Operation("Immediate Data", SEND_QUEUE),
    Opcode.IMMEDIATE_SE: Operation("Immediate Data with SE", SEND_QUEUE, solicits=True),
    Opcode.ATOMIC_REQUEST: Operation("Atomic Request", REQUEST_QUEUE),
    Opcode.ATOMIC_RESPONSE: Operation("Atomic Response", RESPONSE_QUEUE),
}

READ_REQUEST = struct.Struct(">IQIIQ")
ATOMIC_REQUEST = struct.Struct(">IIIQQQQQ")
ATOMIC_RESPONSE = struct.Struct(">IQ")  # the request's identifier, and the original value
FETCH_ADD, CMP_SWAP = 0, 2
RTR_OPCODES = {Rtr.SEND: Opcode.SEND, Rtr.WRITE: Opcode.WRITE, Rtr.READ: Opcode.READ_REQUEST}
FIXED_SIZES: dict[int, int] = {
    Opcode.READ_REQUEST: READ_REQUEST.size,
    Opcode.ATOMIC_REQUEST: ATOMIC_REQUEST.size,
    Opcode.ATOMIC_RESPONSE: ATOMIC_RESPONSE.size,
}


def check_operation(control: int, queue: int | None) -> Operation:
    """Takes the RDMAP Control field, and the queue of an untagged segment."""
    operation = OPERATIONS.get(control & 0xF)
    if operation and operation.queue == queue and control & 0xC0 == VERSION_BITS:
        return operation
    if queue is not None and queue > RESPONSE_QUEUE:
        raise Violation(Cause.INVALID_QN, f"the peer sent to queue {queue}, which is not there")
    if control & 0xC0 != VERSION_BITS:
        raise Violation(Cause.RDMAP_VERSION, f"a segment has RDMAP version {control >> 6}")
    if operation is None:
        detail = f"the peer sent opcode {control & 0xF}, which is reserved"
        raise Violation(Cause.UNEXPECTED_OPCODE, detail)
    if queue is None or operation.queue is None:
        detail = f"the peer's {operation.title} is {'tagged' if queue is None else 'untagged'}"
        raise Violation(Cause.UNEXPECTED_OPCODE, detail)
    detail = f"the peer's {operation.title} is on queue {queue}, not {operation.queue}"
    raise Violation(Cause.INVALID_QN, detail)


def check_rtr(rtr: Opcode, opcode: int, last: bool, length: int, payload: bytes) -> None:
    """No other FPDU may come before the RTR that was agreed (RFC 6581 section 5)."""
    empty = not length
    if opcode == Opcode.READ_REQUEST and length == READ_REQUEST.size:
        empty = not ReadRequest.unpack(payload).length
    if opcode != rtr or not (empty and last):
        agreed = OPERATIONS[rtr].title.removesuffix(" Request")
        came = f"{'an empty' if empty else 'a non-empty'} {OPERATIONS[opcode].title}"
        detail = f"an empty {agreed} was agreed as the RTR, but {came} came first"
        raise Violation(Cause.NO_MATCHING_RTR, detail)


class ReadRequest(NamedTuple):
    sink_stag: int
    sink_offset: int
    length: int
    source_stag: int
    source_offset: int

    def pack(self) -> bytes:
        return READ_REQUEST.pack(*self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls._make(READ_REQUEST.unpack(data))

    def after(self, done: int) -> Self:
        """What is left of it, as a Terminate quotes a Read under way (RFC 5040 section 4.8)."""
        return self._replace(
            sink_offset=self.sink_offset + done & ALL_ONES,
            length=self.length - done,
            source_offset=self.source_offset + done,
        )


class AtomicRequest(NamedTuple):
    operation: int
    identifier: int
    stag: int
    offset: int
    data: int  # to add, or to swap in
    mask: int
    compare: int = 0
    compare_mask: int = ALL_ONES

    def pack(self) -> bytes:
        return ATOMIC_REQUEST.pack(*self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        operation, *rest = ATOMIC_REQUEST.unpack(data)
        return cls(operation & 0xF, *rest)

    def apply(self, original: int) -> int:
        """The value that the target holds afterwards (RFC 7306 section 5.1)."""
        if self.operation == FETCH_ADD:
            # The mask marks each field's top bit. Add without those, so that no carry leaves a
            # field, then add them in with no carry out.
            low = (original & ~self.mask) + (self.data & ~self.mask)
            return (low ^ (original ^ self.data) & self.mask) & ALL_ONES
        if (original ^ self.compare) & self.compare_mask:
            return original
        return original & ~self.mask | self.data & self.mask
