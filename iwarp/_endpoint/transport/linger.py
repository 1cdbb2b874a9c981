"""The end of a connection: when TCP sends its FIN, and how long we wait for a silent peer.

A timer may end the wait of a `close`, which then reports that. It never throws away what a call
has accepted: the socket stays open in the background, and goes on delivering.
"""

from math import inf

import iwarp._sockets as sockets
from iwarp._endpoint.runtime.loop import Steps, Timer, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Timeout
from iwarp.rdmap._stream import Stream

# How long a close waits, while nothing moves, for the peer:
_DATA_TIMEOUT = 10.0  # to take our messages
_ANSWER_TIMEOUT = 2.0  # then to answer our Reads
_FIN_TIMEOUT = 1.0  # then to close too, or to refuse our last message with a Terminate
# Anything that the peer sends to a closed socket resets it, so only after this is TCP left alone.
_LAST_TIMEOUT = 120.0
_CHECK_INTERVAL, _BACKGROUND_INTERVAL = 0.05, 0.5

HOLDING = "a responder may not send before the initiator has (see the option send_first)"


class Linger:
    """Every method needs the connection's lock, except `check`."""

    __slots__ = ("_deadlines", "_progress", "_progressed", "_stream", "_timer", "_transport")

    def __init__(self, transport: Transport, stream: Stream) -> None:
        self._transport, self._stream = transport, stream
        self._deadlines: dict[object, float] = {}  # of the closes that are waiting, oldest first
        self._timer: Timer | None = None
        self._progress, self._progressed = (0, 0), now()

    def _is_over(self) -> bool:
        return not self._transport.sock or self._transport.given_up

    def wait(self, timeout: float | None, deadline: float) -> Steps[None]:
        """A close that has a timeout of its own decides how long the peer has for our messages."""
        caller = object()
        try:
            if timeout is not None:
                self._deadlines[caller] = deadline
            if not self._is_over():
                yield self._is_over, deadline
            # An earlier close that is still waiting keeps the time that it was given.
            if not self._is_over() and next(iter(self._deadlines.values())) <= deadline:
                self._give_up(f"the close timed out after {timeout:g} s")
        finally:
            self._deadlines.pop(caller, None)

    def advance(self) -> None:
        """To be called whenever anything has happened on a connection that is ending."""
        transport, stream, engine = self._transport, self._stream, self._transport.engine
        if stream.broken and not transport.undelivered:  # only a reset can say that it failed
            transport.release(sockets.reset)
            return
        # Our last octets could be lost to a reset, so we read until the peer closes too.
        stays = (stream.terminating or stream.broken or transport.given_up) and not engine.eof
        if stream.ended and not engine.writing and not stays:
            transport.release(sockets.close_quietly)
            return
        if stream.finished_sending and not (engine.writing or stream.broken):
            transport.send_fin()
        if not self._timer:
            interval = _BACKGROUND_INTERVAL if transport.given_up else _CHECK_INTERVAL
            self._timer = transport.loop.call_later(interval, self.check)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def check(self) -> None:
        transport = self._transport
        with transport.waitq.lock:
            self.stop()
            if not transport.sock:
                return
            unacknowledged = sockets.unacknowledged(transport.sock)
            self._note_progress(unacknowledged)
            timeout = self._patience(unacknowledged)
            if now() - self._progressed < timeout:
                transport.advance()
            elif transport.given_up:
                self._leave_to_tcp()
            else:
                self._give_up(f"nothing has moved for {timeout:g} s")

    def _note_progress(self, unacknowledged: int) -> None:
        transport, counters = self._transport, self._transport.counters
        taken = counters.bytes_sent - unacknowledged >> 10  # KiB: wake-up Writes do not count
        # Input that is only being dropped must not let a peer hold the socket open.
        dropping = transport.sent_fin or self._stream.ended
        progress = taken, 0 if dropping else counters.bytes_received
        if progress != self._progress:
            self._progress, self._progressed = progress, now()

    def _patience(self, unacknowledged: int) -> float:
        transport = self._transport
        if transport.sent_fin and not unacknowledged:
            return _FIN_TIMEOUT
        if transport.given_up:
            return inf if transport.delivery.has_buffered_send else _LAST_TIMEOUT
        if self._deadlines:
            return inf
        return _DATA_TIMEOUT if unacknowledged or self._is_stuck else _ANSWER_TIMEOUT

    @property
    def _is_stuck(self) -> bool:
        engine = self._transport.engine
        return engine.writing or (engine.holding and not self._stream.finished_sending)

    def _give_up(self, why: str) -> None:
        """Ends the wait of a close. Work that no call has returned for is flushed."""
        transport, stream, engine = self._transport, self._stream, self._transport.engine
        assert stream.error
        if self._is_stuck:
            cause = HOLDING if engine.holding else "the peer is not reading"
            error = Timeout(f"messages were left unsent at the close: {cause}; {why}")
            if transport.delivery.has_buffered_send:
                transport.delivery.be_late(error)
                transport.given_up = True
                transport.advance()
                return
            transport.delivery.lose(error)
            if engine.work_end:
                transport.fail(error)
            else:  # no call has returned for anything
                transport.abort(error)
        elif missing := transport.undelivered:
            text = f"the peer has not yet taken the last {missing} octets; {why}"
            transport.delivery.be_late(Timeout(text))
            transport.fail(stream.error)
        else:
            self._leave_to_tcp()

    def _leave_to_tcp(self) -> None:
        assert self._stream.error
        self._transport.abort(self._stream.error, sockets.close_quietly)
