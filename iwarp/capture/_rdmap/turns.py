"""Whose turn it was, where no protocol that the analyser follows says so.

A frozen program and an idle one look the same on the wire, so only a connection's own habit can
tell them apart. Two sides that have been answering each other are expected to go on.
"""

from iwarp.capture._records import Sender, Totals
from iwarp.capture._tcp.delays import LONG

_BUSY = 20  # messages from each side, with no lull between them, make a habit
_LULL = LONG / 2  # seconds
_RPING_SEND = 16  # octets: an address, an STag and a length


class Turns:
    __slots__ = "_at_lull", "_initiator", "_responder"

    def __init__(self, initiator: Totals, responder: Totals) -> None:
        self._initiator, self._responder = initiator, responder
        self._at_lull = 0, 0  # each side's messages

    def note_quiet(self, seconds: float) -> None:
        """Takes a time in which neither side sent data, once it has been judged."""
        if seconds >= _LULL:
            self._at_lull = _count(self._initiator), _count(self._responder)

    def owed(self, sender: Sender, *, spoke_last: bool, resumed: bool) -> str | None:
        """What was expected of a side that was quiet, and then `resumed` or never did."""
        if self._is_rping():  # it never rests
            return "its next step of rping" if resumed or not spoke_last else None
        if sender == "initiator" or spoke_last:  # it may have had nothing to say
            return None
        asked = _count(self._initiator) - self._at_lull[0]
        answered = _count(self._responder) - self._at_lull[1]
        if asked < _BUSY or answered < asked - 1:
            return None
        return f"an answer, to judge by its last {answered:,} messages"

    def _is_rping(self) -> bool:
        """In a round, each side has two Sends, and the server has a Read and a Write."""
        server = self._responder.messages
        rounds = server.get("write", 0)
        if not rounds or server.get("read_request", 0) - rounds not in (0, 1):
            return False
        return all(
            -1 <= (sends := each.messages.get("send", 0)) - 2 * rounds <= 2
            and each.octets["send"] == _RPING_SEND * sends
            for each in (self._initiator, self._responder)
        )


def _count(totals: Totals) -> int:
    return sum(totals.messages.values())
