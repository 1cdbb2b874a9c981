"""perftest's control connection, on which the client Sends and the server answers in kind."""

import math
import struct

import iwarp
from iwarp._cli.perf.plan import Plan, Result

PORT = 18515

# Later versions exchange their options, but not with a peer that announces this one.
_VERSION = b"6.06\0"
_RECORD = struct.Struct(">16xI4xQ24x")  # of its fields, only the STag and offset matter to iWARP
_MIB = 1 << 20


class PerfFailed(iwarp.Error):
    """The peer is not running the test that we are."""


class Control:
    def __init__(self, conn: iwarp.Connection, *, client: bool, timeout: float) -> None:
        self._conn, self.client, self._timeout = conn, client, timeout
        self.ours = iwarp.RemoteBuffer(0, 0, 0)  # what each record advertises

    def _exchange(self, data: bytes, *, patient: bool = False) -> bytes:
        if self.client:
            self._conn.send(data, timeout=self._timeout)
        answer = self._conn.recv(None if patient else self._timeout).data
        if len(answer) != len(data):
            raise PerfFailed(f"the peer sent {len(answer)} octets where {len(data)} were due")
        if not self.client:
            self._conn.send(data, timeout=self._timeout)
        return answer

    def open(self, plan: Plan) -> Plan | None:
        """Returns the peer's plan if it is an `iwarp perf`, which puts it after the version."""
        theirs = Plan.unpack(self._exchange(_VERSION + plan.pack())[len(_VERSION) :])
        self._exchange((4096).to_bytes(4))  # the page size
        self._exchange((64).to_bytes(4))  # the cache line size
        self._exchange(b"3\0")  # an InfiniBand MTU of 1,024
        self.records(1)
        return theirs

    def records(self, count: int, *, patient: bool = False) -> tuple[int, int]:
        """Exchanges so many, and returns the STag and offset in the last."""
        for _ in range(count):
            answer = self._exchange(_RECORD.pack(self.ours.stag, self.ours.offset), patient=patient)
        return _RECORD.unpack(answer)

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
