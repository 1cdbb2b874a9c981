"""The STags that one side has invalidated at its peer (RFC 5040 section 5.3).

Their owner may register the same STag again, as storage protocols do all the time, and that
does not show on the wire. But it then has to tell the user. So a use is a fault only if the
capture has all that the owner has said since, and the STag is nowhere in it.
"""

from collections import OrderedDict, deque
from itertools import islice

from iwarp.capture._rdmap.assembly import HEAD, TITLES, Assembly
from iwarp.capture._records import Message
from iwarp.capture._rules import Fault, Rule

MAX_STAGS = 1024
_MAX_HEARD = 64


class Invalidations:
    def __init__(self) -> None:
        self.stags = OrderedDict[int, tuple[int, int]]()  # the packet, and `_count` at the time
        self._heard: deque[bytes] = deque(maxlen=_MAX_HEARD)  # the owner's latest words
        self._count = 0  # of all that it has said
        self.deaf = True  # the capture may lack what it is saying now

    def packet(self, stag: int) -> int | None:
        """Where an STag was last invalidated."""
        return self.stags[stag][0] if stag in self.stags else None

    def hear(self, assembly: Assembly) -> None:
        """Takes a message of the owner's. None matters while no STag has been invalidated."""
        message = assembly.message
        if not message.length:
            return
        if message.cut or message.msn is None or len(assembly.body) >= HEAD:
            self.missed()
        else:
            self._count += 1
            self._heard.appendleft(assembly.body)

    def missed(self) -> None:
        self._count += 1
        self._heard.clear()

    def use(self, message: Message, invalidates: bool) -> Fault | None:
        """Takes a message that names one of the owner's STags."""
        if (stag := message.stag) is None or not (invalidates or message.length):
            return None
        fault = None
        if not invalidates and stag in self.stags:
            packet, count = self.stags[stag]
            since, spellings = self._count - count, (stag.to_bytes(4), stag.to_bytes(4, "little"))
            if any(each in words for words in islice(self._heard, since) for each in spellings):
                del self.stags[stag]
            elif since <= len(self._heard):
                text = f"the peer's {TITLES[message.op]} uses STag {stag:#010x}"
                fault = Rule.INVALIDATED_STAG, f"{text}, which it invalidated in packet {packet}"
        if invalidates:
            self.stags[stag] = message.packet, self._count
            self.stags.move_to_end(stag)
            if self.deaf:
                self.missed()
            if len(self.stags) > MAX_STAGS:
                self.stags.popitem(last=False)
        return fault
