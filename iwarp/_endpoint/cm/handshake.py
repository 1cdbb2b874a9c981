"""An initiator's set-up, from a name to the MPA Reply. It reads from top to bottom.

The caller that waits for it runs its steps. With `wait=False`, the event loop does.
"""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._causes import Violation
from iwarp._endpoint.options import Settings
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, Ready, Steps, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import ConnectionLost, SetupTimeout, Unreachable
from iwarp._sockets import SEND_FLAGS, AddressInfo, Resolution
from iwarp.mpa._negotiation import Negotiated, check_reply, read_reply
from iwarp.mpa._startup import StartupFrame
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._startup import Startup, refusal_of
from iwarp.rdmap._stream import terminated

_RETRY_PAUSE = 0.1
_REFUSAL_TIMEOUT = 0.5  # how long the responder has to read our Terminate and close
_UNDER_WAY = 0, errno.EINPROGRESS, errno.EWOULDBLOCK


class Agreed(NamedTuple):
    negotiated: Negotiated
    echoed: bool  # the Reply has the revision that was asked for
    early: bytes  # what came behind it


class _HungUp(Exception):
    """The peer "closed" or "reset" the connection."""


class Handshake:
    """It leaves the socket with the transport, which closes it if an `Error` is raised."""

    def __init__(
        self, transport: Transport, settings: Settings, on_fall_back: Callable[[str], None]
    ) -> None:
        self._transport, self._settings, self._on_fall_back = transport, settings, on_fall_back
        self._startup = Startup()

    def run(self, target: Address | socket.socket) -> Steps[Agreed]:
        startup, offer, address = self._startup, self._settings.offer, None
        if isinstance(target, socket.socket):
            sock = self._attach(target, given=True)
        else:
            addresses = sockets.numeric(*target) or (yield from self._resolve(*target))
            sock, address = yield from self._connect(target, addresses)
        while True:
            startup.initiate(offer, may_retry=address is not None)
            try:
                reply = yield from self._exchange(sock)
                break
            except _HungUp as how:
                if error := startup.hung_up(str(how)):
                    raise error from None
                self._on_fall_back(f"the peer {how} the connection without a Reply")
            assert address
            self._transport.release(sockets.reset)
            try:
                sock, _ = yield from self._connect(sockets.short(address[4]), [address])
            except Unreachable as failure:
                failure.args = (f"the peer hung up on MPA revision 2, and then {failure}",)
                raise
        assert startup.request
        negotiated = self._transport.negotiated = read_reply(startup.request, reply, offer)
        try:
            check_reply(reply, offer)
        except Violation as violation:
            yield from self._refuse(sock, refusal_of(violation, negotiated, offer, reply))
            raise terminated(violation.cause.value, violation) from None
        early = bytes(startup.received)
        self._transport.set_up_received.octets -= len(early)  # the engine counts them
        return Agreed(negotiated, reply.revision == startup.request.revision, early)

    # Waiting. If the connection is closed meanwhile, these steps are not resumed.

    def _is_closed(self) -> object:
        return self._transport.error

    def _until(self, sock: socket.socket, events: int, deadline: float) -> Steps[bool]:
        ready = Ready(sock, events, self._is_closed)
        yield ready, deadline
        return ready.is_met

    # TCP

    def _resolve(self, host: str, port: int) -> Steps[Sequence[AddressInfo]]:
        timeout, waitq = self._settings.resolve_timeout, self._transport.waitq
        results: list[Resolution] = []

        def resolved(result: Resolution) -> None:
            with waitq.lock:
                results.append(result)
                waitq.notify()

        for attempt in range(self._settings.resolve_retries + 1):
            if attempt:
                yield self._is_closed, now() + _RETRY_PAUSE
            results.clear()
            self._transport.loop.resolve(host, port, resolved)
            yield (lambda: results or self._is_closed()), now() + timeout
            if results and not isinstance(results[0], OSError):
                return results[0]
        text = f"cannot resolve the name {host!r}{_tries(attempt)}"
        if results and isinstance(results[0], OSError):
            raise Unreachable(f"{text}: {sockets.reason(results[0])}", stage="resolve")
        raise SetupTimeout(f"{text}: timed out after {timeout:g} s", stage="resolve")

    def _connect(
        self, target: Address, addresses: Sequence[AddressInfo]
    ) -> Steps[tuple[socket.socket, AddressInfo]]:
        failures: dict[str, OSError] = {}
        for attempt in range(self._settings.connect_retries + 1):
            if attempt:
                yield self._is_closed, now() + _RETRY_PAUSE
            for address in addresses:
                try:
                    sock = yield from self._connect_to(address)
                except OSError as error:
                    failures[address[4][0]] = error.with_traceback(None)
                    continue
                self._transport.peer = sockets.short(address[4])
                return self._attach(sock, given=False), address
        why = "; ".join(
            sockets.reason(error) + (f" at {host}" if len(failures) > 1 else "")
            for host, error in failures.items()
        )
        text = f"TCP connect to {show(target)} failed{_tries(attempt)}: {why}"
        timed_out = any(isinstance(error, TimeoutError) for error in failures.values())
        raise (SetupTimeout if timed_out else Unreachable)(text, stage="connect")

    def _connect_to(self, address: AddressInfo) -> Steps[socket.socket]:
        family, _, _, _, where = address
        sock = sockets.close_in_children(socket.socket(family, socket.SOCK_STREAM))
        try:
            sock.setblocking(False)
            self._bind(sock)
            sockets.round_mss(sock, where)
            code, timeout = sock.connect_ex(where), self._settings.connect_timeout
            if code in _UNDER_WAY and not sockets.is_connected(sock):
                if not (yield from self._until(sock, WRITABLE, now() + timeout)):
                    raise TimeoutError(f"timed out after {timeout:g} s")
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # A reset this early still shows that a peer answered: it is for the handshake to see.
            if code not in (*_UNDER_WAY, errno.ECONNRESET):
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

    def _attach(self, sock: socket.socket, *, given: bool) -> socket.socket:
        if self._settings.pcap and self._transport.peer:
            sock = self._settings.pcap.tap(sock, self._transport.peer, initiator=True)
        self._transport.attach(sock, self._settings, given=given)
        return sock

    # MPA

    def _exchange(self, sock: socket.socket) -> Steps[StartupFrame]:
        """Sends the Request, and returns the Reply."""
        timeout, how = self._settings.handshake_timeout, "closed"
        deadline = now() + timeout
        try:
            try:
                if not (yield from self._send(sock, self._startup.unsent, deadline)):
                    raise self._startup.timed_out(timeout)
            except ConnectionError:  # a Reply may have come all the same
                how = "reset"
            while True:
                in_time = yield from self._until(sock, READABLE, deadline)
                if (data := _receive(sock)) == b"":
                    raise _HungUp(how)
                self._transport.set_up_received.octets += len(data or b"")
                if data and (reply := self._startup.receive(data)):
                    return reply
                if not in_time or now() >= deadline:
                    raise self._startup.timed_out(timeout)
        except OSError as error:
            if error.errno is None:  # it is ours, or a signal handler's
                raise
            if isinstance(error, ConnectionError):
                raise _HungUp("reset") from None
            raise ConnectionLost(f"TCP failed: {sockets.reason(error)}") from None

    def _send(self, sock: socket.socket, data: bytes, deadline: float) -> Steps[bool]:
        """Returns whether all of it went by the deadline."""
        while data:
            try:
                count = sock.send(data, SEND_FLAGS)
            except BlockingIOError:
                if not (yield from self._until(sock, WRITABLE, deadline)):
                    return False
            else:
                data = data[count:]
                self._transport.set_up_sent.octets += count
        return True

    def _refuse(self, sock: socket.socket, pieces: list[tuple[float, bytes]]) -> Steps[None]:
        """Sends a Terminate. A reset could lose it, so we read until the peer closes too."""
        start, counts = now(), self._transport.set_up_sent
        counts.fpdus = counts.messages[Opcode.TERMINATE] = 1
        deadline = start + pieces[-1][0] + _REFUSAL_TIMEOUT
        try:
            for delay, piece in pieces:
                if delay:
                    yield self._is_closed, start + delay
                yield from self._send(sock, piece, deadline)
            sock.shutdown(socket.SHUT_WR)
            while (yield from self._until(sock, READABLE, deadline)) and now() < deadline:
                if _receive(sock) == b"":
                    return
        except OSError as error:
            if error.errno is None:
                raise


def _receive(sock: socket.socket) -> bytes | None:
    try:
        return sock.recv(4096)
    except BlockingIOError:
        return None


def _tries(last_attempt: int) -> str:
    return f" in {last_attempt + 1} tries" if last_attempt else ""
