"""From a name to a connected socket: every address is tried, with timeouts and retries."""

import errno
import os
import socket
from collections.abc import Callable, Generator, Sequence
from functools import partial
from math import inf
from typing import Any, TypeAlias, TypeVar

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._endpoint.options import Settings
from iwarp._endpoint.runtime.loop import WRITABLE, EventLoop, Timer
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._errors import SetupTimeout, Unreachable
from iwarp._forks import close_in_children
from iwarp._sockets import AddressInfo, Resolution

T = TypeVar("T")
# Yields how long to wait; is sent what it was waiting for, or None when that time has passed.
_Stage: TypeAlias = Generator[float, Any, T]

_RETRY_PAUSE = 0.1
_UNDER_WAY = 0, errno.EINPROGRESS, errno.EWOULDBLOCK


class Connector:
    """Calls `done`, under its owner's lock, unless it is cancelled first."""

    def __init__(
        self,
        loop: EventLoop,
        waitq: WaitQueue,
        settings: Settings,
        done: Callable[[tuple[socket.socket, AddressInfo] | Unreachable], None],
    ) -> None:
        self._loop, self._waitq, self._settings, self._done = loop, waitq, settings, done
        self._turn = 0  # a callback from an earlier wait is stale
        self._timer: Timer | None = None

    def start(self, target: Address, known: AddressInfo | None = None) -> None:
        self._steps = self._run(target, known)
        self._advance(None)

    def cancel(self) -> None:
        self._next_turn()
        self._steps.close()

    def _next_turn(self) -> None:
        self._turn += 1
        if self._timer:
            self._timer.cancel()

    def _resume(self, turn: int, value: object = None) -> None:
        with self._waitq.lock:
            if turn == self._turn:
                self._advance(value)

    def _advance(self, value: object) -> None:
        self._next_turn()
        try:
            delay = self._steps.send(value)
        except StopIteration as stop:
            self._done(stop.value)
        except Unreachable as error:
            self._done(error.with_traceback(None))
        else:
            if delay < inf:
                self._timer = self._loop.call_later(delay, partial(self._resume, self._turn))

    def _run(
        self, target: Address, known: AddressInfo | None
    ) -> _Stage[tuple[socket.socket, AddressInfo]]:
        addresses = [known] if known else sockets.numeric(*target)
        addresses = addresses or (yield from self._resolve(*target))
        failures: dict[str, OSError] = {}
        for attempt in range(self._settings.connect_retries + 1):
            if attempt:
                yield _RETRY_PAUSE
            for address in addresses:
                try:
                    return (yield from self._connect(address)), address
                except OSError as error:
                    failures[address[4][0]] = error.with_traceback(None)
        why = "; ".join(
            sockets.reason(error) + (f" at {host}" if len(failures) > 1 else "")
            for host, error in failures.items()
        )
        text = f"TCP connect to {show(target)} failed{_tries(attempt)}: {why}"
        timed_out = any(isinstance(error, TimeoutError) for error in failures.values())
        raise (SetupTimeout if timed_out else Unreachable)(text, stage="connect")

    def _resolve(self, host: str, port: int) -> _Stage[Sequence[AddressInfo]]:
        timeout = self._settings.resolve_timeout
        for attempt in range(self._settings.resolve_retries + 1):
            if attempt:
                yield _RETRY_PAUSE
            self._loop.resolve(host, port, partial(self._resume, self._turn))
            result: Resolution | None = yield timeout
            if result and not isinstance(result, OSError):
                return result
        text = f"cannot resolve the name {host!r}{_tries(attempt)}"
        if isinstance(result, OSError):
            raise Unreachable(f"{text}: {sockets.reason(result)}", stage="resolve")
        raise SetupTimeout(f"{text}: timed out after {timeout:g} s", stage="resolve")

    def _connect(self, address: AddressInfo) -> _Stage[socket.socket]:
        family, _, _, _, where = address
        sock = close_in_children(socket.socket(family, socket.SOCK_STREAM))
        try:
            sock.setblocking(False)
            self._bind(sock)
            sockets.round_mss(sock, where)
            if (code := sock.connect_ex(where)) in _UNDER_WAY:
                code = 0 if sockets.is_connected(sock) else (yield from self._finish_connect(sock))
            # A reset this early still shows that a peer answered: it is for the handshake to see.
            if code not in (0, errno.ECONNRESET):
                raise OSError(code, os.strerror(code))
            return sock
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

    def _finish_connect(self, sock: socket.socket) -> _Stage[int]:
        timeout, resume = self._settings.connect_timeout, partial(self._resume, self._turn)
        self._loop.watch(sock, WRITABLE, resume)
        try:
            if not (yield timeout):
                raise TimeoutError(f"timed out after {timeout:g} s")
        finally:
            self._loop.watch(sock, 0, resume)
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def _tries(last_attempt: int) -> str:
    return f" in {last_attempt + 1} tries" if last_attempt else ""
