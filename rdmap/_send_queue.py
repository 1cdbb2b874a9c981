"""The order of our own work: when each may start, and when it is reported (RFC 5040 5.5)."""

from collections import deque
from collections.abc import Callable, Sequence

from iwarp._errors import Error
from iwarp.ddp._sources import EMPTY, Source
from iwarp.ddp._untagged import MSN_MASK
from iwarp.mpa._framer import Framer
from iwarp.rdmap._counters import Tally
from iwarp.rdmap._headers import REQUEST_QUEUE, SEND_QUEUE
from iwarp.rdmap._work import Request, SendWork, Work


class SendQueue:
    __slots__ = ("_own", "_report", "_unreported", "gate", "msns", "ord", "outstanding", "waiting")

    def __init__(self, report: Callable[[Work], None]) -> None:
        self._report = report
        self.waiting: deque[SendWork] = deque()
        self._unreported: deque[SendWork] = deque()
        self._own: list[SendWork] = []  # hidden work goes first, whatever ORD is
        self.msns = [0, 0]  # the last used on queues 0 and 1
        self.ord = 0
        self.gate: Callable[[SendWork], bool] | None = None  # may hold work back, and post its own
        self.outstanding: deque[Request] = deque()  # begun, and not yet answered

    @property
    def has_waiting(self) -> bool:
        return bool(self.waiting or self._own)

    def post(self, work: SendWork, report: bool) -> None:
        self.waiting.append(work)
        if report:
            self._unreported.append(work)

    def post_all(self, works: Sequence[SendWork]) -> None:
        self.waiting.extend(works)
        self._unreported.extend(works)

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
        elif not self.waiting:
            return None
        else:
            work = self.waiting[0]
            if self.outstanding and (
                work.fence or (isinstance(work, Request) and len(self.outstanding) >= self.ord)
            ):
                return None
            if self.gate and not self.gate(work):
                return self.begin() if self._own else None
            self.waiting.popleft()
        msn = 0
        if (queue := work._queue) is not None:
            msn = self.msns[queue] = self.msns[queue] + 1 & MSN_MASK
        work._begun, work._message = True, work._outbound(msn)
        if isinstance(work, Request):
            self.outstanding.append(work)
        return work

    def frame_whole(self, framer: Framer, framed: list[SendWork], tally: Tally) -> None:
        """Takes and frames the next Sends and Writes, while each is one segment and free to go."""
        if self._own or self.gate:
            return
        waiting, msn = self.waiting, self.msns[SEND_QUEUE] + 1 & MSN_MASK
        while waiting:
            work = waiting[0]
            source, queue = work._source, work._queue
            if work.fence or queue == REQUEST_QUEUE or type(source) is not Source:
                break
            if not framer.add_whole(work._whole_header(msn), source.data):
                break
            work._begun, work._source = True, EMPTY
            framed.append(waiting.popleft())
            tally.messages[work._opcode] += 1
            if queue is not None:
                self.msns[queue], msn = msn, msn + 1 & MSN_MASK

    def finish_all(self, works: list[SendWork]) -> None:
        """Sends and Writes that are framed, and so have let go of their buffers."""
        for work in works:
            work.done = True
        self._report_done()

    def finish(self, work: SendWork, error: Error | None = None) -> None:
        if not work.done:
            work._finish(error)
        self._report_done()

    def _report_done(self) -> None:
        unreported = self._unreported
        while unreported and unreported[0].done:
            self._report(unreported.popleft())

    def withdraw(self, work: SendWork) -> bool:
        """Takes back unreported work that has not begun."""
        if work not in self.waiting:
            return False
        self.waiting.remove(work)
        work._finish(None)
        return True

    def flush(self, error: Error) -> None:
        """Fails all that is waiting to start or to be answered."""
        flushed = [*self.outstanding, *self.waiting]
        for queue in (self.outstanding, self.waiting, self._own):
            queue.clear()
        for work in flushed:
            self.finish(work, error)
