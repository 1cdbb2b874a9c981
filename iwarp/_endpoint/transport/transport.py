"""A non-blocking socket joined to the state machine: the only place where FPDUs meet TCP."""

import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import iwarp._sockets as sockets
from iwarp._endpoint.queues.inbox import Inbox, RecvStall
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, EventLoop, Timer, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._endpoint.transport.delivery import Delivery
from iwarp._endpoint.transport.fast_path import BLOCKED, MISSED, FastPath
from iwarp._errors import ConnectionLost, Error
from iwarp._sockets import SEND_FLAGS
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._entries import Entry, work_of
from iwarp.rdmap._stream import Stream
from iwarp.rdmap._work import SendWork

_READ_SIZE = 512 * 1024
_TURN = 2 << 20  # octets sent in one go, before other threads and connections have their turn
# The MSS grows with the peer's window, so it is read again: soon at first, and then seldom.
_MSS_INTERVALS = 32 * 1024, 1 << 20
_PROBE_INTERVAL = 0.5

# Input is placed straight from the buffer that it was read into, so connections can share a few.
_read_buffers: deque[memoryview] = deque(maxlen=4)


class Owner(Protocol):
    """What a transport tells the rest of its connection."""

    def on_events(self) -> None:
        """The state machine has events, which are to be taken."""

    def on_ending(self, writing: bool) -> None:
        """Something has happened on a connection that is closing or has failed."""

    def on_release(self) -> None:
        """The socket is about to be closed."""


