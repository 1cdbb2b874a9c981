"""A non-blocking socket joined to the state machine: the only place where FPDUs meet TCP."""

import os
import socket
from collections import deque
from collections.abc import Callable
from enum import Enum

from iwarp import rdmap
from iwarp._arguments import Buffers, octets
from iwarp._endpoint import sockets
from iwarp._endpoint.closing import Closer
from iwarp._endpoint.inbox import Inbox
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.runtime import READABLE, WRITABLE, Runtime, Timer, now
from iwarp._endpoint.sockets import SEND_FLAGS
from iwarp._errors import ConnectionLost, Error
from iwarp.rdmap._work import SendWork

_READ_SIZE = 512 * 1024
_TURN = 2 << 20  # octets sent in one go, before other threads and connections have their turn
# The MSS grows with the peer's window, so it is read again: soon at first, and then seldom.
_MSS_INTERVALS = 32 * 1024, 1 << 20
_PROBE_INTERVAL = 0.5

_Came = Enum("_Came", "PLAIN_SENDS OTHER EOF")
_PLAIN_SENDS, _OTHER, _EOF = _Came  # the first changes nothing but the inbox

# Input is placed straight from the buffer that it was read into, so connections can share a few.
_read_buffers: deque[memoryview] = deque(maxlen=4)


