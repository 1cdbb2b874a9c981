"""A client's MPA Request, from its arrival until it is answered."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any, NamedTuple

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._arguments import Buffer
from iwarp._endpoint.cm.acceptor import Arrival
from iwarp._endpoint.cm.budget import SharedBudget
from iwarp._endpoint.cm.rejects import LingeringRejects
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues.events import EventChannel
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.loop import EventLoop, Timer
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._errors import Error, Timeout
from iwarp.mpa import Negotiated, Offer, StartupFrame
from iwarp.mpa._negotiation import make_rejection, make_reply
from iwarp.rdmap._tolerances import check_reply_size, fit_rejection

# After an answer has failed, how long the application has to give another before we reject.
_SECOND_CHANCE = 0.5


class ListenerShared(NamedTuple):
    """What a listener shares with its requests and connections. Only `rejects` needs its lock."""

    present: set[object]  # a token for each client, from its Request until its socket is closed
    warnings: log.RateLimiter
    rejects: LingeringRejects
    budget: SharedBudget


class Accepted(NamedTuple):
    """What a connection takes over from a request."""

    sock: socket.socket
    peer: Address
    negotiated: Negotiated
    reply: bytes
    received: bytes
    request_size: int  # how much of `received` the Request takes up
    channel: EventChannel | None
    shared: ListenerShared
    leave: Callable[[], None]  # frees its place among the listener's connections


class PendingRequest:
    """It is guarded by its listener's lock, and may outlive the listener."""

    def __init__(
        self,
        loop: EventLoop,
        waitq: WaitQueue,
        settings: Settings,
        arrival: Arrival,
        shared: ListenerShared,
        on_answer: Callable[["PendingRequest"], None],
    ) -> None:
        self._loop, self._waitq, self.settings = loop, waitq, settings
        self._sock, self.peer, self.frame, self._received, self._size = arrival
        self.address = sockets.short(self._sock.getsockname())
        self._on_answer, self._shared = on_answer, shared
        shared.present.add(token := object())
        self._leave = partial(shared.present.discard, token)
        self.channel = EventChannel(loop, settings.on_event) if settings.on_event else None
        self._answer: Error | str | None = None
        self._timer: Timer | None = None
        self.failed = self.is_unwanted = False
        self.accepted_by: Any = None  # for a server, whose `on_event` handler may drop it
        self._expire_in(timeout := settings.handshake_timeout, f"within {timeout:g} s")

    def _expire_in(self, delay: float, when: str) -> None:
        def expire() -> None:
            with self._waitq.lock:
                self.auto_reject(Timeout(f"the request was rejected, as it had no answer {when}"))

        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, expire) if delay < inf else None

    def auto_reject(self, why: Error) -> None:
        """Rejects, with no word from the application. Needs the lock."""
        if self._answer is None:
            self._shared.warnings.warning("%s: %s", show(self.peer), why)
            self._refuse(why, self._rejection(b"", None, None).pack())

    def _refuse(self, answer: Error | str, rejection: bytes) -> None:
        self._claim(answer)
        self._leave()
        if isinstance(answer, Error):  # we may be overloaded, and have no reason to pass on
            sockets.close_quietly(self._sock, rejection)
        else:
            self._shared.rejects.add(self._sock, rejection)

    @property
    def is_open(self) -> bool:
        """Nobody has answered it, or tried to."""
        return self._answer is None and not (self.failed or self.is_unwanted)

    def _pack(self, reply: StartupFrame, large_reply: bool) -> bytes:
        if not large_reply:
            check_reply_size(self.frame, reply)
        return reply.pack()

    def _claim(self, answer: Error | str) -> None:
        if isinstance(self._answer, Error):
            raise to_raise(self._answer)
        if self._answer:
            raise ValueError(f"the request has already been {self._answer}")
        self._answer = answer
        if self._timer:
            self._timer.cancel()
        self._on_answer(self)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """An answer that fails must not leave the peer waiting."""
        try:
            yield
        except BaseException:
            with self._waitq.lock:
                if self._answer is None:
                    self.failed = True
                    self._expire_in(_SECOND_CHANCE, "after the first one failed")
            raise

    def claim_for_accept(self, connection: object, settings: Settings, loop: EventLoop) -> Accepted:
        if loop != self._loop:
            raise ValueError("the request belongs to another front end or event loop")
        frame, negotiated = make_reply(self.frame, settings.answer_to(self.frame))
        reply = self._pack(frame, settings.large_reply)
        with self._waitq.lock:
            self._claim("accepted")
        self.accepted_by = connection if self.channel else None
        arrival = self._sock, self.peer, negotiated, reply, self._received, self._size
        return Accepted(*arrival, self.channel, self._shared, self._leave)

    def reject(
        self, private_data: Buffer, ird: int | None, ord: int | None, large_reply: bool
    ) -> None:
        with self.answering():
            frame = self._rejection(private_data, ird, ord)
            rejection = self._pack(frame, large_reply or self.settings.large_reply)
            with self._waitq.lock:
                self._refuse("rejected", rejection)

    def _rejection(self, private_data: Buffer, ird: int | None, ord: int | None) -> StartupFrame:
        ours, theirs = self.settings.offer, self.frame.enhanced
        if ord is None:  # a higher one would say that the client's IRD is why (RFC 6581, 9.1)
            ord = min(ours.ord, theirs.ird) if theirs else ours.ord
        offer = Offer(
            crc=ours.crc,
            markers=ours.markers,
            rtr=ours.rtr,
            ird=ours.ird if ird is None else ird,
            ord=ord,
            private_data=private_data,
        )
        return fit_rejection(self.frame, make_rejection(self.frame, offer))


class BaseRequest:
    """What the application sees of a request, in either front end."""

    def __init__(self, pending: PendingRequest) -> None:
        self._pending = pending

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {show(self._pending.peer)}>"

    @property
    def peer(self) -> Address:
        """The client's host and port."""
        return self._pending.peer

    @property
    def address(self) -> Address:
        """The host and port that the client connected to."""
        return self._pending.address

    @property
    def private_data(self) -> bytes:
        """The octets that the client's program sent with its request."""
        return self._pending.frame.private_data

    @property
    def revision(self) -> int:
        """The revision of MPA that the client asks for: 1 or 2."""
        return self._pending.frame.revision

    @property
    def ird(self) -> int | None:
        """How many Reads the client will serve at once, or None if it does not say."""
        enhanced = self._pending.frame.enhanced
        return enhanced.ird if enhanced else None

    @property
    def ord(self) -> int | None:
        """How many Reads the client wants to have outstanding, or None if it does not say."""
        enhanced = self._pending.frame.enhanced
        return enhanced.ord if enhanced else None


def let_in(request: BaseRequest) -> bool:
    """Whether a server is to accept a request that its `on_event` handler has seen."""
    return request._pending.is_open


def accepted_by(request: BaseRequest) -> Any:
    """The connection that has accepted it, or None."""
    return request._pending.accepted_by


def pending_of(request: BaseRequest) -> PendingRequest:
    if not isinstance(request, BaseRequest):
        raise TypeError(f"expected a Request, not {type(request).__name__}")
    return request._pending
