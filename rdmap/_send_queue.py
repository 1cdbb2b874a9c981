"""The order of our own work: when each may start, and when it is reported (RFC 5040 5.5)."""

from collections import deque
from collections.abc import Callable

from iwarp._errors import Error
from iwarp.ddp._untagged import Msn
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._work import (
    NULL_REMOTE,
    Read,
    ReadOrAtomic,
    Send,
    SendWork,
    Work,
    Write,
    complete,
    prepare,
    wqe_of,
)

_FRAMING = 64  # at least what a small message adds to its payload


class SendQueue:
    def __init__(self, report: Callable[[Work], None], ord: int) -> None:
        self._report, self.ord = report, ord
        self.waiting: deque[SendWork] = deque()
        self.unreported: deque[SendWork] = deque()
        self.internal: list[SendWork] = []  # the protocol's own goes first, whatever ORD is
        self.msns = Msn(), Msn()  # of queues 0 and 1
        self.first_flight: int | None = None  # the octets that may yet go, if that is limited
        # Begun, and not yet answered. It is short, and an empty deque is ten times a list's size.
        self.outstanding: list[ReadOrAtomic] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self.waiting or self.internal)

    @property
    def is_empty(self) -> bool:
        return not (self.has_waiting or self.outstanding)

    def post(self, work: SendWork, report: bool, error: Error | None) -> None:
        """With an `error`, the work is flushed, in its turn."""
        if not error:
            prepare(work)
            self.waiting.append(work)
        if report:
            self.unreported.append(work)
        if error:
            self.finish(work, error)

    def post_empty(self, opcode: Opcode) -> None:
        work: SendWork
        if opcode == Opcode.READ_REQUEST:
            work = Read(NULL_REMOTE)
            work.sink_stag = NULL_REMOTE.stag
        else:
            work = Send(b"") if opcode == Opcode.SEND else Write(b"", NULL_REMOTE)
        prepare(work).internal = True
        self.internal.append(work)

    def _admits(self, work: SendWork) -> bool:
        if self.first_flight is None:
            return True
        size = _FRAMING + (0 if isinstance(work, ReadOrAtomic) else work.length)
        if size <= self.first_flight:
            self.first_flight -= size
            return True
        if not self.outstanding:
            self.post_empty(Opcode.READ_REQUEST)
        return False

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
            if not self._admits(work):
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
