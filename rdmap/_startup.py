"""A connection's Startup Phase: the exchange of MPA frames, and the fallback to revision 1."""

from dataclasses import replace

from iwarp._arguments import Octets
from iwarp._causes import Violation
from iwarp._errors import ConnectionLost, Error, ProtocolError, SetupTimeout
from iwarp.mpa._framer import DEFAULT_EMSS, Framer
from iwarp.mpa._negotiation import Negotiated, Offer, make_request
from iwarp.mpa._startup import Rtr, StartupFrame
from iwarp.rdmap._sender import terminate_message
from iwarp.rdmap._terminate import Terminate
from iwarp.rdmap._tolerances import SIW_PRIVATE_DATA, SLOW_REFUSAL

_MAX_EARLY = 1 << 20  # octets that may wait behind a Request for it to be answered


class Startup:
    __slots__ = ("_may_retry", "_retried", "offer", "received", "request", "unsent")

    def __init__(self) -> None:
        self.offer: Offer | None = None  # ours, if we are the initiator
        self.request: StartupFrame | None = None  # sent or received
        self.received = bytearray()  # what has come, less a frame that has been parsed
        self.unsent = b""
        self._may_retry = self._retried = False

    def initiate(self, offer: Offer, may_retry: bool) -> None:
        request = make_request(offer)
        if self._retried:
            request = replace(request, revision=1, enhanced=None)
        self.offer, self.request, self.unsent = offer, request, request.pack()
        self._may_retry = may_retry and offer.revision is None and not self._retried

    def receive(self, data: Octets) -> StartupFrame | None:
        """Returns the peer's frame, once, when it is whole."""
        self.received += data
        if self.request and not self.offer:
            if len(self.received) > _MAX_EARLY:
                raise ProtocolError("the peer sends FPDUs without waiting for the MPA Reply")
            return None
        parsed = StartupFrame.parse(self.received, reply=self.offer is not None)
        if parsed is None:
            return None
        frame, size = parsed
        del self.received[:size]
        self.request = self.request or frame
        return frame

    def timed_out(self, timeout: float) -> SetupTimeout:
        text = f"the MPA handshake timed out: no Reply came within {timeout:g} s"
        if not self.received:
            text += "; is the peer perhaps an HTTP or other server, waiting for a line of text?"
        return SetupTimeout(text, stage="handshake")

    def hung_up(self, how: str) -> Error | None:
        """The error of a peer that `how` ("closed" or "reset") TCP, or None if we may retry.

        A responder with only revision 1 does that to an enhanced Request (RFC 6581 section 10).
        """
        if not (self.offer and self.request):
            return ConnectionLost(f"the peer {how} the connection before MPA set-up was complete")
        if self.received:
            return ConnectionLost(f"the peer {how} the connection in the middle of its MPA Reply")
        text = f"the peer {how} the connection without an MPA Reply"
        size = len(self.request.private_data)
        if self._retried:
            return ConnectionLost(f"{text}, to revision 2 and then to revision 1")
        if size > SIW_PRIVATE_DATA:
            likely = f"{size} octets of private data, since Linux siw takes {SIW_PRIVATE_DATA}"
            return ConnectionLost(f"{text}; the likely cause is the {likely}")
        if self._may_retry:
            self._retried, self.unsent = True, b""
            return None
        hint = "; it may speak only revision 1" if self.request.revision == 2 else ""
        return ConnectionLost(text + hint)


def refusal_of(
    violation: Violation, negotiated: Negotiated, offer: Offer, reply: StartupFrame
) -> list[tuple[float, bytes]]:
    """The Terminate of an initiator that cannot meet the Reply: its pieces, and when each goes."""
    framer = Framer(crc=negotiated.crc, markers=negotiated.markers_out, emss=DEFAULT_EMSS)
    terminate_message(Terminate.answering(violation).pack()).frame(framer)
    fpdu = bytes(framer.take()[0])
    if not (offer.rtr == {Rtr.SEND} and reply.enhanced and Rtr.WRITE in reply.enhanced.rtr):
        return [(0.0, fpdu)]
    *early, last = SLOW_REFUSAL
    pieces = [(delay, fpdu[4 * index : 4 * index + 4]) for index, delay in enumerate(early)]
    return [*pieces, (last, fpdu[4 * len(early) :])]
