"""An initiator's way to a TCP connection: the name, its addresses, and the host's port mapper."""

import errno
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from math import inf
from typing import NamedTuple

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._endpoint.options import Settings
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, Ready, Steps, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import SetupTimeout, Unreachable
from iwarp._mapper_query import Query
from iwarp._sockets import AddressInfo, Resolution

_RETRY_PAUSE = 0.1
_TICK = 0.01  # a wait watches one socket, so a second one is polled
_UNDER_WAY = 0, errno.EINPROGRESS, errno.EWOULDBLOCK


class Dialled(NamedTuple):
    sock: socket.socket
    address: AddressInfo
    is_mapped: bool  # the address is one that the port mapper gave


class Dialer:
    """If the connection is closed while these steps wait, they are not resumed."""

    def __init__(self, transport: Transport, settings: Settings) -> None:
        self._transport, self._settings = transport, settings
        self._without_mapper: set[str] = set()  # the hosts that have not answered a query

    def is_closed(self) -> object:
        return self._transport.error

    def until(self, sock: socket.socket, events: int, deadline: float) -> Steps[bool]:
        ready = Ready(sock, events, self.is_closed)
        yield ready, deadline
        return ready.is_met

    def resolve(self, host: str, port: int) -> Steps[Sequence[AddressInfo]]:
        timeout, waitq = self._settings.resolve_timeout, self._transport.waitq
        results: list[Resolution] = []

        def resolved(result: Resolution) -> None:
            with waitq.lock:
                results.append(result)
                waitq.notify()

        for attempt in range(self._settings.resolve_retries + 1):
            if attempt:
                yield self.is_closed, now() + _RETRY_PAUSE
            results.clear()
            self._transport.loop.resolve(host, port, resolved)
            yield (lambda: results or self.is_closed()), now() + timeout
            if results and not isinstance(results[0], OSError):
                return results[0]
        text = f"cannot resolve the name {host!r}{_tries(attempt)}"
        if results and isinstance(results[0], OSError):
            raise Unreachable(f"{text}: {sockets.reason(results[0])}", stage="resolve")
        raise SetupTimeout(f"{text}: timed out after {timeout:g} s", stage="resolve")

    def connect(
        self, target: Address, addresses: Sequence[AddressInfo], *, may_ask: bool
    ) -> Steps[Dialled]:
        """`may_ask` says whether to ask the port mapper of a host that refuses."""
        failures: dict[str, OSError] = {}
        mapped_failure = None
        for attempt in range(self._settings.connect_retries + 1):
            if attempt:
                yield self.is_closed, now() + _RETRY_PAUSE
            refusing = []
            for address in addresses:
                try:
                    with self._new_socket(address) as sock:
                        yield from self._reach(sock, address)
                        return Dialled(sock, address, is_mapped=False)
                except OSError as error:
                    failures[address[4][0]] = error.with_traceback(None)
                    if isinstance(error, ConnectionRefusedError):
                        refusing.append(address)
            for address in refusing if may_ask else ():
                try:
                    if mapped := (yield from self.connect_mapped(address)):
                        return mapped
                except Unreachable as error:  # its listener may be restarting
                    mapped_failure = error.with_traceback(None)
        if mapped_failure:
            raise mapped_failure
        why = "; ".join(
            sockets.reason(error) + (f" at {host}" if len(failures) > 1 else "")
            for host, error in failures.items()
        )
        text = f"TCP connect to {show(target)} failed{_tries(attempt)}: {why}"
        timed_out = any(isinstance(error, TimeoutError) for error in failures.values())
        raise (SetupTimeout if timed_out else Unreachable)(text, stage="connect")

    def connect_mapped(
        self, named: AddressInfo, silent: socket.socket | None = None, deadline: float = inf
    ) -> Steps[Dialled | None]:
        """Connects to the port that the host's mapper gives, if it gives another.

        The query ends at the `deadline`, or once the `silent` connection to `named` has input.
        """
        host, moved_to = named[4][0], None
        if self._settings.port_mapper is False or host in self._without_mapper:
            return None
        try:
            with self._new_socket(named) as sock:
                query = Query(sock, named[4])
                was_cut_short = yield from self._ask(query, silent, deadline)
                if not (query.is_answered or was_cut_short):
                    self._without_mapper.add(host)
                if moved_to := query.moved_to:
                    mapped = (*named[:4], moved_to)
                    log.connections.info("%s: mapped to port %d", show(named[4][:2]), moved_to[1])
                    if self._settings.pcap:
                        self._settings.pcap.add_datagrams(query.datagrams)
                    yield from self._reach(sock, mapped)
                    return Dialled(sock, mapped, is_mapped=True)
                sock.close()
        except Unreachable:
            raise
        except OSError as error:
            if moved_to:
                kind = SetupTimeout if isinstance(error, TimeoutError) else Unreachable
                raise kind(
                    f"the port mapper gave port {moved_to[1]} for {show(named[4][:2])}, and TCP"
                    f" connect to that failed: {sockets.reason(error)}"
                ) from None
        return None

    def _ask(self, query: Query, silent: socket.socket | None, deadline: float) -> Steps[bool]:
        """Returns whether it was cut short by input on the `silent` connection."""
        timeout = min(self._settings.connect_timeout, deadline - now())
        with closing(query.waits(timeout)) as waits:
            for asking, end in waits:
                yield from self.until(asking, READABLE, min(end, now() + _TICK) if silent else end)
                if silent and sockets.has_input(silent):
                    return True
        return False

    @contextmanager
    def _new_socket(self, address: AddressInfo) -> Iterator[socket.socket]:
        """It is closed if the block raises."""
        sock = sockets.close_in_children(socket.socket(address[0], socket.SOCK_STREAM))
        try:
            sock.setblocking(False)
            self._bind(sock)
            yield sock
        except BaseException:
            sock.close()
            raise

    def _bind(self, sock: socket.socket) -> None:
        if source := self._settings.source:
            found = [info[4] for info in sockets.numeric(*source) or () if info[0] == sock.family]
            try:
                if not found:
                    raise OSError("it is of another address family")
                if source[1]:  # a fallback binds the port again at once
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind(found[0])
            except OSError as error:
                why = sockets.reason(error)
                raise OSError(f"cannot bind the source {show(source)}: {why}") from None

    def _reach(self, sock: socket.socket, address: AddressInfo) -> Steps[None]:
        sockets.round_mss(sock, address[4])
        code, timeout = sock.connect_ex(address[4]), self._settings.connect_timeout
        # Only the wait tells. On Windows, `getpeername` succeeds while a connect is still pending.
        if code in _UNDER_WAY:
            if not (yield from self.until(sock, WRITABLE, now() + timeout)):
                raise TimeoutError(f"timed out after {timeout:g} s")
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # A reset this early still shows that a peer answered: it is for the handshake to see.
        if code not in (0, errno.ECONNRESET):
            raise OSError(code, os.strerror(code))


def _tries(last_attempt: int) -> str:
    return f" in {last_attempt + 1} tries" if last_attempt else ""
