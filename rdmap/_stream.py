"""The state machine as our own endpoints use it. Nothing that is added here is public."""

from collections.abc import Sequence

from iwarp._causes import Cause
from iwarp._errors import Error
from iwarp.rdmap._connection import Connection
from iwarp.rdmap._handover import Handover
from iwarp.rdmap._headers import Opcode
from iwarp.rdmap._rtr import InitiatorRtr
from iwarp.rdmap._terminate import Terminate
from iwarp.rdmap._work import SendWork


class Stream(Connection):
    """An RDMAP Stream (RFC 5040 section 2.4)."""

    def check(self, works: Sequence[SendWork]) -> None:
        """Raises the ValueError that `post` would."""
        self._check(works)

    def withdraw(self, work: SendWork) -> bool:
        """Takes back unreported work, if none of it has been framed."""
        withdrawn = self._queue.withdraw(work)
        self._advance_close()
        return withdrawn

    def handover(self) -> Handover | None:
        """The way to its state, while that may be the fast path's."""
        if self.error or not self._deframer or self._startup.unsent or self.events:
            return None
        if (phase := self._rtr_phase) and not (
            isinstance(phase, InitiatorRtr) and phase.deadline is None and not self._queue.gate
        ):
            return None
        incoming = self._buffers, self._deframer, self._receiver, self._responses
        return Handover(*incoming, self._queue, self._sender, self._sent, self._received)

    def resume(self, unread: bytes) -> None:
        """Goes on from the fast path, which has counted these octets but not executed them."""
        if self._rtr_phase and self._received.fpdus:
            self._first_fpdu_came()
        self._receive_fpdus(unread)

    def invalidated(self, stag: int) -> None:
        """Lets go of a region that the peer has invalidated through the fast path."""
        self._buffers.find(stag)

    def fail(self, error: Error) -> None:
        """Ends the connection for a fault of our own, and tells the peer so with a Terminate."""
        # RFC 6581 section 9.3, RFC 5040 section 7.1
        before_rtr = self.negotiated and self.negotiated.rtr and not self._sent.fpdus
        cause = Cause.SETUP_FAILED if before_rtr and self._rtr_phase else Cause.RDMAP_CATASTROPHIC
        self._end(error, Terminate(cause.value))

    @property
    def holding(self) -> bool:
        """We are a responder that may not send until the initiator has."""
        return self._rtr_phase is not None and self._sender.held

    @property
    def waking_peer(self) -> bool:
        """We are an initiator whose first FPDUs the responder may not have read yet."""
        return isinstance(self._rtr_phase, InitiatorRtr) and self._rtr_phase.deadline is not None

    @property
    def sent_terminate(self) -> bool:
        return self._sent.messages[Opcode.TERMINATE] > 0

    @property
    def trailing_octets(self) -> int:
        """How much has been sent since the end of the application's last Send or Write."""
        return self._sent.octets - (self._sender.work_end if self.negotiated else 0)
