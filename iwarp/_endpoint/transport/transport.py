"""One connection's socket, with the engine that uses it and the stream that steers the engine."""

import os
import socket
from collections.abc import Callable
from typing import Any, Protocol

import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._causes import Code
from iwarp._endpoint.engine.interface import Engine, Resources, Verbs
from iwarp._endpoint.engine.native import NativeEngine
from iwarp._endpoint.engine.python import PythonEngine
from iwarp._endpoint.engine.queues import Budget
from iwarp._endpoint.engine.unconnected import Unconnected
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues.cq import CompletionChannel, RecvStall
from iwarp._endpoint.runtime.endings import afterwards
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, EventLoop, Timer, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._endpoint.transport.delivery import Delivery
from iwarp._errors import ConnectionLost, Error
from iwarp.accel._backend import HAS_ENGINE
from iwarp.mpa._negotiation import Negotiated
from iwarp.rdmap._counters import Counters, DirectionCounters, snapshot
from iwarp.rdmap._stream import Stream
from iwarp.rdmap._terminate import Terminate

USES_C = HAS_ENGINE

_PROBE_INTERVAL = 0.5


class Owner(Protocol):
    """What a transport tells the rest of its connection, under its lock."""

    def on_established(self) -> None: ...
    def on_starved(self) -> None: ...
    def on_receive_wanted(self) -> None: ...
    def on_ended(self, error: Error) -> None: ...

    def on_ending(self) -> None:
        """Something has happened on a connection that is closing or has failed."""

    def on_release(self) -> None:
        """The socket is about to be closed."""


