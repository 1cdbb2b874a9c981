"""perftest's control connection, on which the client Sends and the server answers in kind."""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import iwarp
from iwarp._cli.perf.plan import MAX_CONNECTIONS, Plan, Result

PORT = 18515

# Later versions exchange their options, but not with a peer that announces this one.
_VERSION = b"6.06\0"
# Of its fields, only the STag and offset matter to iWARP. In the first, two of ours put the number
# of connections where a queue pair's number would be.
_RECORD = struct.Struct(">8xI4xI4xQ")
# Release 26.04.17 added a field after those. The version does not tell, as 6.28 has had both sizes.
# Either takes a shorter record than its own, so we begin with the shorter and follow the peer.
_RECORD_SIZES = 56, 64
_MIB = 1 << 20


class PerfFailed(iwarp.Error):
    """The peer is not running the test that we are."""


class Control:
    def __init__(self, conn: iwarp.Connection, *, client: bool, timeout: float) -> None:
        self._conn, self.client, self._timeout = conn, client, timeout
        self.ours = [iwarp.RemoteBuffer(0, 0, 0)]  # what is advertised for each data connection
        self._record_size = min(_RECORD_SIZES)

    def _receive(self, sizes: tuple[int, ...], *, patient: bool = False) -> bytes:
        data = self._conn.recv(None if patient else self._timeout).data
        if len(data) not in sizes:
            due = " or ".join(map(str, sizes))
            raise PerfFailed(f"the peer sent {len(data)} octets where {due} were due")
        return data

    @contextmanager
    def _exchanging(self, ours: Callable[[], bytes]) -> Iterator[None]:
        """The block is to receive the peer's half."""
        if self.client:
            self._conn.send(ours(), timeout=self._timeout)
        yield
        if not self.client:
            self._conn.send(ours(), timeout=self._timeout)

    def _exchange(self, data: bytes) -> bytes:
        with self._exchanging(lambda: data):
            return self._receive((len(data),))

    def open(self, plan: Plan) -> Plan | None:
        """Returns the peer's plan if it is an `iwarp perf`, which puts it after the version."""
        theirs = Plan.unpack(self._exchange(_VERSION + plan.pack())[len(_VERSION) :])
        self._exchange((4096).to_bytes(4))  # the page size
        self._exchange((64).to_bytes(4))  # the cache line size
        self._exchange(b"3\0")  # an InfiniBand MTU of 1,024
        connections, _, _ = self._swap(self.ours[0], plan.connections if theirs else 0)
        if not theirs:
            return None
        if connections > (1 if theirs.latency else MAX_CONNECTIONS):
            raise PerfFailed(f"the peer asks for {connections} connections, which is too many")
        return replace(theirs, connections=connections or 1)

    def meet(self, *, patient: bool = False) -> None:
        """Exchanges the first connection's record, to show that both sides have come this far."""
        self._swap(self.ours[0], patient=patient)

    def advertise(self) -> list[tuple[int, int]]:
        """Exchanges a record for each connection, and returns the peer's STags and offsets."""
        return [self._swap(ours)[1:] for ours in self.ours]

    def _swap(
        self, ours: iwarp.RemoteBuffer, number: int = 0, *, patient: bool = False
    ) -> tuple[int, int, int]:
        record = _RECORD.pack(number, ours.stag, ours.offset)
        with self._exchanging(lambda: record.ljust(self._record_size, b"\0")):
            answer = self._receive(_RECORD_SIZES, patient=patient)
            self._record_size = len(answer)
        return _RECORD.unpack_from(answer)

    def report(self, ours: Result | None) -> Result | None:
        """Exchanges the figures of a one-sided bandwidth test, and returns the peer's."""
        ours = ours or Result(0, 0, 1)
        mebibytes = ours.bytes_per_second / _MIB
        fields = ours.size, ours.count, mebibytes, mebibytes, ours.messages_per_second / 1e6
        size, count, _, _, millions = (
            struct.unpack(form, self._exchange(struct.pack(form, field)))[0]
            for form, field in zip((">Q", ">Q", ">d", ">d", ">d"), fields, strict=True)
        )
        plausible = count and 1e-12 < millions < math.inf
        return Result(size, count, count / (millions * 1e6)) if plausible else None
