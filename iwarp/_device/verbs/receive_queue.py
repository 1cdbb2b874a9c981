"""The receives that the program posts. It rings no doorbell, so we look when one is needed."""

from typing import NamedTuple

from iwarp._device.abi import rxe
from iwarp._device.abi.verbs import AsyncEvent
from iwarp._device.files import require
from iwarp._device.identity import MAX_SGE, MAX_WR
from iwarp._device.verbs.context import Resource
from iwarp._device.verbs.domain import Domain, Sge
from iwarp._device.verbs.ring import Ring


class Receive(NamedTuple):
    wr_id: int
    sges: list[Sge]


def read_sges(ring: Ring, at: int, count: int) -> list[Sge]:
    return list(rxe.SGE.struct.iter_unpack(ring.memory[at : at + count * rxe.SGE.size]))


class ReceiveQueue:
    def __init__(self, domain: Domain, max_wr: int, max_sge: int) -> None:
        require(max_wr <= MAX_WR and max_sge <= MAX_SGE)
        self.domain, self.max_sge = domain, max(max_sge, 1)
        self.ring = self._new_ring(max_wr)

    def _new_ring(self, max_wr: int) -> Ring:
        return Ring(max_wr, rxe.RECV_WQE.size + self.max_sge * rxe.SGE.size)

    def peek(self) -> Receive | None:
        if not (ring := self.ring).count():
            return None
        wr_id, count = rxe.RECV_WQE.struct.unpack_from(ring.memory, at := ring.offset())
        return Receive(wr_id, read_sges(ring, at + rxe.RECV_WQE.size, min(count, self.max_sge)))

    def resize(self, max_wr: int) -> None:
        require(max(count := self.ring.count(), 1) <= max_wr <= MAX_WR)
        old, self.ring = self.ring, self._new_ring(max_wr)
        self.ring.fill(old.entries(0, count), as_consumer=True)
        old.close()


class SharedReceiveQueue(Resource):
    def __init__(self, domain: Domain, user_handle: int, max_wr: int, max_sge: int) -> None:
        require(max_wr)
        self.queue = ReceiveQueue(domain, max_wr, max_sge)
        super().__init__(domain.context, domain)
        self.user_handle, self.limit = user_handle, 0

    def take(self) -> Receive | None:
        if receive := self.queue.peek():
            self.queue.ring.consume(1)
            if self.limit and self.queue.ring.count() < self.limit:
                self.limit = 0
                self.context.report(self.user_handle, AsyncEvent.SRQ_LIMIT_REACHED)
        return receive

    def destroy(self) -> None:
        self.queue.ring.close()
        super().destroy()
