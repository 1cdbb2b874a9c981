"""What crosses the data connection at one message size, and how it is timed."""

import sys
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter

import iwarp
from iwarp._cli.perf.plan import Plan, Result

_PAGE = 4096  # stock clients step small messages through a page
_BATCH_MESSAGES, _BATCH_OCTETS = 128, 4 << 20


class Traffic:
    remote: iwarp.RemoteBuffer

    def __init__(
        self,
        conn: iwarp.Connection,
        plan: Plan,
        timeout: float,
        progress: Callable[[int], None],
    ) -> None:
        self._conn, self._plan, self._timeout, self._progress = conn, plan, timeout, progress
        room = max(*plan.sizes, _PAGE)
        # Pages that were never written would all be one page to the CPU's cache.
        self._outgoing = memoryview(bytearray(b"\xa5") * room)
        self._incoming = memoryview(bytearray(b"\xff") * room)
        # A stock receiver of Sends has only so many buffers, and Writes a count of those refilled.
        self._credits = bytearray(4)
        spare = plan.count % 2 if plan.size else 0  # an odd number is rounded up, but not by -a
        self._depth = min(512, max(2, plan.count + spare))
        shown = self._credits if (plan.op, plan.latency) == ("send", False) else self._incoming
        reads = plan.op == "read"
        self.region = conn.register(shown, remote_read=reads, remote_write=not reads)

    def _spin_until(self, condition: Callable[[], bool]) -> None:
        """For a Write, which raises no event. Polling the queue also polls the socket."""
        conn, end = self._conn, perf_counter() + self._timeout
        poll = conn.cq.poll
        while not condition():
            poll(0)
            if conn.error and not condition():
                raise conn.error
            if perf_counter() > end:
                raise iwarp.Timeout("the peer's Write did not come in time")

    # Bandwidth

    def stream(self, size: int, finish: Callable[[], object] = lambda: None) -> Result:
        """Keeps two batches under way. The clock stops when the peer has placed the last octet."""
        conn, count, op = self._conn, self._plan.count, self._plan.op
        most = max(1, min(_BATCH_MESSAGES, _BATCH_OCTETS // size))
        started, posted = perf_counter(), 0
        while posted < count:
            number = min(most, count - posted, self._credit(posted) if op == "send" else most)
            self._post(size, number)
            if posted:
                self._complete()
            posted += number
            self._progress(posted)
        self._complete()
        if op == "write":
            conn.flush(self._timeout)
        finish()
        result = Result(size, count, perf_counter() - started)
        if op == "send" and self._plan.size is None:  # or a late credit would count for the next
            last = next(taken for taken in range(count, -1, -1) if self._earns_credit(taken))
            self._spin_until(lambda: self._credited == last)
            self._credits[:] = bytes(4)
        return result

    def _post(self, size: int, number: int) -> None:
        op, data = self._plan.op, self._outgoing[:size]
        remote = self.remote[: 0 if op == "send" else size]
        with self._conn.batch() as batch:
            for left in reversed(range(number)):
                if op == "send":
                    batch.post_send(data, signalled=not left)
                elif op == "write":
                    batch.post_write(data, remote, signalled=not left)
                else:
                    batch.post_read(remote, self._incoming, signalled=not left)

    def _complete(self) -> None:
        if error := self._conn.cq.wait(self._timeout).error:
            raise error

    @property
    def _credited(self) -> int:
        return int.from_bytes(self._credits, sys.byteorder)

    def _earns_credit(self, taken: int) -> bool:
        return taken % self._depth % max(1, self._depth // 3) == 0

    def _credit(self, sent: int) -> int:
        self._spin_until(lambda: sent + 1 - self._credited < self._depth)
        return self._depth - 1 - sent + self._credited

    def take_stream(self, size: int) -> Result:
        conn, timeout, started = self._conn, self._timeout, perf_counter()
        for taken in range(1, self._plan.count + 1):
            conn.recv_into(self._incoming, timeout)
            if self._earns_credit(taken):
                conn.write(taken.to_bytes(4, sys.byteorder), self.remote, timeout=timeout)
        return Result(size, taken, perf_counter() - started)

    # Latency

    def round_trips(self, size: int, *, client: bool) -> Result:
        op, stamps = self._plan.op, []
        ask, hear = self._steps(size)
        first = client if op != "write" else not client
        for turn in range(1, self._plan.count + 1):
            if not first:
                hear(turn)
            stamps.append(perf_counter())
            ask(turn)
            if first:
                hear(turn)
            if not turn % 64:
                self._progress(turn)
        stamps += [perf_counter()] * first
        return Result.of_round_trips(size, [end - start for start, end in pairwise(stamps)])

    def _steps(self, size: int) -> tuple[Callable[[int], object], Callable[[int], object]]:
        """How to send a round's message, and how to wait for the peer's."""
        conn, timeout = self._conn, self._timeout
        data, incoming = self._outgoing[:size], self._incoming
        if self._plan.op == "send":
            return (lambda _: conn.send(data)), (lambda _: conn.recv_into(incoming, timeout))
        remote = self.remote[:size]
        if self._plan.op == "read":
            return (lambda _: conn.read(remote, incoming, timeout=timeout)), (lambda _: None)

        def write(turn: int) -> None:
            data[-1] = turn & 0xFF
            conn.write(data, remote, timeout=timeout)

        return write, lambda turn: self._spin_until(lambda: incoming[size - 1] == turn & 0xFF)
