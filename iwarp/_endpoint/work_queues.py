"""One connection's posted work: let in by the queues' depths, and turned into completions."""

from collections.abc import Callable, Sequence

from iwarp._endpoint.completions import Completion, Completions
from iwarp._endpoint.inbox import Blockage
from iwarp._endpoint.link import Link
from iwarp._endpoint.options import Settings
from iwarp._endpoint.receive_queues import ReceiveQueue, completion_of
from iwarp._errors import Error, QueueFull
from iwarp.rdmap import Receive
from iwarp.rdmap._work import Atomic, SendWork


class WorkQueues:
    """Every method needs the connection's lock."""

    def __init__(
        self,
        connection: object,
        link: Link,
        settings: Settings,
        own_receives: ReceiveQueue | None,
        cq: Completions,
        blockage: Callable[[], Blockage | None],
    ) -> None:
        self._connection, self._link, self._receives = connection, link, own_receives
        self._srq, self._depth = settings.srq, settings.send_depth
        recv_cq = settings.srq.cq if settings.srq else settings.recv_cq
        self._send_cq, self._recv_cq = cq, recv_cq._completions if recv_cq else cq
        self._sending = 0  # posted to the send queue, and not yet completed
        self._sent: list[Completion] = []
        self._received = self._sent if self._recv_cq is cq else []
        self._silent = 0
        self._owns_cq = not settings.cq
        for queue in (self._send_cq, self._recv_cq):
            queue.feeders[link.monitor] = lambda: blockage() if self._sending else None
        if link.machine.ended:
            self.flush()

    def submit(self, sends: Sequence[SendWork], receives: Sequence[Receive]) -> None:
        """Posts all of the work, or raises and posts none."""
        machine = self._link.machine
        machine._check(sends)
        if self._sending + len(sends) > self._depth:
            raise QueueFull(f"the send queue is full: it is {self._depth} deep")
        if sends:
            self._send_cq.reserve(len(sends))
        if receives:
            try:
                self._post_receives(receives)
            except (Error, ValueError):
                self._send_cq.settle([], len(sends))
                raise
        self._sending += len(sends)
        if sends:
            try:
                machine._post_all(sends)
                self._link.pump()
            except BaseException as cause:
                self._link.break_off(cause)
                raise

    def _post_receives(self, receives: Sequence[Receive]) -> None:
        if self._srq:
            self._srq._post(receives)
            return
        if self._receives is None:
            raise ValueError("post_recv() needs a connection with receives='posted'")
        self._receives.check_room(len(receives))
        self._recv_cq.reserve(len(receives))
        self._receives.posted.extend(receives)
        if self._link.machine.ended:
            self.flush()

    def received(self, receive: Receive) -> None:
        """Notes finished work for `publish`, as `sent` does."""
        self._received.append(completion_of(receive, self._connection))

    def sent(self, work: SendWork) -> None:
        self._sending -= 1
        id, op, signalled = work.context
        if work.error:
            self._link.reported = work.error
            self._sent.append(Completion(id, op, self._connection, 0, work.error))
        elif not signalled:
            self._silent += 1
        else:
            self._sent.append(completion := Completion(id, op, self._connection, work.length))
            if isinstance(work, Atomic):
                completion.original = work.original

    def publish(self) -> None:
        if self._sent or self._silent:
            self._send_cq.settle(self._sent, self._silent)
            self._sent.clear()
            self._silent = 0
        if self._received:
            self._recv_cq.settle(self._received, 0)
            self._received.clear()

    def flush(self) -> None:
        """Once the connection has ended, fails its own receives."""
        error = self._link.machine.error
        assert error
        if self._receives and self._receives.posted:
            self._link.reported = error
            self._received += self._receives.flush(error, self._connection)
        self.publish()
        for queue in (self._send_cq, self._recv_cq):
            queue.feeders.pop(self._link.monitor, None)
        if self._owns_cq:
            self._send_cq.end(error)