class Transport:
    """Only it writes its fields. Its methods need the lock, except those that the loop calls."""

    def __init__(
        self, protocol: Stream, loop: EventLoop, inbox: Inbox | None, owner: Owner, fast: FastPath
    ) -> None:
        self.protocol, self.loop, self._inbox, self._owner = protocol, loop, inbox, owner
        self.fast = fast
        self.waitq = WaitQueue()
        self.delivery = Delivery()
        self.sock: socket.socket | None = None
        self.interest = 0  # the events for which `progress` is needed
        self.paused = False  # nothing is read, so that TCP pushes back
        self.eof = self.sent_fin = False
        self.polled_by_caller = False  # and so not by the event loop
        self._file: socket.SocketIO | None = None
        self._watched = self._emss = 0
        self._probing = False
        self._until_mss, self._mss_interval = 0, _MSS_INTERVALS[0]
        self._deadline: float | None = None
        self._timer: Timer | None = None

    def attach(self, sock: socket.socket, *, given: bool = False) -> None:
        """`given` says that the application made the socket, and so might close it."""
        sockets.prepare(sock)
        if given:  # an open file puts that off, or C could use a descriptor that is another's
            self._file = sock.makefile("rb", 0)
        self.sock, self.eof = sock, False
        self._read_mss(sock)

    @property
    def counters(self) -> Counters:
        self.fast.update_counters()
        return self.protocol.counters

    def stall(self) -> RecvStall | None:
        """How far it had come, if unread Sends have stopped it. This needs no lock."""
        if not (self.paused and self._inbox):
            return None
        counters = self.protocol.counters
        return RecvStall(len(self._inbox.unread), counters.bytes_sent, counters.bytes_received)

    def post(self, works: Sequence[SendWork | Entry], *, report: bool) -> None:
        """Queues work that `Stream.check` has passed, and sends what can be sent."""
        try:
            if not (entries := self.fast.lent and self.fast.entries(works, report)):
                self.reclaim()
                for work in works:
                    self.protocol.post(
                        work_of(work) if isinstance(work, tuple) else work, report=report
                    )
        except BaseException as cause:
            self.abort_on_exception(cause)
            raise
        self.progress(0, entries or ())

    def progress(self, events: int = 0, new: Sequence[Entry] = ()) -> None:
        """Reads if `events` says to, sends what can be sent, and reports what has happened."""
        try:
            fast = self.fast
            if fast.lent and not (status := fast.progress(events & READABLE, new)) & MISSED:
                if self.protocol.events:
                    self._owner.on_events()
                if (interest := READABLE | WRITABLE * (status & BLOCKED)) != self.interest:
                    self._set_interest(interest)
            elif not (fast.lent and self._follow_mss()):
                self._advance_in_python(events)
            self.waitq.notify()
        except BaseException as cause:
            self.abort_on_exception(cause)
            raise

    def reclaim(self) -> None:
        """Takes the state back from the fast path. Whoever calls this then calls `progress`."""
        if not (self.fast.lent and (sock := self.sock)):
            return
        try:
            unread, eof, read_error, send_error = self.fast.reclaim()
            self._read_mss(sock)
            self.protocol.resume(unread)
            if send_error:
                self._drain(sock, send_error)
            elif read_error:
                self._lost(sock, read_error)
            elif eof:
                self.eof = True
                self.protocol.receive_eof()
        except BaseException as cause:
            self.abort_on_exception(cause)
            raise

    def _follow_mss(self) -> bool:
        """Reclaims after a miss. If only the MSS has changed, has the fast path go on at once."""
        before = self._emss
        self.reclaim()
        if self._emss == before or not self.sock or self.protocol.error:
            return False
        self._owner.on_events()
        self.fast.lend(self.sock, self._on_news, eagerly=True)
        if lent := self.fast.lent:
            self.progress()
        return lent

    def _advance_in_python(self, events: int) -> None:
        interest = self._advance(events)
        if self.sock:
            self.fast.lend(self.sock, self._on_news)
        self._set_interest(interest)
        if (deadline := self.protocol.deadline) != self._deadline:
            self._set_timer(deadline)

    def _advance(self, events: int) -> int:
        """Returns the events to wait for next."""
        protocol, writing = self.protocol, False
        if events & READABLE and (sock := self.sock) and not self.paused:
            self._receive(sock)
        while True:
            if self.sock:
                writing = self._transmit(self.sock)
            if not protocol.events:
                break
            self._owner.on_events()
            if not protocol.error:
                break
        self.paused = bool(self._inbox and self._inbox.full and not protocol.error)
        if self.paused and not self._probing:
            self._probe_later()
        if protocol.error and self.sock:
            self._owner.on_ending(writing)
        return (0 if self.paused or self.eof else READABLE) | (WRITABLE if writing else 0)

    # Octets

    def _receive(self, sock: socket.socket) -> None:
        try:
            if not self._read(sock):
                self.eof = True
                self.protocol.receive_eof()
        except OSError as error:
            if error.errno is None:  # it is not the socket's, but a signal handler's
                raise
            if not isinstance(error, BlockingIOError):
                self._lost(sock, error)

    def _read(self, sock: socket.socket) -> int:
        """Reads once, and returns how much. Raises what the socket does."""
        try:
            buffer = _read_buffers.pop()
        except IndexError:
            buffer = memoryview(bytearray(_READ_SIZE))
        try:
            if count := sock.recv_into(buffer):
                self.protocol.receive_data(buffer[:count], now())
            return count
        finally:
            _read_buffers.append(buffer)

    def _transmit(self, sock: socket.socket) -> bool:
        """Returns whether there is more to send."""
        protocol, turn = self.protocol, _TURN
        while data := protocol.data_to_send():
            if turn <= 0:
                return True
            try:
                count = sock.send(data, SEND_FLAGS)
            except BlockingIOError:
                return True
            except OSError as error:
                if error.errno is None:
                    raise
                self._drain(sock, error)
                return False
            protocol.sent(count)
            turn -= count + 8192  # a system call costs about as much as that many octets
            self._until_mss -= count
            if self._until_mss < 0:
                self._read_mss(sock)
            if count < len(data):
                return True
            del data  # or two records would be held at once
        return False

    def _read_mss(self, sock: socket.socket) -> None:
        self._until_mss = self._mss_interval
        self._mss_interval = min(2 * self._mss_interval, _MSS_INTERVALS[1])
        self._emss = sockets.emss(sock)
        self.protocol.set_emss(self._emss)

    # The end

    def close(self) -> None:
        """Begins an orderly close."""
        self.reclaim()
        self.protocol.close()
        self.progress()

    def abort(self, error: Error) -> None:
        self.release(sockets.reset)
        self.protocol.abort(error)
        self.progress()

    def abort_on_exception(self, cause: BaseException) -> None:
        """The stream's state is unknown after an exception here, such as Ctrl-C, so end it."""
        error = ConnectionLost(f"the connection was broken off by {type(cause).__name__}")
        if isinstance(cause, MemoryError):  # raised between FPDUs, so a Terminate can still follow
            if self.fast.lent:
                self.fast.reclaim()
            self.protocol.fail(error)
            self.progress()
        else:
            self.abort(error)

    def send_fin(self) -> None:
        if self.sock and not self.sent_fin:
            self.sent_fin = True
            try:
                self.sock.shutdown(socket.SHUT_WR)
            except OSError:
                pass  # the next read tells how it was lost

    def release(self, close: Callable[[socket.socket], None]) -> None:
        if sock := self.sock:
            if self.fast.lent:
                self.fast.reclaim()
            self._set_interest(0)
            self.sock = None
            self._owner.on_release()
            if self._file:
                self._file.close()
            close(sock)

    def undelivered(self, sock: socket.socket) -> int:
        """The octets of the application's messages that the peer's TCP has not acknowledged."""
        trailing = self.sent_fin + self.protocol.trailing_octets
        return max(0, sockets.unacknowledged(sock) - trailing)

    def _probe_later(self) -> None:
        self._probing = True
        self.loop.call_later(_PROBE_INTERVAL, self._probe)

    def _probe(self) -> None:
        """A socket that is not being read would not tell of a reset."""
        with self.waitq.lock:
            self._probing = False
            if not (self.sock and self.paused):
                return
            if code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._drain(self.sock, OSError(code, os.strerror(code)))
            self.progress()  # it also reads again, if Ctrl-C stopped the `recv` that was to

    def _drain(self, sock: socket.socket, error: OSError) -> None:
        """What came before the failure may be whole messages, or a Terminate that explains it."""
        try:
            while not self.protocol.ended and self._read(sock):
                pass
        except OSError:
            pass
        if isinstance(error, BrokenPipeError) and self.protocol.negotiated:
            self.protocol.receive_eof()  # the peer's FIN came before its reset
        self._lost(sock, error)

    def _lost(self, sock: socket.socket, error: OSError) -> None:
        missing, why = self.undelivered(sock), sockets.reason(error)
        self.release(lambda lost: lost.close())
        if isinstance(error, ConnectionError):
            self.protocol.receive_eof(reset=True)
        else:
            self.protocol.abort(ConnectionLost(f"TCP failed: {why}"))
        if missing:
            text = f"the connection was lost ({why}) before the peer took the last {missing} octets"
            self.delivery.lose(ConnectionLost(text))

    # The event loop

    def set_polled_by_caller(self, polled: bool) -> None:
        self.polled_by_caller = polled
        try:
            self._set_interest(self.interest)
        except BaseException as cause:
            self.abort_on_exception(cause)
            raise

    def _set_interest(self, interest: int) -> None:
        if self.sock:
            self.interest = interest
            wanted = 0 if self.polled_by_caller or self.fast.served else interest
            if wanted != self._watched:
                self._watched = -1  # unknown, should the call be interrupted
                self.loop.watch(self.sock, wanted, self._on_ready)
                self._watched = wanted

    def _on_ready(self, events: int) -> None:
        if not self.polled_by_caller:
            with self.waitq.lock:
                self.progress(events)

    def _on_news(self) -> None:
        with self.waitq.lock:
            self.progress()

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._deadline, self._timer = deadline, None
        if deadline is not None:
            self._timer = self.loop.call_later(deadline - now(), self._on_timer)

    def _on_timer(self) -> None:
        with self.waitq.lock:
            self._set_timer(None)
            self.progress(READABLE)  # what is awaited may have come while this process was held up
            self.reclaim()
            self.protocol.tick(now())
            self.progress()
