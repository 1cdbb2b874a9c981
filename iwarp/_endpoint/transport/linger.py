"""The end of a connection: when TCP sends its FIN, and how long we wait for a silent peer."""

from math import inf

import iwarp._sockets as sockets
from iwarp._endpoint.runtime.loop import WRITABLE, Steps, Timer, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Timeout

# How long a close waits, while nothing moves, for the peer:
_DATA_TIMEOUT = 10.0  # to take our messages
_ANSWER_TIMEOUT = 2.0  # then to answer our Reads
_FIN_TIMEOUT = 1.0  # then to close too, or to refuse our last message with a Terminate
_CHECK_INTERVAL = 0.05

HOLDING = "a responder may not send before the initiator has (see the option send_first)"


class Linger:
    """Every method needs the connection's lock, except the one that the event loop calls."""

    __slots__ = ("_deadlines", "_progress", "_progressed", "_timer", "_transport")

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._deadlines: dict[object, float] = {}  # of the closes that are waiting, oldest first
        self._timer: Timer | None = None
        self._progress, self._progressed = (0, 0), 0.0

    def wait(self, timeout: float | None, deadline: float) -> Steps[None]:
        """A close that has a timeout of its own decides how long the peer has for our messages."""
        transport, caller = self._transport, object()
        try:
            if timeout is not None:
                self._deadlines[caller] = deadline
            if transport.sock:
                yield (lambda: not transport.sock), deadline
            # An earlier close that is still waiting keeps the time that it was given.
            if transport.sock and next(iter(self._deadlines.values())) <= deadline:
                self._give_up(f"the close timed out after {timeout:g} s")
        finally:
            self._deadlines.pop(caller, None)

    def advance(self, writing: bool) -> None:
        """To be called whenever anything has happened on a connection that is ending."""
        transport, protocol = self._transport, self._transport.protocol
        # Our Terminate could be lost to a reset, so after one we read until the peer closes too.
        if protocol.ended and not writing and (transport.eof or not protocol.sent_terminate):
            transport.release(sockets.close_quietly)
            return
        if protocol.finished_sending and not writing:
            transport.send_fin()
        if not self._timer:
            self._progressed = now()
            self._timer = transport.loop.call_later(_CHECK_INTERVAL, self._check)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        transport = self._transport
        with transport.waitq.lock:
            if not transport.sock:
                return
            counters, unacknowledged = transport.counters, sockets.unacknowledged(transport.sock)
            taken = counters.bytes_sent - unacknowledged >> 10  # KiB: wake-up Writes do not count
            # Input that is only being dropped must not let a peer hold the socket open.
            dropping = transport.sent_fin or transport.protocol.ended
            progress = taken, 0 if dropping else counters.bytes_received
            if progress != self._progress:
                self._progress, self._progressed = progress, now()
            if transport.sent_fin and not unacknowledged:
                timeout = _FIN_TIMEOUT
            elif self._deadlines:
                timeout = inf
            else:
                timeout = _DATA_TIMEOUT if unacknowledged or self._stuck else _ANSWER_TIMEOUT
            if now() - self._progressed >= timeout:
                self._give_up(f"nothing has moved for {timeout:g} s")
            else:
                self._timer = transport.loop.call_later(_CHECK_INTERVAL, self._check)

    @property
    def _stuck(self) -> bool:
        return bool(self._transport.interest & WRITABLE) or self._transport.protocol.holding

    def _give_up(self, why: str) -> None:
        """Ends a close that the peer has not answered. Reads that it still owes are flushed."""
        transport, protocol = self._transport, self._transport.protocol
        assert transport.sock
        assert protocol.error
        if self._stuck:
            cause = HOLDING if protocol.holding else "the peer is not reading"
            error = Timeout(f"messages were left unsent at the close: {cause}; {why}")
            transport.delivery.lose(error)
            transport.abort(error)
            return
        if missing := transport.undelivered(transport.sock):  # TCP goes on trying to deliver them
            text = f"the peer has not taken the last {missing} octets; {why}"
            transport.delivery.lose(Timeout(text))
        transport.release(sockets.close_quietly)
        transport.abort(protocol.error)
