"""A reliable queue pair: its states, and the link that joins its two halves to a peer."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import iwarp.aio as aio
from iwarp._device.abi import rxe
from iwarp._device.abi.verbs import AsyncEvent, State, Status
from iwarp._device.files import require
from iwarp._device.identity import MAX_INLINE, MAX_SGE, MAX_WR
from iwarp._device.verbs import blame
from iwarp._device.verbs.completion_queue import CompletionQueue
from iwarp._device.verbs.context import Resource
from iwarp._device.verbs.domain import Domain
from iwarp._device.verbs.receive_queue import ReceiveQueue, SharedReceiveQueue
from iwarp._device.verbs.requester import MESSAGES_PER_WQE, Requester
from iwarp._device.verbs.responder import Responder
from iwarp._endpoint.queues.events import Event
from iwarp._errors import Error, Terminated

# A receive that is posted in the error state rings no doorbell, so we look for one this often at
# first, and then ever more seldom.
_FIRST_LOOK, _LONGEST_PAUSE = 0.001, 0.5


class Link(Protocol):
    def connect_for_work(self) -> None: ...

    def drain(self) -> None:
        """The queue pair has been moved to SQD."""

    def close(self) -> None: ...


class QueuePair(Resource):
    def __init__(
        self,
        domain: Domain,
        wanted: Any,
        cqs: tuple[CompletionQueue, CompletionQueue],
        srq: SharedReceiveQueue | None,
    ) -> None:
        self.device = device = domain.context.device
        require(wanted.max_send_wr <= MAX_WR and wanted.max_inline_data <= MAX_INLINE)
        require(wanted.max_send_sge <= MAX_SGE)
        sges = max(wanted.max_send_sge, -(-wanted.max_inline_data // rxe.SGE.size), 1)
        with ExitStack() as undo:
            self.number = number = device.numbers.take(self)
            undo.callback(device.numbers.free, number)
            queue = srq or ReceiveQueue(domain, wanted.max_recv_wr, wanted.max_recv_sge)
            self.rq = queue if isinstance(queue, ReceiveQueue) else None
            if self.rq:
                undo.callback(self.rq.ring.close)
            shape, self.signals_all = (wanted.max_send_wr, sges), bool(wanted.sq_sig_all)
            self.requester = Requester(
                number, domain, cqs[0], shape, self.signals_all, self.fail, self._on_drained
            )
            undo.pop_all()
        super().__init__(domain.context, domain, *cqs, srq)
        self.responder = Responder(number, queue, cqs[1], self.fail)
        self.requester.responding = lambda: self.responder.conn
        self.domain, self.user_handle = domain, wanted.user_handle
        self.state = State.INIT  # iWARP's queue pairs begin in the state that it calls Idle
        self.attributes: dict[str, Any] = {}
        self.link: Link | None = None
        self.reports_drain = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def capacities(self) -> dict[str, int]:
        return {
            "max_send_wr": self.requester.ring.capacity,
            "max_send_sge": min(self.requester.max_sge, MAX_SGE),
            "max_inline_data": self.requester.max_sge * rxe.SGE.size,
            "max_recv_wr": self.rq.ring.capacity if self.rq else 0,
            "max_recv_sge": self.rq.max_sge if self.rq else 0,
        }

    def new_connection(self, on_event: Callable[[Event], None], **given: Any) -> aio.Connection:
        options: dict[str, Any] = {**self.device.options, "receives": "paced", **given}
        return aio.Connection(
            pd=self.domain.remote,
            cq=self.device.completions,
            send_depth=MESSAGES_PER_WQE * (self.requester.ring.capacity + 1),
            on_event=on_event,
            **options,
        )

    def ring_doorbell(self) -> None:
        if self.state is State.ERR:
            self._flush(_FIRST_LOOK)
        elif self.requester.advance() and self.link:
            self.link.connect_for_work()

    # States

    def enter(self, state: State) -> None:
        before, self.state = self.state, state
        self.requester.may_start = state is State.RTS
        if state in (State.RESET, State.ERR):
            self._unlink()
        if state is State.RESET:
            self.attributes.clear()
            self.requester.reset()
            self.responder.reset()
        elif state is State.SQD and self.link:
            self.link.drain()
            if self.requester.is_idle:
                self._on_drained()
        else:
            self.ring_doorbell()
        if state is State.ERR and before is not State.ERR and not self.rq:
            self.report(AsyncEvent.QP_LAST_WQE_REACHED)

    def _unlink(self) -> None:
        link, self.link = self.link, None
        self.requester.detach()
        self.responder.detach()
        if self._timer:
            self._timer.cancel()
        if link:
            link.close()

    def _flush(self, pause: float) -> None:
        if self._timer:
            self._timer.cancel()
        self.requester.flush()
        self.responder.flush()
        if self.rq:
            later = min(2 * pause, _LONGEST_PAUSE)
            self._timer = asyncio.get_running_loop().call_later(pause, self._flush, later)

    def _on_drained(self) -> None:
        if self.state is State.SQD and self.reports_drain:
            self.reports_drain = False
            self.report(AsyncEvent.SQ_DRAINED)

    def report(self, event_type: int) -> None:
        self.context.report(self.user_handle, event_type)

    # Failures

    def say(self, why: str) -> None:
        self.device.say(f"queue pair {self.number:#x}: {why.replace('STag', 'rkey')}")

    def fail(self, why: str, event_type: int | None = None) -> None:
        self.say(why)
        if event_type is not None:
            self.report(event_type)
        self.enter(State.ERR)

    def fail_with(self, error: Error) -> None:
        """For a connection's end that no work request of ours is to blame for."""
        event_type = AsyncEvent.QP_FATAL
        if isinstance(error, Terminated):
            event_type = {
                Status.REM_ACCESS_ERR: AsyncEvent.QP_ACCESS_ERR,
                Status.REM_INV_REQ_ERR: AsyncEvent.QP_REQ_ERR,
            }.get(blame.status_of(error), event_type)
        self.fail(str(error), event_type)

    def destroy(self) -> None:
        self.state, self.requester.may_start = State.RESET, False
        self._unlink()
        self.requester.ring.close()
        if self.rq:
            self.rq.ring.close()
        self.device.numbers.free(self.number)
        super().destroy()
