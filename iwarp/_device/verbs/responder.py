"""A queue pair's receiving half: it matches the peer's Sends with the program's receives.

Its connection is paced. So each Send reaches the program's memory, or waits for a receive, before
anything behind it is executed.
"""

import asyncio
import mmap
from collections.abc import Callable
from contextlib import suppress

import iwarp.aio as aio
from iwarp._causes import Cause
from iwarp._device.abi.verbs import Status, Wc
from iwarp._device.identity import MAX_MESSAGE
from iwarp._device.verbs.completion_queue import CompletionQueue
from iwarp._device.verbs.domain import LocalFault
from iwarp._device.verbs.immediate import IMMEDIATE, WITH_NEXT_SEND, from_wire
from iwarp._device.verbs.receive_queue import Receive, ReceiveQueue, SharedReceiveQueue
from iwarp._endpoint.engine.results import Completion
from iwarp._errors import Terminated

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02  # between looks for a receive


class Responder:
    def __init__(
        self,
        qp_num: int,
        queue: ReceiveQueue | SharedReceiveQueue,
        cq: CompletionQueue,
        fail: Callable[[str], None],
    ) -> None:
        self._qp_num, self._cq, self._fail = qp_num, cq, fail
        self._shared = queue if isinstance(queue, SharedReceiveQueue) else None
        self._queue = queue.queue if isinstance(queue, SharedReceiveQueue) else queue
        self.conn: aio.Connection | None = None
        self._patience = 0.0  # how long a Send may wait for a receive
        self._receive: Receive | None = None  # which the next Send is to have
        self._is_posted = False
        self._imm_data: int | None = None  # which has come ahead of its Send
        self._staging = memoryview(bytearray())
        self._timer: asyncio.TimerHandle | None = None

    def attach(self, conn: aio.Connection, patience: float) -> None:
        self.conn, self._patience = conn, patience
        self._post_ahead()

    def detach(self) -> None:
        """It lets nothing pass a Send that has not been delivered, or the peer could take that
        Send to have arrived. One that is waiting for a receive asks again, of the link."""
        if self._timer and self.conn:
            self._timer.cancel()
            self.conn.resume()
        self.conn = self._timer = self._imm_data = None
        self._is_posted, self._staging = False, memoryview(bytearray())

    # Finding a receive

    def _post_ahead(self) -> None:
        """A shared queue's receive is taken only when a Send has come for it."""
        if self._receive or not self._shared:
            with suppress(LocalFault):  # it is raised again when a Send comes
                self._post()

    def _post(self) -> bool:
        assert self.conn
        self._receive = self._receive or (
            self._shared.take() if self._shared else self._queue.peek()
        )
        if self._receive and not self._is_posted:
            self._queue.domain.check_writable(sges := self._receive.sges)
            length = min(sum(sge[1] for sge in sges), MAX_MESSAGE)
            if length > len(self._staging):
                self._staging = memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE))
            self.conn.post_recv(self._staging[:length], id=self._on_completion)
            self._is_posted = True
        return self._is_posted

    def on_receive_wanted(self, waited: float = 0) -> None:
        if not (conn := self.conn) or conn.error:
            return
        self._timer = None
        try:
            if self._post():
                conn.resume()
            elif waited < self._patience:
                pause = min(max(waited, _FIRST_PAUSE), _LONGEST_PAUSE)
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(pause, self.on_receive_wanted, waited + pause)
            else:
                reason = f"a Send found no receive posted within {self._patience:.3g} s"
                conn.terminate(*Cause.NO_BUFFER.value, reason=reason)
        except LocalFault as fault:
            self._refuse(conn, fault)

    # Completing it

    def _on_completion(self, done: Completion) -> None:
        if (conn := self.conn) is not done.connection or not conn:
            return
        self._is_posted = False
        if error := done.error:
            if isinstance(error, Terminated) and _is_too_long(error):
                self._complete(Status.LOC_LEN_ERR)
            return
        try:
            self._deliver(done)
        except LocalFault as fault:
            self._refuse(conn, fault)
            return
        if not conn.error:
            self._post_ahead()
            conn.resume()

    def _deliver(self, done: Completion) -> None:
        assert self._receive
        if done.immediate:
            length, imm_data = IMMEDIATE.unpack(done.immediate)
            if length == WITH_NEXT_SEND:
                self._imm_data = from_wire(imm_data)
            else:
                details = length, from_wire(imm_data), Wc.WITH_IMM, done.solicited
                self._complete(Status.SUCCESS, Wc.RECV_RDMA_WITH_IMM, details)
            return
        self._queue.domain.scatter(self._receive.sges, self._staging[: done.length])
        word, flags = 0, 0
        if done.invalidated is not None:
            word, flags = done.invalidated, Wc.WITH_INV
        elif self._imm_data is not None:
            word, flags = self._imm_data, Wc.WITH_IMM
        self._imm_data = None
        self._complete(Status.SUCCESS, Wc.RECV, (done.length, word, flags, done.solicited))

    def _complete(
        self,
        status: int,
        opcode: int = Wc.RECV,
        details: tuple[int, int, int, bool] = (0, 0, 0, False),
    ) -> None:
        assert self._receive
        if not self._shared:
            self._queue.ring.consume(1)
        self._cq.add(self._receive.wr_id, status, opcode, self._qp_num, *details)
        self._receive = None

    def _refuse(self, conn: aio.Connection, fault: LocalFault) -> None:
        self._complete(Status.LOC_PROT_ERR)
        conn.terminate(*Cause.RDMAP_CATASTROPHIC.value)
        self._fail(f"a receive got IBV_WC_LOC_PROT_ERR, since {fault}")

    def flush(self) -> None:
        if self._receive:
            self._complete(Status.WR_FLUSH_ERR)
        for _ in range(0 if self._shared else self._queue.ring.count()):
            if receive := self._queue.peek():
                self._receive = receive
                self._complete(Status.WR_FLUSH_ERR)

    def reset(self) -> None:
        self._receive = None
        if not self._shared:
            self._queue.ring.consume(self._queue.ring.count())


def _is_too_long(error: Terminated) -> bool:
    return (
        error.sender == "local" and (error.layer, error.etype, error.code) == Cause.TOO_LONG.value
    )
