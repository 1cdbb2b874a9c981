"""A non-blocking socket joined to the state machine: the only place where FPDUs meet TCP."""

import os
import socket
from collections import deque
from collections.abc import Callable
from math import inf

from iwarp import rdmap
from iwarp._endpoint import sockets
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.runtime import READABLE, WRITABLE, Runtime, Timer, now
from iwarp._errors import ConnectionLost, Error, Timeout
from iwarp.rdmap._events import Event

_READ_SIZE = 512 * 1024
_TURN = 2 << 20  # octets sent in one go, before other threads and connections have their turn
# The MSS grows with the peer's window, so it is read again: soon at first, and then seldom.
_MSS_INTERVALS = 32 * 1024, 1 << 20

# How long a close waits, while nothing moves, for the peer:
_DATA_PATIENCE = 10.0  # to take our messages
_ANSWER_PATIENCE = 2.0  # then to answer our Reads
_FIN_PATIENCE = 1.0  # then to close too, or to refuse our last message with a Terminate
_CHECK_INTERVAL = 0.05
_PROBE_INTERVAL = 0.5

HOLDING = "a responder may not send before the initiator has (see the option send_first)"

# Input is placed straight from the buffer that it was read into, so connections can share a few.
_read_buffers: deque[memoryview] = deque(maxlen=4)


