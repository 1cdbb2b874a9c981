"""The end of a link: when TCP sends its FIN, and how long we wait for a silent peer."""

import socket
from math import inf
from typing import TYPE_CHECKING

from iwarp._endpoint import sockets
from iwarp._endpoint.runtime import WRITABLE, Timer, now
from iwarp._errors import Timeout

if TYPE_CHECKING:
    from iwarp._endpoint.link import Link

# How long a close waits, while nothing moves, for the peer:
_DATA_PATIENCE = 10.0  # to take our messages
_ANSWER_PATIENCE = 2.0  # then to answer our Reads
_FIN_PATIENCE = 1.0  # then to close too, or to refuse our last message with a Terminate
_CHECK_INTERVAL = 0.05

HOLDING = "a responder may not send before the initiator has (see the option send_first)"


class Closer:
    """Every method needs the link's lock, except the one that the runtime calls."""

    __slots__ = ("_link", "_progress", "_progressed", "_shut", "_timer", "unhurried")

    def __init__(self, link: "Link") -> None:
        self._link = link
        self.unhurried = False  # a close has a timeout of its own, in place of our patience
        self._shut = False
        self._timer: Timer | None = None
        self._progress, self._progressed = (0, 0), 0.0

    def wind_down(self, sock: socket.socket, writing: bool) -> None:
        """To be called whenever anything has happened on a connection that is ending."""
        link, machine = self._link, self._link.machine
        link.paused = False
        # Our Terminate could be lost to a reset, so after one we read until the peer closes too.
        ended = machine.ended and not writing
        if ended and (link.eof or not machine.counters.messages_sent["terminate"]):
            link.release(sockets.close_quietly)
            return
        if machine.finished_sending and not (writing or self._shut):
            self._shut = True
            try:
                sock.shutdown(socket.SHUT_WR)
            except OSError:
                pass  # the next read tells how it was lost
        if not self._timer:
            self._progressed = now()
            self._timer = link.runtime.call_later(_CHECK_INTERVAL, self._check)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def missing(self, sock: socket.socket) -> int:
        """The octets of the application's messages that the peer's TCP has not acknowledged."""
        trailing = self._shut + self._link.machine._trailing_octets
        return max(0, sockets.unacknowledged(sock) - trailing)

    def _check(self) -> None:
        link = self._link
        with link.monitor.lock:
            if not link.sock:
                return
            counters, unacknowledged = link.machine.counters, sockets.unacknowledged(link.sock)
            taken = counters.bytes_sent - unacknowledged >> 10  # in KiB, so nudges do not count
            # Input that is only being dropped must not let a peer hold the socket open.
            progress = taken, 0 if self._shut or link.machine.ended else counters.bytes_received
            if progress != self._progress:
                self._progress, self._progressed = progress, now()
            if self._shut and not unacknowledged:
                patience = _FIN_PATIENCE
            elif self.unhurried:
                patience = inf
            else:
                patience = _DATA_PATIENCE if unacknowledged or self._stuck else _ANSWER_PATIENCE
            if now() - self._progressed >= patience:
                self.give_up(f"nothing has moved for {patience:g} s")
            else:
                self._timer = link.runtime.call_later(_CHECK_INTERVAL, self._check)

    @property
    def _stuck(self) -> bool:
        return bool(self._link.interest & WRITABLE) or self._link.machine._holding

    def give_up(self, why: str) -> None:
        """Ends a close that the peer has not answered. Reads that it still owes are flushed."""
        link, sock, machine = self._link, self._link.sock, self._link.machine
        assert sock
        assert machine.error
        if self._stuck:
            cause = HOLDING if machine._holding else "the peer is not reading"
            link.undelivered = Timeout(f"messages were left unsent at the close: {cause}; {why}")
            link.abort(link.undelivered)
            return
        if missing := self.missing(sock):  # TCP goes on trying to deliver them
            link.undelivered = Timeout(f"the peer has not taken the last {missing} octets; {why}")
        link.release(sockets.close_quietly)
        link.abort(machine.error)
