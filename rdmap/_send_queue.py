"""The order of our own work: when each may start, and when it is reported (RFC 5040 5.5)."""

from collections import deque
from collections.abc import Callable

from iwarp._errors import Error
from iwarp.ddp._untagged import Msn
from iwarp.rdmap._work import ReadOrAtomic, SendWork, Work, complete, wqe_of


class SendQueue:
    __slots__ = (
        "_report",
        "gate",
        "internal",
        "msns",
        "ord",
        "outstanding",
        "unreported",
        "waiting",
    )

    def __init__(self, report: Callable[[Work], None]) -> None:
        self._report = report
        self.waiting: deque[SendWork] = deque()
        self.unreported: deque[SendWork] = deque()
        self.internal: list[SendWork] = []  # the protocol's own goes first, whatever ORD is
        self.msns = Msn(), Msn()  # of queues 0 and 1
        self.ord = 0
        self.gate: Callable[[SendWork], bool] | None = None  # may hold work back, and post its own
        # Begun, and not yet answered. It is short, and an empty deque is ten times a list's size.
        self.outstanding: list[ReadOrAtomic] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self.waiting or self.internal)

    def post(self, work: SendWork, report: bool) -> None:
        self.waiting.append(work)
        if report:
            self.unreported.append(work)

    def post_flushed(self, work: SendWork, report: bool, error: Error) -> None:
        if report:
            self.unreported.append(work)
        self.finish(work, error)

    def post_internal(self, work: SendWork) -> None:
        wqe_of(work).internal = True
        self.internal.append(work)

    def begin(self) -> SendWork | None:
        """Takes the next work, if ORD and its fence let it start, and gives it its message."""
        if self.internal:
            work = self.internal.pop(0)
        elif not self.waiting:
            return None
        else:
            work = self.waiting[0]
            if self.outstanding and (
                work.fence or (isinstance(work, ReadOrAtomic) and len(self.outstanding) >= self.ord)
            ):
                return None
            if self.gate and not self.gate(work):
                return self.begin() if self.internal else None
            self.waiting.popleft()
        wqe = wqe_of(work)
        wqe.begin(0 if wqe.queue is None else self.msns[wqe.queue].take())
        if isinstance(work, ReadOrAtomic):
            self.outstanding.append(work)
        return work

    def finish_all(self, works: list[SendWork]) -> None:
        """Sends and Writes that are framed, and so have let go of their buffers."""
        for work in works:
            work.done = True
        self._report_done()

    def finish(self, work: SendWork, error: Error | None = None) -> None:
        if not work.done:
            complete(work, error)
        self._report_done()

    def _report_done(self) -> None:
        unreported = self.unreported
        while unreported and unreported[0].done:
            self._report(unreported.popleft())

    def withdraw(self, work: SendWork) -> bool:
        """Takes back unreported work that has not begun."""
        if work not in self.waiting:
            return False
        self.waiting.remove(work)
        complete(work, None)
        return True

    def flush(self, error: Error) -> None:
        """Fails all that is waiting to start or to be answered."""
        flushed = [*self.outstanding, *self.waiting]
        for queue in (self.outstanding, self.waiting, self.internal):
            queue.clear()
        for work in flushed:
            self.finish(work, error)
