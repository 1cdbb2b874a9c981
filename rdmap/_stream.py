"""An RDMAP Stream (RFC 5040 section 2.4): the life of a connection once its MPA frames are past.

    RTR phase --first FPDU--> open --close, or FIN--> closing --both--> ended

An error leads from anywhere to the end, where at most a Terminate is still sent. The stream makes
these decisions, and a data path, in Python or in C, moves the messages.
"""

from typing import Protocol

from iwarp._causes import Cause, Violation, describe
from iwarp._errors import Closed, ConnectionLost, Error, SetupTimeout, Terminated
from iwarp.mpa._negotiation import Negotiated
from iwarp.rdmap import _tolerances
from iwarp.rdmap._halts import EndOfStream, LocalFault, PeerTerminated
from iwarp.rdmap._rtr import InitiatorRtr, ResponderRtr, RtrPath
from iwarp.rdmap._terminate import Terminate, blames_request, error_from_peer


class Path(RtrPath, Protocol):
    """What a stream needs of its data path."""

    @property
    def halt(self) -> Exception | None:
        """What it has stopped at. It does no more until `flush` or `stop`."""

    @property
    def heard(self) -> bool:
        """It has accepted an FPDU of the peer's, and so has lifted any hold."""

    @property
    def idle(self) -> bool:
        """It has nothing to send, and waits for no answer."""

    def drain(self, error: Error) -> None:
        """Finishes its work, flushes later work, and drops Sends that find no receive."""

    def flush(self, error: Error) -> None:
        """Fails what the peer's FIN has made hopeless, and goes on sending the rest."""

    def stop(self, error: Error, terminate: bytes | None) -> None:
        """Fails all work, and drops all input. It sends nothing more, unless it is given a
        Terminate header, which goes behind what is already framed."""


def terminated(code: tuple[int, int, int], why: object) -> Terminated:
    text = f"we terminated the connection with {describe(code)}: {why}"
    return Terminated(text, layer=code[0], etype=code[1], code=code[2], sender="local")


