"""Sends and receives for one case. Timeouts, closes and protocol errors are raised as `Failed`."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from iwarp._errors import Closed, ConnectionLost, ProtocolError, Timeout
from iwarp.check._quirks import SWAPPED_TERMINATE, Tolerance, unswapped
from iwarp.check._session import Session
from iwarp.check._verdicts import Failed, HungUp, Silence, code_of, require
from iwarp.mpa import Rtr
from iwarp.testing import Peer, Segment
from iwarp.testing._peer import RTRS, rtr_kind

_FIRST_WAKE_UP = 0.1
_RECORD = 1000  # with one more small FPDU, still within any TCP segment
_KEPT = 1000


class Channel(Session):
    def __init__(self, peer: Peer, tolerance: Tolerance, *, initiator: bool) -> None:
        self.peer = peer
        self._tolerance = tolerance
        self.initiator = initiator
        self.seen: list[Segment] = []  # the peer's first segments
        self.ignores_sends = False
        self.fell_silent = False  # the last wait ran out or met a close, as after a crash
        self._pieces: dict[int | None, list[Segment]] = {}  # of each queue's unfinished message
        self._sent = self._rtr_read = False
        self._broke_off = False  # the connection ended inside an FPDU
        self._held: Segment | None = None
        self._put_right = False  # its Terminate, which had siw's layout
        # A slow peer is given a longer timeout, so these follow it.
        self.quiet = peer.timeout / 20  # how long it is watched for what it must not send
        self.pause = peer.timeout / 100  # after a cut, for it to read what has come

    @property
    def is_late(self) -> bool:
        """Whether the peer sent other FPDUs before its last, and so had finished its set-up."""
        return len(self.seen) > 1

    def send(self, *segments: Segment, **how: Any) -> None:
        """In records that TCP has no cause to cut, since some peers mishandle that."""
        cuts, record = how.pop("cuts", ()), b""
        for segment in segments:
            if len(record) > _RECORD and not cuts:  # which count from the first FPDU
                self.send_raw(record)
                record = b""
            record += self.peer.frame(segment, **how)
        self.send_raw(record, cuts)

    def send_raw(self, data: bytes, cuts: Iterable[int] = (), pause: float = 0) -> None:
        self._sent = True
        with self._waiting(self.peer.timeout), suppress(ConnectionLost):
            self.peer.send_raw(data, cuts=cuts, pause=pause or self.pause)

    @contextmanager
    def _waiting(self, seconds: float) -> Iterator[None]:
        try:
            yield
        except Timeout as error:
            self.fell_silent = True
            raise Silence(f"{error} within {seconds:g} s") from None
        except (Closed, ConnectionLost) as error:
            self.fell_silent = True
            self._broke_off = str(error).endswith("octets of an FPDU")
            raise HungUp(str(error), orderly=isinstance(error, Closed)) from None
        except ProtocolError as error:
            raise Failed(str(error)) from None

    def recv_fpdu(self, timeout: float | None = None) -> Segment:
        with self._waiting(timeout or self.peer.timeout):
            return self._receive(time.monotonic() + (timeout or self.peer.timeout))

    def _receive(self, deadline: float) -> Segment:
        wake_up = _FIRST_WAKE_UP
        while True:
            left = max(deadline - time.monotonic(), 0)
            # siw reads what came just after its Reply only when more comes.
            waking = self.initiator and self._sent and not self.seen and wake_up < left
            try:
                segment = self.peer.recv(wake_up if waking else left)
            except Timeout:
                if not waking:
                    raise
                self.send(RTRS[Rtr.WRITE])
                wake_up *= 2
            else:
                self.fell_silent = False
                if code_of(segment):
                    segment = self._as_meant(segment)
                if len(self.seen) < _KEPT:
                    self.seen.append(segment)
                return segment

    def _as_meant(self, terminate: Segment) -> Segment:
        meant = unswapped(terminate, first=not self.seen, provoked=self._sent)
        if meant != terminate and self._tolerance.waives(SWAPPED_TERMINATE):
            self._put_right = True
            return meant
        return terminate

    def recv(self, timeout: float | None = None, *, deadline: float | None = None) -> Segment:
        """The next tagged segment, or whole untagged message, that means something to a case."""
        if held := self._held:
            self._held = None
            return held
        timeout = timeout or self.peer.timeout
        deadline = deadline or time.monotonic() + timeout
        with self._waiting(timeout):
            while self._is_noise(segment := self._whole(deadline)):
                if time.monotonic() > deadline:
                    raise Timeout("only unrelated FPDUs came")
        return segment

    def _whole(self, deadline: float) -> Segment:
        while not (segment := self._joined(self._receive(deadline))):
            if time.monotonic() > deadline:
                raise Timeout("no message was finished")
        return segment

    def _joined(self, segment: Segment) -> Segment | None:
        """A sender may cut even a small message into segments (RFC 5041 section 5.2)."""
        if segment.tagged or segment.op == "terminate":
            return segment
        pieces = self._pieces.setdefault(segment.queue, [])
        if len(pieces) < _KEPT:
            pieces.append(segment)
        if not segment.last:
            return None
        del self._pieces[segment.queue]
        pieces.sort(key=attrgetter("offset"))
        return replace(pieces[0], payload=b"".join(each.payload for each in pieces), last=True)

    def _is_noise(self, segment: Segment) -> bool:
        if self._rtr_read and segment.op == "read_response":
            self._rtr_read = False
            require(not segment.payload, "the Response to a Read RTR was not empty")
            return True
        if rtr_kind(segment) is Rtr.READ:  # adapters send one as an RTR where none was agreed
            self.send(segment.response())
            return True
        is_send = isinstance(segment.op, str) and segment.op.startswith("send")
        ends_a_write = any(each.op == "write" and not each.last for each in self.seen[-2:-1])
        is_wake_up = rtr_kind(segment) is Rtr.WRITE and not ends_a_write
        return is_wake_up or (is_send and self.ignores_sends)

    def has_reacted(self) -> bool:
        """Waits briefly for a message or a close, which is left for the next `recv`."""
        try:
            self._held = self.recv(self.quiet)
        except Silence:
            return False
        except HungUp:
            pass
        return True
