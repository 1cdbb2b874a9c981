"""What each side does between the MPA Reply and the first FPDU that it gets from its peer."""

from math import inf
from typing import Protocol

from iwarp._errors import SetupTimeout
from iwarp.mpa._negotiation import Negotiated
from iwarp.mpa._startup import Rtr
from iwarp.rdmap import _tolerances
from iwarp.rdmap._headers import RTR_OPCODES, Opcode


class RtrPath(Protocol):
    """What this phase needs of the data path."""

    @property
    def spoken(self) -> bool:
        """It has framed an FPDU."""

    @property
    def at_rest(self) -> bool:
        """No message is under way, though some may be waiting for their turn."""

    def await_initiator(self, rtr: Opcode | None) -> None:
        """Holds all FPDUs back. The peer's first must be an empty `rtr`, if there is one."""

    def limit_first_flight(self, octets: int) -> None:
        """Holds work beyond so many octets back, and asks for an answer with an empty Read."""

    def lift_hold(self) -> None: ...

    def post_empty(self, opcode: Opcode) -> None:
        """Sends an empty Send, Write or Read of the protocol's own, ahead of all other work."""


class InitiatorRtr:
    """Sends the RTR, then makes sure that a responder which could be siw reads what follows."""

    def __init__(
        self, path: RtrPath, negotiated: Negotiated, now: float, echoed: bool, lost_rtr: bool
    ) -> None:
        self._path, self._ord, self._replied = path, negotiated.ord, now
        self._may_be_siw = echoed and _tolerances.may_be_siw(negotiated)
        self._stand_in = now + _tolerances.STAND_IN_RTR if echoed and lost_rtr else inf
        self._wake_ups = [] if self._stand_in == inf else [self._stand_in]
        self._patient = True  # the peer may yet be shown to have read what we sent
        self.closing_read = False
        if self._may_be_siw:
            self._wake_ups = [now + delay for delay in reversed(_tolerances.WAKE_UP_WRITES)]
            if negotiated.ord and negotiated.peer_ird:  # or a Read could be refused
                path.limit_first_flight(_tolerances.FIRST_FLIGHT)
        if negotiated.rtr:
            path.post_empty(RTR_OPCODES[negotiated.rtr])

    @property
    def deadline(self) -> float | None:
        return self._wake_ups[-1] if self._wake_ups else None

    def tick(self, now: float) -> None:
        while self._wake_ups and self._wake_ups[-1] <= now:
            self._wake_ups.pop()
        self._patient = now < self._replied + _tolerances.CLOSING_WAKE_UPS
        if now >= self._replied + _tolerances.FIRST_FLIGHT_WAIT:
            self._path.lift_hold()
        is_due = self._may_be_siw if self._path.spoken else now >= self._stand_in
        if is_due and self._path.at_rest:
            self._path.post_empty(Opcode.WRITE)

    def may_close(self) -> bool:
        """To be asked when all work is done. May post the Read that is then to be waited for."""
        if not (self._may_be_siw and self._path.spoken):
            return True
        if not self._ord:
            return not self._patient
        if not self.closing_read:
            self._path.post_empty(Opcode.READ_REQUEST)
            self.closing_read = True
        return False


class ResponderRtr:
    """Holds its FPDUs back, since the initiator sends first (RFC 5044 section 7.1.2, rule 4)."""

    closing_read = False

    def __init__(
        self, path: RtrPath, rtr: Rtr | None, now: float, timeout: float, send_first: bool
    ) -> None:
        self._path, self._rtr, self._timeout = path, rtr, timeout
        self.deadline: float | None = None
        if rtr:
            self.deadline = now + timeout if timeout < inf else None
        elif send_first:
            self.deadline = now + _tolerances.QUIET_AFTER_REPLY
        path.await_initiator(RTR_OPCODES[rtr] if rtr else None)

    def tick(self, now: float) -> None:
        if self._rtr:
            text = f"the initiator sent no RTR within {self._timeout:g} s of the MPA Reply"
            raise SetupTimeout(text, stage="handshake")
        self.deadline = None
        self._path.lift_hold()

    def may_close(self) -> bool:
        return True
