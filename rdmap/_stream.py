"""The state machine as our own endpoints use it. Nothing that is added here is public."""

from collections.abc import Sequence

from iwarp._causes import Cause
from iwarp._errors import Error
from iwarp.rdmap._connection import Connection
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