class Link:
    """Every method needs the monitor's lock, except those that the runtime calls."""

    def __init__(
        self,
        machine: rdmap.Connection,
        runtime: Runtime,
        inbox: Inbox | None,
        on_events: Callable[[], None],
    ) -> None:
        self.machine = machine
        self.runtime = runtime
        self.monitor = Monitor()
        self._inbox, self._on_events = inbox, on_events
        self.sock: socket.socket | None = None
        self.on_release: Callable[[], None] | None = None
        self.interest = 0  # the events for which `pump` is needed
        self.paused = False  # nothing is read, so that TCP pushes back
        self.eof = False  # the peer's FIN has been read
        self.closer = Closer(self)
        self.promised: SendWork | None = None  # the last whose call returned before it was sent
        self.reported: Error | None = None  # what the application has been told
        self.undelivered: Error | None = None  # why the peer may lack something that we sent
        self.borrowed = False  # a caller is watching the socket, and so the runtime is not
        self._watched = 0
        self._probing = False
        self._until_mss, self._mss_interval = 0, _MSS_INTERVALS[0]
        self._deadline: float | None = None
        self._timer: Timer | None = None

    def attach(self, sock: socket.socket) -> None:
        sockets.prepare(sock)
        self.sock, self.eof = sock, False
        self._read_mss(sock)

    def borrow(self, borrowed: bool) -> None:
        self.borrowed = borrowed
        try:
            self._watch(self.interest)
        except BaseException as cause:
            self.break_off(cause)
            raise

    def pump(self, events: int = 0) -> None:
        """Reads if `events` says to, sends what can be sent, and reports what has happened."""
        machine, writing = self.machine, False
        try:
            if events & READABLE and (sock := self.sock) and not self.paused:
                try:
                    came = self._read(sock)
                except OSError as error:
                    self._read_failed(sock, error)
                else:
                    if came is _PLAIN_SENDS and events == READABLE:
                        return self.monitor.changed()
                    if came is _EOF:
                        self.eof = True
                        machine.receive_eof()
            while True:
                if self.sock:
                    writing = self._transmit(self.sock)
                if not machine.events:
                    break
                self._on_events()
                if not machine.error:
                    break
            if machine.error and self.sock:
                self.closer.wind_down(self.sock, writing)
            interest = (0 if self.paused or self.eof else READABLE) | (WRITABLE if writing else 0)
            if interest != self.interest and self.sock:
                self._watch(interest)
                if self.paused and not self._probing:
                    self._probe_later()
            if (deadline := machine.deadline) != self._deadline:
                self._set_timer(deadline)
            self.monitor.changed()
        except BaseException as cause:
            self.break_off(cause)
            raise

    def abort(self, error: Error) -> None:
        self.release(sockets.reset)
        self.machine.abort(error)
        self.pump()

    def release(self, close: Callable[[socket.socket], None]) -> None:
        if sock := self.sock:
            self._watch(0)
            self.sock = None
            if self.on_release:
                self.on_release()
            close(sock)
        self.closer.stop()

    # Octets

    def _read(self, sock: socket.socket) -> _Came:
        """Reads once. Raises what the socket does."""
        machine = self.machine
        try:
            buffer = _read_buffers.pop()
        except IndexError:
            buffer = memoryview(bytearray(_READ_SIZE))
        try:
            # An unfinished FPDU goes in front of what follows it, so that the two make one run.
            kept = len(machine._deframer.unfinished) if machine._deframer else 0
            stop = sock.recv_into(buffer[kept:] if kept else buffer)
            if not stop:
                return _EOF
            if kept:
                machine._give_back(buffer)
                stop += kept
            start = 0
            if (inbox := self._inbox) and (express := machine._express):
                start, payloads, length = express.unwrap(buffer, stop, inbox.max_message)
                self.paused = inbox.add_plain(payloads, length)
                if start == stop and not self.paused:
                    return _PLAIN_SENDS
            machine.receive_data(buffer[start:stop], now())
            return _OTHER
        finally:
            _read_buffers.append(buffer)

    def send_at_once(self, data: Buffers) -> bool:
        """Makes a plain Send if the express lane is clear, and says so. Takes the lock itself."""
        if type(data) is not bytes:
            if isinstance(data, list | tuple):
                return False
            data = octets(data)
        if self.monitor.held_here():
            return False
        with self.monitor.lock:
            express, sock = self.machine._express, self.sock
            try:
                if not (express and sock and (fpdu := express.wrap(data))):
                    return False
                try:
                    count = sock.send(fpdu, SEND_FLAGS)
                except OSError as error:
                    self._send_failed(sock, error)
                    count = 0
                else:
                    if not (rest := express.sent(fpdu, count)):
                        self._follow_mss(sock, count)
                        return True
                    self.promised = rest
                self.pump()
            except BaseException as cause:
                self.break_off(cause)
                raise
            return count > 0

    def _transmit(self, sock: socket.socket) -> bool:
        """Returns whether there is more to send."""
        machine, turn = self.machine, _TURN
        while data := machine.data_to_send():
            if turn <= 0:
                return True
            try:
                count = sock.send(data, SEND_FLAGS)
            except OSError as error:
                return self._send_failed(sock, error)
            machine.sent(count)
            turn -= count + 8192  # a system call costs about as much as that many octets
            self._follow_mss(sock, count)
            if count < len(data):
                return True
            del data  # or two records would be held at once
        return False

    def _follow_mss(self, sock: socket.socket, sent: int) -> None:
        self._until_mss -= sent
        if self._until_mss < 0:
            self._read_mss(sock)

    def _read_mss(self, sock: socket.socket) -> None:
        self._until_mss = self._mss_interval
        self._mss_interval = min(2 * self._mss_interval, _MSS_INTERVALS[1])
        self.machine.set_emss(sockets.emss(sock))

    # Failure

    def _send_failed(self, sock: socket.socket, error: OSError) -> bool:
        """Returns whether the socket is merely full."""
        if error.errno is None:  # it is not the socket's, but a signal handler's
            raise error
        if not (full := isinstance(error, BlockingIOError)):
            self._drain(sock, error)
        return full

    def _read_failed(self, sock: socket.socket, error: OSError) -> None:
        if error.errno is None:
            raise error
        if not isinstance(error, BlockingIOError):
            self._lost(sock, error)

    def _probe_later(self) -> None:
        self._probing = True
        self.runtime.call_later(_PROBE_INTERVAL, self._probe)

    def _probe(self) -> None:
        """A socket that is not being read would not tell of a reset."""
        with self.monitor.lock:
            self._probing = False
            if not (self.sock and self._inbox):
                return
            if not (self.paused and self._inbox.full):
                self.paused = False  # Ctrl-C may have stopped the `recv` that was to see to that
                self.pump()
            elif code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._drain(self.sock, OSError(code, os.strerror(code)))
                self.pump()
            else:
                self._probe_later()

    def _drain(self, sock: socket.socket, error: OSError) -> None:
        """What came before the failure may be whole messages, or a Terminate that explains it."""
        try:
            while not self.machine.ended:
                self._on_events()  # or a plain Send would reach the inbox ahead of earlier ones
                if self._read(sock) is _EOF:
                    break
        except OSError:
            pass
        if isinstance(error, BrokenPipeError) and self.machine.negotiated:
            self.machine.receive_eof()  # the peer's FIN came before its reset
        self._lost(sock, error)

    def _lost(self, sock: socket.socket, error: OSError) -> None:
        missing = self.closer.missing(sock)
        self.release(lambda lost: lost.close())
        if isinstance(error, ConnectionError):
            self.machine.receive_eof(reset=True)
        else:
            self.machine.abort(ConnectionLost(f"TCP failed: {sockets.reason(error)}"))
        if missing:
            self.undelivered = ConnectionLost(
                f"the connection was lost ({sockets.reason(error)})"
                f" before the peer took the last {missing} octets"
            )

    def break_off(self, cause: BaseException) -> None:
        """The stream's state is unknown after an exception here, such as Ctrl-C, so end it."""
        error = ConnectionLost(f"the connection was broken off by {type(cause).__name__}")
        if isinstance(cause, MemoryError):  # raised between FPDUs, so a Terminate can still follow
            self.machine._fail(error)
            self.pump()
        else:
            self.abort(error)

    # The runtime

    def _watch(self, interest: int) -> None:
        self.interest, wanted = interest, 0 if self.borrowed else interest
        if wanted != self._watched and self.sock:
            self._watched = -1  # unknown, should the call be interrupted
            self.runtime.watch(self.sock, wanted, self._on_ready)
            self._watched = wanted

    def _on_ready(self, events: int) -> None:
        if not self.borrowed:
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
