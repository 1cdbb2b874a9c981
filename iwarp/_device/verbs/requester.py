"""A queue pair's sending half: it takes work from the ring, and completes it in order."""

from collections import deque
from collections.abc import Callable
from functools import partial

import iwarp.aio as aio
from iwarp._device.abi import rxe
from iwarp._device.abi.verbs import SendFlag, Status, Wr
from iwarp._device.verbs import blame
from iwarp._device.verbs.completion_queue import CompletionQueue
from iwarp._device.verbs.domain import Domain, LocalFault
from iwarp._device.verbs.ring import Ring
from iwarp._device.verbs.window import window_of
from iwarp._device.verbs.wqe import ANSWERED, KINDS, LOCAL, SENDS, UNKNOWN, Refused, Wqe
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.verbs.posting import Batch
from iwarp._errors import Terminated
from iwarp.mpa import Rtr
from iwarp.rdmap._work import NULL_REMOTE

MESSAGES_PER_WQE = 4  # at most, with immediate data and empty Reads
_WINDOW = 2 << 20  # no more work starts while so many octets are under way, since we hold a copy
_BATCH = 256 * 1024  # so much is posted at once, while it is still in the processor's cache

_STATUS_NAMES = {number: name for name, number in vars(Status).items() if name.isupper()}


def _describe(wqe: Wqe, status: int) -> str:
    return f"a {KINDS.get(wqe.opcode, UNKNOWN)[0]} got IBV_WC_{_STATUS_NAMES[status]}"


