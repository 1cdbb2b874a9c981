"""What each side does between the MPA Reply and the first FPDU that it gets from its peer."""

from math import inf

from iwarp._errors import SetupTimeout
from iwarp.mpa._negotiation import Negotiated, Offer
from iwarp.mpa._startup import Rtr, StartupFrame
from iwarp.rdmap import _tolerances
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._sender import Sender
from iwarp.rdmap._work import NULL_REMOTE, Read, ReadOrAtomic, Send, SendWork, Write

_FRAMING = 64  # at least what a small message adds to its payload


class InitiatorRtr:
    """Sends the RTR, then makes sure that the responder reads what follows."""

    def __init__(
        self, queue: SendQueue, sender: Sender, negotiated: Negotiated, now: float, lost_rtr: bool
    ) -> None:
        self._queue, self._sender = queue, sender
        self._replied = now
        self._stand_in = now + _tolerances.STAND_IN_RTR if lost_rtr else inf
        self._wake_ups = [now + delay for delay in reversed(_tolerances.WAKE_UP_WRITES)]
        self._patient = True  # the peer may yet be shown to have read what we sent
        self.closing_read: Read | None = None
        self._room = _tolerances.FIRST_FLIGHT
        may_be_siw = negotiated.rtr is not Rtr.SEND and not negotiated.markers_out
        if may_be_siw and negotiated.ord and negotiated.peer_ird:  # or a Read could be refused
            queue.gate = self._admits
        if negotiated.rtr:  # not even a response may go before it (RFC 6581 section 5)
            sender.give_work_the_turn()
        if negotiated.rtr is Rtr.SEND:
            queue.post_internal(Send(b""))
        elif negotiated.rtr:
            queue.post_internal(
                Read(NULL_REMOTE) if negotiated.rtr is Rtr.READ else Write(b"", NULL_REMOTE)
            )

    @property
    def deadline(self) -> float | None:
        return self._wake_ups[-1] if self._wake_ups else None

    def tick(self, now: float) -> None:
        while self._wake_ups and self._wake_ups[-1] <= now:
            self._wake_ups.pop()
        self._patient = now < self._replied + _tolerances.CLOSING_WAKE_UPS
        if now >= self._replied + _tolerances.FIRST_FLIGHT_WAIT:
            self._queue.gate = None
        if self._sender.at_rest and (self._sender.framer.fpdus or now >= self._stand_in):
            self._queue.post_internal(Write(b"", NULL_REMOTE))

    def _admits(self, work: SendWork) -> bool:
        size = _FRAMING + (0 if isinstance(work, ReadOrAtomic) else work.length)
        if size <= self._room:
            self._room -= size
            return True
        if not self._queue.outstanding:
            self._queue.post_internal(Read(NULL_REMOTE))
        return False

    def may_close(self) -> bool:
        """To be asked when all work is done. May post the Read that is then to be waited for."""
        if not self._sender.framer.fpdus:
            return True
        if not self._queue.ord:
            return not self._patient
        self.closing_read = Read(NULL_REMOTE)
        self._queue.post_internal(self.closing_read)
        return False


class ResponderRtr:
    """Holds its FPDUs back, since the initiator sends first (RFC 5044 section 7.1.2, rule 4)."""

    closing_read = None

    def __init__(
        self, sender: Sender, rtr: Rtr | None, now: float, timeout: float, send_first: bool
    ) -> None:
        self._sender, self._rtr, self._timeout = sender, rtr, timeout
        self.deadline: float | None = None
        if rtr:
            self.deadline = now + timeout if timeout < inf else None
        elif send_first:
            self.deadline = now + _tolerances.QUIET_AFTER_REPLY
        sender.held = True

    def tick(self, now: float) -> None:
        if self._rtr:
            text = f"the initiator sent no RTR within {self._timeout:g} s of the MPA Reply"
            raise SetupTimeout(text, stage="handshake")
        self.deadline, self._sender.held = None, False

    def may_close(self) -> bool:
        return True


class SlowRefusal:
    """Gives out the Terminate of an initiator that cannot meet the Reply, a little at a time."""

    def __init__(self, fpdu: bytes, now: float) -> None:
        self._rest = fpdu
        self._times = [now + delay for delay in reversed(_tolerances.SLOW_REFUSAL)]

    @staticmethod
    def is_needed(offer: Offer, reply: StartupFrame) -> bool:
        return offer.rtr == {Rtr.SEND} and bool(reply.enhanced and Rtr.WRITE in reply.enhanced.rtr)

    @property
    def deadline(self) -> float | None:
        return self._times[-1] if self._times else None

    def next_piece(self) -> bytes:
        self._times.pop()
        size = 4 if self._times else len(self._rest)
        piece, self._rest = self._rest[:size], self._rest[size:]
        return piece