class Transport:
    """Its methods need the lock, except `attend` and those that the event loop calls."""

    engine: Engine  # once there is a stream
    poller: Any = None  # the blocking front end's way to the socket

    def __init__(self, loop: EventLoop, resources: Resources, owner: Owner) -> None:
        self.loop, self.resources, self._owner = loop, resources, owner
        self.waitq, self.delivery = WaitQueue(), Delivery()
        self._unconnected = Unconnected(resources, self.attend)
        self.verbs: Verbs = self._unconnected  # and then the engine
        self.stream: Stream | None = None
        self.sock: socket.socket | None = None
        self.peer: Address | None = None
        self.local: Address | None = None
        self.negotiated: Negotiated | None = None
        self.set_up_sent, self.set_up_received = DirectionCounters(), DirectionCounters()
        self.channels: tuple[CompletionChannel, ...] = ()  # of the queues that it reports to
        self.receivers = 0  # how many calls wait for a Send
        self.established = self.ended = False  # as its owner has been told
        self.sent_fin = self._probing = self._has_asked = False
        self.given_up = False  # no close waits for it, though it goes on delivering what it has
        self._file: socket.SocketIO | None = None
        self._watched = 0
        self._deadline: float | None = None
        self._timer: Timer | None = None

    @property
    def error(self) -> Error | None:
        return self.stream.error if self.stream else self._unconnected.error

    @property
    def counters(self) -> Counters:
        sent, received = [self.set_up_sent], [self.set_up_received]
        if self.stream:
            sent.append(self.engine.counters(sent=True))
            received.append(self.engine.counters(sent=False))
        return snapshot(sent, received, self.error)

    def stall(self, *, of_posted_work: bool = False) -> RecvStall | None:
        """How far it had come, if unread Sends have stopped it. This needs no lock."""
        if not (self.stream and self.engine.paused and self.engine.unread):
            return None
        if of_posted_work and not self.engine.posted:
            return None
        counters = self.counters
        return RecvStall(self.engine.unread, counters.bytes_sent, counters.bytes_received)

    # The beginning

    def attach(self, sock: socket.socket, settings: Settings, *, given: bool = False) -> None:
        """`given` says that the application made the socket, and so might close it."""
        self.sock = sock
        sockets.prepare(sock)
        if given:  # an open file puts that off, or C could use a descriptor that is another's
            self._file = sock.makefile("rb", 0)
        if settings.keepalive:
            sockets.keep_alive(sock, settings.keepalive)
        self.local = sockets.short(sock.getsockname())

    def open(self, negotiated: Negotiated, budget: Budget | None) -> Stream:
        """Chooses the engine, for good. Give the stream its role, and then call `start`."""
        assert self.sock
        parts = self.sock, negotiated, self.resources, budget, self.attend
        if USES_C and type(self.sock) is socket.socket:
            self.engine = NativeEngine(*parts)
        else:
            self.engine = PythonEngine(*parts, self.waitq)
        self.negotiated, self.stream = negotiated, Stream(self.engine, negotiated)
        self.verbs = self.engine
        return self.stream

    def start(self, unsent: bytes, early: bytes, *, awaited: bool) -> None:
        self.engine.start(unsent, early, self.loop.has_progress_thread(), awaited)
        self.advance()

    # News

    def attend(self, *, advance: bool = False) -> None:
        """Acts on the engine's news, and wakes those whom it concerns."""
        try:
            with self.waitq.lock:
                while self.verbs.take_news() or advance:
                    self._advance()
                    advance = False
                self.waitq.notify()
                for channel in self.channels:
                    channel.notify()
        except BaseException:  # such as Ctrl-C. Each step can be taken again.
            if not self.waitq.inherited:
                self.loop.call_soon(self._recover)
            raise

    def advance(self) -> None:
        """To be called after the stream has been told to do something."""
        self.attend(advance=True)

    def resume(self) -> None:
        if self.stream:
            self._has_asked = False
            self.engine.resume()
            self.attend(advance=self.engine.wants_receive)

    def _recover(self) -> None:
        with self.waitq.lock:
            self._advance()  # which raises here, and not in `attend`, if it always will
        self.attend()

    def _advance(self) -> None:
        if stream := self.stream:
            failure = self.engine.failure
            stream.advance()
            if failure and self.sock:
                self._lose(stream, OSError(failure, os.strerror(failure)))
            if stream.established and not self.established:
                self.established = True
                self._owner.on_established()
            if self.engine.wants_receive and not self._has_asked:
                self._has_asked = True
                self._owner.on_receive_wanted()
        if (error := self.error) and not self.ended and (not stream or stream.ended):
            if stream:
                self.engine.drain(afterwards(error))
            self._owner.on_ended(error)
            self.ended = True
        if stream and self.sock and stream.error:
            self._owner.on_ending()
        if stream and self.sock:
            self._follow(stream, self.sock)

    def _follow(self, stream: Stream, sock: socket.socket) -> None:
        """Has the event loop call back when the engine or the stream next needs that."""
        engine, events = self.engine, 0
        if not engine.served:
            events = (READABLE if engine.reading else 0) | (WRITABLE if engine.writing else 0)
        self._watch(sock, events)
        self._set_timer(stream.deadline)
        if engine.starved:
            self._owner.on_starved()
        if engine.paused and not self._probing:
            self.loop.call_later(_PROBE_INTERVAL, self._probe)
            self._probing = True

    def _watch(self, sock: socket.socket, events: int) -> None:
        if events != self._watched:
            self._watched = -1  # unknown, should the call be interrupted
            self.loop.watch(sock, events, self.on_ready)
            self._watched = events

    def on_ready(self, events: int) -> None:
        self.engine.progress(events & READABLE > 0)
        self.attend()

    def _set_timer(self, deadline: float | None) -> None:
        if deadline != self._deadline:
            if self._timer:
                self._timer.cancel()
            if deadline is not None:
                self._timer = self.loop.call_later(deadline - now(), self.on_timer)
            self._deadline = deadline

    def on_timer(self) -> None:
        with self.waitq.lock:
            self._set_timer(None)
            if self.stream and self.sock:
                self.engine.progress(True)  # what is awaited may have come while we were held up
                self.stream.tick(now())
                self.advance()

    def _probe(self) -> None:
        """A socket that is not being read would not tell of a reset."""
        with self.waitq.lock:
            self._probing = False
            if not self.sock:
                return
            self.engine.progress(False)  # Ctrl-C may have kept a call from ending the pause
            if self.engine.paused and (
                code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            ):
                self.engine.fail(code)
            self.advance()

    # The end

    def close(self, failure: str | None = None) -> None:
        """Begins an orderly close. With a `failure`, the peer is told of one after the rest."""
        assert self.stream
        self.stream.close(failure)
        self.advance()

    def fail(self, error: Error) -> None:
        """Ends the connection, but still delivers every whole message, and then a Terminate."""
        assert self.stream
        self.stream.fail(error)
        self.given_up = True
        self.advance()

    def terminate(self, code: Code, why: str) -> None:
        assert self.stream
        header, length = self.engine.waiting_segment()
        self.stream.terminate(Terminate(code, len(header) + length or None, header), why)
        self.advance()

    def abort(self, error: Error, close: Callable[[socket.socket], None] = sockets.reset) -> None:
        self.release(close)
        if self.stream:
            self.stream.abort(error)
        else:
            self._unconnected.error = self._unconnected.error or error
        self.advance()

    def send_fin(self) -> None:
        if self.sock and not self.sent_fin:
            try:
                self.sock.shutdown(socket.SHUT_WR)
            except OSError:
                pass  # the next read tells how it was lost
            self.sent_fin = True

    def release(self, close: Callable[[socket.socket], None]) -> None:
        if sock := self.sock:
            if self.stream:
                self.engine.release()
            self._watch(sock, 0)
            self._set_timer(None)
            self._owner.on_release()
            self.sock = None
            if self._file:
                self._file.close()
            close(sock)

    @property
    def undelivered(self) -> int:
        """The octets of the application's messages that the peer's TCP has not acknowledged."""
        if not (self.sock and self.stream and (work_end := self.engine.work_end)):
            return 0
        sent = self.engine.counters(sent=True).octets + self.sent_fin
        return max(0, work_end - (sent - sockets.unacknowledged(self.sock)))

    def _lose(self, stream: Stream, error: OSError) -> None:
        missing, why = self.undelivered, sockets.reason(error)
        if missing:
            text = f"the connection was lost ({why}) before the peer took the last {missing} octets"
            self.delivery.lose(ConnectionLost(text))
        if isinstance(error, ConnectionError):
            stream.on_reset()
        else:
            stream.abort(ConnectionLost(f"TCP failed: {why}"))
        self.release(lambda lost: lost.close())
