"""A client's MPA Request, from its arrival until it is answered."""

import copy
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import NamedTuple

from iwarp._addresses import Address, show
from iwarp._arguments import Buffer
from iwarp._endpoint import log, sockets
from iwarp._endpoint.arrivals import Arrival
from iwarp._endpoint.events import Mailbox
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.options import Settings
from iwarp._endpoint.rejected import Rejects
from iwarp._endpoint.runtime import Runtime, Timer
from iwarp._errors import Error, Timeout
from iwarp.mpa import Offer, StartupFrame
from iwarp.mpa._negotiation import make_rejection, make_reply
from iwarp.rdmap._tolerances import may_crash_siw

# After an answer has failed, how long the application has to give another before we reject.
_SECOND_CHANCE = 0.5


class Clientele(NamedTuple):
    """What a listener shares with its requests and connections. Only `rejects` needs its lock."""

    present: set[object]  # a token for each client, from its Request until its socket is closed
    warnings: log.Ration
    rejects: Rejects


class Accepted(NamedTuple):
    """What a connection takes over from a request."""

    sock: socket.socket
    peer: Address
    received: bytes
    mailbox: Mailbox | None
    warnings: log.Ration
    leave: Callable[[], None]  # frees its place among the listener's connections


class BaseRequest:
    """It is guarded by its listener's monitor, and may outlive the listener."""

    def __init__(
        self,
        runtime: Runtime,
        monitor: Monitor,
        settings: Settings,
        arrival: Arrival,
        clientele: Clientele,
        on_answer: Callable[["BaseRequest"], None],
    ) -> None:
        self._runtime, self._monitor, self._settings = runtime, monitor, settings
        self._sock, self._peer, self._frame, self._received = arrival
        self._on_answer, self._warnings = on_answer, clientele.warnings
        self._rejects = clientele.rejects
        clientele.present.add(token := object())
        self._leave = partial(clientele.present.discard, token)
        self._mailbox: Mailbox | None = None
        self._answer: Error | str | None = None
        self._timer: Timer | None = None
        self._failed = False
        self._expire_in(timeout := settings.handshake_timeout, f"within {timeout:g} s")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {show(self._peer)}>"

    @property
    def peer(self) -> Address:
        return self._peer

    @property
    def private_data(self) -> bytes:
        return self._frame.private_data

    @property
    def revision(self) -> int:
        return self._frame.revision

    @property
    def ird(self) -> int | None:
        """The initiator's IRD, or None if its Request does not say, as in revision 1."""
        return self._frame.enhanced.ird if self._frame.enhanced else None

    @property
    def ord(self) -> int | None:
        return self._frame.enhanced.ord if self._frame.enhanced else None

    def _expire_in(self, delay: float, when: str) -> None:
        def expire() -> None:
            with self._monitor.lock:
                self._turn_away(Timeout(f"the request was rejected, as it had no answer {when}"))

        if self._timer:
            self._timer.cancel()
        self._timer = self._runtime.call_later(delay, expire) if delay < inf else None

    def _turn_away(self, why: Error) -> None:
        """Rejects, with no word from the application. Needs the lock."""
        if self._answer is None:
            self._warnings.warning("%s: %s", show(self._peer), why)
            self._refuse(why, self._rejection(b"", None, None))

    def _refuse(self, answer: Error | str, rejection: bytes) -> None:
        self._claim(answer)
        self._leave()
        if isinstance(answer, Error):  # we may be overloaded, and have no reason to pass on
            sockets.close_quietly(self._sock, rejection)
        else:
            self._rejects.add(self._sock, rejection)

    def _pack(self, reply: StartupFrame) -> bytes:
        if may_crash_siw(self._frame, reply):
            text = "%s: a Reply with %d octets of private data crashes Linux siw, which this may be"
            self._warnings.warning(text, show(self._peer), len(reply.private_data))
        return reply.pack()

    def _claim(self, answer: Error | str) -> None:
        if isinstance(self._answer, Error):
            raise copy.copy(self._answer)
        if self._answer:
            raise ValueError(f"the request has already been {self._answer}")
        self._answer = answer
        if self._timer:
            self._timer.cancel()
        self._on_answer(self)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """An answer that fails must not leave the peer waiting."""
        try:
            yield
        except BaseException:
            with self._monitor.lock:
                if self._answer is None:
                    self._failed = True
                    self._expire_in(_SECOND_CHANCE, "after the first one failed")
            raise

    def _claim_for_accept(self, settings: Settings, runtime: Runtime) -> Accepted:
        if runtime != self._runtime:
            raise ValueError("the request belongs to another front end or event loop")
        self._pack(make_reply(self._frame, settings.offer)[0])  # an unfit offer raises here
        with self._monitor.lock:
            self._claim("accepted")
        return Accepted(
            self._sock, self._peer, self._received, self._mailbox, self._warnings, self._leave
        )

    def _reject(self, private_data: Buffer, ird: int | None, ord: int | None) -> None:
        with self._answering():
            rejection = self._rejection(private_data, ird, ord)
            with self._monitor.lock:
                self._refuse("rejected", rejection)

    def _rejection(self, private_data: Buffer, ird: int | None, ord: int | None) -> bytes:
        ours = self._settings.offer
        offer = Offer(
            crc=ours.crc,
            markers=ours.markers,
            rtr=ours.rtr,
            ird=ours.ird if ird is None else ird,
            ord=ours.ord if ord is None else ord,
            private_data=private_data,
        )
        return self._pack(make_rejection(self._frame, offer))