class Requester:
    def __init__(
        self,
        qp_num: int,
        domain: Domain,
        cq: CompletionQueue,
        shape: tuple[int, int],
        signals_all: bool,
        fail: Callable[[str], None],
        on_drained: Callable[[], None],
    ) -> None:
        self._qp_num, self._domain, self._cq = qp_num, domain, cq
        max_wr, self.max_sge = shape
        self.ring = Ring(max_wr, rxe.SEND_WQE.size + self.max_sge * rxe.SGE.size)
        self._always = SendFlag.SIGNALED if signals_all else 0
        self._fail, self._on_drained = fail, on_drained
        self.conn: aio.Connection | None = None
        self.responding: Callable[[], aio.Connection | None] = lambda: None  # for a window
        self.may_start = False
        self._confirms = self._can_ask = False
        self._started: deque[Wqe] = deque()  # they keep their places in the ring
        self._octets = self._unanswered = self._msn = 0

    @property
    def is_idle(self) -> bool:
        return not self._started

    def attach(self, conn: aio.Connection, *, initiator: bool, confirms: bool) -> None:
        """With `confirms`, work is complete only once the peer has executed it."""
        self.conn, self._confirms, self._can_ask = conn, confirms, conn.negotiated.ord > 0
        self._msn = int(initiator and conn.negotiated.rtr is Rtr.SEND)

    def detach(self) -> None:
        self.conn = None

    # Starting work

    def advance(self) -> bool:
        """Starts what it can. Returns whether it has stopped for want of a connection."""
        while self.may_start and len(self._started) < self.ring.count() and self._octets < _WINDOW:
            if self.conn and self.conn.error:
                break
            wqe = self._next(0)
            if wqe.opcode not in LOCAL and not self.conn:
                return True
            if not (self._do_locally(wqe) if wqe.opcode in LOCAL else self._post_some(wqe)):
                break
        return False

    def _next(self, ahead: int) -> Wqe:
        return Wqe(self.ring, len(self._started) + ahead, self.max_sge)

    def _do_locally(self, wqe: Wqe) -> bool:
        if self._started:
            return False
        try:
            if wqe.opcode == Wr.BIND_MW:
                window_of(self._domain, wqe.operands.mw_rkey).bind(wqe.operands, self.responding())
            elif (window := window_of(self._domain, wqe.imm_data)).type == 2:
                window.unbind()
            else:
                raise LocalFault("a window of type 1 cannot be invalidated")
        except LocalFault as fault:
            status = Status.MW_BIND_ERR if wqe.opcode == Wr.BIND_MW else Status.LOC_QP_OP_ERR
            self._refuse(wqe, status, fault)
            return False
        self._complete(wqe, Status.SUCCESS)
        return True

    def _post_some(self, wqe: Wqe) -> bool:
        """Posts this and what follows it. Returns whether there was any that could start."""
        ready: list[tuple[Wqe, bytes | bytearray]] = []
        waiting, octets, unanswered = self.ring.count() - len(self._started), 0, self._unanswered
        while wqe.opcode not in LOCAL and not (wqe.flags & SendFlag.FENCE and unanswered):
            try:
                ready.append((wqe, wqe.payload(self._domain, can_ask=self._can_ask)))
            except (Refused, LocalFault) as fault:
                if not (ready or self._started):  # or else it fails in its turn
                    self._refuse(wqe, getattr(fault, "status", Status.LOC_PROT_ERR), fault)
                break
            octets, unanswered = octets + wqe.length, unanswered + (wqe.opcode in ANSWERED)
            if len(ready) >= waiting or octets >= _BATCH:
                break
            wqe = self._next(len(ready))
        if ready:
            self._octets, self._unanswered = self._octets + octets, unanswered
            self._post(ready)
        return bool(ready)

    def _post(self, ready: list[tuple[Wqe, bytes | bytearray]]) -> None:
        """Only the last needs a completion of the endpoint's, which stands for all before it."""
        assert self.conn
        last, unconfirmed = ready[-1][0], None
        with self.conn.batch() as batch:
            for wqe, data in ready:
                if sends := SENDS.get(wqe.opcode):
                    self._msn += sends
                    wqe.last_msn = self._msn
                    if unconfirmed:  # which must not wait while this one waits for a receive
                        self._confirm(batch, unconfirmed)
                self._started.append(wqe)
                id = partial(self._on_completion, wqe)
                wqe.post(batch, data, id, signalled=wqe is last and not self._confirms)
                unconfirmed = wqe if self._confirms and wqe.opcode not in ANSWERED else None
            if unconfirmed:
                self._confirm(batch, unconfirmed)

    def _confirm(self, batch: Batch, wqe: Wqe) -> None:
        """The peer answers an empty Read only after all before it (RFC 5040 section 5.5)."""
        batch.post_read(NULL_REMOTE, bytearray(), id=partial(self._on_completion, wqe))

    # Completing it

    def _on_completion(self, wqe: Wqe, done: Completion) -> None:
        if done.error or done.connection is not self.conn:  # the connection's end deals with it
            return
        while (oldest := self._take_oldest()) is not wqe:
            self._complete(oldest, Status.SUCCESS)
        try:
            if wqe.opcode in ANSWERED:
                wqe.place_answer(self._domain, done)
        except LocalFault as fault:
            self._refuse(wqe, Status.LOC_PROT_ERR, fault)
            return
        self._complete(wqe, Status.SUCCESS)
        self.advance()
        if not self._started:
            self._on_drained()

    def _take_oldest(self) -> Wqe:
        wqe = self._started.popleft()
        self._octets -= wqe.length
        self._unanswered -= wqe.opcode in ANSWERED
        return wqe

    def _complete(self, wqe: Wqe, status: int) -> None:
        self.ring.consume(1)  # first, so that a program which sees the completion finds room
        if status or (wqe.flags | self._always) & SendFlag.SIGNALED:
            opcode = KINDS.get(wqe.opcode, UNKNOWN)[1]
            self._cq.add(wqe.wr_id, status, opcode, self._qp_num, 0 if status else wqe.length)

    def _refuse(self, wqe: Wqe, status: int, why: Exception) -> None:
        self._complete(wqe, status)
        self._fail(f"{_describe(wqe, status)}, since {why}")

    # Failing

    def blame(self, error: Terminated, status: int) -> str | None:
        """Fails the work that a peer's Terminate quotes. The peer has executed all before that."""
        if not (culprit := blame.culprit(error, self._started)):
            return None
        while (oldest := self._take_oldest()) is not culprit:
            is_lost = oldest.opcode in ANSWERED  # a Terminate goes ahead of the responses
            self._complete(oldest, Status.WR_FLUSH_ERR if is_lost else Status.SUCCESS)
        self._complete(culprit, status)
        return _describe(culprit, status)

    def fail_oldest(self, status: int) -> str | None:
        if not (self._started or self.ring.count()):
            return None
        wqe = self._take_oldest() if self._started else self._next(0)
        self._complete(wqe, status)
        return _describe(wqe, status)

    def flush(self) -> None:
        while self._started:
            self._complete(self._take_oldest(), Status.WR_FLUSH_ERR)
        for _ in range(self.ring.count()):
            self._complete(self._next(0), Status.WR_FLUSH_ERR)

    def reset(self) -> None:
        self._started.clear()
        self._octets = self._unanswered = 0
        self.ring.consume(self.ring.count())
