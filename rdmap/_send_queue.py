"""The order of our own work: when each may start, and when it is reported (RFC 5040 5.5)."""

from collections import deque
from collections.abc import Callable

from iwarp._errors import Error
from iwarp.ddp._untagged import MSN_MASK
from iwarp.rdmap._work import Request, SendWork, Work


class SendQueue:
    __slots__ = ("_msn", "_own", "_report", "_unreported", "_waiting", "gate", "ord", "outstanding")

    def __init__(self, report: Callable[[Work], None]) -> None:
        self._report = report
        self._waiting: deque[SendWork] = deque()
        self._unreported: deque[SendWork] = deque()
        self._own: list[SendWork] = []  # hidden work goes first, whatever ORD is
        self._msn = [0, 0]  # the last used on queues 0 and 1
        self.ord = 0
        self.gate: Callable[[SendWork], bool] | None = None  # may hold work back, and post its own
        self.outstanding: deque[Request] = deque()  # begun, and not yet answered

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting or self._own)

    def post(self, work: SendWork, report: bool) -> None:
        self._waiting.append(work)
        if report:
            self._unreported.append(work)

    def post_flushed(self, work: SendWork, report: bool, error: Error) -> None:
        if report:
            self._unreported.append(work)
        self.finish(work, error)

    def post_own(self, work: SendWork) -> None:
        work._hidden = True
        self._own.append(work)

    def begin(self) -> SendWork | None:
        """Takes the next work, if ORD and its fence let it start, and gives it its message."""
        if self._own:
            work = self._own.pop(0)
        elif not self._waiting:
            return None
        else:
            work = self._waiting[0]
            if self.outstanding and (
                work.fence or (isinstance(work, Request) and len(self.outstanding) >= self.ord)
            ):
                return None
            if self.gate and not self.gate(work):
                return self.begin() if self._own else None
            self._waiting.popleft()
        msn = 0
        if (queue := work._queue) is not None:
            msn = self._msn[queue] = self._msn[queue] + 1 & MSN_MASK
        work._begun, work._message = True, work._outbound(msn)
        if isinstance(work, Request):
            self.outstanding.append(work)
        return work

    def finish(self, work: SendWork, error: Error | None = None) -> None:
        if not work.done:
            work._finish(error)
        unreported = self._unreported
        while unreported and unreported[0].done:
            self._report(unreported.popleft())

    def withdraw(self, work: SendWork) -> bool:
        """Takes back unreported work that has not begun."""
        if work._begun or work.done:
            return False
        self._waiting.remove(work)
        work._finish(None)
        return True

    def flush(self, error: Error) -> None:
        """Fails all that is waiting to start or to be answered."""
        flushed = [*self.outstanding, *self._waiting]
        for queue in (self.outstanding, self._waiting, self._own):
            queue.clear()
        for work in flushed:
            self.finish(work, error)
