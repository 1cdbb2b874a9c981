"""A work request from a send queue's ring, and how each kind is put to the endpoint."""

import sys
from typing import Any

from iwarp._device.abi import rxe
from iwarp._device.abi.verbs import SendFlag, Status, Wc, Wr
from iwarp._device.identity import MAX_MESSAGE
from iwarp._device.verbs.domain import Domain, Sge
from iwarp._device.verbs.immediate import WITH_NEXT_SEND, to_wire
from iwarp._device.verbs.receive_queue import read_sges
from iwarp._device.verbs.ring import Ring
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.verbs.posting import Batch
from iwarp.ddp import RemoteBuffer

# For each opcode, its name and that of its completion
KINDS = {
    Wr.RDMA_WRITE: ("Write", Wc.RDMA_WRITE),
    Wr.RDMA_WRITE_WITH_IMM: ("Write", Wc.RDMA_WRITE),
    Wr.SEND: ("Send", Wc.SEND),
    Wr.SEND_WITH_IMM: ("Send", Wc.SEND),
    Wr.SEND_WITH_INV: ("Send", Wc.SEND),
    Wr.RDMA_READ: ("Read", Wc.RDMA_READ),
    Wr.ATOMIC_CMP_AND_SWP: ("CmpSwap", Wc.COMP_SWAP),
    Wr.ATOMIC_FETCH_AND_ADD: ("FetchAdd", Wc.FETCH_ADD),
    Wr.LOCAL_INV: ("local invalidation", Wc.LOCAL_INV),
    Wr.BIND_MW: ("bind", Wc.BIND_MW),
}
UNKNOWN = "work request", Wc.SEND
WRITES = {Wr.RDMA_WRITE, Wr.RDMA_WRITE_WITH_IMM}
ATOMICS = {Wr.ATOMIC_CMP_AND_SWP, Wr.ATOMIC_FETCH_AND_ADD}
ANSWERED = {Wr.RDMA_READ, *ATOMICS}
LOCAL = {Wr.LOCAL_INV, Wr.BIND_MW}
# How many messages each puts on DDP's queue of Sends
SENDS = {Wr.SEND: 1, Wr.SEND_WITH_INV: 1, Wr.RDMA_WRITE_WITH_IMM: 1, Wr.SEND_WITH_IMM: 2}

_unpack = rxe.SEND_WQE.struct.unpack_from


class Refused(Exception):
    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status


class Wqe:
    """It is copied out of the ring once, since the program could change it afterwards."""

    inline: bytes | None = None
    operands: Any = None  # of an atomic or a bind
    sink: memoryview | None = None  # for a Read's data
    last_msn = 0  # the latest on the queue of Sends, once this has been posted

    def __init__(self, ring: Ring, ahead: int, max_sge: int) -> None:
        at = ring.offset(ahead)
        (
            self.wr_id,
            self.opcode,
            self.flags,
            self.imm_data,
            self.address,
            self.rkey,
            length,
            count,
        ) = _unpack(ring.memory, at)
        data, self.sges = at + rxe.SEND_WQE.size, list[Sge]()
        if self.opcode == Wr.BIND_MW:
            self.operands = rxe.BIND_WQE.unpack(ring.memory, at)
        elif self.opcode in ATOMICS:
            self.operands = rxe.ATOMIC_WQE.unpack(ring.memory, at)
            self.rkey = self.operands.rkey
        if self.flags & SendFlag.INLINE and self.opcode not in ANSWERED:
            self.inline = ring.memory[data : data + min(length, max_sge * rxe.SGE.size)]
            self.length = len(self.inline)
        else:
            self.sges = read_sges(ring, data, min(count, max_sge))
            self.length = sum([sge[1] for sge in self.sges])

    def payload(self, domain: Domain, *, can_ask: bool) -> bytes | bytearray:
        """Makes every check, so that `post` cannot fail. May raise `Refused` or `LocalFault`."""
        if self.opcode not in KINDS:
            raise Refused(Status.LOC_QP_OP_ERR, f"the device has no opcode {self.opcode}")
        if self.length > MAX_MESSAGE:
            raise Refused(Status.LOC_LEN_ERR, f"it is longer than {MAX_MESSAGE} octets")
        if self.address + self.length > 1 << 64 and self.opcode in WRITES | ANSWERED:
            raise Refused(Status.REM_ACCESS_ERR, "its remote address wraps past 64 bits")
        if self.opcode not in ANSWERED:
            return domain.gather(self.sges) if self.inline is None else self.inline
        if not can_ask:
            raise Refused(Status.LOC_QP_OP_ERR, "the connection's initiator depth is 0")
        if self.opcode in ATOMICS and self.length != 8:
            raise Refused(Status.LOC_LEN_ERR, f"its buffer has {self.length} octets, and not 8")
        if self.opcode in ATOMICS and self.address % 8:
            raise Refused(Status.REM_INV_REQ_ERR, "its remote address is not a multiple of 8")
        domain.check_writable(self.sges)
        return b""

    def post(self, batch: Batch, data: bytes | bytearray, id: object, signalled: bool) -> None:
        opcode, solicited = self.opcode, bool(self.flags & SendFlag.SOLICITED)
        if opcode in SENDS and opcode not in WRITES:
            if opcode == Wr.SEND_WITH_IMM:
                batch.post_immediate(to_wire(WITH_NEXT_SEND, self.imm_data), id=id, signalled=False)
            stag = self.imm_data if opcode == Wr.SEND_WITH_INV else None
            batch.post_send(data, solicited=solicited, invalidate=stag, id=id, signalled=signalled)
            return
        remote = RemoteBuffer(self.rkey, self.address, self.length)
        if opcode == Wr.RDMA_WRITE:
            batch.post_write(data, remote, id=id, signalled=signalled)
        elif opcode == Wr.RDMA_WRITE_WITH_IMM:
            batch.post_write(data, remote, id=id, signalled=False)
            immediate = to_wire(self.length, self.imm_data)
            batch.post_immediate(immediate, solicited=solicited, id=id, signalled=signalled)
        elif opcode == Wr.RDMA_READ:
            self.sink = memoryview(bytearray(self.length))
            batch.post_read(remote, self.sink, id=id)
        elif opcode == Wr.ATOMIC_FETCH_AND_ADD:
            batch.post_fetch_add(remote, self.operands.compare_add, id=id)
        else:
            batch.post_cmp_swap(remote, self.operands.compare_add, self.operands.swap, id=id)

    def place_answer(self, domain: Domain, done: Completion) -> None:
        if self.sink is None:
            assert done.original is not None
            self.sink = memoryview(done.original.to_bytes(8, sys.byteorder))
        domain.scatter(self.sges, self.sink)