class Stream:
    """Call `advance` whenever the data path may have news, and `tick` at the `deadline`."""

    def __init__(self, path: Path, negotiated: Negotiated) -> None:
        self._path, self._negotiated = path, negotiated
        self.error: Error | None = None  # why no more work can be posted
        self.established = self.ended = False
        self.finished_sending = False  # once the data path is at rest, TCP is to send its FIN
        self.terminating = False  # the last thing that we send is a Terminate
        self.broken = False  # what we have sent may stop anywhere, and no Terminate can say so
        self._rtr_phase: InitiatorRtr | ResponderRtr | None = None
        self._peer_closed = False
        self._failure: str | None = None  # why a close is to end in a Terminate

    def initiate(self, now: float, *, echoed: bool, lost_rtr: bool) -> None:
        """`echoed` says that the Reply had the revision that was asked for."""
        self._rtr_phase = InitiatorRtr(self._path, self._negotiated, now, echoed, lost_rtr)
        self.established = True

    def respond(self, now: float, timeout: float, send_first: bool) -> None:
        rtr = self._negotiated.rtr
        self._rtr_phase = ResponderRtr(self._path, rtr, now, timeout, send_first)
        self.established = not rtr

    @property
    def waking_peer(self) -> bool:
        """We are an initiator whose first FPDUs the responder may not have read yet."""
        return isinstance(self._rtr_phase, InitiatorRtr) and self._rtr_phase.deadline is not None

    @property
    def deadline(self) -> float | None:
        return self._rtr_phase.deadline if self._rtr_phase else None

    def tick(self, now: float) -> None:
        self.advance()
        if not self._rtr_phase or (deadline := self.deadline) is None or now < deadline:
            return
        try:
            self._rtr_phase.tick(now)
        except SetupTimeout as error:
            self._end(error.with_traceback(None), Terminate(Cause.SETUP_FAILED.value))
        self._advance_close()

    def advance(self) -> None:
        if self.ended:
            return
        halt = self._path.halt  # first, so that nothing can have been heard since
        self._note_first_fpdu()
        if isinstance(halt, EndOfStream):
            self._on_fin(halt.inside_message)
        elif isinstance(halt, PeerTerminated):
            self._on_terminate(halt.header)
        elif isinstance(halt, Violation):
            self._on_violation(halt)
        elif isinstance(halt, LocalFault):
            self.broken = not halt.intact
            self.fail(ConnectionLost(str(halt)))
        self._advance_close()

    def _note_first_fpdu(self) -> None:
        if self._rtr_phase and self._path.heard:
            self.established, self._rtr_phase = True, None

    def _on_fin(self, inside_message: bool) -> None:
        if inside_message and not self.error:
            self.abort(ConnectionLost("the peer closed the connection in the middle of a message"))
            return
        self.error = self.error or Closed("the peer closed the connection")
        self._peer_closed, self._rtr_phase = True, None
        # The message under way and the responses owed still go (RFC 5041 section 6.2.1).
        self._path.flush(self.error)

    def _on_terminate(self, header: bytes) -> None:
        if len(header) < 4:
            self._end(ConnectionLost("the peer sent a Terminate that lacks its reason"))
            return
        phase = self._rtr_phase
        readings = _tolerances.read_terminate(header, first=bool(phase), provoked=self._path.spoken)
        if phase and phase.closing_read and blames_request(readings[0]):
            # Revision 1 does not tell the peer's IRD. All that came before the Read was read.
            self._end(Closed("the connection is closed"))
        else:
            self._end(error_from_peer(readings))

    def _on_violation(self, violation: Violation) -> None:
        if self._rtr_phase and (header := _tolerances.unsummed_terminate(violation)):
            self._on_terminate(header)
        else:
            self._end(terminated(violation.cause.value, violation), Terminate.answering(violation))

    # The end

    def close(self, failure: str | None = None) -> None:
        """Does all posted work first. With a `failure`, a Terminate then comes before the FIN."""
        if not self.error:
            error = Closed("the connection is closed")
            self._path.drain(error)
            self.error, self._failure = error, failure
            self._advance_close()

    def _advance_close(self) -> None:
        if not self.error or self.ended or not self._path.idle:
            return
        self._note_first_fpdu()  # which may be the very answer that has made it idle
        if self._peer_closed:
            self._end(self.error)
        elif self._rtr_phase and not self._rtr_phase.may_close():
            return
        elif self._failure:
            self.fail(terminated(self._own_cause().value, self._failure))
        else:
            self.finished_sending, self._rtr_phase = True, None

    def _own_cause(self) -> Cause:
        """RFC 6581 section 9.3, RFC 5040 section 7.1"""
        before_rtr = self._rtr_phase and self._negotiated.rtr and not self._path.spoken
        return Cause.SETUP_FAILED if before_rtr else Cause.RDMAP_CATASTROPHIC

    def fail(self, error: Error) -> None:
        """Ends for a cause of our own. The peer gets all that was framed, and then a Terminate."""
        self._end(error, None if self.broken else Terminate(self._own_cause().value))

    def terminate(self, terminate: Terminate, why: str) -> None:
        """Ends for a cause that the application has chosen."""
        self._end(terminated(terminate.code, why), None if self.broken else terminate)

    def on_reset(self) -> None:
        orderly = self._peer_closed and self.error
        self.abort(orderly or ConnectionLost("the peer reset the connection"))

    def abort(self, error: Error) -> None:
        """Ends at once. Nothing more is sent, and all work fails with `error`."""
        if self.ended:
            self._path.stop(error, None)
        self._end(error)

    def _end(self, error: Error, terminate: Terminate | None = None) -> None:
        if self.ended:
            return
        header = terminate.pack() if terminate and not self.finished_sending else None
        self.error = error  # before a Terminate or a flushed completion can tell anyone
        self._path.stop(error, header)
        self.terminating, self._rtr_phase = header is not None, None
        self.ended = self.finished_sending = True
