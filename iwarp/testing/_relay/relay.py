"""`Relay`: the listener, a thread for each connection, and the events."""

import ipaddress
import itertools
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._arguments import seconds
from iwarp._errors import Timeout, Unreachable
from iwarp._mapper_answers import answering
from iwarp._pcap.writer import recording
from iwarp.testing._peer import Path
from iwarp.testing._relay.conversation import Conversation, Event
from iwarp.testing._relay.dialer import Route
from iwarp.testing._relay.faults import Side
from iwarp.testing._relay.handshake import Limits
from iwarp.testing._relay.legs import Legs
from iwarp.testing._relay.rules import Rule, Rules

MAX_CONNECTIONS = 256  # later ones wait in TCP's backlog
MAX_EVENTS = 10_000

_EVENT_TYPES = "connection", "rewrite", "fault", "reaction", "error", "end"
_CLOSE_TIMEOUT = 0.5
_ACCEPT_PAUSE = 0.1


class Relay:
    """Stands between two iWARP peers, and makes faults in what passes between them.

    The responder is at `host` and `port`. The relay listens at `listen`, by default on any free
    port of 127.0.0.1, and initiators connect to its `address`. It works in threads of its own.

    `faults` are texts such as "bad-crc:op=write,nth=3", and `seed` fixes those with a `chance`.
    `rule` is a function that is called with each `Fpdu`, one call at a time. It returns None to
    let the FPDU pass, an action such as "drop", a `Segment` to send in its place, or a list of
    actions and segments. If it raises, that connection is reset and `close` raises the exception.

    `revision=1` refuses each Request of revision 2. `rtr` narrows the kinds of RTR, and `ird` and
    `ord` lower the initiator's Read depths. `pcap` is a file in which to record both legs.
    `on_event` is called with each of the `events`. `timeout` bounds the connection to the
    responder, and the wait for a side to close after a fault has closed the connection.
    `port_mapper` is the option of `connect` and `listen`, for the two sides in turn.
    """

    def __init__(
        self,
        host: str,
        port: int,
        *,
        listen: tuple[str, int] = ("127.0.0.1", 0),
        faults: str | Iterable[str] = (),
        rule: Rule | None = None,
        seed: int = 0,
        revision: int | None = None,
        rtr: str | Iterable[str] | None = None,
        ird: int | None = None,
        ord: int | None = None,
        pcap: Path | None = None,
        on_event: Callable[[Event], object] | None = None,
        timeout: float = 10,
        port_mapper: bool | None = None,
    ) -> None:
        self._rules, self._limits = Rules(faults, rule, seed), Limits(revision, rtr, ird, ord)
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be a function, not {type(on_event).__name__}")
        if not isinstance(listen, tuple) or len(listen) != 2:
            raise TypeError(f"listen must be a host and a port, not {listen!r}")
        timeout = seconds("timeout", timeout)
        target = sockets.checked_address(host, port, lowest_port=1)
        where = sockets.checked_address(*listen, lowest_port=0)
        if isinstance(resolved := sockets.look_up(*target), OSError):
            why = sockets.reason(resolved)
            raise Unreachable(f"cannot connect to {show(target)}: {why}", stage="resolve")

        self._server = sockets.listening(where, sockets.look_up(*where))
        self._server.setblocking(False)
        self.address: Address = sockets.short(self._server.getsockname())
        self._mapper = ExitStack()
        try:
            if any(_is_at(self.address, sockets.short(each[4])) for each in resolved):
                raise ValueError(f"the relay would connect to itself, at {show(target)}")
            if port_mapper:
                self._mapper.enter_context(answering(self._server))
            file = recording(pcap)  # last, since a relay that has the port may have this file too
        except BaseException:
            self._stop_listening()
            raise
        stop, self._stopper = socket.socketpair()
        self._route = Route(target, resolved, timeout, file, stop, port_mapper is not False)
        self._selector = selectors.DefaultSelector()
        for each in (self._server, stop):
            self._selector.register(each, selectors.EVENT_READ)
        self._on_event = on_event
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._closing = False
        self._error: BaseException | None = None
        self._acceptor = threading.Thread(target=self._accept, name="iwarp relay", daemon=True)
        self._acceptor.start()

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 events, oldest first, as the dictionaries that `--json` prints."""
        with self._changed:
            return list(self._events)

    @property
    def unmade(self) -> list[str]:
        """Those of the `faults` that it has not yet had the chance to make."""
        return self._rules.unmade

    def wait_for(self, type: str, *, timeout: float = 10, **fields: Any) -> Event:
        """Returns the first of the `events` that has this type and these values in its fields.

        It waits for one if need be, and raises `iwarp.Timeout` after `timeout` seconds.
        """
        if type not in _EVENT_TYPES:
            raise ValueError(f"type must be one of {', '.join(_EVENT_TYPES)}, not {type!r}")
        wanted = {"type": type, **fields}.items()

        def find() -> Event | None:
            return next((event for event in self._events if wanted <= event.items()), None)

        with self._changed:
            if event := self._changed.wait_for(find, min(seconds("timeout", timeout), 1e6)):
                return event
        raise Timeout(f"the relay had no event with {dict(wanted)} within {timeout:g} s")

    def close(self) -> None:
        """Stops listening, gives the connections half a second to end, and resets the rest.

        It raises the first exception that `rule` or `on_event` raised. Closing twice is harmless.
        When one of those two functions calls it, it resets the connections and does not wait.
        """
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            if threading.current_thread() in self._threads:  # it holds a lock that the others need
                self._stopper.close()
                return
            self._changed.wait_for(lambda: not self._threads, _CLOSE_TIMEOUT)
            threads = [self._acceptor, *self._threads]
        self._stopper.close()
        for thread in threads:
            thread.join()
        self._route.stop.close()
        error, self._error = self._error, None
        if error:
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop_listening(self) -> None:
        sockets.stop_listening(self._server)
        self._mapper.close()

    def _accept(self) -> None:
        numbers = itertools.count(1)
        with self._selector:
            while True:
                self._selector.select()
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._closing or len(self._threads) < MAX_CONNECTIONS
                    )
                    if self._closing:
                        self._stop_listening()
                        return
                    try:
                        sock, peer = self._server.accept()
                    except OSError:  # the client has gone, or no descriptor is free just now
                        self._changed.wait(_ACCEPT_PAUSE)
                        continue
                    arguments = next(numbers), sock, sockets.short(peer)
                    thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
                    self._threads.add(thread)
                    thread.start()

    def _serve(self, number: int, sock: socket.socket, peer: Address) -> None:
        ends: dict[Side, str] = {"initiator": show(peer), "responder": show(self._route.target)}
        conversation = Conversation(number, ends, self._rules, self._limits, self._report)
        try:
            try:
                Legs(conversation, self._route).run(sock, peer)
            except Exception as error:
                conversation.say("error", f"reset, after {error!r}")
                raise
            finally:
                conversation.finish()
        except BaseException as error:  # which includes pytest's own, from a rule
            self._error = self._error or error
        finally:
            with self._changed:
                self._threads.remove(threading.current_thread())
                self._changed.notify_all()

    def _report(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)
            self._changed.notify_all()
            if self._on_event:
                self._on_event(event)


def _is_at(listener: Address, target: Address) -> bool:
    ours, theirs = (ipaddress.ip_address(host) for host, _ in (listener, target))
    if theirs.is_unspecified:  # a connection to it goes to loopback
        theirs = ipaddress.ip_address("127.0.0.1" if theirs.version == 4 else "::1")
    takes_all = ours.is_unspecified and ours.version >= theirs.version and theirs.is_loopback
    return listener[1] == target[1] and (ours == theirs or takes_all)