class Link:
    """Every method needs the monitor's lock, except those that the runtime calls."""

    def __init__(
        self,
        machine: rdmap.Connection,
        runtime: Runtime,
        on_event: Callable[[Event], None],
    ) -> None:
        self.machine = machine
        self.runtime = runtime
        self.monitor = Monitor()
        self._on_event = on_event
        self.sock: socket.socket | None = None
        self.interest = 0  # the events for which `pump` is needed
        self.paused = False  # nothing is read, so that TCP pushes back
        self.unhurried = False  # a close has a timeout of its own, in place of our patience
        self.reported: Error | None = None  # what the application has been told
        self.undelivered: Error | None = None  # why the peer may lack something that we sent
        self._borrowed = False  # a caller is watching the socket, and so the runtime is not
        self._watched = 0
        self._eof = self._shut = self._probing = False
        self._until_mss, self._mss_interval = 0, _MSS_INTERVALS[0]
        self._deadline: float | None = None
        self._timer: Timer | None = None
        self._closing_timer: Timer | None = None
        self._progress, self._progressed = (0, 0), 0.0

    def attach(self, sock: socket.socket) -> None:
        sockets.prepare(sock)
        self.sock, self._eof = sock, False
        self._read_mss(sock)

    def borrow(self, borrowed: bool) -> None:
        self._borrowed = borrowed
        self._watch(self.interest)

    def pump(self, events: int = 0) -> None:
        """Reads if `events` says to, sends what can be sent, and reports what has happened."""
        machine, writing = self.machine, False
        try:
            if events & READABLE and self.sock and not self.paused:
                self._receive(self.sock)
            while True:
                if self.sock:
                    writing = self._transmit(self.sock)
                if not machine.events:
                    break
                while machine.events:
                    self._on_event(machine.events.popleft())
                if not machine.error:
                    break
        except BaseException as cause:
            self._break_off(cause)
            raise
        if machine.error and self.sock:
            self._wind_down(self.sock, writing)
        interest = (0 if self.paused or self._eof else READABLE) | (WRITABLE if writing else 0)
        if interest != self.interest and self.sock:
            self._watch(interest)
            if self.paused and not self._probing:
                self._probe_later()
        if (deadline := machine.deadline) != self._deadline:
            self._set_timer(deadline)
        self.monitor.changed()

    def abort(self, error: Error) -> None:
        self.release(sockets.reset)
        self.machine.abort(error)
        self.pump()

    def release(self, close: Callable[[socket.socket], None] = socket.socket.close) -> None:
        if sock := self.sock:
            self._watch(0)
            self.sock = None
            close(sock)
        if self._closing_timer:
            self._closing_timer.cancel()

    # Octets

    def _receive(self, sock: socket.socket) -> None:
        try:
            if not self._read(sock):
                self._eof = True
                self.machine.receive_eof()
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno is None:  # it is not the socket's, but a signal handler's
                raise
            self._lost(sock, error)

    def _read(self, sock: socket.socket) -> int:
        try:
            buffer = _read_buffers.pop()
        except IndexError:
            buffer = memoryview(bytearray(_READ_SIZE))
        try:
            if count := sock.recv_into(buffer):
                self.machine.receive_data(buffer[:count], now())
            return count
        finally:
            _read_buffers.append(buffer)

    def _transmit(self, sock: socket.socket) -> bool:
        """Returns whether there is more to send."""
        machine, turn = self.machine, _TURN
        while data := machine.data_to_send():
            if turn <= 0:
                return True
            try:
                count = sock.send(data, sockets.SEND_FLAGS)
            except BlockingIOError:
                return True
            except OSError as error:
                if error.errno is None:
                    raise
                self._drain(sock, error)
                return False
            machine.sent(count)
            turn -= count + 8192  # a system call costs about as much as that many octets
            self._until_mss -= count
            if self._until_mss < 0:
                self._read_mss(sock)
            if count < len(data):
                return True
        return False

    def _read_mss(self, sock: socket.socket) -> None:
        self._until_mss = self._mss_interval
        self._mss_interval = min(2 * self._mss_interval, _MSS_INTERVALS[1])
        self.machine.set_emss(sockets.emss(sock))

    # Failure

    def _probe_later(self) -> None:
        self._probing = True
        self.runtime.call_later(_PROBE_INTERVAL, self._probe)

    def _probe(self) -> None:
        """A socket that is not being read would not tell of a reset."""
        with self.monitor.lock:
            self._probing = False
            if not (self.sock and self.paused):
                return
            if code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._drain(self.sock, OSError(code, os.strerror(code)))
                self.pump()
            else:
                self._probe_later()

    def _drain(self, sock: socket.socket, error: OSError) -> None:
        """What came before the failure may be whole messages, or a Terminate that explains it."""
        try:
            while not self.machine.ended and self._read(sock):
                pass
        except OSError:
            pass
        if isinstance(error, BrokenPipeError) and self.machine.negotiated:
            self.machine.receive_eof()  # the peer's FIN came before its reset
        self._lost(sock, error)

    def _lost(self, sock: socket.socket, error: OSError) -> None:
        missing = self._missing(sock)
        self.release()
        if isinstance(error, ConnectionError):
            self.machine.receive_eof(reset=True)
        else:
            self.machine.abort(ConnectionLost(f"TCP failed: {sockets.reason(error)}"))
        if missing:
            self.undelivered = ConnectionLost(
                f"the connection was lost ({sockets.reason(error)})"
                f" before the peer took the last {missing} octets"
            )

    def _missing(self, sock: socket.socket) -> int:
        """The octets of the application's messages that the peer's TCP has not acknowledged."""
        return max(0, sockets.unacknowledged(sock) - self._shut - self.machine._trailing_octets)

    def _break_off(self, cause: BaseException) -> None:
        """The stream's state is unknown after an exception here, such as Ctrl-C, so end it."""
        error = ConnectionLost(f"the connection was broken off by {type(cause).__name__}")
        if isinstance(cause, MemoryError):  # raised between FPDUs, so a Terminate can still follow
            self.machine.fail(error)
            self.pump()
        else:
            self.abort(error)

    # Closing

    def _wind_down(self, sock: socket.socket, writing: bool) -> None:
        machine, self.paused = self.machine, False
        # Our Terminate could be lost to a reset, so after one we read until the peer closes too.
        ended = machine.ended and not writing
        if ended and (self._eof or not machine.counters.messages_sent["terminate"]):
            self.release(sockets.close_quietly)
            return
        if machine.finished_sending and not (writing or self._shut):
            self._shut = True
            try:
                sock.shutdown(socket.SHUT_WR)
            except OSError:
                pass  # the next read tells how it was lost
        if not self._closing_timer:
            self._progressed = now()
            self._closing_timer = self.runtime.call_later(_CHECK_INTERVAL, self._check_closing)

    def _check_closing(self) -> None:
        with self.monitor.lock:
            if not self.sock:
                return
            counters, unacknowledged = self.machine.counters, sockets.unacknowledged(self.sock)
            taken = counters.bytes_sent - unacknowledged >> 10  # in KiB, so nudges do not count
            progress = taken, 0 if self._shut else counters.bytes_received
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
                self._closing_timer = self.runtime.call_later(_CHECK_INTERVAL, self._check_closing)

    @property
    def _stuck(self) -> bool:
        return bool(self.interest & WRITABLE) or self.machine._holding

    def give_up(self, why: str) -> None:
        """Ends a close that the peer has not answered. Reads that it still owes are flushed."""
        sock, machine = self.sock, self.machine
        assert sock
        assert machine.error
        if self._stuck:
            cause = HOLDING if machine._holding else "the peer is not reading"
            self.undelivered = Timeout(f"messages were left unsent at the close: {cause}; {why}")
            self.abort(self.undelivered)
            return
        if missing := self._missing(sock):  # TCP goes on trying to deliver them
            self.undelivered = Timeout(f"the peer has not taken the last {missing} octets; {why}")
        self.release(sockets.close_quietly)
        self.abort(machine.error)

    # The runtime

    def _watch(self, interest: int) -> None:
        self.interest, wanted = interest, 0 if self._borrowed else interest
        if wanted != self._watched and self.sock:
            self._watched = wanted
            self.runtime.watch(self.sock, wanted, self._on_ready)

    def _on_ready(self, events: int) -> None:
        if not self._borrowed:
            with self.monitor.lock:
                self.pump(events)

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._deadline, self._timer = deadline, None
        if deadline is not None:
            self._timer = self.runtime.call_later(deadline - now(), self._on_timer)

    def _on_timer(self) -> None:
        with self.monitor.lock:
            self._set_timer(None)
            self.pump(READABLE)  # what is awaited may have come while this process was held up
            self.machine.tick(now())
            self.pump()
