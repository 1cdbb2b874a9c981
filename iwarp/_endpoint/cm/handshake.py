"""An initiator's set-up, from a name to the MPA Reply. It reads from top to bottom.

The caller that waits for it runs its steps. With `wait=False`, the event loop does.
"""

import socket
from collections.abc import Callable
from math import inf
from typing import NamedTuple

import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._causes import Violation
from iwarp._endpoint.cm.dialer import Dialer, Dialled
from iwarp._endpoint.options import Settings
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, Steps, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import ConnectionLost, ProtocolError, Unreachable
from iwarp._mapper_query import SILENCE
from iwarp._sockets import SEND_FLAGS
from iwarp.mpa._negotiation import Negotiated, check_reply, read_reply
from iwarp.mpa._startup import StartupFrame
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._startup import Startup, refusal_of
from iwarp.rdmap._stream import terminated

_REFUSAL_TIMEOUT = 0.5  # how long the responder has to read our Terminate and close


class Agreed(NamedTuple):
    negotiated: Negotiated
    echoed: bool  # the Reply has the revision that was asked for
    early: bytes  # what came behind it


class _HungUp(Exception):
    """The peer "closed" or "reset" the connection."""


class _Moved(Exception):
    """The port mapper has given another port, to which TCP has connected."""

    def __init__(self, dialled: Dialled) -> None:
        self.dialled = dialled


class Handshake:
    """It leaves the socket with the transport, which closes it if an `Error` is raised."""

    _sock: socket.socket

    def __init__(
        self, transport: Transport, settings: Settings, on_fall_back: Callable[[str], None]
    ) -> None:
        self._transport, self._settings, self._on_fall_back = transport, settings, on_fall_back
        self._startup, self._dialer = Startup(), Dialer(transport, settings)
        self._dialled: Dialled | None = None  # a socket of the caller's cannot be dialled again

    def run(self, target: Address | socket.socket) -> Steps[Agreed]:
        if isinstance(target, socket.socket):
            self._attach(target, given=True)
        else:
            addresses = sockets.numeric(*target) or (yield from self._dialer.resolve(*target))
            self._use((yield from self._dialer.connect(target, addresses, may_ask=True)))
        try:
            try:
                reply = yield from self._get_reply()
            except (ProtocolError, ConnectionLost):  # what has the port may be no RDMA listener
                yield from self._ask_mapper()
                raise
        except _Moved as moved:
            self._startup = Startup()
            self._use(moved.dialled)
            reply = yield from self._get_reply()
        return (yield from self._agree(reply))

    # TCP

    def _use(self, dialled: Dialled) -> None:
        self._transport.release(sockets.reset)
        self._transport.peer, self._dialled = sockets.short(dialled.address[4]), dialled
        self._attach(dialled.sock, given=False)

    def _attach(self, sock: socket.socket, *, given: bool) -> None:
        if self._settings.pcap and self._transport.peer:
            sock = self._settings.pcap.tap(sock, self._transport.peer, initiator=True)
        self._sock = sock
        self._transport.attach(sock, self._settings, given=given)

    def _ask_mapper(
        self, silent: socket.socket | None = None, deadline: float = inf
    ) -> Steps[None]:
        """Raises `_Moved` if the listener has another port."""
        if not self._dialled or self._dialled.is_mapped:
            return
        named = self._dialled.address
        if mapped := (yield from self._dialer.connect_mapped(named, silent, deadline)):
            raise _Moved(mapped)

    # MPA

    def _get_reply(self) -> Steps[StartupFrame]:
        """Asks for revision 2 and, if the peer hangs up on that, for revision 1."""
        while True:
            self._startup.initiate(self._settings.offer, may_retry=self._dialled is not None)
            try:
                return (yield from self._exchange())
            except _HungUp as how:
                if error := self._startup.hung_up(str(how)):
                    raise error from None
                self._on_fall_back(f"the peer {how} the connection without a Reply")
            assert self._dialled
            _, address, is_mapped = self._dialled
            self._transport.release(sockets.reset)
            try:
                again = yield from self._dialer.connect(address[4][:2], [address], may_ask=False)
            except Unreachable as failure:
                failure.args = (f"the peer hung up on MPA revision 2, and then {failure}",)
                raise
            self._use(again._replace(is_mapped=is_mapped))

    def _agree(self, reply: StartupFrame) -> Steps[Agreed]:
        startup, offer = self._startup, self._settings.offer
        assert startup.request
        negotiated = self._transport.negotiated = read_reply(startup.request, reply, offer)
        try:
            check_reply(reply, offer)
        except Violation as violation:
            yield from self._refuse(refusal_of(violation, negotiated, offer, reply))
            raise terminated(violation.cause.value, violation) from None
        early = bytes(startup.received)
        self._transport.set_up_received.octets -= len(early)  # the engine counts them
        return Agreed(negotiated, reply.revision == startup.request.revision, early)

    def _exchange(self) -> Steps[StartupFrame]:
        """Sends the Request, and returns the Reply."""
        timeout, how = self._settings.handshake_timeout, "closed"
        deadline = now() + timeout
        try:
            try:
                if not (yield from self._send(self._startup.unsent, deadline)):
                    raise self._startup.timed_out(timeout)
            except ConnectionError:  # a Reply may have come all the same
                how = "reset"
            if not (yield from self._until(READABLE, now() + min(SILENCE, timeout / 2))):
                yield from self._ask_mapper(self._sock, deadline)
            while True:
                if (data := _receive(self._sock)) == b"":
                    raise _HungUp(how)
                self._transport.set_up_received.octets += len(data or b"")
                if data and (reply := self._startup.receive(data)):
                    return reply
                if now() >= deadline:
                    raise self._startup.timed_out(timeout)
                yield from self._until(READABLE, deadline)
        except OSError as error:
            if error.errno is None:  # it is ours, or a signal handler's
                raise
            if isinstance(error, ConnectionError):
                raise _HungUp("reset") from None
            raise ConnectionLost(f"TCP failed: {sockets.reason(error)}") from None

    def _until(self, events: int, deadline: float) -> Steps[bool]:
        return self._dialer.until(self._sock, events, deadline)

    def _send(self, data: bytes, deadline: float) -> Steps[bool]:
        """Returns whether all of it went by the deadline."""
        while data:
            try:
                count = self._sock.send(data, SEND_FLAGS)
            except BlockingIOError:
                if not (yield from self._until(WRITABLE, deadline)):
                    return False
            else:
                data = data[count:]
                self._transport.set_up_sent.octets += count
        return True

    def _refuse(self, pieces: list[tuple[float, bytes]]) -> Steps[None]:
        """Sends a Terminate. A reset could lose it, so we read until the peer closes too."""
        start, counts = now(), self._transport.set_up_sent
        counts.fpdus = counts.messages[Opcode.TERMINATE] = 1
        deadline = start + pieces[-1][0] + _REFUSAL_TIMEOUT
        try:
            for delay, piece in pieces:
                if delay:
                    yield self._dialer.is_closed, start + delay
                yield from self._send(piece, deadline)
            self._sock.shutdown(socket.SHUT_WR)
            while (yield from self._until(READABLE, deadline)) and now() < deadline:
                if _receive(self._sock) == b"":
                    return
        except OSError as error:
            if error.errno is None:
                raise


def _receive(sock: socket.socket) -> bytes | None:
    try:
        return sock.recv(4096)
    except BlockingIOError:
        return None
