"""Python's engine: the data path of rdmap/, with a socket and the endpoint's queues.

It serves where there is no C engine, and where the socket is a subclass that may want to see every
octet, as the one for `pcap=` does. `Engine` says what each method does.
"""

import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

import iwarp._sockets as sockets
from iwarp._endpoint.engine.inbox import Inbox
from iwarp._endpoint.engine.interface import FREE_OCTETS, Resources, Sleeper
from iwarp._endpoint.engine.queues import Budget, Completions
from iwarp._endpoint.engine.results import Completion, Message
from iwarp._endpoint.engine.wire import READ_SIZE, Wire
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._errors import Error
from iwarp.mpa._negotiation import Negotiated
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._data_path import DataPath
from iwarp.rdmap._halts import LocalFault
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._work import Atomic, ReadOrAtomic, Receive, SendWork, Work, prepare, wqe_of

T = TypeVar("T")


class PythonEngine(DataPath):
    """It works under its connection's lock."""

    def __init__(
        self,
        sock: socket.socket,
        negotiated: Negotiated,
        resources: Resources,
        budget: Budget | None,
        on_news: Callable[[], None],
        waitq: WaitQueue,
    ) -> None:
        self._inbox = inbox = Inbox(resources, budget)
        parts = negotiated, resources.buffers, inbox, self._report
        super().__init__(
            *parts, emss=sockets.emss(sock), mulpdu=resources.mulpdu, paced=resources.paced
        )
        self._sock, self._wire = sock, Wire(sock, self)
        self._resources, self._on_news, self._waitq = resources, on_news, waitq
        self._can_ask = negotiated.ord > 0
        self._running = self._has_news = False
        self._sleeper: Sleeper | None = None  # who serves the socket, and for which events
        self._polled = 0
        self._state: tuple[object, ...] = ()
        self.paused = self.starved = self.told = False
        self._backed_up = False  # the socket has input, which must wait for `resume`
        self.posted = 0

    @property
    def served(self) -> bool:
        return self._sleeper is not None

    @property
    def reading(self) -> bool:
        is_halted = self.halt and not self._stopped
        return self._running and not (self.paused or self.eof or self.failure or is_halted)

    @property
    def writing(self) -> bool:
        return self._running and self._wire.writing

    @property
    def eof(self) -> bool:
        return self._wire.eof

    @property
    def failure(self) -> int:
        return self._wire.failure

    @property
    def unread(self) -> int:
        return len(self._inbox.unread)

    @property
    def arriving(self) -> int:
        return self._inbox.arriving

    def counters(self, *, sent: bool) -> DirectionCounters:
        return self.sent_counts if sent else self.received_counts

    # Progress

    def _work(self, step: Callable[..., T], *arguments: object) -> T:
        """Afterwards, sends what can be sent. An exception, such as Ctrl-C, ends the connection.

        It is no context manager, since Ctrl-C could leave one of those holding the lock.
        """
        with self._waitq.lock:
            try:
                result = step(*arguments)
                if self._running:
                    self._wire.transmit()
                self._publish()
                return result
            except BaseException as cause:
                # A MemoryError comes between FPDUs. After any other, their state is unknown.
                fault = LocalFault(type(cause).__name__, intact=isinstance(cause, MemoryError))
                self.halt, self._has_news = fault, True
                self._wire.writing = False
                self._on_news()
                raise

    def _publish(self) -> None:
        inbox, is_open = self._inbox, not self._refusing
        inbox.charge()
        self.starved = is_open and inbox.starved
        self.paused = self.starved or (is_open and (inbox.full or self._backed_up))
        events, is_idle = self._events, not is_open and self.idle
        state: tuple[object, ...]
        state = events, self.halt, self.heard, self.paused, self.starved, self.failure, is_idle
        state += (self.wants_receive,)
        if state != self._state:
            self._state, self._has_news = state, True
        if self._sleeper and (self._has_news or events & ~self._polled):
            self._sleeper.wake()

    @property
    def _events(self) -> int:
        return (READABLE if self.reading else 0) | (WRITABLE if self.writing else 0)

    def take_news(self) -> bool:
        has_news, self._has_news = self._has_news, False
        return has_news

    def start(self, unsent: bytes, early: bytes, served: bool, awaited: bool, /) -> None:
        self._running = True
        self.send_first(unsent)
        self._work(self.receive_data, early)

    def release(self) -> None:
        self._running = False
        if self._sleeper:
            self._sleeper.wake()

    def progress(self, readable: bool, /) -> None:
        self._work(self._receive, readable)

    def follow_rights(self) -> None:
        pass  # it looks at them each time

    def resume(self) -> None:
        self._backed_up = False
        self._work(super().resume)

    def _receive(self, readable: bool) -> None:
        self._backed_up = self.is_waiting and (readable or self._backed_up)
        self._publish()
        if readable and self.reading:
            self._wire.receive(FREE_OCTETS if self._inbox.is_over_budget else READ_SIZE)

    def wait(self, sleeper: Sleeper, deadline: float, /) -> None:
        try:
            with self._waitq.lock:
                self._sleeper, self._polled = sleeper, self._events
                self._has_news = True  # so that the event loop stops watching the socket
                self._on_news()
                fd, events = self._sock.fileno(), self._polled
            ready = sleeper.sleep(deadline - now(), fd, events, self._resources.busy_poll)
        finally:
            self._sleeper, self._has_news = None, True
        if ready:
            self.progress(bool(ready & READABLE))

    def poll(self, completions: Completions, deadline: float, /) -> None:
        if not (deadline or self._waitq.is_reentrant_call()):
            self.progress(True)
            self._on_news()

    def hand_back(self) -> None:
        pass  # the event loop has the socket whenever no caller is waiting

    def fail(self, code: int, /) -> None:
        self._work(self._wire.fail, code)

    # Work

    def _check(self, works: Sequence[SendWork]) -> None:
        for work in works:
            if isinstance(work, ReadOrAtomic) and not (self._can_ask or self._refusing):
                self._resources.refuse("ord")
            prepare(work)

    def perform(self, work: SendWork, deadline: float, /) -> None:
        self._check([work])
        self._work(lambda: self.queue(work, report=False))
        self._on_news()

    def post(self, sends: Sequence[SendWork], receives: Sequence[Receive] = (), /) -> None:
        resources = self._resources
        self._check(sends)
        with self._waitq.lock:
            if self.posted + len(sends) > resources.send_depth:
                resources.refuse("send")
            if not resources.send_cq.reserve(len(sends)):
                resources.refuse("completion")
            if receives and resources.receives and (full := resources.receives.post(receives)):
                resources.send_cq.unreserve(len(sends))
                resources.refuse(full)
            self._work(self._post, sends)
        self._on_news()

    def _post(self, sends: Sequence[SendWork]) -> None:
        self.posted += len(sends)
        for work in sends:
            self.queue(work, report=True)

    def withdraw(self, work: SendWork, /) -> bool:
        return self._work(super().withdraw, work)

    def detach(self, work: SendWork, /) -> None:
        with self._waitq.lock:
            if not work.done:
                prepare(work).detach()

    def is_half_sent(self, work: SendWork, /) -> bool:
        return wqe_of(work).half_sent

    def _report(self, work: Work) -> None:
        resources = self._resources
        if isinstance(work, Receive):
            self._report_receive(work)
            return
        self.posted -= 1
        if isinstance(work, SendWork) and not (work.signalled or work.error):
            resources.send_cq.unreserve(1)
            return
        completion = self._completion(work)
        if isinstance(work, Atomic) and not work.error:
            completion.original = work.original
        resources.send_cq.push(completion)

    def _report_receive(self, receive: Receive) -> None:
        resources = self._resources
        self._inbox.add(receive)
        if not resources.receives:
            return
        if resources.is_ring and receive.error:  # the application has never seen this one
            resources.receives.repost()
            return
        completion = self._completion(receive)
        completion.solicited, completion.invalidated = receive.solicited, receive.invalidated
        completion.immediate = receive.immediate
        if resources.is_ring:
            completion.data = receive.data
            resources.recv_cq.push(completion, resources.receives)
        else:
            resources.recv_cq.push(completion)

    def _completion(self, work: Work) -> Completion:
        self.told |= work.error is not None
        length = 0 if work.error else work.length
        return Completion(work.context, work.op, self._resources.connection, length, work.error)

    # Sends for `recv`

    def take(
        self, taken: list[Message], deadline: float, view: memoryview | None = None, /
    ) -> None:
        with self._waitq.lock:
            if not self._inbox.unread:
                if view is not None:
                    self._inbox.lend(view)
                return
            self._inbox.pop(taken, view)
            self._publish()
        if self._has_news:
            self._on_news()

    def end_loan(self, view: memoryview, /) -> None:
        with self._waitq.lock:
            self._inbox.end_loan(view)

    def has_message(self) -> bool:
        return bool(self._inbox.unread)

    def discard(self) -> None:
        self._work(self._inbox.discard)

    def widen(self, octets: int, /) -> None:
        with self._waitq.lock:
            self._inbox.max_unread += octets
            self.progress(False)

    def overdraw(self) -> None:
        with self._waitq.lock:
            self._inbox.overdraft = self.arriving > 0
            self.progress(False)

    # What the stream asks, after which there may be something to send

    def post_empty(self, opcode: Opcode) -> None:
        self._work(super().post_empty, opcode)

    def lift_hold(self) -> None:
        self._work(super().lift_hold)

    def drain(self, error: Error) -> None:
        self._inbox.discards = True
        self._work(super().drain, error)

    def flush(self, error: Error) -> None:
        self._work(super().flush, error)

    def stop(self, error: Error, terminate: bytes | None) -> None:
        self._work(super().stop, error, terminate)
