"""What crosses the data connections at one message size, and how it is timed."""

import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from time import perf_counter

import iwarp
from iwarp._cli.perf.plan import Plan, Result

_PAGE = 4096  # stock clients step small messages through a page
_BATCH_MESSAGES, _BATCH_OCTETS = 128, 4 << 20


class _Lane:
    """One data connection."""

    remote: iwarp.RemoteBuffer

    def __init__(self, conn: iwarp.Connection, credits: memoryview, timeout: float) -> None:
        self.conn, self._timeout = conn, timeout
        # A stock receiver of Sends has only so many buffers, and Writes a count of those refilled.
        self.credits = credits
        self.posted = 0

    @property
    def credited(self) -> int:
        return int.from_bytes(self.credits, sys.byteorder)

    def spin_until(self, condition: Callable[[], bool]) -> None:
        """For a Write, which raises no event. Polling the queue also polls the socket."""
        conn, end = self.conn, perf_counter() + self._timeout
        poll = conn.cq.poll
        while not condition():
            poll(0)
            if conn.error and not condition():
                raise conn.error
            if perf_counter() > end:
                raise iwarp.Timeout("the peer's Write did not come in time")

    def complete(self) -> None:
        if error := self.conn.cq.wait(self._timeout).error:
            raise error


class Traffic:
    def __init__(
        self,
        conns: Sequence[iwarp.Connection],
        pd: iwarp.ProtectionDomain,
        plan: Plan,
        timeout: float,
        progress: Callable[[int], None],
    ) -> None:
        """The connections share `pd`, since a stock peer may number them in another order."""
        self._plan, self._timeout, self._progress = plan, timeout, progress
        room = max(*plan.sizes, _PAGE)
        # Pages that were never written would all be one page to the CPU's cache.
        self._outgoing = memoryview(bytearray(b"\xa5") * room)
        self._incoming = memoryview(bytearray(b"\xff") * room)
        spare = plan.count % 2 if plan.size else 0  # an odd number is rounded up, but not by -a
        self._depth = min(512, max(2, plan.count + spare))
        self._lanes = [_Lane(conn, memoryview(bytearray(4)), timeout) for conn in conns]
        if (plan.op, plan.latency) == ("send", False):
            regions = [pd.register(lane.credits, remote_write=True) for lane in self._lanes]
        else:
            reads = plan.op == "read"
            shared = pd.register(self._incoming, remote_read=reads, remote_write=not reads)
            regions = [shared] * len(conns)
        self.advertised = [region.remote for region in regions]

    def aim_at(self, places: list[tuple[int, int]]) -> None:
        """Takes the peer's STag and offset for each connection."""
        for lane, (stag, offset) in zip(self._lanes, places, strict=True):
            length = min(max(*self._plan.sizes, 4), 2**64 - offset)
            lane.remote = iwarp.RemoteBuffer(stag, offset, length)

    # Bandwidth

    def stream(self, size: int, finish: Callable[[], object] = lambda: None) -> Result:
        """The connections take turns. The clock stops when the peer has placed the last octet."""
        lanes, count, op = self._lanes, self._plan.count, self._plan.op
        most = max(1, min(_BATCH_MESSAGES, _BATCH_OCTETS // size // len(lanes)))
        started = perf_counter()
        while unfinished := [lane for lane in lanes if lane.posted < count]:
            for lane in unfinished:
                self._post(lane, size, min(most, count - lane.posted))
            self._progress(sum(lane.posted for lane in lanes))
        for lane in lanes:
            lane.complete()
            if op == "write":
                lane.conn.flush(self._timeout)
        finish()
        result = Result(size, count * len(lanes), perf_counter() - started)
        if self._plan.size is None:
            for lane in lanes:
                self._begin_again(lane)
        return result

    def _post(self, lane: _Lane, size: int, number: int) -> None:
        """Keeps two batches under way."""
        op, data = self._plan.op, self._outgoing[:size]
        if op == "send":
            lane.spin_until(lambda: lane.posted + 1 - lane.credited < self._depth)
            number = min(number, self._depth - 1 - lane.posted + lane.credited)
        remote = lane.remote[: 0 if op == "send" else size]
        with lane.conn.batch() as batch:
            for left in reversed(range(number)):
                if op == "send":
                    batch.post_send(data, signalled=not left)
                elif op == "write":
                    batch.post_write(data, remote, signalled=not left)
                else:
                    batch.post_read(remote, self._incoming, signalled=not left)
        if lane.posted:
            lane.complete()
        lane.posted += number

    def _begin_again(self, lane: _Lane) -> None:
        if self._plan.op == "send":  # or a late credit would count for the next size
            last = next(n for n in range(lane.posted, -1, -1) if self._earns_credit(n))
            lane.spin_until(lambda: lane.credited == last)
            lane.credits[:] = bytes(4)
        lane.posted = 0

    def _earns_credit(self, taken: int) -> bool:
        return taken % self._depth % max(1, self._depth // 3) == 0

    def take_stream(self, size: int) -> Result:
        timeout, started = self._timeout, perf_counter()
        for taken in range(1, self._plan.count + 1):
            for lane in self._lanes:
                lane.conn.recv_into(self._incoming, timeout)
                if self._earns_credit(taken):
                    lane.conn.write(taken.to_bytes(4, sys.byteorder), lane.remote, timeout=timeout)
        return Result(size, taken * len(self._lanes), perf_counter() - started)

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
        [lane] = self._lanes
        conn, timeout = lane.conn, self._timeout
        data, incoming = self._outgoing[:size], self._incoming
        if self._plan.op == "send":
            return (lambda _: conn.send(data)), (lambda _: conn.recv_into(incoming, timeout))
        remote = lane.remote[:size]
        if self._plan.op == "read":
            return (lambda _: conn.read(remote, incoming, timeout=timeout)), (lambda _: None)

        def write(turn: int) -> None:
            data[-1] = turn & 0xFF
            conn.write(data, remote, timeout=timeout)

        return write, lambda turn: lane.spin_until(lambda: incoming[size - 1] == turn & 0xFF)
